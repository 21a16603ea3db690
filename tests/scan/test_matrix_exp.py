"""`matrix_exp` in the engine, against the loop and against arbitrary precision."""

import math

import mpmath
import pytest
import torch

from blocksparse import explain

from .compare import assert_equals_loop, assert_same, leaf, native, python_loop


def exponential(count, a):
    return count + 1, a.matrix_exp()


def evolve(state, a):
    state = (a * state.abs().mean().cos()).matrix_exp() @ state / 2
    return state, state


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize(("batch", "rows"), [((), 1), ((), 2), ((5,), 3), ((2, 3), 7), ((), 16), ((0,), 3)])
def test_equals_the_loop(batch, rows, dtype):
    state = torch.randn(*batch, rows, 2, dtype=dtype, requires_grad=True)
    xs = (torch.randn(5, *batch, rows, rows, dtype=dtype) / rows).requires_grad_()
    assert_equals_loop(evolve, state, xs)
    assert not explain(evolve, state, xs, backend="native").left_to_torch


@pytest.mark.parametrize(("rows", "is_left"), [(32, False), (33, True), (65, True)])
def test_torch_takes_over_past_the_limit(rows, is_left):
    arguments = evolve, leaf(rows, 2), leaf(4, rows, rows, scale=0.1)
    assert_equals_loop(*arguments)
    assert bool(explain(*arguments, backend="native").left_to_torch) == is_left


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-7), (torch.float64, 3e-14)], ids=str)
def test_is_accurate_at_every_norm(dtype, tolerance):
    general = torch.randn(30, 5, 5, dtype=torch.float64)
    xs = torch.cat([general, general - general.mT, general.triu()])
    norms = torch.cat([torch.logspace(-9, -1, 10), torch.linspace(0.2, 20, 20)]).repeat(
        3
    ) / torch.linalg.matrix_norm(xs, 1)
    xs = (xs * norms[:, None, None]).to(dtype)
    with mpmath.workdps(30):
        exact = torch.tensor(
            [mpmath.expm(mpmath.matrix(a)).tolist() for a in xs.tolist()], dtype=torch.float64
        )
    errors = (native(exponential, torch.zeros(()), xs)[1] - exact).abs().amax((1, 2))
    assert (errors / exact.abs().amax((1, 2))).max() < tolerance


def test_a_result_that_has_decayed_keeps_its_digits():
    rates = torch.tensor([[-1.0, 1.0], [0.0, -1.0]], dtype=torch.float64)
    times = torch.arange(1.0, 600.0, dtype=torch.float64)
    ys = native(exponential, torch.zeros(()), times[:, None, None] * rates)[1]
    torch.testing.assert_close(ys[:, 0, 1], times * (-times).exp(), rtol=1e-11, atol=0)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, -1e300, 0.0])
def test_extreme_elements_give_what_torch_gives(value, rows):
    xs = torch.eye(rows, dtype=torch.float64).repeat(6, 2, 1, 1)
    xs[4, 0, -1, -1] = value
    arguments = exponential, torch.zeros(()), xs
    assert_same(native(*arguments), python_loop(*arguments))
