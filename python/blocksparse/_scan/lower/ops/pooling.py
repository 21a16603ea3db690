"""Pooling over the last two axes, as folds of a view whose windows overlap. One-axis pooling arrives as these."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...errors import Declined
from ..assemble import ADD_PRODUCT, overlay, put, whole, write
from ..table import Context, Group
from ..value import Value, iota, where
from .structure import pad_with

entry = Group("Pooling")
selecting = Group("Pooling", exact=True)

_KERNEL_AXES = (-4, -3)


class _Windows:
    def __init__(
        self,
        source: Sequence[int],
        result: Sequence[int],
        kernel: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
    ) -> None:
        self.plane, self.positions = source[-2:], result[-2:]
        self.kernel, self.stride, self.padding, self.dilation = (
            [each[0], each[-1]] for each in (kernel, stride or kernel, padding, dilation)
        )
        # In the form of `pad_with`. The last window may end past the stated padding, or short of it.
        self.pad: list[int] = []
        for axis in (1, 0):
            reach = (
                (self.positions[axis] - 1) * self.stride[axis]
                + (self.kernel[axis] - 1) * self.dilation[axis]
                + 1
            )
            self.pad += [self.padding[axis], reach - self.padding[axis] - self.plane[axis]]

    def over_padded(self, x: Value) -> Value:
        """With the axes `[..., *kernel, *positions]`."""
        spacings = zip(x.strides[-2:] * 2, self.dilation + self.stride, strict=True)
        return x.strided(
            [*x.shape[:-2], *self.kernel, *self.positions], [*x.strides[:-2], *(a * b for a, b in spacings)]
        )

    def over(self, x: Value, fill: float) -> Value:
        return self.over_padded(pad_with(x, self.pad, x.constant(fill)))

    def divisor(self, like: Value, counts_padding: bool, override: int | None) -> Value:
        if override:
            return like.constant(override)
        counted = like.constant(1, self.plane)
        if counts_padding:
            stated = [width for width in reversed(self.padding) for _ in range(2)]
            beyond = [all_of_it - part for all_of_it, part in zip(self.pad, stated, strict=True)]
            windows = self.over_padded(
                pad_with(pad_with(counted, stated, like.constant(1)), beyond, like.constant(0))
            )
        else:
            windows = self.over(counted, 0)
        return windows.fold("sum", _KERNEL_AXES, keepdim=False)


@selecting("max_pool2d_with_indices")
def max_pool(context: Context, x: Value, *options: Sequence[int]) -> list[Value]:
    windows, count = _Windows(x.shape, context.shape, *options[:4]), math.prod(x.shape[-2:])
    if x.kind == "i64" or count >= 2**24:
        raise Declined("only planes of fewer than 2²⁴ floats are pooled")
    if any(gap > extent for gap, extent in zip(windows.dilation, windows.plane, strict=True)):
        raise Declined("a window may hold nothing but padding")
    values = windows.over(x, -math.inf)
    places = windows.over(iota(x.graph, count, x.kind).reshape(windows.plane), count)
    best = values.fold("max", _KERNEL_AXES)
    # The last NaN wins, or else the first of the best.
    first_best = where(values.eq(best), places, count).fold("min", _KERNEL_AXES)
    last_nan = where(values.ne(values), places, 0).fold("max", _KERNEL_AXES)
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
    windows = _Windows(x.shape, context.shape, kernel, stride, padding)
    return windows.over(x, 0).fold("sum", _KERNEL_AXES, keepdim=False) / windows.divisor(
        x, counts_padding, divisor
    )


@entry("avg_pool2d_backward")
def average_pool_backward(context: Context, grad: Value, x: Value, *options: Any) -> Value:
    windows = _Windows(x.shape, grad.shape, *options[:3])
    shares = grad / windows.divisor(grad, *options[4:])
    padded = pad_with(x, windows.pad, x.constant(0))
    regions = windows.over_padded(whole(padded, padded.shape))
    # One write for each place in the kernel, since the windows of one write must not overlap.
    writes = [
        write(ADD_PRODUCT, regions.select(-4, row).select(-3, column), shares, grad.constant(1))
        for row, column in itertools.product(*map(range, windows.kernel))
    ]
    return pad_with(
        overlay(x.constant(0, padded.shape), writes), [-width for width in windows.pad], x.constant(0)
    )
