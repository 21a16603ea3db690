"""A value that is equal for two steps only if they run the same operators, found without running either.

It lists all that the step's code can read: numbers by value, code by its text, and tensors by their layout. Unlike the
search in `reach.py` it must miss nothing, so it gives up at the first object or name that `trusted.py` does not know.
It keeps no tensor and no object of the user's alive.
"""

import weakref
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import torch_private as private
from ..problem import Problem
from ..step import signature
from ..trees import Branch, Leaves, Nesting
from .holders import instance_dict
from .reach import HEAP_TYPE
from .trusted import (
    PURE_CLASSES,
    OpaqueError,
    behind_operators,
    edition_of,
    is_code,
    is_pure_builtin,
    is_pure_function,
    is_torchs,
    names_in,
)

# A longer list would take as long to make as a recording.
_MOST_PARTS = 3000
_BY_VALUE = frozenset((bool, int, str, NoneType, torch.dtype, torch.device, torch.memory_format, torch.Size))
# Equal numbers may have zeros of different sign, and equal ranges different ends.
_BY_TEXT = frozenset((float, complex, np.float64, range, type(...)))
_CALLED_ON_CLASS = "__new__", "__init__", "__class_getitem__"
# No operation on an instance calls these, unless it is formatted.
_IDLE_METHODS = frozenset(
    (*_CALLED_ON_CLASS, "__repr__", "__init_subclass__", "__replace__", "__getstate__", "__setstate__")
)
# `parameters` and its kin read attributes that no code names. `float` and its kin are taken for a tensor's.
_MODULE_METHODS = {
    name: value
    for name, value in vars(nn.Module).items()
    if callable(value)
    and name not in private.MODULE_CALLS
    and (name == "__repr__" or not hasattr(Tensor, name))
}


class Fingerprint(NamedTuple):
    key: Hashable
    # All that the step can reach, in the same order for the same key.
    tensors: Leaves


class _Walk:
    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.tensors: Leaves = []
        # By id: the number of each object, and the object, so that its id is not used again.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._classes: set[type] = set()
        # The attributes that any code so far looks up, and the places where it may find them. `**` calls `keys`.
        self._names: dict[str, None] = {"keys": None}
        self._namespaces: list[Mapping[str, Any]] = []
        # Whether any function or layer so far is torch's, and written in Python.
        self._enters_torch = False

    def add(self, thing: Any) -> None:
        kind, parts = type(thing), self.parts
        if kind in _BY_VALUE:
            parts += kind, thing
        elif kind in _BY_TEXT:
            parts += kind, repr(thing)
        elif id(thing) in self._seen:
            parts.append(self._seen[id(thing)][0])
        elif len(parts) > _MOST_PARTS:
            raise OpaqueError
        else:
            self._seen[id(thing)] = len(self._seen), thing
            enter = _ENTRANCES.get(kind)
            parts.append(weakref.ref(kind) if enter is None else kind)
            (enter or _Walk._instance)(self, thing)

    def add_attributes(self) -> None:
        """Looks every name up in every namespace. What is found may bring more of both."""
        done: list[int] = []
        is_growing = True
        while is_growing:
            names, is_growing = list(self._names), False
            done += [0] * (len(self._namespaces) - len(done))
            for at, count in enumerate(done):
                namespace, done[at] = self._namespaces[at], len(names)
                for name in filter(namespace.__contains__, names[count:]):
                    self.parts += at, name
                    self.add(namespace[name])
                    is_growing = True

    def add_torch(self) -> None:
        """What torch's own Python calls may have been patched. To compare all of that is slow, and rarely needed."""
        callees = behind_operators()(vars(torch))
        if set(map(type, callees)) != {BuiltinFunctionType}:
            raise OpaqueError
        self.parts += edition_of(Tensor), callees
        if self._enters_torch or not vars(Tensor).keys().isdisjoint(self._names):
            self.parts += edition_of(torch), edition_of(nn.functional)

    def _sequence(self, items: Any) -> None:
        if len(items) > _MOST_PARTS:
            raise OpaqueError
        self.parts.append(len(items))
        for item in items:
            self.add(item)

    def _dictionary(self, items: dict[Any, Any]) -> None:
        if len(items) > _MOST_PARTS or getattr(items, "__dict__", None):
            raise OpaqueError
        self.parts.append(len(items))
        for key, value in list(items.items()):
            self.add(key)
            self.add(value)

    def _nesting(self, nesting: Nesting) -> None:
        if not has_plain_containers(nesting.outline):
            raise OpaqueError
        self._outline(nesting.outline)
        self.add(nesting.others or None)

    def _outline(self, outline: Branch | None) -> None:
        if outline is None:
            return self.parts.append(None)
        self._sequence((outline.kind, outline.keys, len(outline.children)))
        for child in outline.children:
            self._outline(child)

    def _tensor(self, tensor: Tensor) -> None:
        if not private.is_plain(tensor):
            raise OpaqueError
        self.tensors.append(tensor)
        self.parts += (
            signature(tensor),
            tensor.stride(),
            tensor.is_conj(),
            tensor.is_neg(),
            tensor.is_inference(),
        )
        self._namespace(tensor.__dict__)
        if type(tensor) is not Tensor:
            self._torchs_class(nn.Parameter)

    def _namespace(self, namespace: Mapping[str, Any]) -> None:
        self.parts.append(bool(namespace))
        if namespace:
            self._namespaces.append(namespace)

    def _builtin(self, function: BuiltinFunctionType) -> None:
        if not is_pure_builtin(function):
            raise OpaqueError
        self.parts.append(function)

    def _function(self, function: FunctionType) -> None:
        code, variables = function.__code__, function.__globals__
        has_extras = bool(function.__defaults__ or function.__kwdefaults__ or function.__dict__)
        self.parts += code, has_extras
        if has_extras:
            self._sequence((function.__defaults__, function.__kwdefaults__))
            self._namespace(function.__dict__)
        if is_torchs(variables.get("__name__")):
            if not is_pure_function(function):
                raise OpaqueError
            self._enters_torch = True
            return
        if (names := names_in(code)) is None or type(variables) is not dict:
            raise OpaqueError
        self._names |= dict.fromkeys(names.attributes)
        for cell in function.__closure__ or ():
            self.add(cell.cell_contents)
        for name in names.globals:
            self.add(variables[name] if name in variables else function.__builtins__[name])  # type: ignore[attr-defined]

    def _module(self, module: ModuleType) -> None:
        if "__getattr__" in vars(module) and module is not torch:
            raise OpaqueError
        self._namespace(vars(module))

    def _class(self, kind: type) -> None:
        self.parts.append(weakref.ref(kind))
        if kind not in PURE_CLASSES:
            self._bases(kind)
            if issubclass(kind, nn.Module):
                raise OpaqueError
            for base in kind.__mro__:
                if base is not object and base is not tuple:
                    self._sequence([vars(base).get(name) for name in _CALLED_ON_CLASS])

    def _bases(self, kind: type) -> None:
        if type(kind) is not type and type(kind) is not ABCMeta:
            raise OpaqueError
        for base in kind.__mro__[:-1]:
            self.parts.append(weakref.ref(base))
            if base is nn.Module:
                self._torchs_class(base)
                self._names |= dict.fromkeys(private.MODULE_CALLS)
            elif base is not tuple and base not in self._classes:
                if is_torchs(base.__module__) or not base.__flags__ & HEAP_TYPE:
                    raise OpaqueError
                self._classes.add(base)
                self._namespace(vars(base))
                self._sequence([item for item in vars(base).items() if _is_operation(*item)])

    def _torchs_class(self, kind: type) -> None:
        if kind not in self._classes:
            self._classes.add(kind)
            self.parts.append(edition := edition_of(kind))
            self._namespace(edition.data)
            self._namespace(_MODULE_METHODS if kind is nn.Module else {})

    def _instance(self, thing: Any) -> None:
        kind, attributes = type(thing), instance_dict(thing)
        if issubclass(kind, nn.Module):
            if attributes is None or private.has_hooks(attributes):
                raise OpaqueError
            if kind.__module__.startswith("torch.nn.modules.") and kind is not nn.Module:
                return self._layer(kind, attributes)
            for name in private.MODULE_TABLES:
                self._namespace(attributes[name])
        self._bases(kind)
        self._namespace(attributes or {})
        if issubclass(kind, tuple):
            self._sequence(tuple.__getitem__(thing, slice(None)))

    def _layer(self, kind: type, attributes: dict[str, Any]) -> None:
        """One of torch's own, which may read any of its attributes."""
        # Only a container is known to do nothing with its parts but call them.
        if attributes["_modules"] and kind.__module__ != nn.Sequential.__module__:
            raise OpaqueError
        self._enters_torch = True
        for base in kind.__mro__[:-1]:
            self._torchs_class(base)
        for name, value in list(attributes.items()):
            if name not in private.HOOK_FIELDS:
                self.parts.append(name)
                self.add(value)
        self.parts.append(None)


def _is_operation(name: str, value: Any) -> bool:
    """Whether Python may call it without its name being in the code, as for `a + b`."""
    is_special = (
        name.startswith("__") and name not in _IDLE_METHODS and name not in ("__dict__", "__weakref__")
    )
    return is_special and is_code(value)


def _by_parts(*names: str) -> Callable[[_Walk, Any], None]:
    return lambda walk, thing: walk._sequence([getattr(thing, name) for name in names])


_ENTRANCES: dict[type, Callable[[_Walk, Any], None]] = {
    **dict.fromkeys((Tensor, nn.Parameter), _Walk._tensor),
    **dict.fromkeys((tuple, list), _Walk._sequence),
    **dict.fromkeys((dict, OrderedDict), _Walk._dictionary),
    **dict.fromkeys((type, type(Tensor)), _Walk._class),
    Nesting: _Walk._nesting,
    FunctionType: _Walk._function,
    BuiltinFunctionType: _Walk._builtin,
    ModuleType: _Walk._module,
    MethodType: _by_parts("__func__", "__self__"),
    partial: _by_parts("func", "args", "keywords", "__dict__"),
    property: _by_parts("fget"),
    staticmethod: _by_parts("__func__"),
    slice: _by_parts("start", "stop", "step"),
    SimpleNamespace: _by_parts("__dict__"),
    # A field of a named tuple, which reduces to its position.
    type(Fingerprint.key): lambda walk, field: walk.add(field.__reduce__()[1][0]),
}


def has_plain_containers(outline: Branch | None) -> bool:
    """Others are opened by code that is not the step's, or have objects of the user's for keys."""
    if outline is None:
        return True
    if outline.kind is dict:
        is_plain = _BY_VALUE.issuperset(map(type, outline.keys))
    else:
        is_plain = outline.kind in (tuple, list) or private.pytree.is_namedtuple_class(outline.kind)
    return is_plain and all(map(has_plain_containers, outline.children))


@lru_cache(maxsize=256)
def _ranks(strides: tuple[int, ...]) -> Hashable:
    """The order of a slice's axes in memory, which is all that its copy keeps, and does not change with the length."""
    return tuple(map(sorted({0, *strides}).index, strides))


def fingerprint_of(problem: Problem) -> Fingerprint | None:
    """`None` if the step may depend on something that cannot be listed."""
    if private.has_function_modes() or any(private.global_module_hooks().values()):
        return None
    walk, step = _Walk(), problem.user_step
    parts = walk.parts
    parts += problem.checkpoint, problem.stops, problem.step is step, private.ambient_modes(problem.init)
    parts += torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    parts.append(private.kernel_flags())
    parts.append(tuple([(signature(leaf), leaf.stride()) for leaf in problem.init]))
    parts.append(
        tuple([(leaf.shape[1:], signature(leaf)[1:], _ranks(leaf.stride()[1:])) for leaf in problem.xs])
    )
    try:
        is_bare = step.carry.is_bare and step.x.is_bare and step.args is None and not problem.args
        walk.add(None if is_bare else (step.carry, step.x, step.args, problem.args))
        walk.add(step.function if problem.made_of is None else problem.made_of())
        walk.add_attributes()
        walk.add_torch()
    # A variable may be unset, or another thread may change a container meanwhile.
    except (OpaqueError, KeyError, ValueError, RuntimeError):
        return None
    return Fingerprint(tuple(parts), walk.tensors)
