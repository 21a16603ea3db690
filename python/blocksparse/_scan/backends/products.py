"""The engine's `Dot`, as a torch operation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def contract(left: Tensor, right: Tensor, summed: Sequence[int]) -> Tensor:
    """The product of two views of one shape, added up over the `summed` axes, which stay with size 1.

    The axes along which a view has stride 0 tell which matrix product that is.
    """
    shape, axes = left.shape, range(left.dim())
    of_right = [axis for axis in axes if right.stride(axis)]
    of_left = [axis for axis in axes if left.stride(axis) or axis not in of_right]
    largest = max(math.prod(shape[axis] for axis in own) for own in (of_left, of_right))
    # Unless both are broadcast the products are no more than the operands. CUDA has no matrix product of integers.
    if not summed or largest == left.numel() or not left.is_floating_point():
        return (left * right).sum(list(summed), keepdim=True) if summed else left * right

    def own_axes(view: Tensor, own: list[int]) -> tuple[Tensor, list[int]]:
        return view.as_strided([shape[axis] for axis in own], [view.stride(axis) for axis in own]), own

    kept = [axis for axis in axes if axis not in summed]
    result = torch.einsum(*own_axes(left, of_left), *own_axes(right, of_right), kept)
    return result.reshape([1 if axis in summed else shape[axis] for axis in axes])
