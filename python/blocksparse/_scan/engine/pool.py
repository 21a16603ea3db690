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

_LEAST_BYTES = 4 << 20
MOST_IDLE_BYTES = 256 << 20

# Finalizers run anywhere, even inside `empty`, so there is no lock: each use of the list is one atomic operation.
_idle: list[mmap.mmap] = []


def _give_back(block: mmap.mmap) -> None:
    if len(block) + sum(map(len, _idle.copy())) <= MOST_IDLE_BYTES:
        _idle.append(block)


def _take(size: int) -> mmap.mmap:
    for block in _idle.copy():
        # Another thread may have been quicker.
        with contextlib.suppress(ValueError):
            if len(block) == size:
                _idle.remove(block)
                return block
    # Blocks of other sizes must not add to the peak.
    _idle.clear()
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or not _LEAST_BYTES <= size <= MOST_IDLE_BYTES:
        return fresh(shape, dtype)
    block = _take(size)
    # torch keeps the array alive for exactly as long as anything uses the memory.
    array = np.frombuffer(block, dtype=str(dtype).removeprefix("torch."))
    weakref.finalize(array, _give_back, block).atexit = False
    return torch.from_numpy(array.reshape(shape))
