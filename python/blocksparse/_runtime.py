"""Between torch and the Rust core: the thread pool, views of tensors, and memory for results."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ._native import runtime

_CPU = torch.device("cpu")
_HALVES = (torch.bfloat16, torch.float16)
to_dlpack: Callable[[torch.Tensor], object] = torch._C._to_dlpack
_to_capsule = getattr(torch._C, "_to_dlpack_versioned", None)


class _Exported:
    """Gives NumPy a tensor's DLPack capsule in a third of the time that `Tensor.__dlpack__` takes."""

    __slots__ = ("capsule",)

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self.capsule


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """A NumPy view of a CPU tensor, with its strides. 16-bit floats appear as int16."""
    # Tensor.numpy() would leave the storage unresizable for good. DLPack drops the lazy negation bit.
    # Some derivatives, such as that of `sgn`, are zero tensors with no memory behind them.
    tensor = (
        torch.zeros(tensor.shape, dtype=tensor.dtype, device=_CPU)
        if tensor._is_zerotensor()
        else tensor.detach()
    )
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor.dtype in _HALVES:
        tensor = tensor.view(torch.int16)
    if _to_capsule is None or type(tensor) is not torch.Tensor:
        return np.from_dlpack(tensor)
    return np.from_dlpack(_Exported(_to_capsule(tensor)))


def as_capsule(tensor: torch.Tensor) -> object:
    """The DLPack capsule of a CPU tensor, which Rust reads several times sooner than an array."""
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=_CPU)
    return to_dlpack(tensor.resolve_neg().resolve_conj() if tensor.is_neg() or tensor.is_conj() else tensor)


def exporter_of(tensors: Sequence[torch.Tensor]) -> Callable[[torch.Tensor], object]:
    """`as_capsule`, or torch's quicker function if that will do for all of these."""
    for each in tensors:
        if each.is_neg() or each.is_conj() or each._is_zerotensor():
            return as_capsule
    return to_dlpack


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An ordinary CPU tensor, on huge pages if it is large: page faults cost more than filling it does."""
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    runtime.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def is_out_of_memory(error: BaseException) -> bool:
    # On the CPU, torch has no class of its own for this.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def new_block(size: int) -> NDArray[Any]:
    """Bytes, on huge pages from the first if there are many."""
    alignment = runtime.best_alignment(size)
    whole = torch.empty(size + alignment - 1, dtype=torch.uint8, device=_CPU)
    start = -whole.data_ptr() % alignment
    runtime.advise_huge_pages(whole.data_ptr() + start, size)
    return as_array(whole)[start : start + size]


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """For tests: run every kernel of the process on one of `runtime.instruction_sets()`."""
    before = runtime.select_instruction_set(name)
    try:
        yield
    finally:
        runtime.select_instruction_set(before)


def _use_torch_pool() -> bool:
    """Hand torch's thread pool to Rust, which starts threads of its own if this torch does not export it."""
    # Windows looks for a symbol in the named library alone; elsewhere its dependencies are searched too.
    path = Path(torch.__file__).parent / "lib/torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    try:
        library = ctypes.CDLL(str(path))
        functions = library.torch_parallel_for, library.torch_get_num_threads
    except (OSError, AttributeError):
        return False
    runtime.use_torch_pool(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))
    return True


ON_TORCH_POOL = _use_torch_pool()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=runtime.note_fork)
