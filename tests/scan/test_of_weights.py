"""Costly operators that see only weights. Their backward runs once, and not at every step."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg

from blocksparse import explain

from .compare import assert_equals_loop, gradients, leaf, native, python_loop

ONCE = "the backward of an operator on weights"

MATRICES = {
    "matrix_exp": lambda w: (w - w.T).matrix_exp(),
    "twice": lambda w: w.matrix_exp().sin().matrix_exp() / 9,
    "complex matrix_exp": lambda w: (1j * w).matrix_exp().imag,
    "householder_product": lambda w: linalg.householder_product(w.tril(-1), w[0].sigmoid()),
    "eigh": lambda w: (lambda values, vectors: vectors * values.tanh() @ vectors.T)(*linalg.eigh(w + w.T)),
    "one result of two": lambda w: w / linalg.svdvals(w)[0],
    "qr": lambda w: linalg.qr(w).Q,
    "fft": lambda w: torch.fft.fft(w, 300).real[:, :5],
    "topk": lambda w: w.topk(5).values,
    "a large convolution": lambda w: (
        F.conv1d(w.repeat(40, 300)[None], w.repeat(1, 40)[..., None])[0, :, :5] / 40
    ),
}


def through(matrix_of, w):
    return lambda h, x: ((h @ matrix_of(w) + x).tanh(),) * 2


@pytest.mark.parametrize("used", [None, [0]])
@pytest.mark.parametrize("options", [{}, {"reverse": True, "checkpoint": 4}])
@pytest.mark.parametrize("name", MATRICES)
def test_equals_the_loop(name, options, used):
    w = leaf(5, 5, scale=0.4)
    assert_equals_loop(through(MATRICES[name], w), leaf(3, 5), leaf(20, 3, 5), [w], used=used, **options)


@pytest.mark.parametrize("name", ["matrix_exp", "twice", "complex matrix_exp", "fft"])
def test_runs_after_the_loop(name):
    plan = str(explain(through(MATRICES[name], leaf(5, 5)), leaf(3, 5), leaf(20, 3, 5), backend="native"))
    assert (
        "left to torch"
        not in plan.split("backward (")[1].split("inside the loop")[1].split("after the loop")[0]
    )
    assert ONCE in plan


@pytest.mark.parametrize(
    "matrix_of",
    [
        lambda w, h, x: (w * x.mean()).matrix_exp(),
        lambda w, h, x: torch.fft.fft(w * x.mean().detach(), 300).real[:, :5],
        lambda w, h, x: torch.fft.fft(w + h[0], 300).real[:, :5],
    ],
)
def test_what_changes_from_step_to_step_stays_in_the_loop(matrix_of):
    w = leaf(5, 5, scale=0.2)
    arguments = lambda h, x: ((h @ matrix_of(w, h, x) + x).tanh(),) * 2, leaf(3, 5), leaf(20, 3, 5)
    assert ONCE not in str(explain(*arguments, backend="native"))
    assert_equals_loop(*arguments, [w])


class Clipped(torch.autograd.Function):
    """Its backward is not linear."""

    @staticmethod
    def forward(ctx, w):
        return w * 1

    @staticmethod
    def backward(ctx, gradient):
        return torch.special.i1(gradient.clamp(-1, 1))


def test_a_custom_backward_is_taken_at_every_step():
    w = leaf(5, 5, scale=0.4)
    assert_equals_loop(through(lambda w: Clipped.apply(w).matrix_exp(), w), leaf(3, 5), leaf(20, 3, 5), [w])


def test_a_large_sum_of_cotangents_costs_no_digits():
    w, xs = leaf(6, 6, dtype=torch.float32, scale=0.3), 1000 + torch.randn(500, 6, 6)

    def gradient(run, dtype):
        ys = run(lambda count, x: (count + 1, x * w.to(dtype).matrix_exp()), torch.zeros(()), xs.to(dtype))[1]
        return gradients(ys.sum(), [w])[0]

    exact = gradient(python_loop, torch.float64)
    assert (gradient(native, torch.float32) - exact).abs().max() < 1e-5 * exact.abs().max()
