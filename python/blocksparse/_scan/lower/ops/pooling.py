"""Pooling over the last two axes, as folds of a view whose windows overlap. One-axis pooling arrives as these."""

import math
from collections.abc import Sequence
from typing import Any

from ...errors import Declined
from ..assemble import put
from ..table import Context, Group
from ..value import Value, iota, where
from .structure import pad_with
from .windows import Windows

entry = Group("Pooling")
selecting = Group("Pooling", exact=True)


def _windows(
    source: Sequence[int],
    result: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
) -> Windows:
    return Windows(source, result, [kernel[0], kernel[-1]], stride or kernel, padding, dilation)


def _divisor(windows: Windows, like: Value, counts_padding: bool, override: int | None) -> Value:
    if override:
        return like.constant(override)
    stated = [width if counts_padding else 0 for width in reversed(windows.padding) for _ in range(2)]
    beyond = [all_of_it - part for all_of_it, part in zip(windows.pad, stated, strict=True)]
    counted = pad_with(like.constant(1, windows.extents), stated, like.constant(1))
    return windows.over_padded(pad_with(counted, beyond, like.constant(0))).fold(
        "sum", windows.kernel_axes, keepdim=False
    )


@selecting("max_pool2d_with_indices")
def max_pool(context: Context, x: Value, *options: Sequence[int]) -> list[Value]:
    windows, count = _windows(x.shape, context.shape, *options[:4]), math.prod(x.shape[-2:])
    if x.kind == "i64" or count >= 2**24:
        raise Declined("only planes of fewer than 2²⁴ floats are pooled")
    if any(gap > extent for gap, extent in zip(windows.dilation, windows.extents, strict=True)):
        raise Declined("a window may hold nothing but padding")
    values = windows.over(x, -math.inf)
    places = windows.over(iota(x.graph, count, x.kind).reshape(windows.extents), count)
    best = values.fold("max", windows.kernel_axes)
    # The last NaN wins, or else the first of the best.
    first_best = where(values.eq(best), places, count).fold("min", windows.kernel_axes)
    last_nan = where(values.ne(values), places, 0).fold("max", windows.kernel_axes)
    return [each.reshape(context.shape) for each in (best, where(best.ne(best), last_nan, first_best))]


@entry("max_pool2d_with_indices_backward")
def max_pool_backward(context: Context, grad: Value, x: Value, *options: Any) -> Value:
    def planes(value: Value) -> Value:
        return value.reshape([*value.shape[:-2], math.prod(value.shape[-2:])])

    return put(planes(grad.constant(0, x.shape)), -1, planes(options[-1]), planes(grad), add=True).reshape(
        x.shape
    )


@entry("avg_pool2d")
def average_pool(
    context: Context,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    if x.kind == "i64":
        raise Declined("only floats are pooled")
    windows = _windows(x.shape, context.shape, kernel, stride, padding)
    return windows.over(x, 0).fold("sum", windows.kernel_axes, keepdim=False) / _divisor(
        windows, x, counts_padding, divisor
    )


@entry("avg_pool2d_backward")
def average_pool_backward(context: Context, grad: Value, x: Value, *options: Any) -> Value:
    windows = _windows(x.shape, grad.shape, *options[:3])
    shares = (grad / _divisor(windows, grad, *options[4:])).unsqueeze(-3).unsqueeze(-3)
    return windows.spread(x, lambda regions: regions, shares, grad.constant(1, (*windows.kernel, 1, 1)))
