"""Writes that reach further than the operators show: through shared memory, `.data`, strides or the autograd graph."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from blocksparse import FallbackWarning, UnsupportedError, scan
from blocksparse.nn import Scan

from .compare import assert_equals_loop, assert_falls_back, assert_same, gradients, leaf, native, python_loop


def cell(prepare):
    """`prepare` gets the step's carry and its input, and gives what to add."""
    return lambda: lambda h, x: (torch.tanh(0.5 * prepare(h, x) + x),) * 2


def from_the_second_step(change):
    """The first step gets `init`, which the two runs of a test share."""

    def make_step():
        def step(h, x):
            if h.requires_grad:
                change(h)
            return (torch.tanh(0.5 * h + x),) * 2

        return step

    return make_step


WITHOUT_A_VERSION = [
    lambda h: h.data.mul_(0.7),
    lambda h: h.data[0].zero_(),
    torch.Tensor.detach_,
    torch.detach_,
]


@pytest.mark.parametrize("change", WITHOUT_A_VERSION)
def test_a_carry_that_is_changed_without_a_new_version_and_is_the_output_too(change):
    assert_falls_back(from_the_second_step(change), "changes its carry in place")


@pytest.mark.parametrize("change", WITHOUT_A_VERSION)
@pytest.mark.parametrize("length", [1, 2, 3, 30])
def test_a_carry_that_nothing_else_holds_may_be_changed_without_a_new_version(change, length):
    def step(h, x):
        change(h)
        new = torch.tanh(h * x) + x
        return new, new * 2

    init, xs = leaf(3), leaf(length, 3)
    results = [run(step, init * 1, xs) for run in (native, python_loop)]
    assert_same(*results)
    assert_same(*(gradients(each, [init, xs]) for each in results))


def test_a_carry_that_the_backward_reads_and_the_next_step_changes():
    def step(h, x):
        if h.requires_grad:
            h.data.mul_(0.7)
        new = torch.tanh(h + x)
        return new, new * 2

    assert_falls_back(lambda: step, "later steps overwrite")


def test_inputs_that_the_step_changes_through_data():
    with pytest.raises(UnsupportedError, match="outlives the step"):
        native(lambda h, x: (x.data.mul_(2) + h, None), leaf(3), leaf(20, 3))


def test_an_attribute_on_the_carry():
    def step(h, x):
        new = getattr(h, "gain", 0.5) * h + x
        new.gain = -0.5
        return new, new

    assert_falls_back(lambda: step, "`gain`")


def test_an_attribute_on_the_carry_of_a_step_that_sets_something_up():
    def make_step():
        memo = {}

        def step(h, x):
            new = getattr(h, "gain", 0.5) * h + x * memo.setdefault("scale", 2.0)
            new.gain = -0.5
            return new, new

        return step

    assert_falls_back(make_step, "`gain`")


def test_a_kept_result_that_the_next_step_changes_through_data():
    def make_step():
        state = SimpleNamespace(h=torch.zeros(3, dtype=torch.float64))

        def step(h, x):
            state.h.data.mul_(0.5)
            state.h = torch.tanh(state.h + x)
            return h + state.h, None

        return step

    assert_falls_back(make_step, "later steps overwrite")


def test_a_factor_that_every_step_changes_through_data():
    def make_step():
        rate = torch.ones(3, dtype=torch.float64)
        return cell(lambda h, _: (rate.data.mul_(0.99), rate * h)[1])()

    assert_falls_back(make_step, "later steps overwrite")


def test_running_statistics_that_are_read_and_then_updated():
    def make_step():
        mean, variance = torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64)

        def normalized(h, x):
            frozen = F.batch_norm(h[:, None], mean, variance)
            return (frozen + F.batch_norm(x[:, None], mean, variance, training=True))[:, 0]

        return cell(normalized)()

    assert_falls_back(make_step, "later steps overwrite")


def test_buffers_that_take_turns():
    def make_step():
        state = SimpleNamespace(front=torch.zeros(3), back=torch.ones(3))

        def swapped(h, x):
            state.front.add_(x.detach())
            state.front, state.back = state.back, state.front
            return h + state.back

        return cell(swapped)()

    assert_falls_back(make_step, "in place")


def test_two_tensors_made_from_one_array():
    def make_step():
        array = np.zeros(4)
        written, read = torch.from_numpy(array[1:]), torch.from_numpy(array[:3])
        return cell(lambda h, x: (written.add_(x.detach()), h + read)[1])()

    assert_falls_back(make_step, "another view")


def test_inputs_made_from_the_array_that_the_step_changes():
    results = []
    with pytest.warns(FallbackWarning, match="shares its memory with xs"):
        for run in (python_loop, scan):
            array = np.ones((100, 3))
            last = torch.from_numpy(array[-1])
            step = cell(lambda h, x, last=last: (last.add_(0.01), h)[1])()
            results.append(run(step, torch.zeros(3).double(), torch.from_numpy(array)))
    assert_same(*results)


class WritesThroughReshape(torch.nn.Module):
    def forward(self, state, x):
        doubled = state[1] * 2
        doubled.reshape(-1)[0] = 0
        return (x * 1, state[0] * 0.5), doubled


@pytest.mark.filterwarnings("ignore::blocksparse.FallbackWarning")
@pytest.mark.parametrize("as_layer", [False, True])
def test_a_write_to_what_reshape_gives_follows_the_strides(as_layer):
    step, plain, transposed = WritesThroughReshape(), leaf(200, 2, 3), leaf(200, 3, 2).mT
    layer = Scan(step)
    for length in (1, 2, 200):
        for xs in (plain, transposed):
            for init in ((plain[0], plain[1]), (transposed[0], plain[1]), (plain[0], transposed[1])):
                actual = layer(init, xs[:length]) if as_layer else scan(step, init, xs[:length])
                assert_same(actual, python_loop(step, init, xs[:length]))


class DoublesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: (torch.tanh(h.sin() + DoublesInPlace.apply(x)), None),
        lambda h, x: (torch.tanh(h.sin() + (DoublesInPlace.apply(x) + 1).view(3)), None),
        lambda h, x: (DoublesInPlace.apply(0.3 * torch.tanh(x.sin() + h)), None),
    ],
    ids=["by a sum", "by way of views", "by the next step"],
)
def test_a_backward_that_changes_a_gradient_that_is_shared(step):
    assert_falls_back(lambda: step, "another operation gets too")


def test_a_backward_may_change_a_gradient_of_its_own():
    assert_equals_loop(cell(lambda h, x: DoublesInPlace.apply(h + x))(), leaf(3), leaf(20, 3))


def test_a_tensor_that_the_loops_backward_finds_changed_gets_the_intended_gradient():
    count, weight = torch.zeros(3, dtype=torch.float64), leaf(3)
    total, _ = native(lambda h, _: (h + weight * count.add_(1), None), torch.zeros_like(count), steps=20)
    assert torch.autograd.grad(total.sum(), weight)[0].tolist() == [sum(range(1, 21))] * 3


@pytest.mark.parametrize(("backend", "checkpoint"), [("native", None), ("torch", 5)])
def test_a_view_sees_a_foreach_write_to_its_base(backend, checkpoint):
    weight = leaf(4)

    def step(h, x):
        base = weight * 1
        view = base[1]
        torch._foreach_mul_([base], 2.0)
        return h + view * x, None

    assert_equals_loop(step, leaf(), leaf(30), [weight], backend=backend, checkpoint=checkpoint)
