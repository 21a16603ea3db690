"""Every row of the operator table against torch: values and gradients, compiled and interpreted."""

import itertools
import math

import pytest
import torch

from blocksparse import scan
from blocksparse._native.runtime import instruction_sets
from blocksparse._runtime import instruction_set

from .compare import assert_equals_loop, assert_same, gradients, leaf, python_loop, tensors
from .operations import ELEMENTWISE, LAYERS, OTHERS, REDUCTIONS

ROWS = ELEMENTWISE | REDUCTIONS | OTHERS
SPECIAL = [0.0, 1.0, -1.0, 0.5, -2.0, 3.0, math.inf, -math.inf, math.nan, 30.0, -30.0]


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=instruction_sets(), autouse=True)
def _each_instruction_set(request):
    with instruction_set(request.param):
        yield


def in_a_loop(function):
    """A step whose operands depend on the carry, so that nothing is hoisted out of the loop."""

    def step(carry, x):
        return x[0], function(carry, x[1])

    return step


@pytest.mark.parametrize("name", ROWS)
def test_operator(name, dtype):
    xs = leaf(4, 5, 11, dtype=dtype), leaf(4, 5, 11, dtype=dtype)
    # Where a row casts, the narrowest dtype on the way sets the precision of the gradient.
    tolerance = {"floats": 1e-2, "mixed dtypes": 1e-6, "factories": 1e-6}.get(name)
    assert_equals_loop(in_a_loop(ROWS[name]), leaf(5, 11, dtype=dtype), xs, tolerance=tolerance)


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, dtype):
    make, call = LAYERS[name]
    layer = make().to(dtype)
    xs = leaf(20, 5, 11, dtype=dtype), leaf(20, 5, 11, dtype=dtype)
    assert_equals_loop(
        in_a_loop(lambda a, b: call(layer, a, b)), leaf(5, 11, dtype=dtype), xs, layer.parameters()
    )


@pytest.mark.parametrize("name", ELEMENTWISE | REDUCTIONS)
def test_nan_and_infinity_travel_as_in_torch(name, dtype):
    if name in ("elu", "selu", "celu", "hardswish") and torch.__version__ < "2.12":
        pytest.skip("torch's gradient at NaN is 1 or NaN there, by the element's place in the tensor")
    pairs = torch.tensor(list(itertools.product(SPECIAL, repeat=2)), dtype=dtype)
    if name in REDUCTIONS:
        pairs = torch.where(
            torch.rand(242, 2) < 0.1, pairs.repeat(2, 1)[torch.randperm(242)], torch.randn(242, 2)
        )
    xs = tuple(column.reshape(-1, 11, 11).repeat(2, 1, 1).requires_grad_() for column in pairs.T)

    def step(carry, x):
        return carry, ROWS[name](*x)

    actual, expected = (
        scan(step, torch.zeros(()), xs, backend="native"),
        python_loop(step, torch.zeros(()), xs),
    )
    for position, (mine, theirs) in enumerate(zip(tensors(actual), tensors(expected), strict=True)):
        torch.testing.assert_close(mine, theirs, equal_nan=True, rtol=1e-5, atol=1e-5)
        pair = (gradients(result, xs, [position], retain_graph=True) for result in (actual, expected))
        assert_same(*pair, tolerance=1e-2 if name == "floats" else None)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_16_bit_floats_are_rounded_as_in_the_loop(half):
    weight = torch.randn(11).to(half)

    def step(h, x):
        h = (0.9 * h + x * weight * torch.tensor(0.777) - 0.013) / 1.1
        return torch.where(h > 0.3, h, h.abs()), h.float() * 2

    xs = torch.randn(300, 5, 11).to(half)
    for mine, theirs in zip(
        *(run(step, xs[0], xs) for run in (lambda *args: scan(*args, backend="native"), python_loop)),
        strict=True,
    ):
        assert torch.equal(mine, theirs)
    cell = torch.nn.GRUCell(11, 11).to(half)
    assert_equals_loop(
        lambda h, x: (cell(x, h),) * 2, leaf(5, 11, dtype=half), leaf(9, 5, 11, dtype=half), cell.parameters()
    )
