"""Indexing by 0-d tensors that change from step to step: positions and windows, read, assigned, changed in place."""

import warnings
from contextlib import suppress

import pytest
import torch
from torch.autograd import forward_ad

from blocksparse import FallbackWarning, UnsupportedError, scan
from blocksparse.nn import Scan

from .compare import assert_equals_loop, assert_same, gradients, leaf, native, python_loop

STEPS = 40
# The first steps are alike, so that a place that was taken for a constant would not show in them.
TIMES = torch.cat([torch.zeros(6, dtype=torch.int64), torch.arange(STEPS - 6) * 7 % 9])

WINDOWS = {
    "on the last axis": lambda x, t: x[..., t : t + 4],
    "on the first axis": lambda x, t: x[t : t + 3],
    "of blocks": lambda x, t: x[:, 2 * (t // 2) : 2 * (t // 2) + 2],
    "from the end": lambda x, t: x[:, -t - 3 : -t - 1],
    "of one": lambda x, t: x[t : t + 1],
    "of none": lambda x, t: x[t + 1 : t],
    "of everything": lambda x, t: x[:, t - 100 : t + 100],
    "of int32": lambda x, t: x[t.int() : t.int() + 2],
    "on two axes": lambda x, t: x[t : t + 2, :, 8 - t : 12 - t],
    "beside a position": lambda x, t: x[t // 2, 1:, t : t + 2],
    "before a position": lambda x, t: x[t : t + 2, ..., t - 4],
    "among fixed parts": lambda x, t: x[None, 3, t : t + 2, None, ::2],
    "of a transpose": lambda x, t: x.transpose(0, 2)[:, t : t + 2],
}
READS = WINDOWS | {
    "of a window": lambda x, t: x[t : t + 4][t % 2 : t % 2 + 2],
    "by select": lambda x, t: x.select(1, t) * torch.select(x, -1, -t),
    "by narrow": lambda x, t: x.narrow(1, t, 3),
    "by narrow from the end": lambda x, t: torch.narrow(x, -1, -t - 3, 3),
}


def cube(dtype=torch.float64):
    return torch.randn(12, 12, 12, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("is_carried", [False, True])
def test_a_window_is_read(name, dtype, is_carried):
    table, read = cube(dtype), READS[name]

    def step(state, t):
        h = torch.sin(state[0] * 0.3 + 0.1 * read(state[1] if is_carried else table, t))
        return (h, state[1] * 0.99), h

    assert_equals_loop(step, (torch.zeros_like(read(table, TIMES[0])), table), TIMES)


class Place:
    """Turns `read(x, t)` into its index."""

    def __getitem__(self, index):
        return index


PLACES = {
    name: lambda t, read=read: read(Place(), t) for name, read in WINDOWS.items() if "transpose" not in name
}
PLACES |= {"a position": lambda t: (slice(None), t), "three positions": lambda t: (t, -t, t // 2)}


def assigned(x, index, value):
    x[index] = torch.sin(x[index] + value)


def assigned_a_broadcast(x, index, value):
    x[index] = value


def assigned_a_number(x, index, value):
    x.mul_(1 + 0.01 * value)[index] = 2


def added_to(x, index, value):
    x[index] += value


def scaled(x, index, value):
    x[index] *= value.cos()
    x[index] /= 1.5
    x[index] -= 1


def changed_by_methods(x, index, value):
    x[index].mul_(0.5).add_(value, alpha=2).clamp_(-1, 1)


def changed_twice_through_one_item(x, index, value):
    item = x[index]
    item.copy_(value)
    item.sub_(value.sin())


WRITES = [
    *(assigned, assigned_a_broadcast, assigned_a_number),
    *(added_to, scaled, changed_by_methods, changed_twice_through_one_item),
]


@pytest.mark.parametrize("name", PLACES)
@pytest.mark.parametrize("write", WRITES)
def test_a_carry_is_written_at_a_moving_place(name, write):
    def step(x, given):
        x = x.clone()
        write(x, PLACES[name](given[0]), given[1])
        return x, x[PLACES[name](8 - given[0])].sum()

    assert_equals_loop(step, cube(), (TIMES, leaf(STEPS)))


@pytest.mark.parametrize("name", ["on the last axis", "a position"])
@pytest.mark.parametrize("write", [assigned, added_to, scaled])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_captured_tensor_is_written_at_a_moving_place(name, write, has_gradient):
    values, found = leaf(STEPS).requires_grad_(has_gradient), []
    for run in python_loop, native:
        total = torch.ones(12, 12, 12, dtype=torch.float64)

        def step(h, given, total=total):
            write(total, PLACES[name](given[0]), given[1])
            return h + total[given[0]].sum(), None

        result = run(step, torch.zeros((), dtype=torch.float64), (TIMES, values))[0], total
        found.append([result, gradients(result, [values])])
    assert_same(found[1], found[0])


def test_the_other_changes_in_place():
    def step(state, t):
        bits, x = (each.clone() for each in state)
        bits[t] |= t
        bits[t : t + 2] ^= 5
        bits[-t] &= 6
        x.select(1, t).lerp_(state[1][0], 0.3)
        x[t, 8 - t].fill_(2)
        x[t, t, t].zero_()
        return (bits, x), bits

    assert_equals_loop(step, (torch.arange(12), cube()), TIMES)


def test_tabular_q_learning():
    def step(q, x):
        (state, action, following), reward = x[0], x[1]
        best, q = q[following].max(), q.clone()
        q[state, action] += 0.1 * (reward + 0.9 * best - q[state, action])
        return q, None

    assert_equals_loop(step, leaf(5, 5), (torch.randint(5, (300, 3)), leaf(300)))


def test_windows_in_a_module_and_to_second_order():
    class Filter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.signal = torch.nn.Parameter(leaf(3, 12).detach())

        def forward(self, h, t):
            return (torch.sin(h + self.signal[:, t : t + 4] * self.signal.narrow(1, -t - 4, 4)),) * 2

    step, init, found = Filter(), leaf(3, 4), []
    module = Scan(step, backend="native")
    for result in python_loop(step, init, TIMES), module(init, TIMES), module(init, TIMES):
        first = gradients(result, [step.signal], create_graph=True)
        found.append([result, first, gradients(first, [step.signal])])
    assert_same(found[1:], [found[0]] * 2)


ITEMS = {
    "position": lambda x, t: x[t],
    "position among indices": lambda x, t: x[t, torch.tensor([1, 1, 5])],
    "window": lambda x, t: x[:, t : t + 2],
    "narrow": lambda x, t: x.narrow(0, t, 2),
    "select": lambda x, t: x.select(1, t),
}
each_item = pytest.mark.parametrize("item", ITEMS.values(), ids=ITEMS)


@each_item
def test_an_item_of_a_view_whose_base_has_been_written(item):
    table = cube()

    def step(h, t):
        view = (table * 1).view(12, -1)
        view[0] = h
        return item(view, t).sin().mean(), None

    assert_equals_loop(step, leaf(), TIMES, [table])


@each_item
def test_an_index_that_moves_on_after_it_was_used(item):
    table, found = cube(), []
    for run in python_loop, native:
        place = torch.tensor(0)

        def step(ring, x, place=place):
            y, ring = item(table, place).sum() * x, ring.clone()
            ring[place] = y
            ring[:, place] += x
            place.add_(1).remainder_(9)
            return ring, y

        result = run(step, table * 1, torch.arange(STEPS, dtype=torch.float64))
        found.append([result, place, gradients(result, [table])])
    assert_same(found[1], found[0])


def test_an_index_that_is_a_part_of_its_target():
    def step(parents, t):
        parents = parents.clone()
        parents[parents[t]] = t
        return parents, None

    assert_equals_loop(step, torch.arange(9).roll(2), TIMES)


@each_item
@pytest.mark.parametrize("order", [1, 2])
def test_a_step_that_differentiates_through_an_item(item, order):
    table = cube()

    def step(h, t):
        z = h * 1
        slope = (item(z, t).sin() * item(table, 8 - t)).sum()
        for _ in range(order):
            (slope,) = torch.autograd.grad(slope.square().sum(), z, create_graph=True)
        return h + 0.1 * slope.tanh(), None

    init = leaf(12, 12, 12, scale=0.3)
    results = [run(step, init, TIMES[:12]) for run in (native, python_loop)]
    assert_same(*[[each, gradients(each, [init, table])] for each in results], 1e-7)


def assert_is_left_to_the_loop(step, init, xs, cause):
    inputs, expected = [init] * init.requires_grad, python_loop(step, init, xs)
    with pytest.raises(UnsupportedError, match=cause):
        native(step, init, xs)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        actual = scan(step, init, xs)
    assert_same([actual, gradients(actual, inputs)], [expected, gradients(expected, inputs)])


def test_a_window_that_the_end_cuts_short():
    def step(x, t):
        return x * 0.9, x[t : t + 5].sum()

    assert_is_left_to_the_loop(step, cube(), TIMES, "not as in its first steps")


def with_a_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.detach()))).tangent


DERIVATIVES = {
    "grad": lambda function, x: torch.func.grad(function)(x),
    "grad under vmap": lambda function, x: torch.vmap(torch.func.grad(function))(x[None])[0],
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,))[1],
    "forward mode": with_a_tangent,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("derivative", DERIVATIVES)
@each_item
def test_other_derivatives_through_an_item_follow_its_place(derivative, item):
    def step(h, t):
        return h + 0.01 * DERIVATIVES[derivative](lambda x: item(x, t).sin().sum(), h), None

    init, times = cube().detach(), TIMES.repeat(8)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        assert_same(scan(step, init, times), python_loop(step, init, times))
    with suppress(UnsupportedError):
        assert_same(native(step, init, times), python_loop(step, init, times))


def assigns(x, t):
    x[:, t] = 1.0


def adds(x, t):
    x[:, t] += 1


def puts(x, t):
    x.index_put_((torch.arange(12), t[None]), x.new_ones(()))


@pytest.mark.filterwarnings("ignore:Use of index_put_ on expanded")
@pytest.mark.parametrize("write", [assigns, adds, puts])
def test_a_write_to_an_expanded_tensor_reaches_all_its_copies(write):
    def step(h, t):
        copies = (h * 0.5)[:, None].expand(12, 9)
        write(copies, t)
        return copies.sum(1) / 9, None

    causes = "not as in its first steps|indexed by a tensor|share their memory"
    assert_is_left_to_the_loop(step, leaf(12).detach(), TIMES, causes)


def reshapes_an_item_in_place(x, t):
    return x[t].unsqueeze_(0).sum()


def reshapes_the_target_in_place(x, t):
    other = x * 1
    item = other[t]
    other.unsqueeze_(0)
    return item.sum()


def reads_at_a_fixed_offset(x, t):
    return x[t].as_strided((2,), (1,), 1).sum()


def copies_at_a_fixed_offset(x, t):
    return torch.as_strided_copy(x[t], (2,), (1,), 1).sum()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def marks_an_item_as_changed(x, t):
    Reversed.apply(x[t])
    return x.sum()


def reshapes_an_alias_in_place(x, t):
    item = x[t]
    x.detach().unsqueeze_(0)
    return item.sum()


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, _soft, hard):
        return hard * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def gives_an_item_a_gradient_after_a_write(x, t):
    item = x[t]
    x.mul_(0.9)
    return StraightThrough.apply(item, x[0].detach()).sum()


def differentiates_under_vmap(x, t):
    item, cotangents = x[t] * 1, torch.ones(2, 12, 12, dtype=x.dtype)
    rows = torch.vmap(lambda each: torch.autograd.grad(item, x, each, retain_graph=True)[0])(cotangents)
    return (rows[0] * x).sum()


def reads_the_offset(x, t):
    return x.sum() * x[t].storage_offset()


def reads_an_item_after_a_write(x, t):
    item = x[t]
    x[3] = 7
    return item.sum()


def moves_the_index_before_the_write(x, t):
    t = t.clone()
    item = x[t]
    t += 1
    return item.add_(1).sum()


def reshapes_the_item_before_the_write(x, t):
    item = x[t]
    return item.t_().add_(torch.arange(12)).sum()


def writes_to_a_part_of_an_item(x, t):
    return x[t][2].add_(1).sum()


def adds_what_overlaps_the_item(x, t):
    return x[t].add_(x[2]).sum()


@pytest.mark.parametrize(
    "use",
    [
        reshapes_an_item_in_place,
        reshapes_the_target_in_place,
        reads_at_a_fixed_offset,
        copies_at_a_fixed_offset,
        marks_an_item_as_changed,
        reshapes_an_alias_in_place,
        gives_an_item_a_gradient_after_a_write,
        differentiates_under_vmap,
        reads_the_offset,
        reads_an_item_after_a_write,
        moves_the_index_before_the_write,
        reshapes_the_item_before_the_write,
        writes_to_a_part_of_an_item,
        adds_what_overlaps_the_item,
    ],
)
def test_an_item_that_a_copy_cannot_stand_for(use):
    def step(x, t):
        x = x.clone()
        return x, use(x, t)

    assert_is_left_to_the_loop(step, cube(), TIMES, "indexed by a tensor")


@pytest.mark.parametrize("start", [10, -2, -13])
def test_narrow_beyond_the_end_raises_torchs_error(start):
    table, times = cube(), torch.cat([TIMES, torch.tensor([start])])

    def step(h, t):
        return h + table.narrow(0, t, 3).sum(), None

    with pytest.raises((RuntimeError, IndexError)) as expected:
        python_loop(step, leaf(), times)
    with pytest.raises(expected.type, match=str(expected.value)[:5]):
        native(step, leaf(), times)


def test_an_integer_item_still_refuses_a_float():
    def step(counts, t):
        counts = counts.clone()
        counts[t] += 0.5
        return counts, None

    with pytest.raises(RuntimeError, match="can't be cast"):
        native(step, torch.zeros(12, dtype=torch.int64), TIMES)


class LookingBack(torch.nn.Module):
    def forward(self, h, t, table):
        return (0.5 * h + table[t - 2 : t + 1].sum(0),) * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_compiled_layer_with_a_window_that_looks_back():
    torch.compiler.reset()
    init, table, step = leaf(3), leaf(12, 3), LookingBack()
    actual = torch.compile(Scan(step, backend="native"), backend="aot_eager")(init, TIMES + 2, table)
    assert_same(actual, python_loop(lambda h, t: step(h, t, table), init, TIMES + 2))
