"""The code whose operators follow from its arguments alone. Whatever is not named here may read anything."""

import dis
import gc
import inspect
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from operator import itemgetter
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._native.scan import match_copies
from .. import torch_private as private


class OpaqueError(Exception):
    """Only running the step shows what it does."""


PURE_CLASSES = frozenset(
    (
        *(bool, complex, dict, enumerate, filter, float, int, list, map, range, reversed, slice, tuple, zip),
        *(AssertionError, IndexError, KeyError, NotImplementedError, RuntimeError, TypeError, ValueError),
        *(Tensor, torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo, torch.no_grad),
    )
)
_PURE_BUILTINS = frozenset(
    (abs, all, any, divmod, isinstance, len, max, min, pow, round, sorted, sum, tuple.__new__)
)
_PURE_MODULES = ("torch.functional", "torch.nn.functional")
# What a fingerprint holds of a tensor, its methods that are operators by another name, and those that only raise.
_TENSOR_NAMES = frozenset(
    "H T bfloat16 bool byte cdouble cfloat device dim double dtype float half int is_complex is_cpu "  # noqa: SIM905
    "is_cuda is_floating_point long name ndim new_tensor numel requires_grad shape size type "
    "cholesky eig lstsq qr solve".split()
)
# These pass for operators, but read or change more than a tensor's values.
_IMPURE_OPERATORS = ("grad", "detach_", "requires_grad_", "from_file")
# These reach attributes by a name that is not in the code, or lead to other frames.
_INDIRECT_NAMES = ("format", "format_map", "gi_frame", "cr_frame", "ag_frame")
_INDIRECT_INSTRUCTIONS = ("IMPORT_", "MATCH_CLASS", "LOAD_BUILD_CLASS", "STORE_ATTR", "DELETE_ATTR")
_IMPORTED_BY_TORCH = ("builtins", "typing", "typing_extensions", "warnings", "_py_warnings")
_WRAPPED: dict[type, str] = {
    **dict.fromkeys((MethodType, classmethod, staticmethod), "__func__"),
    property: "fget",
    type(lru_cache(len)): "__wrapped__",
}


class Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]


@lru_cache(maxsize=4096)
def _is_pure_operator(name: str) -> bool:
    is_impure = name.startswith(("_", "as_strided")) or name in _IMPURE_OPERATORS
    return not is_impure and private.gives_tensors(name)


def _is_safe_attribute(name: str) -> bool:
    """The code does not say whose attribute it is, so it must be safe on a tensor, a string or a function."""
    if name.startswith("__") or name in _INDIRECT_NAMES:
        return False
    return not hasattr(Tensor, name) or name in _TENSOR_NAMES or _is_pure_operator(name)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names | None:
    """All that a function and those that it defines can look up. `None` if the code does not show that."""
    variables: list[str] = []
    attributes: list[str] = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            if (inner := names_in(constant)) is None:
                return None
            variables += inner.globals
            attributes += inner.attributes
    formats = any(isinstance(constant, str) and "%" in constant for constant in code.co_consts)
    for each in dis.get_instructions(code):
        if each.opname.startswith(_INDIRECT_INSTRUCTIONS):
            return None
        formats |= each.opname.startswith("FORMAT_")
        if each.opname.endswith("_GLOBAL"):
            variables.append(each.argval)
        elif each.opcode in dis.hasname:
            if not _is_safe_attribute(each.argval):
                return None
            attributes.append(each.argval)
    return Names(tuple(dict.fromkeys(variables)), tuple(dict.fromkeys(attributes + ["__repr__"] * formats)))


def is_torchs(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "torch"


def is_pure_builtin(function: BuiltinFunctionType) -> bool:
    module = function.__module__
    if is_torchs(module):
        return _is_pure_operator(function.__name__)
    return module == "math" or function in _PURE_BUILTINS


def is_pure_function(function: FunctionType) -> bool:
    """For one of torch's."""
    return function.__globals__["__name__"] in _PURE_MODULES or function is torch.is_tensor


def is_code(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


def _is_unpatched(value: Any) -> bool:
    if type(value) in _WRAPPED:
        return _is_unpatched(getattr(value, _WRAPPED[type(value)]))
    if isinstance(value, type) or not is_code(value):
        return True
    origin = value.__globals__.get("__name__") if type(value) is FunctionType else type(value).__module__
    return is_torchs(origin) or origin in _IMPORTED_BY_TORCH


@cache
def behind_operators() -> Callable[[dict[str, Any]], tuple[Any, ...]]:
    """Picks from torch's attributes those that a tensor's operators call, as `2 ** x` calls `torch.pow`."""
    methods = [inspect.unwrap(value) for name, value in vars(Tensor).items() if name.startswith("__")]
    names = {name for each in methods if type(each) is FunctionType for name in each.__code__.co_names}
    return itemgetter(
        *sorted(name for name in names if callable(vars(torch).get(name)) and _is_pure_operator(name))
    )


class Edition:
    """Stands for the attributes of one of torch's modules or classes, for as long as they stay the same."""

    def __init__(self, owner: ModuleType | type, attributes: dict[str, Any]) -> None:
        patches = {name for name, value in attributes.items() if not _is_unpatched(value)}
        # transformers adds a method to every module. A call of a module uses no public one but `forward`.
        self.is_unpatched = all(
            owner is torch.nn.Module and not name.startswith("_") and name != "forward" for name in patches
        )
        # Anyone may have put these there, and they may change within.
        self.data = {name: each for name, each in attributes.items() if name in patches or not is_code(each)}


# Each with the attributes, and a copy of them.
_editions: dict[Any, tuple[Edition, list[Mapping[str, Any]], list[dict[str, Any]]]] = {}


def edition_of(owner: ModuleType | type) -> Edition:
    known = _editions.get(owner)
    if known is None or not match_copies(known[1], known[2]):
        # A class shows its attributes through a view, which would have to be copied at each call.
        attributes = gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)
        copy = attributes.copy()
        known = _editions[owner] = Edition(owner, copy), [attributes], [copy]
    if not known[0].is_unpatched:
        raise OpaqueError
    return known[0]
