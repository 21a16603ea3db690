"""Long sums and running folds in float32 are about as accurate as torch's own."""

import pytest
import torch
from torch.nn import functional as F

from blocksparse import scan

EPSILON = torch.finfo(torch.float32).eps


def in_a_step(function, x):
    return scan(
        lambda carry, x: (carry, function(x)), torch.zeros(()), x.expand(4, *x.shape), backend="native"
    )[1][-1]


def data(name, shape):
    torch.manual_seed(0)
    return torch.full(shape, 0.1) if name == "tenths" else torch.rand(shape)


CASES = {
    "cumsum": ((400_000,), lambda x: x.cumsum(0)),
    "mean": ((1_000_003,), lambda x: x.mean()),
    "sum of rows": ((3, 70_001), lambda x: x.sum(1)),
    "sum of columns": ((30_011, 19), lambda x: x.sum(0)),
    "sum of a middle length": ((700, 19), lambda x: x.sum(0)),
    "sum over axes apart": ((300, 5, 301), lambda x: x.sum((0, 2))),
    "sum of a strided view": ((900, 900), lambda x: x[::2, 1::3].sum()),
    "sum of a product": ((500_000,), lambda x: (x * x.flip(0)).sum()),
    "dot": ((500_000,), lambda x: x @ x),
    "matrix times vector": ((3, 200_000), lambda x: x @ x[0]),
    "norm": ((500_000,), lambda x: x.norm()),
    "softmax": ((200_000,), lambda x: x.softmax(0)),
    "var": ((300_000,), lambda x: (x + 1).var() + 1),
}


@pytest.mark.parametrize("values", ["tenths", "uniform"])
@pytest.mark.parametrize("name", CASES)
def test_the_error_is_within_four_times_torchs(name, values):
    shape, function = CASES[name]
    x = data(values, shape)
    exact = function(x.double())
    ours, theirs = (((each - exact) / exact).abs().max() for each in (in_a_step(function, x), function(x)))
    assert ours <= 4 * max(theirs, EPSILON)


def test_a_running_product_passes_through_what_float32_cannot_hold():
    x = torch.tensor([1e-30, 1e-30, 1e30, 1e30])
    torch.testing.assert_close(in_a_step(lambda x: x.cumprod(0), x), torch.tensor([1e-30, 0, 1e-30, 1]))


@pytest.mark.parametrize(
    "normalise",
    [lambda x: F.layer_norm(x, (768,)), lambda x: F.group_norm(x, 2), lambda x: x.var(1), lambda x: x.std(1)],
)
def test_a_large_mean_does_not_show_in_the_deviations(normalise):
    x = torch.full((2, 768), 12345.6)
    assert not in_a_step(normalise, x).any()
    x += data("uniform", x.shape)
    torch.testing.assert_close(in_a_step(normalise, x).double(), normalise(x.double()), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("steps", "width"), [(300_000, 3), (3_000, 4_000), (4, 500_000)])
def test_a_gradient_is_summed_accurately_over_steps_and_rows(steps, width):
    gain, xs = torch.tensor(0.5, requires_grad=True), torch.full((1, width), 0.1).expand(steps, width)
    _, ys = scan(lambda h, x: (h, (gain * x).relu()), torch.zeros(()), xs, backend="native")
    (found,) = torch.autograd.grad(ys, gain, torch.ones(()).expand(ys.shape))
    assert found.item() == pytest.approx(steps * width * xs[0, 0].item(), rel=64 * EPSILON)
