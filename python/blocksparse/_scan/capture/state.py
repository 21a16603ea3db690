"""What a step changed among the Python objects within its reach.

A tensor that took another's place becomes a hidden carry. Any other change means that one step cannot stand for all.
"""

import copy
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from operator import is_
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._native.scan import match_copies
from .. import torch_private as private
from .holders import (
    ATTRIBUTES,
    CLASS_ATTRIBUTES,
    GLOBALS,
    ITEMS,
    MISSING,
    OPAQUE,
    Holder,
    can_refill,
    instance_dict,
    name_of,
)
from .reach import BUILT_IN_CONTAINERS, SCALARS, Search, shared_holders

_DEEPEST_VALUE = 8


def _parts(value: Any) -> dict[Any, Any] | None:
    """The contents of a value that can be made again with other tensors in it."""
    kind: Any = type(value)
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value)) if kind in (tuple, list) or hasattr(kind, "_make") else None
    if isinstance(value, dict):
        return value if kind in BUILT_IN_CONTAINERS else None
    is_record = kind is SimpleNamespace or (kind.__new__ is object.__new__ and not hasattr(kind, "__slots__"))
    return instance_dict(value) if is_record and not isinstance(value, torch.nn.Module) else None


def _with_part(value: Any, path: tuple[Any, ...], tensor: Tensor) -> Any:
    if not path:
        return tensor
    parts = _parts(value)
    assert parts is not None
    part = _with_part(parts[path[0]], path[1:], tensor)
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))((parts | {path[0]: part}).values())
    value = copy.copy(value)
    _parts(value)[path[0]] = part  # type: ignore[index]
    return value


def _identity(holder: Holder) -> int:
    """The same in every snapshot."""
    return id(holder.owner.namespace if holder.access is GLOBALS else holder.owner)


class Place(NamedTuple):
    """Where a tensor is kept: under `key` of a holder, and then along `path` within that value."""

    holder: Holder
    key: Any
    path: tuple[Any, ...]

    @property
    def identity(self) -> Hashable:
        return _identity(self.holder), self.key, self.path

    @property
    def name(self) -> str:
        return name_of((self.holder, self.key))

    def _whole(self) -> Any:
        owner, access = self.holder.owner, self.holder.access
        return (owner if type(owner) is dict else access.read(owner))[self.key]

    def get(self) -> Tensor:
        value = self._whole()
        for key in self.path:
            value = _parts(value)[key]  # type: ignore[index]
        return value  # type: ignore[no-any-return]

    def set(self, tensor: Tensor) -> None:
        assert self.holder.access.assign is not None
        self.holder.access.assign(self.holder.owner, self.key, _with_part(self._whole(), self.path, tensor))


class Swap(NamedTuple):
    place: Place
    old: Tensor
    new: Tensor


class Change(NamedTuple):
    """Any change but a swap. The key is `MISSING` where the holder has none."""

    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        return self.holder.name if self.key is MISSING else name_of((self.holder, self.key))


class Changes(NamedTuple):
    swaps: list[Swap]
    others: list[Change]


def _is_same_value(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, (float, complex, np.generic)):
        return repr(old) == repr(new)
    return (type(old) in SCALARS or type(old) in (MethodType, torch.device)) and bool(old == new)


def _match(old: Any, new: Any, place: Place, swaps: list[Swap]) -> bool:
    """Whether two values differ in nothing but their tensors, which are added to `swaps`."""
    if old is new or _is_same_value(old, new):
        return True
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        swaps.append(Swap(place, old, new))
        return True
    ours, theirs = _parts(old), _parts(new)
    if type(old) is not type(new) or ours is None or theirs is None or len(place.path) == _DEEPEST_VALUE:
        return False
    return list(ours) == list(theirs) and all(
        _match(ours[key], theirs[key], place._replace(path=(*place.path, key)), swaps) for key in ours
    )


def _is_as_it_was(holder: Holder) -> bool:
    old, new = holder.contents, holder.access.read(holder.owner)
    if type(new) is dict:
        return list(old) == list(new) and all(map(is_, old.values(), new.values()))
    return len(old) == len(new) and (
        all(map(is_, old, new)) or all(a is b or _is_same_value(a, b) for a, b in zip(old, new, strict=True))
    )


class Snapshot:
    """What some holders hold, to be compared later."""

    def __init__(self, holders: list[Holder], search: Search | None = None) -> None:
        self.holders, self.search = holders, search
        # Dictionaries are most of them, and are compared all at once.
        self._dictionaries: list[Mapping[Any, Any]] = []
        self._copies: list[dict[Any, Any]] = []
        self._others: list[Holder] = []
        for holder in holders:
            owner, access, contents = holder[:3]
            if access is CLASS_ATTRIBUTES:
                owner = vars(owner)
            # An `OrderedDict` keeps its order apart from its items.
            elif (access is not ATTRIBUTES and access is not ITEMS) or (
                contents and isinstance(owner, OrderedDict)
            ):
                self._others.append(holder)
                continue
            self._dictionaries.append(owner)
            self._copies.append(contents)

    @staticmethod
    def around(roots: Mapping[str, Any]) -> "Snapshot":
        hooks = private.global_module_hooks()
        search = Search({**roots, **hooks} if any(hooks.values()) else roots)
        return Snapshot(search.holders + shared_holders(), search)

    def is_current(self) -> bool:
        return match_copies(self._dictionaries, self._copies) and all(map(_is_as_it_was, self._others))

    def after_swaps(self) -> "Snapshot | None":
        """A current one without a search, if nothing has changed but that bare tensors took the places of others."""
        holders = []
        for holder in self.holders:
            if _is_as_it_was(holder):
                holders.append(holder)
                continue
            old, new = holder.contents, holder.access.read(holder.owner)
            if type(new) is not dict or list(new) != list(old):
                return None
            holder = holder._replace(contents=new)
            holders.append(holder)
            for key, value in new.items():
                if value is old[key]:
                    continue
                if type(value) is not Tensor or type(old[key]) is not Tensor or vars(value):
                    return None
                holders.append(Holder(vars(value), ATTRIBUTES, {}, (holder, key), holder.is_global))
        return Snapshot(holders, self.search)

    def changes(self) -> Changes:
        found = Changes([], [])
        for holder in self.holders:
            if not _is_as_it_was(holder):
                self._compare(holder, found)
        return found

    @staticmethod
    def _compare(holder: Holder, found: Changes) -> None:
        old, new = holder.contents, holder.access.read(holder.owner)
        if holder.access.assign is None or not isinstance(new, dict):
            found.others.append(Change(holder, MISSING))
            return
        if holder.access is ITEMS and old.keys() == new.keys() and list(old) != list(new):
            found.others.append(Change(holder, MISSING))
        for key in old | new:
            if holder.access is ATTRIBUTES and key in private.RNN_CACHES:
                continue
            swaps: list[Swap] = []
            if _match(old.get(key, MISSING), new.get(key, MISSING), Place(holder, key, ()), swaps):
                found.swaps.extend(swaps)
            else:
                found.others.append(Change(holder, key))

    def tensors(self) -> dict[int, Tensor]:
        """By their id: those that the holders hold, also inside tuples."""
        found: dict[int, Tensor] = {}
        values = [
            each.contents.values() if type(each.contents) is dict else each.contents for each in self.holders
        ]
        for group in values:
            for value in group:
                if issubclass(type(value), Tensor):
                    found[id(value)] = value
                elif issubclass(type(value), tuple):
                    values.append(value)
        return found

    def made_modules(self) -> set[int]:
        """The lazy modules that have made their parameters since, by the id of their attributes."""
        attributes = [holder for holder in self.holders if holder.access is ATTRIBUTES]
        return {
            id(each.owner)
            for each in attributes
            if private.is_lazy(each.contents) and not private.is_lazy(each.owner)
        }

    def can_restore(self, changes: Sequence[Changes]) -> bool:
        others = [other for each in changes for other in each.others]
        return not self.made_modules() and all(
            key is not MISSING or can_refill(holder) for holder, key in others
        )

    def restore(self, changes: Sequence[Changes]) -> None:
        """Put back what these changed. An iterator cannot be, and a lazy module has become another class for good."""
        wanted = {(_identity(other.holder), other.key) for each in changes for other in each.others}
        wanted |= {(_identity(swap.place.holder), swap.place.key) for each in changes for swap in each.swaps}
        lazy = self.made_modules() if wanted else set()
        for holder in self.holders if wanted else ():
            access, owner, old = holder.access, holder.owner, holder.contents
            if id(owner) in lazy or (
                not isinstance(holder.origin, str) and id(holder.origin[0].owner) in lazy
            ):
                continue
            if access.refill is not None and (_identity(holder), MISSING) in wanted:
                access.refill(owner, old)
            elif access.assign is not None:
                new: Any = access.read(owner)
                for key in old | new:
                    if (_identity(holder), key) in wanted and old.get(key, MISSING) is not new.get(
                        key, MISSING
                    ):
                        access.assign(owner, key, old.get(key, MISSING))


def describe(changes: list[Change]) -> str:
    names = list(dict.fromkeys(change.name for change in changes))
    if any(
        change.holder.access is OPAQUE and "random" in type(change.holder.owner).__module__
        for change in changes
    ):
        return f"the step draws random numbers from Python or NumPy ({names[0]})"
    return f"the step changes {', '.join(f'`{name}`' for name in names[:4])}, which is Python state"
