import functools
import operator
import pickle
import typing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from blocksparse import Mask, combine, m, partition


class A: ...


class B: ...


class Both(A, B): ...


LEAVES = {"a": A(), "b": Both(), "c": B()}


def chosen(selector):
    return "".join(name for name, leaf in Mask(selector)(LEAVES).items() if leaf is not None)


def test_the_operators_are_set_algebra():
    assert chosen(m(A) & ~m(B)) == "a"
    assert chosen(~(m(A) & B)) == "ac"
    assert chosen((A | m(B)) & ~m(A)) == "c"
    assert chosen(A & m(B)) == "b"
    assert chosen(~Mask(A) | Mask(Both)) == "bc"


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (None, "abc"),
        (Both, "b"),
        (Both | B, "bc"),
        (typing.Union[Both, B], "bc"),  # noqa: UP007
        ((int, (Both, B)), "bc"),
        ((), ""),
        (lambda leaf: [0] if type(leaf) is A else [], "a"),
        (Mask(A, map_to=(1, 0)), "ab"),
    ],
)
def test_every_form_of_selector(selector, expected):
    assert chosen(selector) == expected
    assert Mask.apply(selector, LEAVES["a"]) is m(selector)(LEAVES["a"]) is ("a" in expected)


@pytest.mark.parametrize("bad", ["*.bias", 3, [A], (A, 3), list[int], nn.ReLU(), torch.ones(2), True])
def test_what_is_no_selector_is_refused_at_once(bad):
    with pytest.raises(TypeError, match="selector"):
        m(bad)
    with pytest.raises(TypeError, match="selector"):
        m(A) | bad


def test_and_or_not_are_caught():
    with pytest.raises(TypeError, match=r"m\(A\) has no truth value"):
        _ = m(A) and m(B)


def test_has_not_is_not_the_complement_of_has():
    leaf = SimpleNamespace(x=1, y=2, self=3)
    assert m().has(x=1, y=2, self=3)(leaf) and m().has_not(x=0, z=None)(leaf)
    assert not m().has(x=1, y=0)(leaf) and not m().has_not(x=1, y=0)(leaf)
    assert not m().has(z=None)(leaf)
    assert not m(A).has(x=1)(leaf) and not m(A).has_not(x=0)(leaf)


@pytest.mark.parametrize(
    ("held", "asked", "equal"),
    [
        (torch.ones(3), torch.ones(3), True),
        (torch.ones(3), torch.ones(3, dtype=torch.int64), True),
        (torch.ones(3), torch.ones(2), False),
        (torch.ones(3), torch.ones(1), False),
        (torch.ones(3), torch.tensor([1.0, 1, 0]), False),
        (torch.ones(3), 1, False),
        (torch.ones(3), None, False),
        (torch.ones(3), "one", False),
        (torch.ones(3), np.ones(3), True),
        (torch.ones(3), torch.ones(3, device="meta"), False),
        (torch.tensor(0.1, dtype=torch.float64), 0.1, True),
        (torch.tensor([0.1, 0.2], dtype=torch.float64), [0.1, 0.2], True),
        (np.ones(3), np.ones(3), True),
        (np.ones(3), 1, False),
        ([torch.ones(3)], [torch.ones(3)], True),
        ({"k": torch.ones(3)}, {"k": torch.zeros(3)}, False),
        (torch.Size([2, 3]), (2, 3), True),
    ],
)
def test_tensor_attributes_compare_without_raising(held, asked, equal):
    for one, other in ((held, asked), (asked, held)):
        assert m().has(x=other)(SimpleNamespace(x=one)) is equal
        assert m().has_not(x=other)(SimpleNamespace(x=one)) is not equal


@pytest.mark.parametrize("selector", [m(nn.Linear), m.named("*"), m() | ~m.named("x").has(ndim=1)])
def test_names_and_owners_need_a_tree(selector):
    for attempt in (selector, Mask(selector), functools.partial(Mask.apply, selector)):
        with pytest.raises(TypeError, match="bare Tensor"):
            attempt(torch.ones(1))


def test_a_failing_predicate_is_named_with_its_leaf():
    with pytest.raises(RuntimeError, match=r"m\(isnan\) tested the leaf 'w.0'"):
        Mask(torch.isnan)({"w": [torch.ones(2)]})


def test_repr_reads_as_the_expression_and_survives_pickling():
    selector = (~(m(A | B) | m.named("*.bias")) & (m(nn.Linear) | callable)).has(ndim=2)
    text = "(~(m(A | B) | m.named('*.bias')) & (m(Linear) | m(callable))).has(ndim=2)"
    assert repr(selector) == text
    assert repr(Mask(A, map_to=(0, 1))) == "Mask(m(A), map_to=(0, 1))"
    assert repr(pickle.loads(pickle.dumps(~m(int) & m.named("x")))) == "~m(int) & m.named('x')"


def test_a_union_of_thousands_does_not_nest():
    selector = functools.reduce(operator.or_, (m.named(str(i)) for i in range(2000)))
    assert Mask(selector)({"1999": 1, "2000": 2}) == {"1999": 1, "2000": None}


UNIVERSE = frozenset(range(6))
# Each selector comes with the set that it should select, worked out by Python's own sets.
selectors = st.recursive(
    st.frozensets(st.sampled_from(sorted(UNIVERSE))).map(lambda members: (m(members.__contains__), members)),
    lambda inner: (
        st.builds(lambda a, b: (a[0] | b[0], a[1] | b[1]), inner, inner)
        | st.builds(lambda a, b: (a[0] & b[0], a[1] & b[1]), inner, inner)
        | st.builds(lambda a: (~a[0], UNIVERSE - a[1]), inner)
    ),
    max_leaves=6,
)
trees = st.recursive(
    st.none() | st.sampled_from(sorted(UNIVERSE)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("xyz"), inner, max_size=3)
    ),
    max_leaves=10,
)
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@seeded
@given(selectors, selectors)
def test_de_morgan_and_complement(first, second):
    (a, in_a), (b, in_b) = first, second

    def members(selector):
        assert type(selector) is m
        return set(filter(selector, UNIVERSE))

    assert members(~(a | b)) == members(~a & ~b) == UNIVERSE - (in_a | in_b)
    assert members(~(a & b)) == members(~a | ~b) == UNIVERSE - (in_a & in_b)
    assert members(a | ~a) == UNIVERSE and members(a & ~a) == set() and members(~~a) == in_a


@seeded
@given(trees, selectors)
def test_combine_undoes_partition(tree, pair):
    selected, rest = partition(tree, pair[0])
    assert selected == Mask(pair[0])(tree) and rest == Mask(~pair[0])(tree)
    assert combine(selected, rest) == combine(rest, selected) == tree
