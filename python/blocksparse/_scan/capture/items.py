"""Whether two views of one tensor can overlap in part, whichever items the step's indices come to pick."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from torch import Tensor

from .operators import aten
from .trace import OperatorCall, Slot

CLONE_ADVICE = "it may read elements that it has just written; clone what it reads"


class Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def windowed(calls: Iterable[OperatorCall]) -> list[Slot]:
    """The tensors along which a window moves."""
    return [call.args[0] for call in calls if call.operator is aten.narrow.Tensor]


def _ranges(view: Layout, whole: Layout) -> dict[int, range] | None:
    """What it takes of each axis of `whole` that it keeps, by stride. `None` if it is not made of such ranges."""
    rest, ranges = view.offset - whole.offset, {}
    kept = {
        stride: extent
        for extent, stride in zip(view.shape, view.strides, strict=True)
        if extent > 1 and stride
    }
    for stride, extent in sorted(zip(whole.strides, whole.shape, strict=True), reverse=True):
        if extent > 1 and stride:
            start, rest = divmod(rest, stride)
            if not 0 <= start <= extent - kept.get(stride, 1):
                return None
            if stride in kept:
                ranges[stride] = range(start, start + kept[stride])
    return None if rest or len(ranges) < len(kept) else ranges


def never_cross(source: Layout, target: Layout, whole: Layout, is_copy: bool) -> bool:
    """Whether no element of the source is written from another, as long as no window moves.

    That holds if the two lie apart on one axis, or take the same range of each. A copy may also spread its source.
    """
    read, written = _ranges(source, whole), _ranges(target, whole)
    if read is None or written is None:
        return False
    shared = [(read[stride], written[stride]) for stride in read.keys() & written.keys()]
    if any(ours.stop <= theirs.start or theirs.stop <= ours.start for ours, theirs in shared):
        return True
    axes = (zip(each.shape[::-1], each.strides[::-1], strict=True) for each in (source, target))
    return all(ours == theirs for ours, theirs in shared) and all(
        (extent, stride) == theirs if extent > 1 and stride else is_copy or theirs[0] == 1
        for (extent, stride), theirs in zip_longest(*axes, fillvalue=(1, 0))
    )
