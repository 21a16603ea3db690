"""Draws the noise of a stretch of steps, and leaves each generator as the loop would."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from ..backends import pool
from ..capture.trace import Constants, decode
from ..lower.draws import Draw
from ..torch_private import Operator
from ..trees import Leaves
from . import twister

# From here on, the call costs little beside the numbers.
_MOST_IN_BULK = 4096
# torch draws normal numbers in another way from 16 on, so fewer steps than this do not show how many more would go.
_TRIED_STEPS = 17
_NUMBERS_FOR_A_THREAD = 1 << 15
# A call holds the GIL for as long as torch takes to make so many numbers, and the other threads wait for that.
_NUMBERS_BESIDE_A_CALL = 1000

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


def _stacked(draw: Draw, memory: Tensor) -> Tensor:
    """Rows of memory with the recorded strides, since torch fills a tensor in the order of its memory."""
    return memory.as_strided((len(memory), *draw.type.shape), (memory.stride(0), *draw.type.strides))


class _Noise:
    """The draws of one step with their arguments, to be made for so many steps."""

    def __init__(self, draws: Sequence[Draw], constants: Constants, steps: int, device: torch.device) -> None:
        resolve = constants.resolver(lambda _: None)
        self.draws, self.steps, self.device = draws, steps, device
        self.args = [tuple(decode(each.args, resolve)) for each in draws]
        self.generators = [decode(each.stream, resolve) for each in draws]
        self.sizes = [each.type.numel() for each in draws]
        # The only generator, if every draw fills a stretch of the CPU's memory from it.
        self.only: torch.Generator | None = None
        is_dense = self.sizes == [each.type.span for each in draws]
        if device.type == "cpu" and is_dense and len({each.stream for each in draws}) == 1:
            self.only = self.generators[0] or torch.default_generator

    def _memory(self, size: int, dtype: torch.dtype) -> Tensor:
        if self.device.type == "cpu":
            return pool.empty((self.steps, size), dtype)
        return torch.empty(self.steps, size, dtype=dtype, device=self.device)

    def natively(self) -> Leaves | None:
        fills = [
            (private.operator_name(each.operator), args)
            for each, args in zip(self.draws, self.args, strict=True)
        ]
        # Zeros and ones are drawn alike for every dtype.
        dtypes = [
            torch.float32
            if name == "bernoulli_" and each.type.dtype is not torch.float64
            else each.type.dtype
            for each, (name, _) in zip(self.draws, fills, strict=True)
        ]
        if self.only is None or not all(map(twister.is_native, fills, dtypes)):
            return None
        rows = list(map(self._memory, self.sizes, dtypes))
        if not twister.fill_natively(self.only, fills, rows):
            return None
        return [_stacked(draw, each.to(draw.type.dtype)) for draw, each in zip(self.draws, rows, strict=True)]

    def _is_one_draw(self) -> bool:
        calls = {
            (each.operator, args, each.type.dtype) for each, args in zip(self.draws, self.args, strict=True)
        }
        layouts = tuple((each.type.shape, each.type.strides) for each in self.draws)
        is_worth_a_trial = self.steps >= _TRIED_STEPS and sum(self.sizes) <= _MOST_IN_BULK
        return (
            self.only is not None
            and is_worth_a_trial
            and len(calls) == 1
            and _is_same_in_bulk(*calls.pop(), layouts)
        )

    def _in_bulk(self) -> tuple[Leaves, twister.Filler]:
        first, whole = self.draws[0], self._memory(sum(self.sizes), self.draws[0].type.dtype)

        def fill(steps: slice, generator: torch.Generator | None) -> None:
            private.direct_call(first.operator)(whole[steps], *self.args[0], generator=generator or self.only)

        return list(map(_stacked, self.draws, whole.split_with_sizes(self.sizes, 1))), fill

    def _step_by_step(self) -> tuple[Leaves, twister.Filler]:
        noise = [_stacked(each, self._memory(each.type.span, each.type.dtype)) for each in self.draws]
        operators = [private.direct_call(each.operator) for each in self.draws]
        calls = list(zip(operators, self.args, self.generators, strict=True))

        def fill(steps: slice, generator: torch.Generator | None) -> None:
            for step in zip(*(each[steps].unbind() for each in noise), strict=True):
                for tensor, (operator, args, own) in zip(step, calls, strict=True):
                    operator(tensor, *args, generator=generator or own)

        return noise, fill

    def in_torch(self) -> Leaves:
        numbers = sum(self.sizes)
        threads = min(torch.get_num_threads(), self.steps - 1, numbers * self.steps // _NUMBERS_FOR_A_THREAD)
        if self._is_one_draw():
            noise, fill = self._in_bulk()
        else:
            noise, fill = self._step_by_step()
            threads = min(threads, numbers // len(self.draws) // _NUMBERS_BESIDE_A_CALL)
        if (
            self.only is None
            or threads < 2
            or not twister.fill_on_threads(self.only, fill, self.steps, numbers, threads)
        ):
            fill(slice(None), None)
        return noise


def draw_noise(
    draws: Sequence[Draw], constants: Constants, steps: int, reverse: bool, device: torch.device
) -> Leaves:
    """For each draw, its numbers for every step, with time on axis 0."""
    if not draws:
        return []
    wanted = _Noise(draws, constants, steps, device)
    noise = wanted.natively() or wanted.in_torch()
    return [each.flip(0) for each in noise] if reverse else noise
