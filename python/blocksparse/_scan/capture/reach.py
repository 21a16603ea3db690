"""The search for the Python objects that a step can reach, and so might change.

It follows closures, default arguments, attributes, items and hooks. Of globals, classes and modules it follows what
the code that it has found mentions by name. It does not enter the code of torch, NumPy or the standard library.
"""

import ctypes
import dis
import gc
import logging
import random
import sys
import threading
import weakref
import zlib
from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    NoneType,
)
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import torch_private as private

MOST_OBJECTS = 20_000
# Of a longer container only so many items are entered, and only if some code mentions its name.
MOST_ITEMS = 1000
_MOST_COPIED_BYTES = 1 << 20
# The flag of a class that was made at run time.
_HEAP_TYPE = 1 << 9

MISSING = object()
SCALARS = frozenset((bool, int, float, complex, str, bytes, NoneType, range, torch.Size))
BUILT_IN_CONTAINERS = frozenset((dict, OrderedDict, defaultdict, list, deque, set, tuple, frozenset))
_ENDS = {*SCALARS, torch.dtype, torch.device, CodeType, object}
_IDLE_FIELDS = private.IDLE_MODULE_FIELDS | private.RNN_CACHES
_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"torch", "numpy", "blocksparse"}
# Methods that torch calls for the user.
_CALLED_BY_TORCH = frozenset(("forward", "backward", "setup_context"))
_CALLED_BY_CLASS = frozenset(("__init__", "__new__", "__post_init__"))


class Unwatched:
    """The search does not enter instances of this class."""

    __slots__ = ()


_CLOSED = (Unwatched, torch.Tensor, torch.Generator, logging.Logger, threading.Thread, np.generic, Enum)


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
    if isinstance(thing, threading.local):
        return vars(thing)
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
    if numbers.nbytes <= _MOST_COPIED_BYTES:
        return [numbers.tobytes()]
    memory: Any = (
        numbers.tobytes() if numbers.dtype.hasobject else np.ascontiguousarray(numbers).view(np.uint8)
    )
    return [zlib.crc32(memory)]


def _refill_buffer(buffer: Any, contents: list[Any]) -> None:
    numbers = np.asarray(buffer)
    if isinstance(contents[0], bytes) and len(contents[0]) == numbers.nbytes and not numbers.dtype.hasobject:
        numbers[...] = np.frombuffer(contents[0], numbers.dtype).reshape(numbers.shape)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (set, dict)) else container.extend)(contents)


def _read_opaque(thing: Any) -> list[Any]:
    """An iterator or a random generator written in C shows its state only as its own bytes and what it refers to."""
    state: Any
    if isinstance(thing, GeneratorType):
        state = None if thing.gi_frame is None else thing.gi_frame.f_lasti
    elif isinstance(thing, random.SystemRandom):
        state = thing.random()
    else:
        header = object.__basicsize__
        state = ctypes.string_at(id(thing) + header, type(thing).__basicsize__ - header)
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


def name_of(origin: Any) -> str:
    if isinstance(origin, str):
        return origin
    holder, key = origin
    if key in private.MODULE_TABLES and holder.access is ATTRIBUTES:
        return str(holder.name)
    return str(holder.access.spelling.format(holder.name, key))


class Mentions(NamedTuple):
    names: frozenset[str]
    globals: tuple[str, ...]
    imports: tuple[str, ...]


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """The names in a function and in those that it defines. A string may be a name too."""
    inner = [mentions(each) for each in code.co_consts if isinstance(each, CodeType)]
    words = [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
    instructions = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    used = [name for operation, name in instructions if operation.endswith("_GLOBAL")]
    imported = [name for operation, name in instructions if operation == "IMPORT_NAME"]
    return Mentions(
        frozenset((*code.co_names, *words)).union(*(each.names for each in inner)),
        tuple(
            dict.fromkeys(used + words * ("globals" in used) + [n for each in inner for n in each.globals])
        ),
        tuple(imported + [name for each in inner for name in each.imports]),
    )


def is_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=1024)
def own_classes(kind: type) -> tuple[type, ...]:
    """Those of its bases that are the user's. A class that `exec` made claims to be built in."""
    return tuple(
        base
        for base in kind.__mro__
        if base.__flags__ & _HEAP_TYPE and (base.__module__ == "builtins" or not is_library(base.__module__))
    )


def shared_generators() -> dict[str, Any]:
    """The random generators behind the functions of Python and NumPy. Any code may draw from them."""
    found = {"Python's random numbers": random.random.__self__}  # type: ignore[attr-defined]
    if (module := sys.modules.get("numpy.random")) is not None:
        found["NumPy's random numbers"] = module.rand.__self__
    return found


def _is_opaque(thing: Any) -> bool:
    if (module := sys.modules.get("numpy.random")) is not None and isinstance(
        thing, (module.Generator, module.RandomState, module.BitGenerator)
    ):
        return True
    advance = getattr(type(thing), "__next__", None)
    return isinstance(thing, random.Random) or not (advance is None or isinstance(advance, FunctionType))


def _is_large(thing: Any) -> bool:
    if isinstance(thing, np.ndarray):
        return thing.nbytes > _MOST_COPIED_BYTES
    return isinstance(thing, (list, dict, set, deque, tuple)) and len(thing) > MOST_ITEMS


def _are_ends(pairs: Iterable[tuple[Any, Any]]) -> bool:
    return all(type(value) in _ENDS for _, value in pairs)


class Search:
    """Finds the holders within reach of `roots`. With `only`, it follows no attribute but those so named."""

    def __init__(self, roots: Mapping[str, Any], only: set[str] | None = None) -> None:
        self.holders: list[Holder] = []
        self.names: set[str] = {*_CALLED_BY_TORCH, *(only or ())}
        # Keeps each object alive, so that its id is not used again.
        self.found: dict[int, Any] = {}
        # Whether it has met code that is not a library's, and whether a limit has hidden any attribute or item.
        self.has_user_code = self.is_cut = False
        self._follows_all = only is None
        # What is found through attributes goes first, so that it never counts as global.
        self._queues: tuple[deque[Any], deque[Any]] = deque(zip(roots.values(), roots, strict=True)), deque()
        # Holders, each with the keys that wait for some code to mention them.
        self._waiting: list[tuple[Holder, set[Any]]] = []
        self._modules: list[tuple[ModuleType, set[str]]] = []
        near, far = self._queues
        while (near or far or self._follow_mentions()) and len(self.found) < MOST_OBJECTS:
            is_global = not near
            thing, origin = (far if is_global else near).popleft()
            if id(thing) not in self.found:
                self.found[id(thing)] = thing
                self._enter(thing, origin, is_global)
        self.is_cut |= bool(near)

    def _push(self, things: Iterable[Any], origin: Any, is_global: bool) -> None:
        self._queues[is_global].extend((thing, origin) for thing in things if type(thing) not in _ENDS)

    def _follow(self, holder: Holder, pairs: Iterable[tuple[Any, Any]]) -> None:
        self._queues[holder.is_global].extend(
            [(value, (holder, key)) for key, value in pairs if type(value) not in _ENDS]
        )

    def _hold(self, owner: Any, access: Access, origin: Any, is_global: bool, follows: bool = True) -> Holder:
        contents = access.read(owner)
        holder = Holder(owner, access, contents, origin, is_global)
        self.holders.append(holder)
        if follows and contents:
            pairs = contents.items() if type(contents) is dict else enumerate(contents)
            self._follow(holder, islice(pairs, MOST_ITEMS))
            self.is_cut |= len(contents) > MOST_ITEMS and not is_global and not _are_ends(pairs)
        return holder

    def _follow_mentions(self) -> bool:
        for holder, keys in self._waiting:
            if named := keys & self.names:
                keys -= named
                self._follow_attributes(holder, sorted(named))
        for module, seen in self._modules:
            if named := (self.names & vars(module).keys()) - seen:
                seen |= named
                self._hold(Variables(vars(module), tuple(sorted(named))), GLOBALS, module.__name__, True)
        return any(self._queues)

    def _follow_attributes(self, holder: Holder, keys: Iterable[str]) -> None:
        for key in keys:
            value = holder.contents[key]
            if type(value) not in _ENDS:
                is_method = holder.access is CLASS_ATTRIBUTES and hasattr(type(value), "__get__")
                self._queues[holder.is_global or is_method].append((value, (holder, key)))

    def _enter(self, thing: Any, origin: Any, is_global: bool) -> None:
        kind = type(thing)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            self._hold(thing.__dict__, ATTRIBUTES, origin, is_global)
        elif kind is FunctionType:
            self._enter_function(thing, origin, is_global)
        elif kind in (MethodType, BuiltinMethodType, MethodWrapperType):
            self._push([thing.__self__], "self" if kind is MethodType else origin, is_global)
            self._push([getattr(thing, "__func__", None)], origin, True)
        elif kind in (partial, property, staticmethod, classmethod):
            self._push(gc.get_referents(thing), origin, is_global)
        elif kind is weakref.ref:
            self._push([thing()], origin, is_global)
        elif isinstance(thing, type):
            self.names |= _CALLED_BY_CLASS
            self._enter_classes(thing, is_global)
        elif isinstance(thing, ModuleType):
            if not is_library(thing.__name__):
                self._modules.append((thing, set()))
            elif thing.__name__.endswith("random"):
                self.names.add("random")
        elif not isinstance(thing, _CLOSED):
            self._enter_object(thing, origin, is_global)

    def _enter_function(self, function: FunctionType, origin: Any, is_global: bool) -> None:
        if function.__closure__:
            self._hold(function, CELLS, origin, is_global)
        if is_library(function.__globals__.get("__name__")):
            return
        mentioned, self.has_user_code = mentions(function.__code__), True
        self.names |= mentioned.names
        if function.__defaults__ or function.__kwdefaults__:
            self._hold(function, DEFAULTS, origin, is_global)
        self._hold(function.__dict__, ATTRIBUTES, function.__name__, is_global)
        if mentioned.globals:
            self._hold(Variables(function.__globals__, mentioned.globals), GLOBALS, origin, True)
        self._push(map(sys.modules.get, mentioned.imports), origin, True)

    def _enter_classes(self, kind: type, is_global: bool) -> None:
        for base in own_classes(kind):
            if id(base.__mro__) not in self.found:
                self.found[id(base.__mro__)], self.has_user_code = base, True
                holder = self._hold(base, CLASS_ATTRIBUTES, base.__name__, is_global, follows=False)
                special = {name for name in holder.contents if name.startswith("__")} - _CALLED_BY_CLASS
                self._follow_attributes(holder, [n for n in sorted(special) if callable(holder.contents[n])])
                self._waiting.append((holder, holder.contents.keys() - special))

    def _enter_object(self, thing: Any, origin: Any, is_global: bool) -> None:
        if isinstance(thing, dict):
            is_table = not isinstance(origin, str) and origin[1] in private.MODULE_TABLES
            self._hold(thing, ATTRIBUTES if is_table else ITEMS, origin, is_global)
        elif isinstance(thing, (list, deque, set)):
            self._hold(thing, ELEMENTS, origin, is_global)
        elif isinstance(thing, (tuple, frozenset)):
            # It cannot change, so it is only a name for what it holds.
            self._follow(Holder(thing, ELEMENTS, (), origin, is_global), islice(enumerate(thing), MOST_ITEMS))
        elif isinstance(thing, (bytearray, array)) or (
            isinstance(thing, np.ndarray) and thing.flags.writeable
        ):
            self._hold(thing, BUFFER, origin, is_global)
        elif _is_opaque(thing):
            self._hold(thing, OPAQUE, origin, is_global)
        kind: Any = type(thing)
        if kind in BUILT_IN_CONTAINERS:
            return
        if slot_names(kind):
            self._hold(thing, SLOTS, origin, is_global)
        if type(attributes := instance_dict(thing)) is dict:
            holder = self._hold(attributes, ATTRIBUTES, origin, is_global, follows=False)
            idle = _IDLE_FIELDS if isinstance(thing, torch.nn.Module) else ()
            keys = [
                key for key, value in holder.contents.items() if type(value) not in _ENDS and key not in idle
            ]
            waiting = {key for key in keys if not self._follows_all or _is_large(holder.contents[key])}
            self._follow_attributes(holder, [key for key in keys if key not in waiting])
            if waiting:
                self._waiting.append((holder, waiting))
        self._enter_classes(kind, is_global)
