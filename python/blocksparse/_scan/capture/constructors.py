"""Tensors that are made of 0-d tensors, where torch wants numbers: `torch.full((rows,), t)`, `torch.tensor([t, 1])`.

Torch reads those into Python. Here they are copied, which stays in the trace.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private

_FILLS = torch.full, torch.full_like, Tensor.new_full
CONSTRUCTORS = frozenset((*_FILLS, torch.tensor, torch.as_tensor))

_OPTIONS = frozenset(("dtype", "device"))
# Each is an operator of the step.
_MOST_ITEMS = 256
_MOST_AXES = 8
_WIDE = torch.int64, torch.float32, torch.float64
_DTYPES = frozenset((torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, *_WIDE))


def _is_number(item: Any) -> bool:
    """Torch warns of one that needs a gradient, or refuses it."""
    is_plain = type(item) is Tensor and item.ndim == 0 and private.is_plain(item)
    return is_plain and item.dtype in _DTYPES and not item.requires_grad


def _always_fits(given: torch.dtype, wanted: torch.dtype) -> bool:
    """Torch raises an error for a number that does not fit, and a copy does not."""
    return given == wanted or (wanted in _WIDE and torch.promote_types(given, wanted) == wanted)


def _filled(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    *others, value = args
    if not others or not _is_number(value):
        return None
    # The type of the number decides the dtype.
    zero = False if value.dtype == torch.bool else 0.0 if value.is_floating_point() else 0
    result: Tensor = func(*others, zero, **kwargs)
    return result.copy_(value) if _always_fits(value.dtype, result.dtype) else None


def _flattened(data: Any) -> tuple[list[Any], list[int]] | None:
    """The items of nested lists, and their shape, unless they are ragged or many."""
    items = [data]
    shape: list[int] = []
    while items and len(shape) < _MOST_AXES and all(type(each) in (list, tuple) for each in items):
        shape.append(len(items[0]))
        if len(items) * shape[-1] > _MOST_ITEMS or any(len(each) != shape[-1] for each in items):
            return None
        items = [item for each in items for item in each]
    return items, shape


def _of_list(args: Any, kwargs: Any) -> Tensor | None:
    flat = _flattened(args[0]) if len(args) == 1 and type(args[0]) in (list, tuple) else None
    items, shape = flat or ([], [])
    others = {type(each) for each in items if not _is_number(each)}
    if not any(map(_is_number, items)) or not others <= {bool, int, float}:
        return None
    # Torch finds the dtype of the whole from that of each item.
    kinds = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    dtypes = [each.dtype if _is_number(each) else kinds[type(each)] for each in items]
    dtype = kwargs.get("dtype") or reduce(torch.promote_types, dtypes)
    if dtype not in _DTYPES or not all(_always_fits(each, dtype) for each in dtypes):
        return None
    blank = torch.zeros((), dtype=dtype, device=kwargs.get("device"))
    parts = [
        blank.clone().copy_(each)
        if _is_number(each)
        else torch.tensor(each, dtype=dtype, device=blank.device)
        for each in items
    ]
    return torch.stack(parts).view(shape).clone()


def construct(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """`None` for a call that has no such tensor, or that this cannot be sure to do as torch does."""
    # A copy would pass on a derivative, and a number does not.
    if (
        not args
        or not _OPTIONS.issuperset(kwargs)
        or private.in_functorch_transform()
        or private.in_dual_level()
    ):
        return None
    return _filled(func, args, kwargs) if func in _FILLS else _of_list(args, kwargs)
