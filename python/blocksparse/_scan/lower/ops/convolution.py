"""Convolutions, as products with a view whose windows overlap. A transposed one is the gradient of a plain one."""

import math
from collections.abc import Sequence
from typing import Any

from ...errors import Declined
from ..table import Context, Group
from ..value import Value, dot
from .windows import Windows

entry = Group("Products")


class _Layout:
    """Brings each operand to the axes `[batch, group, output channel, input channel, *kernel, *positions]`."""

    def __init__(self, x: Value, weight: Value, result: Sequence[int], options: Sequence[Any]) -> None:
        """Of the convolution of `x` that has the shape `result`."""
        stride, padding, dilation, _, _, self._groups = options[:6]
        if not (x.size and weight.size and math.prod(result)) or x.ndim != weight.ndim:
            raise Declined("an operand is empty, or has no batch axis")
        self.windows = Windows(x.shape, result, weight.shape[2:], stride, padding, dilation)

    def _grouped(self, x: Value, axis: int) -> Value:
        return x.reshape([*x.shape[:axis], self._groups, x.shape[axis] // self._groups, *x.shape[axis + 1 :]])

    def inputs(self, windows: Value) -> Value:
        return self._grouped(windows, 1).unsqueeze(2)

    def weights(self, weight: Value) -> Value:
        x, rank = self._grouped(weight, 0).unsqueeze(0), self.windows.rank
        return x.strided(x.shape + (1,) * rank, x.strides + (0,) * rank)

    def outputs(self, y: Value) -> Value:
        x = self._grouped(y, 1)
        for _ in range(self.windows.rank + 1):
            x = x.unsqueeze(3)
        return x


def _convolved(x: Value, weight: Value, result: Sequence[int], options: Sequence[Any]) -> Value:
    layout = _Layout(x, weight, result, options)
    inputs = layout.inputs(layout.windows.over(x, 0))
    return dot(inputs, layout.weights(weight), range(3, 2 + x.ndim)).reshape(result)


def _input_gradient(grad: Value, weight: Value, shape: Sequence[int], options: Sequence[Any]) -> Value:
    x = grad.constant(0, shape)
    layout = _Layout(x, weight, grad.shape, options)
    return layout.windows.spread(x, layout.inputs, layout.outputs(grad), layout.weights(weight))


def _weight_gradient(grad: Value, x: Value, weight: Value, options: Sequence[Any]) -> Value:
    layout = _Layout(x, weight, grad.shape, options)
    inputs = layout.inputs(layout.windows.over(x, 0))
    return dot(inputs, layout.outputs(grad), [0, *range(-layout.windows.rank, 0)]).reshape(weight.shape)


@entry("convolution")
def convolution(context: Context, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    y = (_input_gradient if options[3] else _convolved)(x, weight, context.shape, options)
    return y if bias is None else y + bias.reshape([bias.size] + [1] * (x.ndim - 2))


@entry("convolution_backward")
def convolution_backward(
    context: Context, grad: Value, x: Value, weight: Value, _: Any, *options: Any
) -> list[Value]:
    is_transposed = options[3]
    small, large = (x, grad) if is_transposed else (grad, x)
    return [
        (_convolved if is_transposed else _input_gradient)(grad, weight, x.shape, options),
        _weight_gradient(small, large, weight, options),
        grad.fold("sum", [0, *range(2, x.ndim)], keepdim=False),
    ]
