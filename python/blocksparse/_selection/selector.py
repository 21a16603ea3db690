"""`m`, a test of one leaf, and its algebra."""

import numbers
import types
import typing
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from .tree import Leaf

_Kind = Literal["everything", "class", "owner", "predicate", "named", "has", "has_not", "or", "and", "not"]
_MISSING = object()


class Algebra:
    """The operators of anything that stands for a selector. Each returns an `m`."""

    def _selector(self) -> "m":
        raise NotImplementedError

    def __or__(self, other: Any) -> "m":
        return _join("or", self, other)

    def __ror__(self, other: Any) -> "m":
        return _join("or", other, self)

    def __and__(self, other: Any) -> "m":
        return _join("and", self, other)

    def __rand__(self, other: Any) -> "m":
        return _join("and", other, self)

    def __invert__(self) -> "m":
        selector = self._selector()
        return m(selector._operands[0]) if selector._kind == "not" else _make("not", selector)

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no truth value; write &, | and ~ in place of and, or and not")

    def has(self, /, **attrs: Any) -> "m":
        """This selector, and every attribute of the leaf exists and is equal."""
        return _make("has", self._selector(), attrs)

    def has_not(self, /, **attrs: Any) -> "m":
        """This selector, and every attribute of the leaf is missing or different."""
        return _make("has_not", self._selector(), attrs)


class m(Algebra):
    """A test of one leaf, to be combined with `|`, `&` and `~`.

    `x` is None (everything), a class, a union or tuple of classes, a predicate, or another `m` or `Mask`.
    A module class matches the tensors that such a module directly owns.
    """

    __module__ = "blocksparse"

    # Plain data, so that a pickle names no private class.
    _kind: _Kind
    _operands: tuple[Any, ...]

    def __init__(self, x: Any = None) -> None:
        self._kind, self._operands = _parse(x)

    @staticmethod
    def named(glob: str, *more: str) -> "m":
        """Match dotted names by any of the globs. `*` crosses dots, and a leading `*.` may match nothing."""
        for each in (glob, *more):
            if not isinstance(each, str):
                raise TypeError(f'm.named takes globs such as "*.bias", got {each!r}')
        return _make("named", glob, *more)

    def __call__(self, leaf: Any) -> bool:
        """Test a bare leaf."""
        return self._matches(Leaf(leaf))

    def _selector(self) -> "m":
        return self

    def _matches(self, leaf: Leaf) -> bool:
        # Checked first, so that the answer does not depend on which operands a leaf happens to reach.
        if not leaf.names and self._needs_tree():
            raise TypeError(
                f"{self!r} tests names or owning modules, which a bare {type(leaf.value).__name__} does not "
                "have; apply it to the model or tree, as in Mask(selector)(model)"
            )
        return self._test(leaf)

    def _needs_tree(self) -> bool:
        return self._kind in ("owner", "named") or any(
            isinstance(operand, m) and operand._needs_tree() for operand in self._operands
        )

    def _test(self, leaf: Leaf) -> bool:
        operands = self._operands
        match self._kind:
            case "everything":
                return True
            case "class":
                return isinstance(leaf.value, operands)
            case "owner":
                return any(isinstance(owner, operands) for owner in leaf.owners)
            case "predicate":
                return self._ask_predicate(leaf)
            case "named":
                return any(_glob_matches(glob, name) for glob in operands for name in leaf.names)
            case "has" | "has_not":
                base, attrs = operands
                found = (_equal(getattr(leaf.value, key, _MISSING), value) for key, value in attrs.items())
                return bool(base._test(leaf)) and (all(found) if self._kind == "has" else not any(found))
            case "or":
                return any(operand._test(leaf) for operand in operands)
            case "and":
                return all(operand._test(leaf) for operand in operands)
            case "not":
                return not operands[0]._test(leaf)

    def _ask_predicate(self, leaf: Leaf) -> bool:
        try:
            return bool(self._operands[0](leaf.value))
        except Exception as error:
            which = f"the leaf {leaf.names[0]!r}" if leaf.names else "a leaf"
            error.add_note(f"while the selector {self!r} tested {which}, a {type(leaf.value).__name__}")
            raise

    def __repr__(self) -> str:
        operands = self._operands
        match self._kind:
            case "everything":
                return "m()"
            case "class" | "owner" | "predicate":
                return f"m({' | '.join(getattr(x, '__name__', None) or repr(x) for x in operands) or '()'})"
            case "named":
                return f"m.named({', '.join(map(repr, operands))})"
            case "has" | "has_not":
                attrs = ", ".join(f"{key}={value!r}" for key, value in operands[1].items())
                return f"{operands[0]._bracketed('or', 'and', 'not')}.{self._kind}({attrs})"
            case "or":
                return " | ".join(map(repr, operands))
            case "and":
                return " & ".join(operand._bracketed("or") for operand in operands)
            case "not":
                return f"~{operands[0]._bracketed('or', 'and')}"

    def _bracketed(self, *looser: _Kind) -> str:
        return f"({self!r})" if self._kind in looser else repr(self)


def _make(kind: _Kind, *operands: Any) -> m:
    selector = m()
    selector._kind, selector._operands = kind, operands
    return selector


def _join(kind: _Kind, *sides: Any) -> m:
    """A flat union or intersection, so that one built in a loop does not nest."""
    operands: list[m] = []
    for side in map(m, sides):
        operands += side._operands if side._kind == kind else [side]
    return _make(kind, *operands)


def _parse(x: Any) -> tuple[_Kind, tuple[Any, ...]]:
    if x is None:
        return "everything", ()
    if isinstance(x, Algebra):
        return x._selector()._kind, x._selector()._operands
    if isinstance(x, type | tuple) or typing.get_origin(x) is not None:
        classes = _classes(x)
        owners = tuple(cls for cls in classes if issubclass(cls, nn.Module))
        others = tuple(cls for cls in classes if cls not in owners)
        if owners and others:
            return "or", (m(others), m(owners))
        return ("owner", owners) if owners else ("class", others)
    if isinstance(x, nn.Module):
        raise TypeError(
            f"a selector cannot be an instance of {type(x).__name__}; pass the class, or name the module "
            'as in m.named("encoder.*")'
        )
    if callable(x):
        return "predicate", (x,)
    hint = f"; to match names write m.named({x!r})" if isinstance(x, str) else ""
    raise TypeError(
        "a selector is None, a class, a union or tuple of classes, a callable, an m or a Mask, "
        f"got {x!r:.80}{hint}"
    )


def _classes(x: Any) -> list[type]:
    if isinstance(x, type):
        return [x]
    if isinstance(x, tuple):
        return [cls for member in x for cls in _classes(member)]
    if typing.get_origin(x) in (typing.Union, types.UnionType):
        return _classes(typing.get_args(x))
    raise TypeError(f"a selector needs plain classes here, got {x!r:.80}; join other selectors with |")


def _glob_matches(glob: str, name: str) -> bool:
    return fnmatchcase(name, glob) or (glob.startswith("*.") and fnmatchcase(name, glob[2:]))


def _equal(left: Any, right: Any) -> bool:
    """Equality that gives one answer for tensors and arrays, in containers too."""
    if left is _MISSING or left is right:
        return left is right
    if isinstance(left, Tensor | np.ndarray):
        return _equal_arrays(left, right)
    if isinstance(right, Tensor | np.ndarray):
        return _equal_arrays(right, left)
    if any(isinstance(left, kind) and isinstance(right, kind) for kind in (list, tuple)):
        return len(left) == len(right) and all(map(_equal, left, right))
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(_equal(left[key], right[key]) for key in left)
    return bool(left == right)


def _equal_arrays(array: Tensor | np.ndarray, other: Any) -> bool:
    """Equal shapes and elements; a number equals an array that holds just that number."""
    if isinstance(array, np.ndarray) and not isinstance(other, Tensor):
        return bool(np.array_equal(array, other)) or (array.size == 1 and _equal(array.item(), other))
    try:
        tensor = torch.as_tensor(array)
        if isinstance(other, numbers.Number):
            return tensor.numel() == 1 and bool(tensor == other)
        dtype = tensor.dtype if isinstance(other, list | tuple) and tensor.is_floating_point() else None
        other = torch.as_tensor(other, dtype=dtype, device=tensor.device)
        return bool(tensor.shape == other.shape and (tensor.to_dense() == other.to_dense()).all())
    except (TypeError, ValueError, RuntimeError):  # Not numbers, or a meta tensor, which has no values.
        return False
