"""Gathers and scatters. The engine checks every index as it runs."""

import math
from typing import Any

import torch

from ...errors import Declined
from ..assemble import along, put, take
from ..dtypes import common_dtype
from ..guards import require_fit
from ..table import Context, Group, as_value
from ..value import Value, broadcast_shape, where
from .structure import window_index, wrapped_index, zeros

entry = Group("Indexing")


def _at_least_1d(x: Value) -> Value:
    return x if x.ndim else x.unsqueeze(0)


@entry("gather")
def gather(context: Context, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return take(_at_least_1d(x), dim, _at_least_1d(index)).reshape(context.shape)


@entry("index_select")
def index_select(context: Context, x: Value, dim: int, index: Value) -> Value:
    x = _at_least_1d(x)
    return take(x, dim, along(index, x, dim)).reshape(context.shape)


@entry("select")
def select_by_tensor(context: Context, x: Value, dim: int, index: Value) -> Value:
    """With any other index it is a view, and needs no entry."""
    return take(x, dim, along(wrapped_index(index, x.shape[dim]), x, dim)).select(dim, 0)


@entry("narrow")
def narrow_by_tensor(context: Context, x: Value, dim: int, start: Value, length: int) -> Value:
    """Likewise."""
    return take(x, dim, along(window_index(start, length, x.shape[dim]), x, dim))


@entry("embedding")
def embedding(context: Context, table: Value, index: Value, *_: Any) -> Value:
    return take(table, 0, along(index, table, 0)).reshape(context.shape)


@entry("embedding_dense_backward")
def embedding_backward(
    context: Context, grad: Value, index: Value, rows: int, padding: int, scale_by_count: bool
) -> Value:
    if scale_by_count:
        raise Declined("scale_grad_by_freq is not supported")
    grad = grad.reshape([index.size, grad.shape[-1]])
    index = along(index, grad, 0)
    return put(
        zeros(context), 0, index, where(index.eq(padding), 0, grad) if padding >= 0 else grad, add=True
    )


def _scatter(
    context: Context, x: Value, dim: int, index: Value, source: Value | float, *, add: bool
) -> Value:
    index, source = _at_least_1d(index), context.typed(source)
    for axis in range(source.ndim):
        source = source.narrow(axis, 0, index.shape[axis])
    return put(_at_least_1d(x), dim, index, source, add=add).reshape(x.shape)


@entry("scatter")
def scatter(
    context: Context, x: Value, dim: int, index: Value, source: Value | float, reduce: str | None = None
) -> Value:
    if reduce not in (None, "add"):
        raise Declined(f"reduce={reduce!r} is not supported")
    return _scatter(context, x, dim, index, source, add=reduce == "add")


@entry("scatter_add")
def scatter_add(context: Context, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(context, x, dim, index, source, add=True)


@entry("scatter_reduce")
def scatter_reduce(
    context: Context, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    if reduce != "sum":
        raise Declined(f"reduce={reduce!r} is not supported")
    start = x if include_self else _scatter(context, x, dim, index, 0, add=False)
    return _scatter(context, start, dim, index, source, add=True)


@entry("put")
def put_flat(context: Context, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    flat, places = x.reshape([x.size]), wrapped_index(index, x.size).reshape([index.size])
    return put(flat, 0, places, source.reshape([index.size]), add=accumulate).reshape(x.shape)


@entry("index_add")
def index_add(
    context: Context, x: Value, dim: int, index: Value, source: Value, alpha: Value | float = 1
) -> Value:
    return _scatter(context, x, dim, along(index, _at_least_1d(x), dim), source * alpha, add=True)


@entry("index_copy")
def index_copy(context: Context, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(context, x, dim, along(index, _at_least_1d(x), dim), source, add=False)


@entry("index_fill")
def index_fill(context: Context, x: Value, dim: int, index: Value, value: Value | float) -> Value:
    require_fit(value, context.dtype)
    rows = _at_least_1d(x)
    return _scatter(
        context, x, dim, along(wrapped_index(index, rows.shape[dim]), rows, dim), value, add=False
    )


@entry("searchsorted")
def searchsorted(context: Context, edges: Value, keys: Value | float, **options: Any) -> Value:
    """torch's own bisection, so that ties, NaN and unsorted edges give what they give there."""
    if options.get("sorter") is not None:
        raise Declined("sorter is not supported")
    is_right = options.get("right") or options.get("side") == "right"
    dtype, count = common_dtype(edges, keys), edges.shape[-1]
    edges, keys = (as_value(context.graph, each, dtype) for each in (edges, keys))
    keys = keys.reshape([keys.size]) if edges.ndim == 1 else keys
    # Positions in the kind of the keys need no casts, where that can hold them.
    start = Value.literal(context.graph, keys.kind if count < 2**23 else "i64", 0, keys.shape)
    end = start + count
    for _ in range(count.bit_length()):
        total = start + end
        middle = total.map("shr", 1) if total.kind == "i64" else (total * 0.5).map("floor")
        edge = take(edges, -1, middle.map("min", count - 1))
        goes_left = keys < edge if is_right else keys <= edge
        start, end = where(goes_left, start, (middle + 1).map("min", end)), where(goes_left, middle, end)
    context.graph.costly.add(start.node)
    return start.reshape(context.shape)


@entry("bucketize")
def bucketize(context: Context, keys: Value | float, edges: Value, **options: Any) -> Value:
    return searchsorted(context, edges, keys, **options)


class _Indexed:
    """`x[indices]` as a look-up along one axis, into which all the indexed axes are merged."""

    def __init__(self, x: Value, indices: list[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise Declined("the shape that a boolean mask selects depends on its values")
        axes = list(given)
        # Indexed axes that are not adjacent move to the front.
        self.axis = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
        others = [axis for axis in range(x.ndim) if axis not in given]
        self.order = others[: self.axis] + axes + others[self.axis :]
        before, after = (
            [x.shape[axis] for axis in part] for part in (others[: self.axis], others[self.axis :])
        )
        self.table = x.permute(self.order).reshape(
            [*before, math.prod(x.shape[axis] for axis in axes), *after]
        )
        position = Value.literal(x.graph, "i64", 0)
        for axis, index in given.items():
            position = wrapped_index(index, x.shape[axis]) + (
                position if position.number == 0 else position * x.shape[axis]
            )
        self.shape = (*before, *broadcast_shape(*(index.shape for index in given.values())), *after)
        self.index = along(position, self.table, self.axis)


@entry("index", "_unsafe_index")
def index(context: Context, x: Value, indices: list[Value | None]) -> Value:
    indexed = _Indexed(x, indices)
    return take(indexed.table, indexed.axis, indexed.index).reshape(indexed.shape)


@entry("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(
    context: Context, x: Value, indices: list[Value | None], source: Value, add: bool = False, _: bool = False
) -> Value:
    source, mask = context.typed(source), indices[-1]
    if (
        mask is not None
        and mask.dtype == torch.bool
        and source.size == 1
        and all(each is None for each in indices[:-1])
    ):
        for _axis in range(x.ndim - mask.ndim - len(indices) + 1):
            mask = mask.unsqueeze(-1)
        return where(mask, x + source.reshape([]) if add else source.reshape([]), x)
    indexed = _Indexed(x, indices)
    source = source.reshape(source.shape[-len(indexed.shape) :] if indexed.shape else ()).expand(
        indexed.shape
    )
    result = put(indexed.table, indexed.axis, indexed.index, source.reshape(indexed.index.shape), add=add)
    return result.reshape(x.permute(indexed.order).shape).permute(
        [indexed.order.index(axis) for axis in range(x.ndim)]
    )
