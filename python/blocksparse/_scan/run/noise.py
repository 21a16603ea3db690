"""Draws the noise of a stretch of steps, and leaves each generator as the loop would."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from ..capture.trace import Constants, decode
from ..lower.draws import Draw
from ..torch_private import Operator
from ..trees import Leaves

# From here on, the call costs little beside the numbers.
_MOST_IN_BULK = 4096
# torch draws normal numbers in another way from 16 on, so fewer steps than this do not show how many more would go.
_TRIED_STEPS = 17

# A shape and its strides.
Layout = tuple[tuple[int, ...], tuple[int, ...]]


def bytes_per_step(draws: Sequence[Draw]) -> int:
    return sum(draw.type.span * draw.type.dtype.itemsize for draw in draws)


@lru_cache(maxsize=256)
def _is_same_in_bulk(
    operator: Operator, args: tuple[Any, ...], dtype: torch.dtype, layouts: tuple[Layout, ...]
) -> bool:
    """Whether one large draw gives the numbers of many small ones, and leaves the generator in the same state."""
    found, total = [], sum(math.prod(shape) for shape, _ in layouts) * _TRIED_STEPS
    for parts in (layouts * _TRIED_STEPS, [((total,), (1,))]):
        generator = torch.Generator("cpu")
        # The strides count: a transposed tensor gets its normal numbers in yet another way.
        pieces = [torch.empty_strided(*layout, dtype=dtype, device="cpu") for layout in parts]
        drawn = [operator(each, *args, generator=generator) for each in pieces]
        found += [torch.cat([each.as_strided([each.numel()], [1]) for each in drawn]), generator.get_state()]
    return torch.equal(found[0], found[2]) and torch.equal(found[1], found[3])


def draw_noise(
    draws: Sequence[Draw], constants: Constants, steps: int, reverse: bool, device: torch.device
) -> Leaves:
    """For each draw, its numbers for every step, with time on axis 0."""
    resolve = constants.resolver(lambda _: None)
    calls = [
        (each.operator, tuple(decode(each.args, resolve)), each.type.dtype, each.stream) for each in draws
    ]
    sizes = tuple(math.prod(draw.type.shape) for draw in draws)
    fills = [
        partial(private.direct_call(operator), generator=decode(stream, resolve))
        for operator, _, _, stream in calls
    ]
    if (
        device.type == "cpu"
        and steps >= _TRIED_STEPS
        and sum(sizes) <= _MOST_IN_BULK
        and len(set(calls)) == 1
        and all(draw.type.span == size for draw, size in zip(draws, sizes, strict=True))
        and _is_same_in_bulk(*calls[0][:3], tuple((draw.type.shape, draw.type.strides) for draw in draws))
    ):
        whole = fills[0](torch.empty(steps, sum(sizes), dtype=calls[0][2], device=device), *calls[0][1])
        noise = [
            part.as_strided((steps, *draw.type.shape), (sum(sizes), *draw.type.strides))
            for part, draw in zip(whole.split(sizes, 1), draws, strict=True)
        ]
    else:
        noise = [_empty(draw, steps, device) for draw in draws]
        for step in zip(*(each.unbind(0) for each in noise), strict=True):
            for fill, tensor, call in zip(fills, step, calls, strict=False):
                fill(tensor, *call[1])
    return [each.flip(0) for each in noise] if reverse else noise


def _empty(draw: Draw, steps: int, device: torch.device) -> Tensor:
    """With the recorded strides, since torch fills a tensor in the order of its memory."""
    like = draw.type
    return torch.empty_strided(
        (steps, *like.shape), (like.span, *like.strides), dtype=like.dtype, device=device
    )
