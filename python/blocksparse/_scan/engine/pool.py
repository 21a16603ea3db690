"""Memory for the engine's results. Large blocks are used again once their tensors are gone.

Fresh memory has to be cleared by the kernel, which costs as much as a simple recurrence takes to fill it.
"""

import contextlib
import math
import mmap
import sys
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from ..._runtime import empty as fresh

LEAST_BYTES = 1 << 20
MOST_IDLE_BYTES = 256 << 20
# Idle blocks of other sizes may add this much to the peak when a new one is mapped.
_MOST_UNSUITABLE_BYTES = 16 << 20

# Oldest first. Finalizers run anywhere, even inside `empty`, so there is no lock: each use is one atomic operation.
_idle: list[mmap.mmap] = []


def idle_bytes() -> int:
    return sum(map(len, _idle.copy()))


def _trim(to: int) -> None:
    with contextlib.suppress(IndexError):
        while idle_bytes() > to:
            _idle.pop(0)


def _give_back(block: mmap.mmap) -> None:
    _idle.append(block)
    _trim(MOST_IDLE_BYTES)


def _take(size: int) -> mmap.mmap:
    # Eight sizes to a doubling, so that a block serves sequences of about the same length.
    grain = 1 << (size.bit_length() - 4)
    size = -(-size // grain) * grain
    for block in reversed(_idle.copy()):
        if len(block) == size:
            # Another thread may have been quicker.
            with contextlib.suppress(ValueError):
                _idle.remove(block)
                return block
    _trim(_MOST_UNSUITABLE_BYTES)
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    count = math.prod(shape)
    if sys.platform != "linux" or not LEAST_BYTES <= count * dtype.itemsize <= MOST_IDLE_BYTES:
        return fresh(shape, dtype)
    block = _take(count * dtype.itemsize)
    # torch keeps the array alive for exactly as long as anything uses the memory.
    array = np.frombuffer(block, dtype=str(dtype).removeprefix("torch."), count=count)
    weakref.finalize(array, _give_back, block).atexit = False
    return torch.from_numpy(array.reshape(shape))
