"""A short way for one step of decoding, where the general checks would take longer than the kernel."""

import torch
from torch import Tensor

from .._native import attention as native
from .._runtime import to_dlpack
from . import arguments
from .layouts import parse
from .modes import are_plain

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ROW_MAJOR = torch.contiguous_format


def step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: str,
    causal: object,
    scale: object,
    window: object,
    offsets: tuple[object, object],
) -> Tensor | None:
    """Softmax attention of one query, or None if anything about the call needs a closer look."""
    if not are_plain(q, k, v) or type(offsets[0]) is not int or type(offsets[1]) is not int:
        return None
    dtype = q.dtype
    if k.dtype is not dtype or v.dtype is not dtype or dtype not in _DTYPES:
        return None
    if scale is not None and type(scale) is not float:
        return None
    try:
        shape = q.shape
        if shape[2] != 1:
            return None
        wide = q if dtype is torch.float32 else q.float()
        width = v.shape[3]
        out = (
            torch.empty_like(wide, memory_format=_ROW_MAJOR)
            if width == shape[3]
            else wide.new_empty(*shape[:3], width)
        )
        distances = arguments.distances(causal, window)
        inputs = to_dlpack(wide), to_dlpack(k), to_dlpack(v), to_dlpack(out), offsets, distances, scale
    except (BufferError, IndexError, RuntimeError, TypeError, ValueError):
        return None  # The general route raises the error that explains it.
    if not native.decode(parse(pattern), inputs):
        return None
    return out if wide is q else out.to(dtype)
