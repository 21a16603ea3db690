"""Solves, inverses, factorisations, determinants and exponentials of small matrices."""

from typing import Any

import torch

from ...errors import Declined
from ..assemble import insert, whole
from ..graph import Op
from ..table import Context, Group
from ..value import Value, broadcast_shape, iota, where
from .pointwise import exp, log, sign

entry = Group("Linear algebra", exact=True)

# Above this, LAPACK's blocked algorithms beat the engine's plain ones by more than the loop's overhead.
_LARGEST = 48
# Above this, torch is faster on a batch of float32 matrices, which the engine widens.
_LARGEST_EXPONENTIAL = 64


def _check(a: Value) -> None:
    if not 0 < a.shape[-1] <= _LARGEST or a.shape[-1] != a.shape[-2]:
        raise Declined(f"only square matrices of 1 to {_LARGEST} rows are factorised, not {a.shape[-2:]}")


def _lu(a: Value) -> tuple[Value, Value]:
    """The factors, and the pivots as floats."""
    _check(a)
    shape = (*a.shape[:-2], 2, *a.shape[-2:])
    place = whole(a, shape).movedim(-3, -1)
    packed = a.compute(Op.lu(), place.shape, [a.unsqueeze(-1).expand(place.shape)], shape, place.strides)
    return packed.select(-3, 0), packed.select(-3, 1).select(-2, 0)


def _lu_as_torch(context: Context, a: Value, position: int, **options: Any) -> tuple[Value, Value, bool]:
    """torch factorises the transpose where that saves it a copy, and its backward counts on that. Ask it which."""
    _check(a)
    example = context.examples[0]
    if a.shape[-1] == 1:
        return (*_lu(a), False)
    probe = torch.empty(example.shape, dtype=example.dtype)
    probe = probe if example.is_contiguous() else probe.mT
    probe.copy_(torch.eye(a.shape[-1]))[..., 0, 1] = 0.5
    factors = context.operator(probe, *context.examples[1:], **options)[position]
    is_transposed = bool(factors[..., 1, 0].any())
    return (*_lu(a.transposed if is_transposed else a), is_transposed)


def _first_failure(fails: Value) -> Value:
    """LAPACK's `info`: 0, or the first position along the last axis that fails, counted from 1."""
    count = fails.shape[-1]
    first = where(fails, iota(fails.graph, count, fails.kind) + 1, count + 1).fold("min", [-1], keepdim=False)
    return where(first > count, 0, first)


def _solve(op: Op, b: Value, a: Value, *pivots: Value) -> Value:
    shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    domain = (*shape[:-1], a.shape[-1], shape[-1])
    reads = [
        a.unsqueeze(-1),
        *(each.to(a.kind).unsqueeze(-1).unsqueeze(-1) for each in pivots),
        b.unsqueeze(-2),
    ]
    return a.compute(
        op, domain, [read.expand(domain) for read in reads], shape, whole(a, shape).unsqueeze(-2).strides
    )


@entry("linalg_lu_solve")
def lu_solve(
    context: Context, factors: Value, pivots: Value, b: Value, left: bool = True, adjoint: bool = False
) -> Value:
    _check(factors)
    x = _solve(Op.lu_solve(transposed=adjoint == left), b if left else b.transposed, factors, pivots)
    return x if left else x.transposed


def _checked(context: Context, info: Value, check_errors: bool) -> Value:
    if check_errors:
        check(context, info)
    return info


@entry("_linalg_check_errors")
def check(context: Context, info: Value, *_: Any, **options: Any) -> None:
    context.graph.failures.append(info.to(context.graph.truth_kind).as_node())


@entry("_linalg_solve_ex")
def solve(context: Context, a: Value, b: Value, left: bool = True, check_errors: bool = False) -> list[Value]:
    factors, pivots, is_transposed = _lu_as_torch(context, a, 1, left=left)
    is_vector = left and (b.ndim == 1 or b.shape == a.shape[:-1])
    x = lu_solve(context, factors, pivots, b.unsqueeze(-1) if is_vector else b, left, is_transposed)
    return [
        x.reshape(context.shape),
        factors,
        pivots,
        _checked(context, _first_failure(factors.diagonal().eq(0)), check_errors),
    ]


@entry("linalg_lu_factor_ex")
def lu_factor(context: Context, a: Value, pivot: bool = True, check_errors: bool = False) -> list[Value]:
    factors, pivots = _lu(a)
    return [factors, pivots, _checked(context, _first_failure(factors.diagonal().eq(0)), check_errors)]


def _identity(a: Value) -> Value:
    return insert(a.constant(0, a.shape[-2:]), Value.diagonal, a.constant(1))


@entry("linalg_inv_ex")
def inverse(context: Context, a: Value, check_errors: bool = False) -> list[Value]:
    factors, pivots, info = lu_factor(context, a, check_errors=check_errors)
    return [lu_solve(context, factors, pivots, _identity(a)), info]


def _swap_signs(pivots: Value) -> Value:
    return where(pivots.eq(iota(pivots.graph, pivots.shape[-1], pivots.kind) + 1), 1, -1)


@entry("_linalg_det")
def det(context: Context, a: Value) -> list[Value]:
    factors, pivots, _ = _lu_as_torch(context, a, 1)
    return [(factors.diagonal() * _swap_signs(pivots)).fold("prod", [-1], keepdim=False), factors, pivots]


@entry("_linalg_slogdet")
def slogdet(context: Context, a: Value) -> list[Value]:
    factors, pivots, _ = _lu_as_torch(context, a, 2)
    signs = (sign(factors.diagonal()) * _swap_signs(pivots)).fold("prod", [-1], keepdim=False)
    return [signs, log(abs(factors.diagonal())).fold("sum", [-1], keepdim=False), factors, pivots]


@entry("linalg_cholesky_ex")
def cholesky(context: Context, a: Value, upper: bool = False, check_errors: bool = False) -> list[Value]:
    _check(a)
    factor = a.compute(Op.cholesky(), a.shape, [a.transposed if upper else a], a.shape)
    info = _first_failure((factor.diagonal() > 0).eq(0))
    return [factor.transposed if upper else factor, _checked(context, info, check_errors)]


@entry("linalg_solve_triangular")
def solve_triangular(
    context: Context, a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    _check(a)
    if not left:
        return solve_triangular(
            context, a.transposed, b.transposed, not upper, True, unitriangular
        ).transposed
    op = Op.lower_solve(unit=unitriangular)
    # Read backwards, an upper triangle is a lower one.
    return _solve(op, b.flip(-2), a.flip(-1).flip(-2)).flip(-2) if upper else _solve(op, b, a)


@entry("cholesky_solve")
def cholesky_solve(context: Context, b: Value, factor: Value, upper: bool = False) -> Any:
    lower = factor.transposed if upper else factor
    return solve_triangular(context, lower.transposed, solve_triangular(context, lower, b, False), True)


@entry("cholesky_inverse")
def cholesky_inverse(context: Context, factor: Value, upper: bool = False) -> Any:
    check(context, factor.diagonal().eq(0))
    return cholesky_solve(context, _identity(factor), factor, upper)


@entry("linalg_matrix_exp")
def matrix_exp(context: Context, a: Value) -> Value:
    if a.shape[-1] > _LARGEST_EXPONENTIAL or context.dtype.itemsize < 4:
        raise Declined(
            f"only exponentials of up to {_LARGEST_EXPONENTIAL} rows, in 32 or 64 bits, are compiled"
        )
    if a.shape[-1] == 1:
        return exp(a)
    result = a.compute(Op.matrix_exp(), a.shape, [a], a.shape)
    context.graph.costly.add(result.node)
    return result
