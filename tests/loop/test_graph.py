import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from blocksparse import Loop, PrevTensorRef

OPTIONS = {"backend": "torch"}


def rnn(h0=None):
    loop = Loop()
    prev = loop.prev("h", initial=torch.zeros(2, 4) if h0 is None else h0)
    loop.layer("h", nn.GRUCell(3, 4), loop.input("x"), prev)
    loop.layer("y", nn.Linear(4, 5), "h")
    return loop


def counters():
    """`up` adds 1 to the previous value of some layer, and `double` is twice `up`."""
    loop = Loop()
    ref = loop.prev("up", initial=torch.zeros(1))
    loop.layer("up", lambda before: before + 1, ref)
    loop.layer("double", lambda up: 2 * up, "up")
    return loop, ref


def series(loop, name, steps=4):
    return loop(stack=name, max_seq_len=steps, **OPTIONS).stacked[name].flatten().tolist()


def test_a_target_has_one_reference():
    loop, h0 = Loop(), torch.zeros(2, 3)
    ref = loop.prev("h", initial=h0)
    h = loop.layer("h", torch.sin, ref)
    assert isinstance(ref, PrevTensorRef)
    assert ref is loop.prev("h") is loop.prev(h, initial=h0) is loop.prev(h, initial=h0.clone())
    assert (ref.name, ref.target, ref.dependencies, h.dependencies) == ("prev:h", "h", ("h",), ("prev:h",))
    for other in (h0 + 1, h0.double(), nn.Parameter(h0), (h0,), h0[0]):
        with pytest.raises(ValueError, match="'prev:h' already has another initial"):
            loop.prev("h", initial=other)
    loop.double()
    assert (ref.shape, ref.dtype) == ((2, 3), torch.float64)


def test_retargeting_moves_users_names_and_longer_delays():
    loop, ref = counters()
    older = loop.prev(ref, initial=torch.zeros(1))
    keys = list(loop.state_dict())
    ref.retarget("double")
    assert (ref.name, ref.dependencies, older.name) == ("prev:double", ("double",), "prev:prev:double")
    assert loop.prev("double") is ref and list(loop.state_dict()) == keys
    assert series(loop, "up") == [1, 3, 7, 15] and series(loop, older.name) == [0, 0, 2, 6]
    fresh = loop.prev("up", initial=torch.ones(1))
    assert series(loop, fresh.name) == [1, 1, 3, 7] and ref.initial == 0


def test_a_refused_retarget_changes_nothing():
    loop, ref = counters()
    loop.prev(ref, initial=torch.zeros(1))
    loop.prev("double", initial=torch.zeros(1))
    loop.prev("prev:later", initial=torch.zeros(1))
    before = repr(loop)
    for target in ("double", "later", ref, "prev:prev:up", Loop().input("other")):
        with pytest.raises(ValueError, match=r"taken|itself|another loop"):
            ref.retarget(target)
    ref.retarget("up")
    assert repr(loop) == before and series(loop, "up") == [1, 2, 3, 4]


def test_only_needed_nodes_run_and_an_undefined_target_is_named():
    loop, ref = counters()
    loop.layer("broken", lambda *_: 1 / 0, loop.input("unused"), loop.prev("missing", initial=torch.ones(1)))
    ref.retarget("double")
    assert series(loop, "up") == [1, 3, 7, 15]
    with pytest.raises(ValueError, match="refers to 'missing', which is not defined"):
        series(loop, "broken")


def test_modules_and_initial_values_are_state():
    h0 = nn.Parameter(torch.randn(2, 4))
    loop, xs = rnn(h0), torch.randn(5, 2, 3)
    loop.layer("end", nn.Linear(4, 1), "h")
    assert {"initial.h", "h.weight_ih", "y.bias", "end_.weight"} < set(dict(loop.named_parameters()))
    loop({"x": xs}, last="end", **OPTIONS).last["end"].sum().backward()
    assert h0.grad.any() and loop.y.weight.grad is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loop: pickle.loads(pickle.dumps(loop))])
def test_a_copy_is_independent(clone):
    loop, inputs = rnn(torch.randn(2, 4)), {"x": torch.randn(5, 2, 3)}
    twin = clone(loop)
    expected = loop(inputs, stack="y", **OPTIONS)
    loop.prev("h").retarget("y")
    loop.initial.h.zero_()
    assert_close(
        twin(inputs, stack="y", **OPTIONS),
        clone(expected._replace(stacked={"y": expected.stacked["y"].detach()})),
    )


def test_functional_call_replaces_weights_and_initial_values():
    loop, other, inputs = rnn(), rnn(torch.randn(2, 4)), {"x": torch.randn(5, 2, 3)}
    found = torch.func.functional_call(loop, other.state_dict(), (inputs,), {"stack": "y", **OPTIONS})
    assert_close(found, other(inputs, stack="y", **OPTIONS))


def test_print_shows_the_graph():
    loop = rnn()
    loop.end(loop.layer("done", torch.isnan, "y"), include_eos=False)
    lines = [line.strip() for line in repr(loop).splitlines()]
    assert lines[1:7] == [
        "prev:h = prev(h), initial (2, 4)",
        "x = input",
        "h = GRUCell(x, prev:h)",
        "y = Linear(h)",
        "done = isnan(y)",
        "end on done, include_eos=False",
    ]


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda loop: loop.layer("h", nn.ReLU(), "x"), ValueError, "'h' is taken"),
        (lambda loop: loop.input("step"), ValueError, "'step' is taken"),
        (lambda loop: loop.layer("prev:z", nn.ReLU(), "x"), ValueError, "'prev:z'"),
        (lambda loop: loop.layer("a.b", nn.ReLU(), "x"), ValueError, "'a.b'"),
        (lambda loop: loop.layer("z", nn.ReLU(), "nope"), ValueError, "layer 'z' names 'nope'"),
        (lambda loop: loop.layer("z", nn.ReLU(), Loop().input("x")), ValueError, "another loop"),
        (lambda loop: loop.layer("z", nn.ReLU(), torch.ones(1)), TypeError, "layer 'z' takes nodes"),
        (lambda loop: loop.layer("z", "x"), TypeError, "layer 'z' needs a module"),
        (lambda loop: loop.prev("y"), ValueError, r"prev\('y'\) needs initial"),
        (lambda loop: loop.prev("y", initial=(torch.ones(1), 0)), TypeError, "initial of 'prev:y'"),
        (lambda loop: loop.end("y", include_eos=1), TypeError, "include_eos"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, error, message):
    loop = rnn()
    before = repr(loop), list(loop.state_dict())
    with pytest.raises(error, match=message):
        misuse(loop)
    assert (repr(loop), list(loop.state_dict())) == before


XS = torch.ones(5, 2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"inputs": None}, "need the input 'x'"),
        ({"inputs": None, "stack": ()}, "pass inputs, or max_seq_len"),
        ({"inputs": XS}, "inputs must be a dict"),
        ({"inputs": {"x": XS, "h": XS}}, "'h'>, which is not an input"),
        ({"inputs": {"x": (XS, XS[1:])}}, r"'x' is \(4, 2, 3\)"),
        ({"inputs": {"x": XS[..., :2]}}, "in the loop's layer 'h'"),
        ({"stack": ["nope"]}, "stack names 'nope'"),
        ({"lengths": torch.tensor([1, 2, 3])}, r"shape \(2,\), got torch.int64 of shape \(3,\)"),
        ({"lengths": torch.ones(2)}, "got torch.float32"),
        ({"lengths": [1, -1]}, "holds -1"),
        ({"max_seq_len": -1}, "max_seq_len=-1"),
        ({"initial": {"y": XS}}, "initial names 'y'"),
        ({"initial": {"h": XS[0], "prev:h": XS[0]}}, "two values for 'prev:h'"),
        ({"initial": {"h": torch.ones(4)}, "lengths": [1, 2]}, "axis 0 of 'prev:h' must be the 2 rows"),
    ],
)
def test_a_bad_call_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        rnn()(**{"inputs": {"x": XS}, "stack": "y", **OPTIONS, **call})


@pytest.mark.parametrize("lengths", [None, [1, 2]])
@pytest.mark.parametrize("change", [torch.Tensor.double, lambda h: h[:, None], lambda h: (h, h), lambda h: 0])
def test_a_layer_unlike_its_initial_value_is_named(change, lengths):
    loop = Loop()
    loop.layer("h", change, loop.prev("h", initial=torch.zeros(2)))
    with pytest.raises(ValueError, match=r"'prev:h' is torch.float32 \[2\]"):
        loop(last="h", max_seq_len=2, lengths=lengths, **OPTIONS)


def test_there_is_one_end_and_it_is_boolean():
    loop, _ = counters()
    loop.end("up", include_eos=True)
    with pytest.raises(ValueError, match="already ends on 'up'"):
        loop.end("double", include_eos=True)
    with pytest.raises(ValueError, match=r"'up', must be a boolean tensor of shape \(1,\)"):
        series(loop, "up")
