"""Scans that run in parts, over sequences long enough to be cut and joined in the pool's memory."""

import pytest
import torch
from torch import nn

from blocksparse import scan
from blocksparse._scan.backends import pool
from blocksparse._scan.run import stretches

from .compare import (
    assert_equals_loop,
    assert_leaves_the_same,
    assert_same,
    gradients,
    leaf,
    native,
    python_loop,
)
from .zoo.model import Model

OPTIONS = [{}, {"reverse": True}, {"out_dim": 1}, {"reverse": True, "out_dim": -1}]


@pytest.fixture(autouse=True)
def _every_sequence_is_long(monkeypatch):
    monkeypatch.setattr(pool, "LEAST_BYTES", 64)


def gated(rate):
    return lambda h, x: ((rate * h + x).tanh(),) * 2


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("length", [1, 2, 20])
@pytest.mark.parametrize("options", OPTIONS)
def test_a_carry_that_starts_as_a_number(options, length, backend):
    rate = leaf(8)
    assert_equals_loop(gated(rate), 0.0, leaf(length, 3, 8), [rate], backend=backend, **options)


@pytest.mark.parametrize("reverse", [False, True])
def test_rows_that_end_early(reverse):
    rate, xs, lengths = leaf(8), leaf(20, 3, 8), [20, 0, 7]
    ys = native(gated(rate), 0.0, xs, lengths=torch.tensor(lengths), reverse=reverse)[1]
    expected = torch.zeros_like(xs)
    for row in 0, 2:
        expected[: lengths[row], row] = python_loop(
            gated(rate), 0.0, xs[: lengths[row], row], reverse=reverse
        )[1]
    assert_same(ys, expected)
    assert_same(gradients(ys, [xs, rate]), gradients(expected, [xs, rate]))


class LateState(nn.Module):
    trace = None

    def forward(self, h, x):
        self.trace = x if self.trace is None else 0.9 * self.trace + x
        return (0.5 * h + self.trace).tanh(), h


@pytest.mark.parametrize("options", OPTIONS)
def test_state_that_the_first_step_makes(options):
    def make():
        step = LateState()
        return Model(step, leaf(3, 8), leaf(20, 3, 8), (step,))

    assert_leaves_the_same(make, **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.cdouble])
@pytest.mark.parametrize("options", OPTIONS)
def test_noise_in_several_stretches(options, dtype, monkeypatch):
    monkeypatch.setattr(stretches, "_MOST_NOISE_BYTES", 1000)

    def make():
        xs = torch.randn(50, 3, 8, dtype=dtype, requires_grad=True)
        return Model(lambda h, x: (0.5 * h + x * torch.rand_like(h),) * 2, torch.zeros_like(xs[0]), xs)

    assert_leaves_the_same(make, **options)


def scanned(xs, rate, backend="auto"):
    return scan(gated(rate), 0.0, xs, backend=backend)[1]


def test_second_derivatives_and_batched_cotangents():
    inputs = leaf(5, 4), leaf(4)
    assert torch.autograd.gradcheck(lambda *each: scanned(*each, "native"), inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda *each: scanned(*each, "native"), inputs)


def test_forward_mode_and_transforms():
    xs, rate = leaf(5, 4), leaf(4)
    assert torch.autograd.gradcheck(scanned, (xs, rate), check_forward_ad=True)
    expected = torch.func.jacrev(lambda xs: python_loop(gated(rate), 0.0, xs)[1])(xs)
    assert_same(torch.func.jacrev(scanned)(xs, rate), expected)


def test_ys_may_be_changed_in_place():
    xs, rate = leaf(20, 3, 8), leaf(8)
    found = [gradients(run(gated(rate), 0.0, xs)[1].mul_(2), [xs, rate]) for run in (native, python_loop)]
    assert_same(*found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.cdouble])
@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"checkpoint": 7}])
def test_time_as_the_innermost_axis(options, dtype):
    xs, rate = (
        torch.randn(4, 300, 75, dtype=dtype, requires_grad=True),
        leaf(300, dtype=torch.float32, scale=0.2),
    )
    init = torch.zeros_like(xs[..., 0])
    assert_equals_loop(lambda h, x: (rate * h + x,) * 2, init, xs, [rate], dim=2, out_dim=2, **options)


def test_an_input_that_only_unused_outputs_read_gets_no_gradient():
    def step(h, x):
        h = x[0] if h is None else (h + x[0]).tanh()
        return h, h * x[1]

    used, unused, earlier = leaf(20, 8), torch.zeros(20, 8, requires_grad=True), leaf(20, 8)
    ys = native(gated(0.5), 0.0, (0 * earlier).sqrt())[1]
    for other in unused.sqrt(), ys:
        native(step, None, (used, other))[0].sum().backward()
    assert used.grad.any()
    assert (unused.grad, earlier.grad) == (None, None)


def test_an_input_that_only_the_first_step_reads():
    assert_equals_loop(lambda h, x: (x if h is None else h.sin(),) * 2, None, leaf(20, 8))
