"""Memory for the engine's results. Large blocks are used again once their tensors are gone.

Fresh memory has to be cleared by the kernel, which costs as much as a simple recurrence takes to fill it.
"""

import math
import weakref
from functools import lru_cache

import numpy as np
import torch

from ..._runtime import empty as fresh
from ..._runtime import new_block
from ..torch_private import empty_on_cpu

Block = memoryview

LEAST_BYTES = 1 << 20
MOST_IDLE_BYTES = 256 << 20
# Idle blocks of other sizes may add this much to the peak when a new one is mapped.
_MOST_UNSUITABLE_BYTES = 16 << 20

# By id, oldest first. Finalizers run anywhere, even inside `empty`, so there is no lock: each use is atomic.
_idle: dict[int, Block] = {}


def idle_bytes() -> int:
    return sum(map(len, _idle.copy().values()))


def _trim(to: int) -> None:
    for key in _idle.copy():
        if idle_bytes() > to:
            _idle.pop(key, None)


def _give_back(block: Block) -> None:
    _idle[id(block)] = block
    _trim(MOST_IDLE_BYTES)


def _take(size: int) -> Block:
    # Eight sizes to a doubling, so that a block serves sequences of about the same length.
    grain = 1 << (size.bit_length() - 4)
    size = -(-size // grain) * grain
    for block in reversed(_idle.copy().values()):
        # Another thread may have been quicker.
        if len(block) == size and _idle.pop(id(block), None) is not None:
            return block
    _trim(_MOST_UNSUITABLE_BYTES)
    return memoryview(new_block(size))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _count_and_strides(shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    extents = [max(extent, 1) for extent in shape]
    return math.prod(shape), tuple(math.prod(extents[axis + 1 :]) for axis in range(len(shape)))


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
    """It takes a device as every engine's `empty` does."""
    count, strides = _count_and_strides(shape)
    if count * dtype.itemsize < LEAST_BYTES:
        return empty_on_cpu(tuple(shape), strides, dtype)
    if count * dtype.itemsize > MOST_IDLE_BYTES:
        return fresh(shape, dtype)
    block = _take(count * dtype.itemsize)
    # torch keeps the array alive for exactly as long as anything uses the memory.
    array = np.frombuffer(block, dtype=np.uint8)
    weakref.finalize(array, _give_back, block).atexit = False
    return torch.frombuffer(array, dtype=dtype, count=count).resize_(shape)
