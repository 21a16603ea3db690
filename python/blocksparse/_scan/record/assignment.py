"""`t[i] = v` with a 0-d tensor `i`, as in a ring buffer, done without reading `i` into Python as torch does."""

from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private


def _parts(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _is_position(part: Any) -> bool:
    return type(part) is Tensor and part.ndim == 0 and part.dtype in (torch.int32, torch.int64)


def _is_basic(part: Any) -> bool:
    if type(part) is slice:
        return all(type(end) in (int, NoneType) for end in (part.start, part.stop, part.step))
    return type(part) in (int, NoneType, EllipsisType)


def assigns_at_tensor(target: Tensor, index: Any, value: Any) -> bool:
    parts = _parts(index)
    return (
        any(map(_is_position, parts))
        and all(_is_position(part) or _is_basic(part) for part in parts)
        and private.is_plain(target)
        and (type(value) in (int, float, bool) or (isinstance(value, Tensor) and private.is_plain(value)))
    )


def assign_at_tensor(target: Tensor, index: Any, value: Any) -> None:
    parts = _parts(index)
    view = target[tuple(slice(None) if _is_position(part) else part for part in parts)]
    kept = [part for part in parts if type(part) is not int]
    gap = next((at for at, part in enumerate(kept) if part is ...), len(kept))
    axes = [at if at < gap else at - len(kept) for at, part in enumerate(kept) if _is_position(part)]
    # The copy is for a value that is a view of the target.
    value = value.to(view, copy=True) if isinstance(value, Tensor) else view.new_full((), value)
    while value.ndim > view.ndim - len(axes) and value.shape[0] == 1:
        value = value.squeeze(0)
    view.movedim(axes, list(range(len(axes)))).index_put_(tuple(filter(_is_position, parts)), value)
