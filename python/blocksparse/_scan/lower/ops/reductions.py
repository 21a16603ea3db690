"""Reductions, running folds, and the normalisations built from them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...errors import Declined
from ..assemble import put
from ..dtypes import convert
from ..table import Context, Group
from ..value import Value, iota, running, where
from .pointwise import exp, log, power, sign, sqrt

entry = Group("Reductions")
# Their results are elements of their input, and the backward finds those again by comparing.
selecting = Group("Reductions", exact=True)

Dims = int | Sequence[int] | None
# Sorting compares every pair, which the vector lanes make the faster way up to here.
_LONGEST_SORT = 256
# Past this, torch keeps ties in order only if it is asked to.
_LONGEST_ALWAYS_STABLE = 16


def _axes(x: Value, dim: Dims) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


def _count(x: Value, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes) if x.ndim else 1


def _mean(x: Value, axes: Sequence[int]) -> Value:
    return x.fold("sum", axes) / _count(x, axes)


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the sum of their squares.

    A first mean is off by a rounding of its own size, which may be far larger than the deviations. The mean of
    the deviations from it corrects that, in the same pass as their squares.
    """
    rough = _mean(x, axes)
    deviation = x - rough
    error = _mean(deviation, axes)
    squares = (deviation * deviation).fold("sum", axes) - error * error * _count(x, axes)
    return where(error.eq(error), rough + error, rough), deviation - error, squares.map("max", 0)


def _folding(name: str, fold: str, group: Group) -> None:
    @group(name, may_decline=False)
    def lower(
        context: Context, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None
    ) -> Value:
        return context.typed(x).fold(fold, _axes(x, dim), keepdim)


_folding("sum", "sum", entry)
_folding("prod", "prod", entry)
_folding("amax", "max", selecting)
_folding("amin", "min", selecting)


def _logical(name: str, fold: str) -> None:
    @selecting(name, f"_is_{name}_true")
    def lower(context: Context, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        if x.size == 0:
            return context.typed(fold == "min")
        return convert(x, torch.bool).fold(fold, [] if dim == [] else _axes(x, dim), keepdim)


_logical("any", "max")
_logical("all", "min")


@entry("mean")
def mean(context: Context, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _mean(context.typed(x), _axes(x, dim)).reshape(context.shape)


@entry("var_mean", literal_floats=True)
def var_mean(
    context: Context, x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> list[Value]:
    axes = _axes(x, dim)
    mean, _, squares = moments(x, axes)
    freedom = max(_count(x, axes) - (1 if correction is None else correction), 0)
    return [each.reshape(context.shape) for each in (squares / freedom, mean)]


@entry("var", literal_floats=True)
def var(context: Context, *args: Any, **kwargs: Any) -> Any:
    return var_mean(context, *args, **kwargs)[0]


@entry("std", literal_floats=True)
def std(context: Context, *args: Any, **kwargs: Any) -> Value:
    return sqrt(var(context, *args, **kwargs))


@entry("std_mean", literal_floats=True)
def std_mean(context: Context, *args: Any, **kwargs: Any) -> list[Value]:
    return [std(context, *args, **kwargs), var_mean(context, *args, **kwargs)[1]]


def _positions(x: Value, dim: int) -> Value:
    """0, 1, 2, ... along `dim`, in the kind of `x` where that can hold them."""
    position = iota(x.graph, x.shape[dim], x.kind if x.shape[dim] < 2**24 else "i64")
    return position.expand(x.movedim(dim, -1).shape).movedim(-1, dim)


def _extremum(name: str) -> None:
    @selecting(name)
    def with_index(context: Context, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return x.fold(name, range(x.ndim), keepdim=False)
        x = x if x.ndim else x.unsqueeze(0)
        best = x.fold(name, [dim])
        # The first NaN wins, or else the first of the best.
        index = where(x.eq(best) + x.ne(x), _positions(x, dim), x.shape[dim]).fold("min", [dim])
        return best.reshape(context.shape), index.reshape(context.shape)

    @selecting(f"arg{name}")
    def index_alone(context: Context, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        return with_index(context, *((x.reshape([x.size]), 0) if dim is None else (x, dim)))[1]

    @selecting(f"cum{name}")
    def so_far(context: Context, x: Value, dim: int) -> list[Value]:
        x = x if x.ndim else x.unsqueeze(0)
        best = running(x, name, dim)
        # Here the last wins, of the NaNs or else of the best.
        index = running(where(x.eq(best) + x.ne(x), _positions(x, dim), 0), "max", dim)
        return [best.reshape(context.shape), index.reshape(context.shape)]


_extremum("max")
_extremum("min")


@selecting("aminmax")
def aminmax(context: Context, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    return [x.fold(name, _axes(x, dim), keepdim) for name in ("min", "max")]


@selecting("sort")
def sort(context: Context, x: Value, *args: Any, **kwargs: Any) -> tuple[Value, Value]:
    options = dict(zip(("dim", "descending"), args, strict=False)) | kwargs
    dim = options.get("dim", -1)
    longest = _LONGEST_SORT if options.get("stable") else _LONGEST_ALWAYS_STABLE
    if x.ndim == 0 or x.shape[dim] > longest:
        raise Declined(f"only axes of 1 to {longest} elements are sorted")
    last = x.movedim(dim, -1)
    own, other, position = last.unsqueeze(-2), last.unsqueeze(-1), _positions(last, -1)
    small, large = (own, other) if options.get("descending") else (other, own)
    # NaN is larger than everything, and equal elements keep their order.
    is_tie = own.eq(other) + own.ne(own) * other.ne(other)
    precedes = where(
        is_tie, position.unsqueeze(-1) < position.unsqueeze(-2), (small < large) + large.ne(large)
    )
    rank = precedes.fold("sum", [-2], keepdim=False)
    values, indices = (
        put(each.constant(0, each.shape), -1, rank, each, add=False) for each in (last, position)
    )
    return values.movedim(-1, dim), indices.movedim(-1, dim)


def _running(name: str, fold: str) -> None:
    @entry(name)
    def lower(context: Context, x: Value, dim: int, dtype: Any = None) -> Value:
        return running(context.typed(x), fold, dim)


_running("cumsum", "sum")
_running("cumprod", "prod")


@entry("logsumexp")
def logsumexp(context: Context, x: Value, dim: Dims, keepdim: bool = False) -> Value:
    x, axes = context.typed(x), _axes(x, dim)
    largest = x.fold("max", axes)
    shift = where(abs(largest).eq(math.inf), 0, largest)
    return (log(exp(x - shift).fold("sum", axes)) + shift).reshape(context.shape)


@entry("linalg_vector_norm", literal_floats=True)
def vector_norm(
    context: Context, x: Value, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    x, axes = context.typed(x), _axes(x, dim)
    if math.isinf(order):
        return abs(x).fold("max" if order > 0 else "min", axes, keepdim)
    if order == 0:
        return x.ne(0).fold("sum", axes, keepdim)
    return power(power(x if order == 2 else abs(x), order).fold("sum", axes, keepdim), 1 / order)


def _differences(a: Value, b: Value, order: float) -> Value:
    if order not in (1, 2):
        raise Declined("only p=1 and p=2 are supported")
    return a.unsqueeze(-2) - b.unsqueeze(-3)


@entry("_cdist_forward", literal_floats=True)
def distances(context: Context, a: Value, b: Value, order: float, mode: int | None) -> Value:
    return vector_norm(context, _differences(a, b, order), order, -1)


@entry("_cdist_backward", literal_floats=True)
def distances_backward(
    context: Context, grad: Value, a: Value, b: Value, order: float, found: Value
) -> Value:
    differences, grad, found = _differences(a, b, order), grad.unsqueeze(-1), found.unsqueeze(-1)
    terms = grad * sign(differences) if order == 1 else where(found.eq(0), 0, grad * differences / found)
    return terms.fold("sum", [-2], keepdim=False)


@entry("trace")
def trace(context: Context, x: Value) -> Value:
    return context.typed(x).diagonal().fold("sum", [0], keepdim=False)


@entry("_softmax")
def softmax(context: Context, x: Value, dim: int, half_to_float: bool = False) -> Value:
    weights = exp(x - x.fold("max", [dim]))
    return weights * (1 / weights.fold("sum", [dim]))


@entry("_safe_softmax")
def safe_softmax(context: Context, x: Value, dim: int, dtype: Any = None) -> Value:
    x = context.typed(x)
    return where(x.fold("max", [dim]).eq(-math.inf), 0, softmax(context, x, dim))


@entry("_log_softmax")
def log_softmax(context: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    shifted = x - x.fold("max", [dim])
    return shifted - log(exp(shifted).fold("sum", [dim]))


@entry("_softmax_backward_data")
def softmax_backward(context: Context, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    return y * (grad - (grad * y).fold("sum", [dim]))


@entry("_log_softmax_backward_data")
def log_softmax_backward(context: Context, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    return grad - exp(y) * grad.fold("sum", [dim])


@entry("_weight_norm_interface_backward")
def weight_norm_backward(
    context: Context, grad: Value, v: Value, g: Value, norm: Value, dim: int
) -> list[Value]:
    along = (grad * v).fold("sum", [axis for axis in range(v.ndim) if axis != dim]) / norm
    return [g / norm * (grad - v * (along / norm)), along]


@entry("native_layer_norm")
def layer_norm(
    context: Context, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: Value
) -> list[Value]:
    axes = range(-len(shape), 0)
    mean, deviation, squares = moments(x, axes)
    scale = 1 / sqrt(squares / _count(x, axes) + eps)
    y = deviation * scale * (1 if weight is None else weight)
    return [y if bias is None else y + bias, mean, scale]


@entry("native_group_norm")
def group_norm(
    context: Context, x: Value, weight: Value | None, bias: Value | None, *sizes: Any
) -> list[Value]:
    rows, channels, positions, groups, eps = sizes
    grouped = x.reshape([rows, groups, channels // groups, positions])
    mean, deviation, squares = moments(grouped, [2, 3])
    scale = 1 / sqrt(squares / _count(grouped, [2, 3]) + eps)
    y = deviation * scale * (1 if weight is None else weight.reshape([*grouped.shape[1:3], 1]))
    y = y if bias is None else y + bias.reshape([*grouped.shape[1:3], 1])
    return [y.reshape(x.shape), mean.reshape([rows, groups]), scale.reshape([rows, groups])]


@entry("native_layer_norm_backward")
def layer_norm_backward(
    context: Context,
    grad: Value,
    x: Value,
    shape: list[int],
    mean: Value,
    scale: Value,
    weight: Value | None,
    *_: Any,
) -> list[Value]:
    axes, rows = range(-len(shape), 0), range(x.ndim - len(shape))
    normal, weighted = (x - mean) * scale, grad * (1 if weight is None else weight)
    grad_x = scale * (weighted - _mean(weighted, axes) - normal * _mean(weighted * normal, axes))
    return [grad_x, (grad * normal).fold("sum", rows, keepdim=False), grad.fold("sum", rows, keepdim=False)]
