"""What a piece of tensor memory holds, as the operators of a trace read and overwrite it.

Tracking memory rather than tensors makes every view operator free: its result is just another geometry.
"""

import math
from typing import NamedTuple

import numpy as np

from ..errors import Declined
from .assemble import elements, may_overlap, overlay, whole, write
from .graph import Access, Shape, dense_strides
from .value import COPY, Value

# A read looks through all the patches, so past this many they are merged.
_MOST_PATCHES = 64


class Geometry(NamedTuple):
    shape: Shape
    access: Access

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        return (
            self.access.offset
            + sum((n - 1) * s for n, s in zip(self.shape, self.access.strides, strict=True))
            + 1
        )

    def memory_order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self.access.strides[axis])

    def is_dense(self) -> bool:
        order = self.memory_order()
        return dense_strides([self.shape[axis] for axis in order]) == tuple(
            self.access.strides[axis] for axis in order
        )

    def overlaps(self, other: "Geometry") -> bool:
        return may_overlap(self, other)


def _view(value: Value, base: Geometry, wanted: Geometry) -> Value | None:
    """The part `wanted` of a `value` that lies at `base`, unless that is no strided view of it."""
    if wanted == base:
        return value
    axes = [axis for axis in base.memory_order() if base.access.strides[axis]]

    def point_of(element: int) -> list[int] | None:
        rest, point = element - base.access.offset, []
        for axis in axes:
            index, rest = divmod(rest, base.access.strides[axis])
            point.append(index)
        return None if rest else point

    start = point_of(wanted.access.offset)
    neighbours = [
        point
        for stride in wanted.access.strides
        if (point := point_of(wanted.access.offset + stride)) is not None
    ]
    if start is None or len(neighbours) != len(wanted.shape):
        return None
    moved, strides = 0, [0] * len(wanted.shape)
    for position, axis in enumerate(axes):
        steps = [point[position] - start[position] for point in neighbours]
        reaches = [step * (extent - 1) for step, extent in zip(steps, wanted.shape, strict=True)]
        low, high = (start[position] + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        if low < 0 or high >= base.shape[axis]:
            return None
        moved += start[position] * value.strides[axis]
        strides = [stride + step * value.strides[axis] for stride, step in zip(strides, steps, strict=True)]
    return value.strided(wanted.shape, strides, moved)


def _from_its_piece(view: Value) -> Value:
    """A view that lies in one piece of an assembled node reads that piece, so the node may never be needed."""
    writes, wanted = view.graph.nodes[view.node].writes, Geometry(view.shape, view.access)
    if not 1 < len(writes) <= _MOST_PATCHES or view.is_whole_node():
        return view
    for each in reversed(writes):
        place = Geometry(each.domain, each.place)
        if place.overlaps(wanted):
            node, (offset, strides) = each.reads[0]
            piece = Value(view.graph, node, each.domain, strides, offset)
            found = _view(piece, place, wanted) if each.op == COPY else None
            return view if found is None else _from_its_piece(found)
    return view


class Storage:
    def __init__(self, base: Geometry, value: Value) -> None:
        self._base, self._value = base, value
        self._known = base
        # Writes to parts of it, oldest first, that no read has yet had to merge.
        self._patches: list[tuple[Geometry, Value]] = []

    def read(self, wanted: Geometry) -> Value:
        if wanted.size == 0:
            return self._value.constant(0, wanted.shape)
        patch = next((patch for patch in reversed(self._patches) if patch[0].overlaps(wanted)), None)
        base, value = patch or (self._base, self._value)
        view = _view(value, base, wanted)
        if view is not None:
            return _from_its_piece(view)
        start, known = self._base.access.offset, self._known
        is_inside = start <= wanted.access.offset and wanted.end <= self._base.end
        if not is_inside or not (known.is_dense() or np.isin(elements(*wanted), elements(*known)).all()):
            raise Declined("a view reaches outside its tensor")
        self._merge()
        return self._value.strided(wanted.shape, wanted.access.strides, wanted.access.offset - start)

    def write(self, place: Geometry, value: Value) -> None:
        if place.size == 0:
            return
        if place.is_dense() and (place.access.offset, place.end) == (
            self._base.access.offset,
            self._base.end,
        ):
            self._base, self._value, self._patches = place, value, []
        else:
            self._patches = [patch for patch in self._patches if patch[0] != place] + [(place, value)]
            if len(self._patches) > _MOST_PATCHES:
                self._merge()

    def _merge(self) -> None:
        """Make the value one dense stretch that is laid out as the memory is."""
        base, start = self._base, self._base.access.offset
        if base.is_dense():
            background, patches = self._value.permute(base.memory_order()), self._patches
        else:
            background, patches = (
                self._value.constant(0, [base.end - start]),
                [(base, self._value), *self._patches],
            )
        target = whole(background, background.shape)
        regions = [
            target.strided(place.shape, place.access.strides, place.access.offset - start)
            for place, _ in patches
        ]
        pieces = [value.to(background.kind) for _, value in patches]
        merged = overlay(background, [write(COPY, *pair) for pair in zip(regions, pieces, strict=True)])
        if merged.access.strides != dense_strides(merged.shape):
            merged = Value.of(merged.graph, merged.as_node())
        self._base = Geometry(merged.shape, Access(start, dense_strides(merged.shape)))
        self._value, self._patches = merged, []
