"""Refuses an operator that reads what it has itself written. The engine would read the old value, and torch may not."""

from collections.abc import Sequence

import numpy as np
import torch

from ..capture.trace import OperatorCall, Slot, TensorType, are_whole_items
from ..errors import Declined
from .assemble import elements, may_overlap
from .contents import Contents
from .graph import Access


def _reads_own_write(source: TensorType, target: TensorType, is_copy: bool) -> bool:
    """Torch goes through the target in the order of its memory."""
    strides = [0] * (target.ndim - source.ndim)
    strides += [stride * (extent > 1) for extent, stride in zip(source.shape, source.strides, strict=True)]
    read, written = Access(source.offset, tuple(strides)), Access(target.offset, target.strides)
    if read == written or not may_overlap((target.shape, read), (target.shape, written)):
        return False
    reads, writes = elements(target.shape, read), elements(target.shape, written)
    changed = writes[reads != writes] if is_copy else writes
    return bool(np.isin(reads[reads < writes], changed).any())


def check_overlap(call: OperatorCall, written: Slot, types: Sequence[TensorType], contents: Contents) -> None:
    is_copy, target = call.operator is torch.ops.aten.copy_.default, types[written.index]
    if not (is_copy or torch.Tag.pointwise in call.operator.tags) or contents.is_picked(written):
        return
    for slot in call.operands():
        source = types[slot.index]
        if source.memory != target.memory or source.dtype != target.dtype or source.ndim > target.ndim:
            continue
        if contents.is_picked(slot):
            whole = next(each for each in types if each.memory == target.memory)
            is_unsafe = not are_whole_items(*((each.shape, each.strides) for each in (source, target, whole)))
        else:
            is_unsafe = _reads_own_write(source, target, is_copy)
        if is_unsafe:
            raise Declined("it may read elements that it has just written; clone what it reads")
