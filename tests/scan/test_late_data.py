"""Data that the first steps do not show, and so the check of a new program cannot see: ties, and wide ranges."""

import pytest
import torch

from .compare import assert_equals_loop, assert_same, native, python_loop


def after_tame_steps(function, tame, wild):
    return lambda h, x: (h, function(x.clone())), torch.zeros(()), torch.stack([tame] * 8 + [wild])


@pytest.mark.parametrize(
    ("narrow", "method", "pair"),
    [
        (torch.half, "mul_", [0.001, 1e5]),
        (torch.half, "div_", [1000, 1e5]),
        (torch.bfloat16, "sub_", [256, 256.9]),
        (torch.float32, "sub_", [1e8, 1e8 + 1]),
        (torch.float32, "copysign_", [1, -1e-60]),
        (torch.float32, "lt_", [1, 1 + 1e-12]),
        (torch.complex64, "sub_", [1e8, 1e8 + 1]),
        (torch.uint8, "clamp_max_", [200, 300]),
        (torch.uint8, "floor_divide_", [200, 258]),
        (torch.int32, "remainder_", [7, 2**32 + 2]),
    ],
)
@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_an_operator_in_place_computes_in_the_wider_dtype(narrow, method, pair, shape):
    wide = torch.float64 if narrow.is_floating_point or narrow.is_complex else torch.int64
    wild = torch.stack([torch.full(shape, each, dtype=wide) for each in pair])
    given = after_tame_steps(lambda x: getattr(x[0].to(narrow), method)(x[1]), torch.ones_like(wild), wild)
    assert torch.equal(native(*given)[1], python_loop(*given)[1])


@pytest.mark.parametrize("size", [16, 17, 100])
@pytest.mark.parametrize("options", [{}, {"stable": True}, {"descending": True}])
def test_a_sort_has_torchs_order_of_ties(size, options):
    tame = torch.arange(size, dtype=torch.float64)
    step, init, xs = after_tame_steps(lambda x: tuple(x.sort(**options)), tame, tame % 3)
    assert_equals_loop(step, init, xs.requires_grad_())


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_functions_far_from_zero(dtype):
    wild = torch.tensor([-1000, -50 + 1j, 1000, 50 - 1j, -3 + 2j, 3 + 2j, 0], dtype=dtype)
    step, init, xs = after_tame_steps(torch.sigmoid, torch.ones_like(wild), wild)
    assert_equals_loop(step, init, xs.requires_grad_())
    given = after_tame_steps(torch.exp, torch.ones_like(wild), wild)
    assert_same(native(*given), python_loop(*given))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_the_gradient_of_a_half_precision_complex_number():
    xs = torch.ones(4, dtype=torch.chalf, requires_grad=True)
    total = native(lambda h, x: (h + x, None), torch.zeros((), dtype=torch.chalf), xs)[0]
    assert torch.autograd.grad(total, xs, torch.ones_like(total))[0].cfloat().tolist() == [1] * 4
