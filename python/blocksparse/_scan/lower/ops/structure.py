"""Making, copying, joining and rearranging tensors. Views need no entries."""

from functools import partial
from typing import Any

from ...errors import Declined
from ..assemble import along, concatenate, insert, put
from ..dtypes import narrowed
from ..table import Context, Group
from ..value import Value, iota, where

entry = Group("Making and rearranging", exact=True)


@entry("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@entry("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
def zeros(context: Context, *_: Any, **options: Any) -> Value:
    return Value.literal(context.graph, context.typed(0).kind, 0, context.shape)


@entry("ones", "ones_like", "new_ones")
def ones(context: Context, *_: Any, **options: Any) -> Value:
    return context.typed(1)


@entry("scalar_tensor", "full", "full_like", "new_full", "fill")
def full(context: Context, *args: Any, **options: Any) -> Value:
    return context.typed(args[-1])


@entry("arange", literal_floats=True)
def arange(context: Context, *bounds: float, **options: Any) -> Value:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    kind = "f64" if context.dtype.is_floating_point else "i64"
    return context.typed(iota(context.graph, context.shape[0], kind) * step + start)


@entry("eye")
def eye(context: Context, *_: int, **options: Any) -> Value:
    return insert(zeros(context), Value.diagonal, context.typed(1))


@entry("clone", "_to_copy", "lift_fresh_copy", "alias_copy")
def copy_of(context: Context, x: Value, **options: Any) -> Value:
    return context.typed(x)


@entry("copy")
def copy_into(context: Context, _: Value, source: Value | float, non_blocking: bool = False) -> Value:
    return context.typed(source)


@entry("cat")
def cat(context: Context, pieces: list[Value], dim: int = 0) -> Value:
    return concatenate([context.typed(piece) for piece in pieces if piece.size], dim)


@entry("stack")
def stack(context: Context, pieces: list[Value], dim: int = 0) -> Value:
    return concatenate([context.typed(piece).unsqueeze(dim) for piece in pieces], dim)


@entry("flip")
def flip(context: Context, x: Value, dims: list[int]) -> Value:
    for dim in dims if x.ndim else ():
        x = x.flip(dim)
    return x


@entry("roll")
def roll(context: Context, x: Value, shifts: list[int], dims: list[int] | None = None) -> Value:
    if not dims:
        return roll(context, x.reshape([x.size]), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        kept = -shift % x.shape[dim]
        x = (
            concatenate([x.narrow(dim, kept, x.shape[dim] - kept), x.narrow(dim, 0, kept)], dim)
            if kept
            else x
        )
    return x


@entry("repeat")
def repeat(context: Context, x: Value, repeats: list[int]) -> Value:
    x = x.expand((1,) * (len(repeats) - x.ndim) + x.shape)
    shape = [extent for pair in zip(repeats, x.shape, strict=True) for extent in pair]
    return x.strided(shape, [each for stride in x.strides for each in (0, stride)]).reshape(context.shape)


def _pads(pad: list[int]) -> list[tuple[int, int, int]]:
    """Each padded axis, counted from the end, with its two widths."""
    return [(-1 - index, pad[2 * index], pad[2 * index + 1]) for index in range(len(pad) // 2)]


def pad_with(x: Value, pad: list[int], fill: Value) -> Value:
    for dim, before, after in _pads(pad):
        x = x.narrow(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        ends = [fill.expand(x.narrow(dim, 0, max(width, 0)).shape) for width in (before, after)]
        x = concatenate([ends[0], x, ends[1]], dim) if before > 0 or after > 0 else x
    return x


@entry("constant_pad_nd")
def constant_pad(context: Context, x: Value, pad: list[int], value: Value | float = 0) -> Value:
    return pad_with(x, pad, context.typed(value))


def _edge_padding(name: str, reflects: bool) -> None:
    def sources(x: Value, dim: int, length: int, before: int, after: int) -> Value:
        position = iota(x.graph, length + before + after) - before
        position = (
            length - 1 - abs(length - 1 - abs(position))
            if reflects
            else position.map("max", 0).map("min", length - 1)
        )
        return position.strided((*position.shape, *[1] * (-dim - 1)), (*position.strides, *[0] * (-dim - 1)))

    @entry(f"{name}_pad1d", f"{name}_pad2d", f"{name}_pad3d")
    def forward(context: Context, x: Value, pad: list[int]) -> Value:
        if min(pad) < 0:
            raise Declined("the padding is negative")
        for dim, before, after in _pads(pad):
            last = x.shape[dim] - 1
            if reflects:
                ends = x.narrow(dim, before, before, -1), x.narrow(dim, last - 1, after, -1)
            else:
                ends = x.narrow(dim, 0, before, 0), x.narrow(dim, last, after, 0)
            x = concatenate([ends[0], x, ends[1]], dim)
        return x

    @entry(f"{name}_pad1d_backward", f"{name}_pad2d_backward", f"{name}_pad3d_backward")
    def backward(context: Context, grad: Value, x: Value, pad: list[int]) -> Value:
        if min(pad) < 0:
            raise Declined("the padding is negative")
        for dim, before, after in _pads(pad):
            index = sources(grad, dim, x.shape[dim], before, after).expand(grad.shape)
            grad = put(grad.constant(0, grad.narrow(dim, 0, x.shape[dim]).shape), dim, index, grad, add=True)
        return narrowed(grad, context.dtype)


_edge_padding("reflection", reflects=True)
_edge_padding("replication", reflects=False)


def triangle(x: Value, diagonal: int, *, lower: bool) -> Value:
    above = iota(x.graph, x.shape[-1]) - iota(x.graph, x.shape[-2]).unsqueeze(1)
    return where(above <= diagonal if lower else above >= diagonal, x, 0)


@entry("tril")
def tril(context: Context, x: Value, diagonal: int = 0) -> Value:
    return triangle(x, diagonal, lower=True)


@entry("triu")
def triu(context: Context, x: Value, diagonal: int = 0) -> Value:
    return triangle(x, diagonal, lower=False)


@entry("diag_embed")
def diag_embed(context: Context, x: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    return insert(zeros(context), lambda whole: whole.diagonal(offset, dim1, dim2), x)


@entry("diagonal_backward")
def diagonal_backward(
    context: Context, grad: Value, _: list[int], offset: int, dim1: int, dim2: int
) -> Value:
    return diag_embed(context, grad, offset, dim1, dim2)


@entry("diagonal_copy")
def diagonal_copy(context: Context, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return x.diagonal(offset, dim1, dim2)


@entry("slice_scatter")
def slice_scatter(
    context: Context,
    x: Value,
    piece: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    first = slice(start, end).indices(x.shape[dim])[0]
    return insert(x, lambda whole: whole.narrow(dim, first, piece.shape[dim], step), piece)


@entry("slice_backward")
def slice_backward(
    context: Context, grad: Value, _: list[int], dim: int, start: Value | int, end: int, step: int
) -> Value:
    if isinstance(start, Value):
        places = window_index(start, grad.shape[dim], context.shape[dim])
        return put(zeros(context), dim, along(places, grad, dim), grad, add=True)
    return (
        grad
        if grad.shape == context.shape
        else slice_scatter(context, zeros(context), grad, dim, start, end, step)
    )


@entry("diagonal_scatter")
def diagonal_scatter(
    context: Context, x: Value, piece: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    return insert(x, lambda whole: whole.diagonal(offset, dim1, dim2), piece)


@entry("select_scatter")
def select_scatter(context: Context, x: Value, piece: Value, dim: int, index: Value | int) -> Value:
    if isinstance(index, int):
        return insert(x, lambda whole: whole.select(dim, index), piece)
    piece = piece.unsqueeze(dim)
    return put(x, dim, wrapped_index(index, x.shape[dim]).expand(piece.shape), piece, add=True)


@entry("select_backward")
def select_backward(context: Context, grad: Value, _: list[int], dim: int, index: Value | int) -> Value:
    return select_scatter(context, zeros(context), grad, dim, index)


@entry("unfold_backward")
def unfold_backward(context: Context, grad: Value, _: list[int], dim: int, size: int, step: int) -> Value:
    if not context.shape:
        raise Declined("the tensor has no axes")
    dim %= len(context.shape)
    total, windows = zeros(context), grad.shape[dim]
    for at in range(size):
        region = partial(Value.narrow, axis=dim, start=at, length=windows, step=step)
        total += insert(zeros(context), region, grad.select(-1, at))
    return narrowed(total, context.dtype)


def _from_start(index: Value, length: int) -> Value:
    index = index.to("i64")
    return where(index < 0, index + length, index)


def window_index(start: Value, count: int, length: int) -> Value:
    """So many indices from `start`, which may count from the end. The look-up that takes them checks them."""
    return _from_start(start, length) + iota(start.graph, count, "i64")


def wrapped_index(index: Value, length: int) -> Value:
    """An index that may count from the end, checked."""
    return _from_start(index, length).map("index", length)
