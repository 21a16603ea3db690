"""The search for the Python objects that a step can reach, and so might change.

It follows closures, default arguments, attributes, items and hooks. Of globals, classes and modules it follows what
the code that it has found mentions by name. It does not enter the code of torch, NumPy or the standard library.
"""

import dis
import gc
import logging
import random
import sys
import threading
import weakref
from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    NoneType,
)
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import torch_private as private
from .holders import (
    ASKED,
    ATTRIBUTES,
    BUFFER,
    CELLS,
    CLASS_ATTRIBUTES,
    DEFAULTS,
    ELEMENTS,
    GLOBALS,
    ITEMS,
    MOST_COPIED_BYTES,
    OPAQUE,
    SLOTS,
    Access,
    Holder,
    Variables,
    instance_dict,
    slot_names,
)

MOST_OBJECTS = 20_000
# Of a longer container only so many items are entered, and only if some code mentions its name.
MOST_ITEMS = 1000
# The flag of a class that was made at run time.
HEAP_TYPE = 1 << 9

SCALARS = frozenset((bool, int, float, complex, str, bytes, NoneType, range, torch.Size))
BUILT_IN_CONTAINERS = frozenset((dict, OrderedDict, defaultdict, list, deque, set, tuple, frozenset))
_DICTIONARY_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_ENDS = {*SCALARS, torch.dtype, torch.device, CodeType, object}
_IDLE_FIELDS = private.IDLE_MODULE_FIELDS | private.RNN_CACHES
_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"torch", "numpy", "blocksparse"}
# Methods that torch calls for the user.
_CALLED_BY_TORCH = frozenset(("forward", "backward", "setup_context"))
_CALLED_BY_CLASS = frozenset(("__init__", "__new__", "__post_init__"))


# `Holder(...)`, without a call of Python.
_new_holder: Callable[[tuple[Any, ...]], Holder] = partial(tuple.__new__, Holder)


class Unwatched:
    """The search does not enter instances of this class."""

    __slots__ = ()


_CLOSED = (Unwatched, torch.Tensor, torch.Generator, logging.Logger, threading.Thread, np.generic, Enum)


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
        if base.__flags__ & HEAP_TYPE and (base.__module__ == "builtins" or not is_library(base.__module__))
    )


def shared_generators() -> dict[str, Any]:
    """The random generators behind the functions of Python and NumPy. Any code may draw from them."""
    found = {"Python's random numbers": random.random.__self__}  # type: ignore[attr-defined]
    if (module := sys.modules.get("numpy.random")) is not None:
        found["NumPy's random numbers"] = module.rand.__self__
    return found


@lru_cache(maxsize=1)
def _shared_holders(_bit_generator: object) -> list[Holder]:
    hooks = [Holder(each, ITEMS, {}, name, False) for name, each in private.global_module_hooks().items()]
    return hooks + Search(shared_generators()).holders


def shared_holders() -> list[Holder]:
    """Of those generators and of torch's global hooks. They are the same for every step, so they are found once."""
    module = sys.modules.get("numpy.random")
    return [
        _new_holder((owner, access, access.read(owner), origin, is_global))
        for owner, access, _, origin, is_global in _shared_holders(module and module.get_bit_generator())
    ]


def _is_opaque(kind: type) -> bool:
    if (module := sys.modules.get("numpy.random")) is not None and issubclass(
        kind, (module.Generator, module.RandomState, module.BitGenerator)
    ):
        return True
    advance = getattr(kind, "__next__", None)
    return issubclass(kind, random.Random) or not (advance is None or isinstance(advance, FunctionType))


def _is_large(thing: Any) -> bool:
    # `isinstance` would ask a proxy for its class, which fails once its object is gone.
    if issubclass(type(thing), np.ndarray):
        return bool(thing.nbytes > MOST_COPIED_BYTES)
    return issubclass(type(thing), (list, dict, set, deque, tuple)) and len(thing) > MOST_ITEMS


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
                for enter in _entrances(type(thing)):  # type: ignore[arg-type]
                    enter(self, thing, origin, is_global)
        self.is_cut |= bool(near)

    def _push(self, things: Iterable[Any], origin: Any, is_global: bool) -> None:
        self._queues[is_global].extend((thing, origin) for thing in things if type(thing) not in _ENDS)

    def _follow(self, holder: Holder, pairs: Iterable[tuple[Any, Any]]) -> None:
        self._queues[holder.is_global].extend(
            [(value, (holder, key)) for key, value in pairs if type(value) not in _ENDS]
        )

    def _hold(self, owner: Any, access: Access, origin: Any, is_global: bool, follows: bool = True) -> Holder:
        contents = access.read(owner)
        holder = _new_holder((owner, access, contents, origin, is_global))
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

    def _enter_tensor(self, tensor: torch.Tensor, origin: Any, is_global: bool) -> None:
        self._hold(tensor.__dict__, ATTRIBUTES, origin, is_global)

    def _enter_method(self, method: Any, origin: Any, is_global: bool) -> None:
        if type(method) is BuiltinMethodType:
            self.names.add(method.__name__)
        self._push([method.__self__], "self" if type(method) is MethodType else origin, is_global)
        self._push([getattr(method, "__func__", None)], origin, True)

    def _enter_wrapper(self, wrapper: Any, origin: Any, is_global: bool) -> None:
        self._push(
            [wrapper()] if type(wrapper) is weakref.ref else gc.get_referents(wrapper), origin, is_global
        )

    def _enter_proxy(self, proxy: Any, origin: Any, is_global: bool) -> None:
        # Only a bound method gives away what a weak proxy stands for.
        with suppress(ReferenceError, AttributeError):
            self._push([proxy.__sizeof__.__self__], origin, is_global)

    def _enter_class(self, kind: type, _: Any, is_global: bool) -> None:
        self.names |= _CALLED_BY_CLASS
        self._enter_bases(kind, is_global)

    def _enter_module(self, module: ModuleType, *_: Any) -> None:
        if not is_library(module.__name__):
            self._modules.append((module, set()))
        elif module.__name__.endswith("random"):
            self.names.add("random")

    def _enter_function(self, function: FunctionType, origin: Any, is_global: bool) -> None:
        if function.__closure__:
            self._hold(function, CELLS, origin, is_global)
        if is_library(function.__globals__.get("__name__")):
            # To hold it is as good as to mention it.
            self.names.add(function.__name__)
            return
        mentioned, self.has_user_code = mentions(function.__code__), True
        self.names |= mentioned.names
        if function.__defaults__ or function.__kwdefaults__:
            self._hold(function, DEFAULTS, origin, is_global)
        self._hold(function.__dict__, ATTRIBUTES, function.__name__, is_global)
        if mentioned.globals:
            self._hold(Variables(function.__globals__, mentioned.globals), GLOBALS, origin, True)
        self._push(map(sys.modules.get, mentioned.imports), origin, True)

    def _enter_bases(self, kind: type, is_global: bool) -> None:
        for base in own_classes(kind):
            if id(base.__mro__) not in self.found:
                self.found[id(base.__mro__)], self.has_user_code = base, True
                holder = self._hold(base, CLASS_ATTRIBUTES, base.__name__, is_global, follows=False)
                special = {name for name in holder.contents if name.startswith("__")} - _CALLED_BY_CLASS
                self._follow_attributes(holder, [n for n in sorted(special) if callable(holder.contents[n])])
                self._waiting.append((holder, holder.contents.keys() - special))

    def _enter_dictionary(self, items: dict[Any, Any], origin: Any, is_global: bool) -> None:
        is_table = type(origin) is tuple and origin[1] in private.MODULE_TABLES
        self._hold(items, ATTRIBUTES if is_table else ITEMS, origin, is_global)

    def _enter_collection(self, elements: Any, origin: Any, is_global: bool) -> None:
        self._hold(elements, ELEMENTS, origin, is_global)

    def _enter_tuple(self, elements: Any, origin: Any, is_global: bool) -> None:
        """It cannot change, so it is only a name for what it holds."""
        self._follow(
            Holder(elements, ELEMENTS, (), origin, is_global), islice(enumerate(elements), MOST_ITEMS)
        )

    def _enter_buffer(self, buffer: Any, origin: Any, is_global: bool) -> None:
        if not isinstance(buffer, np.ndarray) or buffer.flags.writeable:
            self._hold(buffer, BUFFER, origin, is_global)
        elif isinstance(buffer.base, np.ndarray):
            self._push([buffer.base], origin, is_global)
        if isinstance(buffer, np.ndarray) and buffer.dtype == object:
            self._push(buffer.flat[:MOST_ITEMS], origin, is_global)

    def _enter_opaque(self, thing: Any, origin: Any, is_global: bool) -> None:
        self._hold(thing, OPAQUE, origin, is_global)

    def _enter_asked(self, thing: Any, origin: Any, is_global: bool) -> None:
        access = next(access for kind, access in ASKED.items() if isinstance(thing, kind))
        self._hold(thing, access, origin, is_global)

    def _enter_attributes(self, thing: Any, origin: Any, is_global: bool) -> None:
        kind: Any = type(thing)
        if slot_names(kind):
            self._hold(thing, SLOTS, origin, is_global)
        if type(attributes := instance_dict(thing)) is dict:
            holder = self._hold(attributes, ATTRIBUTES, origin, is_global, follows=False)
            contents, idle = holder.contents, _IDLE_FIELDS if issubclass(kind, torch.nn.Module) else ()
            if keys := [
                key for key, value in contents.items() if key not in idle and type(value) not in _ENDS
            ]:
                waiting = {key for key in keys if not self._follows_all or _is_large(contents[key])}
                self._follow(holder, [(key, contents[key]) for key in keys if key not in waiting])
                if waiting:
                    self._waiting.append((holder, waiting))
        self._enter_bases(kind, is_global)


_Entrance = Callable[[Search, Any, Any, bool], None]

_BY_TYPE: dict[type, _Entrance] = {
    **dict.fromkeys((torch.Tensor, torch.nn.Parameter), Search._enter_tensor),
    FunctionType: Search._enter_function,
    **dict.fromkeys((MethodType, BuiltinMethodType, MethodWrapperType), Search._enter_method),
    **dict.fromkeys((partial, property, staticmethod, classmethod, weakref.ref), Search._enter_wrapper),
    **dict.fromkeys(_DICTIONARY_VIEWS, Search._enter_wrapper),
    **dict.fromkeys(weakref.ProxyTypes, Search._enter_proxy),
}
_CONTENTS: dict[tuple[type, ...], _Entrance] = {
    (dict,): Search._enter_dictionary,
    (list, deque, set): Search._enter_collection,
    (tuple, frozenset): Search._enter_tuple,
    (bytearray, array, np.ndarray): Search._enter_buffer,
    tuple(ASKED): Search._enter_asked,
}


@lru_cache(maxsize=1024)
def _entrances(kind: type) -> tuple[_Entrance, ...]:
    """The ways into an object of this type."""
    if kind in _BY_TYPE:
        return (_BY_TYPE[kind],)
    if issubclass(kind, (type, ModuleType)):
        return (Search._enter_class if issubclass(kind, type) else Search._enter_module,)
    if issubclass(kind, _CLOSED):
        return ()
    contents = [enter for bases, enter in _CONTENTS.items() if issubclass(kind, bases)]
    if not contents and _is_opaque(kind):
        contents.append(Search._enter_opaque)
    return tuple(contents) if kind in BUILT_IN_CONTAINERS else (*contents, Search._enter_attributes)
