"""Convolutions, as products with a view whose windows overlap."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import Declined
from ..assemble import ADD_PRODUCT, overlay, whole, write
from ..table import Context, Group
from ..value import Value, dot
from .structure import pad_with

entry = Group("Products")


class _Layout(NamedTuple):
    """Brings each operand to the axes `[batch, group, output channel, input channel, *kernel, *positions]`."""

    kernel: Sequence[int]
    positions: Sequence[int]
    stride: list[int]
    dilation: list[int]
    groups: int

    def _grouped(self, x: Value, axis: int) -> Value:
        return x.reshape([*x.shape[:axis], self.groups, x.shape[axis] // self.groups, *x.shape[axis + 1 :]])

    def windows(self, padded: Value) -> Value:
        x = self._grouped(padded, 1).unsqueeze(2)
        spacings = zip(x.strides[4:] * 2, self.dilation + self.stride, strict=True)
        return x.strided(
            [*x.shape[:4], *self.kernel, *self.positions], [*x.strides[:4], *(a * b for a, b in spacings)]
        )

    def weights(self, weight: Value) -> Value:
        x, rank = self._grouped(weight, 0).unsqueeze(0), len(self.kernel)
        return x.strided(x.shape + (1,) * rank, x.strides + (0,) * rank)

    def outputs(self, y: Value) -> Value:
        x = self._grouped(y, 1)
        for _ in range(len(self.kernel) + 1):
            x = x.unsqueeze(3)
        return x


def _prepare(
    x: Value, weight: Value, positions: Sequence[int], options: Sequence[Any]
) -> tuple[_Layout, Value, list[int]]:
    """The layout, the padded input, and the padding in the form of `pad_with`."""
    stride, padding, dilation = (each * (len(positions) // len(each)) for each in options[:3])
    if options[3]:
        raise Declined("transposed convolutions are not supported")
    pad = [width for width in reversed(padding) for _ in range(2)]
    return (
        _Layout(weight.shape[2:], positions, stride, dilation, options[5]),
        pad_with(x, pad, x.constant(0)),
        pad,
    )


@entry("convolution")
def convolution(context: Context, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    layout, padded, _ = _prepare(x, weight, context.shape[2:], options)
    y = dot(layout.windows(padded), layout.weights(weight), range(3, 2 + x.ndim)).reshape(context.shape)
    return y if bias is None else y + bias.reshape([bias.size] + [1] * (x.ndim - 2))


@entry("convolution_backward")
def convolution_backward(
    context: Context, grad: Value, x: Value, weight: Value, _: Any, *options: Any
) -> list[Value]:
    layout, padded, pad = _prepare(x, weight, grad.shape[2:], options)
    rank, outputs = x.ndim - 2, layout.outputs(grad)
    # One write for each place in the kernel, since the windows of one write must not overlap.
    writes = []
    for place in itertools.product(*map(range, layout.kernel)):
        region, taps = layout.windows(whole(padded, padded.shape)), layout.weights(weight)
        for axis, index in enumerate(place, 4):
            region, taps = region.narrow(axis, index, 1), taps.narrow(axis, index, 1)
        writes.append(write(ADD_PRODUCT, region, outputs, taps))
    grad_x = pad_with(overlay(x.constant(0, padded.shape), writes), [-width for width in pad], x.constant(0))
    grad_weight = dot(layout.windows(padded), outputs, [0, *range(-rank, 0)]).reshape(weight.shape)
    return [grad_x, grad_weight, grad.fold("sum", [0, *range(2, x.ndim)], keepdim=False)]
