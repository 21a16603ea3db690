"""Data that the first steps do not show, and so the check of a new program cannot see: ties, and wide ranges."""

import pytest
import torch
from torch.nn import functional as F

from blocksparse import FallbackWarning, scan

from .compare import assert_equals_loop, assert_leaves_the_same, assert_same, gradients, native, python_loop
from .zoo.model import Model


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


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("size", [2, 3, 9])
@pytest.mark.parametrize("backend", ["native", "parallel"])
def test_a_factor_that_failed_and_is_discarded_leaves_no_nan(backend, size, upper):
    eye = torch.eye(size, dtype=torch.float64)

    def factor(a):
        found, info = torch.linalg.cholesky_ex(a, upper=upper)
        return torch.where(info == 0, found, eye), info

    step, init, xs = after_tame_steps(factor, eye, 2 - eye)
    assert_equals_loop(step, init, xs.requires_grad_(), backend=backend)


@pytest.mark.parametrize(
    ("dtype", "fitting", "too_large"),
    [
        (torch.half, [65504.0, -torch.inf, torch.nan], 7e4),
        (torch.half, [-65504], -65505),
        (torch.int8, [-128, 127], 128),
        (torch.int32, [-2e9], 3e9),
    ],
)
@pytest.mark.parametrize(
    "fill",
    [
        lambda blank, value: blank.masked_fill(torch.arange(3) == 1, value),
        lambda blank, value: blank.index_fill(0, torch.tensor([1]), value),
    ],
)
def test_filling_with_a_tensor_that_does_not_fit_is_torchs_error(fill, dtype, fitting, too_large):
    def step(count, value):
        return count + 1, fill(torch.zeros(3, dtype=dtype), value)

    values = torch.tensor([0] * 200 + fitting + [too_large])
    assert_equals_loop(step, torch.zeros(()), values[:-1])
    with pytest.raises(RuntimeError, match="without overflow"):
        native(step, torch.zeros(()), values)


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_a_saturated_16_bit_glu_passes_nothing_to_its_gate(dtype, dim):
    tame = torch.zeros(2, 2, dtype=dtype)
    step, init, xs = after_tame_steps(lambda x: F.glu(x, dim), tame, tame + 9)
    found = [gradients(run(step, init, xs.requires_grad_()), [xs]) for run in (native, python_loop)]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_the_inverse_from_a_singular_factor_is_torchs_error():
    given = after_tame_steps(torch.cholesky_inverse, torch.eye(2), torch.tensor([[0.0, 0], [0, 1]]))
    with pytest.raises(torch.linalg.LinAlgError):
        native(*given)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4,), {"scale_factor": 1.1, "mode": "linear"}),
        ((4, 4), {"scale_factor": 2.2}),
        ((4, 4), {"scale_factor": 1.1, "mode": "bilinear"}),
        ((2,), {"size": 41, "mode": "nearest-exact"}),
        ((4, 4), {"scale_factor": 2, "mode": "bilinear"}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_interpolation_reads_where_torch_does(dtype, shape, options):
    wild = torch.randn(1, 1, *shape, dtype=dtype)
    step, init, xs = after_tame_steps(lambda x: F.interpolate(x, **options), torch.zeros_like(wild), wild)
    assert_equals_loop(step, init, xs.requires_grad_())


@pytest.mark.parametrize(
    "median",
    [
        lambda x: x.quantile(0.5),
        lambda x: x.nanquantile(0.5, 1),
        lambda x: torch.quantile(x=x, q=0.5, dim=1),
        torch.vmap(lambda row: row.quantile(0.5)),
        lambda x: torch.ops.aten.quantile(x, 0.5),
        lambda x: torch.ops.aten.nanquantile.scalar(self=x, q=0.5, dim=1),
    ],
)
def test_the_gradient_of_a_quantile_at_ties(median):
    tame = torch.arange(8.0).view(2, 4)
    step, init, xs = after_tame_steps(median, tame, (tame != 2).float())
    assert_equals_loop(step, init, xs[:-1].requires_grad_())
    xs = xs.repeat(30, 1, 1).requires_grad_()
    with pytest.warns(FallbackWarning):
        actual = scan(step, init, xs)
    assert_same(gradients(actual, [xs]), gradients(python_loop(step, init, xs), [xs]))


@pytest.mark.parametrize(
    ("make_norm", "counts", "cause"),
    [
        (lambda: torch.nn.BatchNorm1d(4), False, "quantile meets equal values"),
        (torch.nn.LazyBatchNorm1d, True, "changes `counter`"),
    ],
)
def test_steps_that_meet_ties_as_they_are_recorded_happen_once(make_norm, counts, cause):
    def make():
        norm, counter, xs = make_norm(), iter(range(60)), torch.randn(60, 2, 4)
        xs[:2] = torch.tensor([1.0, 1, 0, 1])

        def step(h, x):
            return h + x.quantile(0.5, 1)[:, None] + F.dropout(norm(x)), h * next(counter) if counts else h

        return Model(step, torch.zeros(2, 4), xs.requires_grad_(), (norm,))

    with pytest.warns(FallbackWarning, match=cause):
        assert_leaves_the_same(make, run=scan)


EXACT = {
    "fmod": lambda x: x.fmod(0.1),
    "truncating division": lambda x: x.div(0.3, rounding_mode="trunc"),
    "floor division": lambda x: (x.float() * 1e6) // 0.3,
    "logit near 1": lambda x: x.sign().logit(1e-6).isinf(),
    "the sign of a quotient of zero": lambda x: (x.float() * 0 // 3).signbit(),
    "ldexp": lambda x: torch.full(x.shape, 1e-20).ldexp((x * 100).long().clamp(max=180)),
}


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", EXACT)
def test_results_that_jump_are_torchs_bit_for_bit(name, dtype):
    wild = (2 * torch.randn(4000)).to(dtype)
    given = after_tame_steps(EXACT[name], torch.zeros_like(wild), wild)
    assert torch.equal(native(*given)[1], python_loop(*given)[1])


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("function", [F.softshrink, F.hardshrink, torch.logit])
def test_the_gradient_at_a_threshold_that_the_dtype_rounds(function, dtype):
    wild = torch.tensor([0.1, 0.9, -0.1, 0.5], dtype=dtype)
    step, init, xs = after_tame_steps(lambda x: function(x, 0.1), torch.full_like(wild, 0.5), wild)
    assert_equals_loop(step, init, xs.requires_grad_())
