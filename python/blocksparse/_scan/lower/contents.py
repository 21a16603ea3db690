"""What each tensor of a trace holds. A complex tensor is two real ones, and so is its memory."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from ..capture.trace import Slot, TensorType
from ..errors import Declined
from .assemble import concatenate
from .graph import Access, Shape
from .storage import Geometry, Storage
from .value import Value


class Complex(NamedTuple):
    real: Value
    imag: Value


def planes_of(value: Value | Complex) -> Sequence[Value]:
    return value if isinstance(value, Complex) else (value,)


def from_planes(planes: Sequence[Value]) -> Value | Complex:
    return planes[0] if len(planes) == 1 else Complex(*planes)


def plane_count(dtype: torch.dtype) -> int:
    return 2 if dtype.is_complex else 1


def _geometry(like: TensorType) -> Geometry:
    return _laid_out(like.shape, like.strides, like.offset)


@lru_cache(maxsize=1024)
def _laid_out(shape: Shape, strides: Shape, offset: int) -> Geometry:
    strides = tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))
    return Geometry(shape, Access(offset, strides))


def real_geometries(like: TensorType) -> list[Geometry]:
    """Of each plane, counted in real elements."""
    shape, (offset, strides) = whole = _geometry(like)
    if not like.dtype.is_complex:
        return [whole]
    doubled = tuple(2 * stride for stride in strides)
    return [Geometry(shape, Access(2 * offset + at, doubled)) for at in (0, 1)]


class _Interleaved:
    """The memory of a complex tensor, addressed in real elements but kept as two planes, each dense."""

    def __init__(self, planes: list[Storage]) -> None:
        self._planes = planes

    def _parts(self, wanted: Geometry) -> tuple[int | None, list[tuple[Storage, Geometry]]]:
        """The axis that goes from one plane to the other, if any, and what is wanted of the planes."""
        shape, (offset, strides) = wanted
        odd = [axis for axis, stride in enumerate(strides) if stride % 2]
        halved = Access(offset // 2, tuple(stride // 2 for stride in strides))
        if not odd:
            return None, [(self._planes[offset % 2], Geometry(shape, halved))]
        if len(odd) > 1 or offset % 2 or (shape[odd[0]], strides[odd[0]]) != (2, 1):
            raise Declined("a view of a complex tensor mixes its real and imaginary parts")
        part = Geometry((*shape[: odd[0]], 1, *shape[odd[0] + 1 :]), halved)
        return odd[0], [(plane, part) for plane in self._planes]

    def read(self, wanted: Geometry) -> Value:
        axis, parts = self._parts(wanted)
        return concatenate([plane.read(part) for plane, part in parts], axis or 0)

    def write(self, place: Geometry, value: Value) -> None:
        axis, parts = self._parts(place)
        for at, (plane, part) in enumerate(parts):
            plane.write(part, value if axis is None else value.narrow(axis, at, 1))


class Contents:
    def __init__(self, types: Sequence[TensorType]) -> None:
        self._types = types
        self._storages: dict[Slot, Storage | _Interleaved] = {}
        # By memory.
        self._writes: Counter[int] = Counter()
        # Items that a tensor picked are copies, where torch has views. Each holds until its memory is written again.
        self._writes_at_pick: dict[Storage | _Interleaved, int] = {}

    def _signed(self, slot: Slot, planes: Sequence[Value]) -> list[Value]:
        """torch negates and conjugates lazily, by flags on a view."""
        like = self._types[slot.index]
        flips = like.is_neg, like.is_neg != like.is_conj
        return [-plane if flip else plane for plane, flip in zip(planes, flips, strict=False)]

    def bind(self, slot: Slot, value: Value | Complex) -> None:
        geometry = _geometry(self._types[slot.index])
        planes = [Storage(geometry, plane) for plane in self._signed(slot, planes_of(value))]
        self._storages[slot] = planes[0] if len(planes) == 1 else _Interleaved(planes)

    def bind_view(self, slot: Slot, base: Slot) -> None:
        self._storages[slot] = self._storage(base)

    def bind_picked(self, slot: Slot, value: Value | Complex) -> None:
        self.bind(slot, value)
        self._writes_at_pick[self._storage(slot)] = self._writes[self._types[slot.index].memory]

    def is_picked(self, slot: Slot) -> bool:
        return self._storage(slot) in self._writes_at_pick

    def _storage(self, slot: Slot) -> Storage | _Interleaved:
        if slot not in self._storages:
            raise Declined("the backward of one operation uses a tensor that another's made")
        return self._storages[slot]

    def read(self, slot: Slot) -> Value | Complex:
        like, storage = self._types[slot.index], self._storage(slot)
        if self._writes_at_pick.get(storage, math.inf) < self._writes[like.memory]:
            raise Declined(
                "it reads an item that was indexed by a tensor, after a write that may have changed it"
            )
        planes = self._signed(slot, [storage.read(each) for each in real_geometries(like)])
        return from_planes([plane.labelled(like.dtype.to_real()) for plane in planes])

    def write(self, slot: Slot, value: Value | Complex) -> None:
        like = self._types[slot.index]
        if self.is_picked(slot):
            raise Declined("it writes through an item that was indexed by a tensor")
        self._writes[like.memory] += 1
        for geometry, plane in zip(real_geometries(like), self._signed(slot, planes_of(value)), strict=True):
            self._storage(slot).write(geometry, plane)
