"""Cuts sequences along time and joins them, for a scan that runs in parts.

The backward of indexing fills a whole sequence with zeros, and `torch.cat` writes to fresh pages. Either takes several
times as long as a light step, so long sequences are split, and joined in the pool's memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import torch_private as private
from .backends import pool


def _suit_pool(parts: Sequence[Tensor]) -> bool:
    if not private.is_eager() or private.why_watched() is not None:
        return False
    return (
        all(private.is_plain(each) and each.is_cpu and each.dtype is parts[0].dtype for each in parts)
        and sum(each.nbytes for each in parts) >= pool.LEAST_BYTES
    )


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: int, *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.axis, ctx.sizes = axis, [each.shape[axis] for each in parts]
        shape = list(parts[0].shape)
        shape[axis] = sum(ctx.sizes)
        return torch.cat(parts, axis, out=pool.empty(tuple(shape), parts[0].dtype))

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        parts = (
            [None] * len(ctx.sizes) if cotangent is None else cotangent.split_with_sizes(ctx.sizes, ctx.axis)
        )
        return None, *parts


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sequence: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.sizes = sizes
        return sequence.split_with_sizes(sizes)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, None]:
        """No gradient is not one of zeros, which an infinite derivative would turn into NaN."""
        if (like := next((each for each in cotangents if each is not None), None)) is None:
            return None, None
        parts = [
            like.new_zeros(()).expand(size, *like.shape[1:]) if each is None else each
            for each, size in zip(cotangents, ctx.sizes, strict=True)
        ]
        return concatenated(parts, 0), None


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    return _Join.apply(axis, *parts) if _suit_pool(parts) else torch.cat(list(parts), axis)  # type: ignore[no-any-return]


def _has_large_gradient(sequence: Tensor) -> bool:
    return sequence.requires_grad and torch.is_grad_enabled() and _suit_pool([sequence])


def parted(sequence: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return (
        _Split.apply(sequence, sizes) if _has_large_gradient(sequence) else sequence.split_with_sizes(sizes)
    )  # type: ignore[no-any-return]


def peeled(sequence: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    """The slice of the step that runs first, and the sequence of the others."""
    if not _has_large_gradient(sequence):
        return (sequence[-1], sequence[:-1]) if reverse else (sequence[0], sequence[1:])
    order = -1 if reverse else 1
    first, others = _Split.apply(sequence, [1, len(sequence) - 1][::order])[::order]
    return first[0], others
