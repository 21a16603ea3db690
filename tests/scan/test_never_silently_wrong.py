"""The ways in which recording a step and replaying it can differ from running it."""

import pytest
import torch
from torch.nn import functional as F

from blocksparse import UnsupportedError, explain, scan
from blocksparse._scan import prepare
from blocksparse._scan.compiled import CompiledStep

from .compare import assert_equals_loop, assert_same, gradients, leaf, native, python_loop


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_later_call_sees_what_changed(backend, length):
    layer, rate, shift = torch.nn.Linear(3, 3).double(), 0.5, leaf(3)

    def step(h, x):
        return (rate * layer(h) + x + shift,) * 2

    for rate in (0.5, -0.25, 1):  # noqa: B007 (the step reads it)
        shift = leaf(3)
        assert_equals_loop(step, leaf(3), leaf(length, 3), [shift, *layer.parameters()], backend=backend)
        with torch.no_grad():
            layer.weight.mul_(0.5)


def threshold_with(slope):
    class Threshold(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            return grad * slope(*ctx.saved_tensors)

    return Threshold.apply


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_functions_that_differ_only_in_backward(backend, length):
    for slope in (torch.sigmoid, torch.cos, lambda x: 0.5, lambda x: 0.25, torch.sigmoid):
        spike = threshold_with(slope)
        assert_equals_loop(
            lambda h, x, spike=spike: (0.5 * h + spike(h + x),) * 2, leaf(3), leaf(length, 3), backend=backend
        )


def test_the_derivative_is_local_and_fires_hooks_once():
    w, seen = torch.tensor(1.0, requires_grad=True), []
    u = 3 * w
    u.register_hook(seen.append)
    carry, _ = scan(lambda c, _: (c + w + u, None), torch.zeros(()), steps=10, backend="native")
    assert seen == []
    assert torch.autograd.grad(carry, w)[0] == 40
    assert seen == [10]


@pytest.mark.parametrize("checkpoint", [None, 4])
def test_a_missing_cotangent_is_not_zero(checkpoint):
    xs = torch.tensor([1.0] * 19 + [0.0], dtype=torch.float64, requires_grad=True)
    # The unused output, and then the unused last carry, are square roots of 0.
    assert_equals_loop(lambda c, x: (c + x, (x * 0).sqrt()), leaf(), xs, used=[0], checkpoint=checkpoint)
    _, ys = assert_equals_loop(
        lambda c, x: ((c * x).sqrt(), c * 2), leaf().exp(), xs, used=[1], checkpoint=checkpoint
    )
    assert torch.autograd.grad(ys.sum(), xs)[0].isfinite().all()


def test_a_gradient_that_takes_several_steps_to_reach_a_carry():
    w, zero = leaf(3), torch.zeros(3, dtype=torch.float64)
    assert_equals_loop(
        lambda c, x: ((c[0] * w + x, c[0].sin(), c[1].sin(), c[2] * 2), c[3]),
        (zero,) * 4,
        leaf(20, 3).detach(),
        [w],
    )
    assert_equals_loop(lambda c, x: (x, c * x), leaf(3), leaf(20, 3).detach())


def test_matmul_may_pick_other_operators_once_the_carry_needs_a_gradient():
    matrices = leaf(3, 5, 4).mT
    assert_equals_loop(
        lambda h, x: (torch.tanh(matrices @ h).mean(0).repeat(2)[:5] + x,) * 2,
        leaf(5).detach(),
        leaf(20, 5),
        [matrices],
    )


def test_tensors_are_told_apart_by_identity():
    w, xs = leaf(3), leaf(20, 3)
    frozen = w.detach()
    assert_equals_loop(
        lambda c, x: ((c[0] * w + frozen * x, c[1] * 0.5 + c[0].sin() * w), w), (w, w), xs, [w]
    )
    assert_equals_loop(lambda c, x: (c * 0.5 + x[0] * x[1] + xs[0],) * 2, xs[0], (xs, xs), [xs])


def test_a_fresh_constant_is_fresh_at_every_step():
    def step(h, x):
        t = torch.tensor([0.5, 0, 0], dtype=torch.float64)
        t += x
        return h * 0.5 + t, t

    assert_equals_loop(step, leaf(3), leaf(20, 3))


def test_no_grad_inside_the_step():
    def step(h, x):
        with torch.no_grad():
            gate = (h * x).sigmoid()
        return h * gate + x, gate

    assert not assert_equals_loop(step, leaf(3), leaf(20, 3))[1].requires_grad


def test_inference_mode_runs_natively():
    cell, norm = torch.nn.GRUCell(3, 4), torch.nn.LayerNorm(4)

    def step(h, x):
        h = norm(cell(x, h)) * torch.tensor(0.5)
        return h, F.one_hot(h.argmax(-1), 4) + h.softmax(-1).reshape(2, 4).to(torch.float32)

    with torch.inference_mode():
        assert_equals_loop(step, torch.zeros(2, 4), torch.randn(20, 2, 3))


def test_inference_mode_records_the_operators_that_the_loop_runs():
    def step(h, x):
        return h + F.dropout(x, 0.3), h

    found = []
    with torch.inference_mode():
        init, xs = torch.zeros(2, 4), torch.randn(20, 2, 4)
        for run in python_loop, lambda *arguments: scan(*arguments, backend="native"):
            torch.manual_seed(1)
            found.append(run(step, init, xs)[1])
        assert not explain(step, init, xs).left_to_torch
    assert torch.equal(*found)


@pytest.mark.parametrize("spike", [torch.tanh, threshold_with(torch.sigmoid)])
def test_second_derivatives_with_inputs_that_depend_on_each_other(spike):
    w = leaf(3)
    found = []
    for run in (python_loop, lambda *args: scan(*args, backend="native")):
        u = 3 * w
        _, ys = run(
            lambda h, x, u=u: (0.5 * spike(h * w + x) * u,) * 2, w * 2, torch.linspace(0, 1, 10)[:, None] * w
        )
        (first,) = torch.autograd.grad(ys.square().sum(), w, create_graph=True)
        found.append([first, *torch.autograd.grad(first.square().sum(), w)])
    assert_same(*found)


def test_a_second_derivative_uses_the_step_as_it_was():
    rate, xs = 0.5, leaf(10, 3)
    results = [run(lambda h, x: (torch.tanh(rate * h + x),) * 2, xs[0], xs) for run in (python_loop, native)]
    spike = threshold_with(torch.sigmoid)
    custom = native(lambda h, x: (spike(rate * h + x),) * 2, xs[0], xs)
    rate = 0.9
    assert_same(*(gradients(gradients(result, [xs], create_graph=True), [xs]) for result in results))
    with pytest.raises(UnsupportedError, match="different Python numbers"):
        gradients(custom, [xs], create_graph=True)


def test_new_lengths_lambdas_and_floats_share_a_compiled_step():
    prepare.cache.clear()
    for length, rate in [(20, 0.5), (333, 0.25), (4000, 0.1)]:
        weight = leaf(3)
        assert_equals_loop(
            lambda h, x, r=rate, w=weight: (r * h * w.tanh() + x,) * 2, leaf(3), leaf(length, 3), [weight]
        )
    # One with a backward, and one without.
    assert sum(isinstance(each, CompiledStep) for each in prepare.cache.items.values()) == 2


def test_the_cache_is_bounded():
    for size in range(1, prepare.MOST_CACHED // 2 + 10):
        scan(lambda h, x: (h + x, None), torch.zeros(size), torch.ones(8), backend="native")
    assert len(prepare.cache.items) == prepare.MOST_CACHED


class Decay(torch.nn.Module):
    def __init__(self, amp):
        super().__init__()
        self.amp, self.weight = amp, torch.tensor([[1.003]])

    def forward(self, h, _):
        with torch.autocast("cpu", enabled=self.amp):
            return (h @ self.weight).float(), None


def test_autocast_inside_the_step_is_seen_at_each_call():
    with torch.no_grad():
        for amp, expected in [(True, 1.0), (True, 1.0), (False, 4.4717), (False, 4.4717), (True, 1.0)]:
            assert native(Decay(amp), torch.ones(1, 1), steps=500)[0].item() == pytest.approx(
                expected, abs=1e-3
            )


def test_the_default_dtype_is_seen_at_each_call():
    def step(total, x):
        return total + x / 3, None

    try:
        for dtype in (torch.float32, torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            assert_equals_loop(step, leaf(), torch.arange(30), tolerance=1e-12)
    finally:
        torch.set_default_dtype(torch.float32)
