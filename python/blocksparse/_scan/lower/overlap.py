"""Refuses an operator that reads what it has itself written. The engine would read the old value, and torch may not."""

from collections import Counter
from collections.abc import Sequence
from itertools import product, starmap

import numpy as np

from .. import torch_private as private
from ..capture.items import CLONE_ADVICE, Layout, never_cross, windowed
from ..capture.operators import aten, is_elementwise, written_slots
from ..capture.trace import OperatorCall, TensorType
from ..errors import Declined
from ..torch_private import Operator
from .assemble import elements, may_overlap
from .contents import Contents, real_geometries
from .graph import Access

_COPIES = aten.copy_.default, aten.fill_.Tensor
# These may write over their own operand.
_ALONG_LINES = "cumsum", "cumprod", "softmax", "_softmax", "log_softmax", "_log_softmax"


def _reads_own_write(source: TensorType, target: TensorType, is_copy: bool) -> bool:
    """For an elementwise operator, which goes through the target in the order of its memory."""
    strides = [0] * (target.ndim - source.ndim)
    strides += [stride * (extent > 1) for extent, stride in zip(source.shape, source.strides, strict=True)]
    spread = source._replace(shape=target.shape, strides=tuple(strides))
    read, written = (real_geometries(each)[0].access for each in (spread, target))
    # Both parts of a complex number are written at once.
    read = Access(read.offset - read.offset % 2, read.strides) if target.dtype.is_complex else read
    if read == written:
        return False
    reads, writes = elements(target.shape, read), elements(target.shape, written)
    changed = writes[reads != writes] if is_copy and source.dtype == target.dtype else writes
    return bool(np.isin(reads[reads < writes], changed).any())


def _is_safe(operator: Operator, source: TensorType, target: TensorType) -> bool:
    if not any(starmap(may_overlap, product(real_geometries(source), real_geometries(target)))):
        return True
    if operator in _COPIES or is_elementwise(operator):
        return source.ndim <= target.ndim and not _reads_own_write(source, target, operator in _COPIES)
    return source == target and private.operator_name(operator) in _ALONG_LINES


def _is_safe_at_any_index(
    operator: Operator, source: TensorType, target: TensorType, whole: TensorType
) -> bool:
    read, written, around = (
        Layout(each.shape, each.strides, each.offset) for each in (source, target, whole)
    )
    return (
        (operator in _COPIES or is_elementwise(operator))
        and source.dtype == target.dtype == whole.dtype
        and never_cross(read, written, around, is_copy=operator in _COPIES)
    )


def check_overlap(
    call: OperatorCall, calls: Sequence[OperatorCall], types: Sequence[TensorType], contents: Contents
) -> None:
    written = written_slots(call)
    read = Counter(call.all_operands()) - Counter(written)
    for at, slot in enumerate(written):
        for other in (*read, *written[:at]):
            source, target = types[other.index], types[slot.index]
            if source.memory != target.memory or contents.is_picked(slot):
                continue
            if contents.is_picked(other):
                whole = next(each for each in types if each.memory == target.memory)
                has_windows = any(types[each.index].memory == target.memory for each in windowed(calls))
                is_safe = not has_windows and _is_safe_at_any_index(call.operator, source, target, whole)
            else:
                is_safe = _is_safe(call.operator, source, target)
            if not is_safe:
                raise Declined(CLONE_ADVICE)
