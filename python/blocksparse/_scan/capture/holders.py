"""The sides of a Python object that a step may change: how each is read, written and named."""

import ctypes
import gc
import random
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, lru_cache
from queue import SimpleQueue
from types import FunctionType, GeneratorType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from .. import torch_private as private

MOST_COPIED_BYTES = 1 << 20
MISSING = object()
_HEADER = object.__basicsize__
_C_DATA = (ctypes.c_int.__mro__[1], ctypes.Array, ctypes.Structure)


class Access(NamedTuple):
    """How one side of an object is read, written and spelt."""

    read: Callable[[Any], dict[Any, Any] | list[Any]]
    # Takes the object, a key and a value, which may be `MISSING`. `None` where there are no keys to assign to.
    assign: Callable[[Any, Any, Any], None] | None
    # The format of a key in the name of a variable. "{1}" drops the path before it.
    spelling: str
    # Takes the object, and what was read.
    refill: Callable[[Any, Any], None] | None = None


def instance_dict(thing: Any) -> dict[str, Any] | None:
    """Its attributes, without running any of its code."""
    if issubclass(type(thing), threading.local):
        return vars(thing)  # type: ignore[no-any-return]
    try:
        return object.__getattribute__(thing, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return None


def _read_items(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """A subclass may make a new value at each look-up. An `OrderedDict` keeps its order apart from its items."""
    if type(mapping) is dict:
        return mapping.copy()
    if not dict.__len__(mapping):
        return {}
    return dict(OrderedDict.items(mapping) if isinstance(mapping, OrderedDict) else dict.items(mapping))


def _set_item(mapping: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    base: Any = type if isinstance(owner, type) else object
    if value is MISSING:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


def _read_cells(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: (gc.get_referents(cell) or [MISSING])[0] for name, cell in cells}


def _set_cell(function: Any, name: str, value: Any) -> None:
    cell = function.__closure__[function.__code__.co_freevars.index(name)]
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _read_defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)) | (
        function.__kwdefaults__ or {}
    )


@lru_cache(maxsize=1024)
def slot_names(kind: Any) -> tuple[str, ...]:
    declaring = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return tuple(
        name for base in declaring for name, each in vars(base).items() if type(each) is MemberDescriptorType
    )


def _read_buffer(buffer: Any) -> list[Any]:
    numbers = np.asarray(buffer)
    if numbers.nbytes <= MOST_COPIED_BYTES:
        return [numbers.tobytes()]
    memory: Any = (
        numbers.tobytes() if numbers.dtype.hasobject else np.ascontiguousarray(numbers).view(np.uint8)
    )
    return [zlib.crc32(memory)]


def _read_view(view: memoryview) -> list[Any]:
    try:
        return [zlib.crc32(view if view.c_contiguous else view.tobytes())]
    except ValueError:
        # It has been released.
        return []


def _refill_buffer(buffer: Any, contents: list[Any]) -> None:
    numbers = np.asarray(buffer)
    if isinstance(contents[0], bytes) and len(contents[0]) == numbers.nbytes and not numbers.dtype.hasobject:
        numbers[...] = np.frombuffer(contents[0], numbers.dtype).reshape(numbers.shape)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (set, dict)) else container.extend)(contents)


@cache
def _bytes_type(count: int) -> Any:
    return ctypes.c_char * count


def _read_opaque(thing: Any) -> list[Any]:
    """An iterator or a random generator written in C shows its state only as its own bytes and what it refers to."""
    state: Any
    if isinstance(thing, GeneratorType):
        state = None if thing.gi_frame is None else thing.gi_frame.f_lasti
    elif isinstance(thing, random.SystemRandom):
        state = thing.random()
    else:
        # `ctypes.string_at` goes through a foreign call, which takes several times as long.
        state = _bytes_type(type(thing).__basicsize__ - _HEADER).from_address(id(thing) + _HEADER).raw
    return [state, *gc.get_referents(thing)]


class Variables(NamedTuple):
    namespace: dict[str, Any]
    names: tuple[str, ...]


ITEMS = Access(_read_items, _set_item, "{0}[{1!r}]", _refill)
ATTRIBUTES = Access(_read_items, _set_item, "{0}.{1}")
CLASS_ATTRIBUTES = Access(lambda kind: dict(vars(kind)), _set_attribute, "{0}.{1}")
SLOTS = Access(
    lambda thing: {name: getattr(thing, name, MISSING) for name in slot_names(thing.__class__)},
    _set_attribute,
    "{0}.{1}",
)
CELLS = Access(_read_cells, _set_cell, "{1}")
GLOBALS = Access(
    lambda owner: {name: owner.namespace.get(name, MISSING) for name in owner.names},
    lambda owner, name, value: _set_item(owner.namespace, name, value),
    "{1}",
)
DEFAULTS = Access(_read_defaults, None, "{1}")
ELEMENTS = Access(list, None, "{0}[{1}]", _refill)
BUFFER = Access(_read_buffer, None, "{0}", _refill_buffer)
OPAQUE = Access(_read_opaque, None, "{0}")
# Types written in C that show their state to whoever asks.
ASKED: dict[type, Access] = {
    ContextVar: Access(lambda variable: [variable.get(MISSING)], None, "{0}"),
    SimpleQueue: Access(lambda queue: [queue.qsize()], None, "{0}"),
    memoryview: Access(_read_view, None, "{0}"),
    **dict.fromkeys(_C_DATA, Access(lambda data: _read_view(memoryview(data)), None, "{0}")),
    private.ScriptModule: Access(private.script_numbers, None, "{0}"),
}


class Holder(NamedTuple):
    """One side of an object, and what it held when it was found."""

    owner: Any
    access: Access
    contents: Any
    # The holder that the object was found in and its key there, or the name of a root.
    origin: Any
    # Whether the only ways to it lead through a global or a method.
    is_global: bool

    @property
    def name(self) -> str:
        return name_of(self.origin)

    @property
    def root(self) -> str:
        origin = self.origin
        while not isinstance(origin, str):
            origin = origin[0].origin
        return origin


def can_refill(holder: Holder) -> bool:
    """Of a large buffer only a checksum is kept."""
    is_summed = holder.access is BUFFER and not isinstance(holder.contents[0], bytes)
    return holder.access.refill is not None and not is_summed


def name_of(origin: Any) -> str:
    if isinstance(origin, str):
        return origin
    holder, key = origin
    if key in private.MODULE_TABLES and holder.access is ATTRIBUTES:
        return str(holder.name)
    return str(holder.access.spelling.format(holder.name, key))
