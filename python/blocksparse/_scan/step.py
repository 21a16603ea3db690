"""The user's step as a function of flat lists of leaves, held to the contract on every call."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .errors import ScanError
from .torch_private import pytree, version, without_torch_functions

Leaves = list[Tensor]
FlatStep = Callable[[Leaves, Leaves], tuple[Leaves, Leaves]]


class Nesting:
    """The containers around the tensors of one pytree, learnt from an example."""

    def __init__(self, name: str, example: Any, *, none_allowed: bool = False) -> None:
        self.name = name
        leaves, self._spec = pytree.tree_flatten(example)
        self._is_bare = isinstance(example, Tensor)
        self._is_tuple = type(example) is tuple and all(isinstance(item, Tensor) for item in example)
        self._count = len(leaves)
        self._places = [place for place, leaf in enumerate(leaves) if leaf is not None or not none_allowed]
        self._check_tensors([leaves[place] for place in self._places])

    def leaf_name(self, index: int) -> str:
        numbered = pytree.tree_unflatten(range(self._count), self._spec)
        paths = {place: path for path, place in pytree.tree_leaves_with_path(numbered)}
        return self.name + pytree.keystr(paths[self._places[index]])

    def flatten(self, tree: Any) -> Leaves:
        """The tensors of a tree like the example; dictionaries are matched by key."""
        if self._is_bare:
            return self._check_tensors([tree])
        if self._is_tuple and type(tree) is tuple and len(tree) == self._count:
            return self._check_tensors(list(tree))
        try:
            leaves = self._spec.flatten_up_to(tree)
        except ValueError as error:
            raise ScanError(f"the nesting of {self.name} must not change between steps: {error}") from None
        if sum(leaf is not None for leaf in leaves) > len(self._places):
            raise ScanError(f"the nesting of {self.name} must not change between steps: a None was replaced")
        return self._check_tensors([leaves[place] for place in self._places])

    def unflatten(self, tensors: Sequence[Tensor]) -> Any:
        if self._is_bare:
            return tensors[0]
        if self._is_tuple:
            return tuple(tensors)
        leaves: list[Tensor | None] = [None] * self._count
        for place, tensor in zip(self._places, tensors, strict=True):
            leaves[place] = tensor
        return pytree.tree_unflatten(leaves, self._spec)

    def _check_tensors(self, leaves: list[Any]) -> Leaves:
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                raise ScanError(
                    f"{self.leaf_name(index)} must be a tensor, but has type {type(leaf).__name__}"
                )
        return leaves


def _unwatched() -> AbstractContextManager[Any]:
    """Under a recording's function mode, each read of a tensor's attribute would be a call into Python."""
    return nullcontext() if torch.compiler.is_dynamo_compiling() else without_torch_functions()


def _kinds(leaves: Leaves) -> list[tuple[Any, ...]]:
    with _unwatched():
        return [(leaf.shape, leaf.dtype, leaf.device) for leaf in leaves]


def _check_same_kinds(nesting: Nesting, leaves: Leaves, expected: list[tuple[Any, ...]]) -> None:
    found = _kinds(leaves)
    if found == expected:
        return
    for index, (old, new) in enumerate(zip(expected, found, strict=True)):
        for what, before, after in zip(("shape", "dtype", "device"), old, new, strict=True):
            if before != after:
                advice = "; give init the one that the step produces" if nesting.name == "carry" else ""
                raise ScanError(
                    f"the {what} of {nesting.leaf_name(index)} must not change between steps, "
                    f"but went from {before} to {after}{advice}"
                )


class Step:
    """Calls `combine_fn` on leaves. The nesting of `y` is known after the first call."""

    def __init__(self, combine_fn: Callable[..., Any], init: Any, xs: Nesting) -> None:
        self.combine_fn = combine_fn
        self.carry = Nesting("carry", init)
        self.x = xs
        self.y: Nesting | None = None
        self._carry_kinds = _kinds(self.carry.flatten(init))
        self._y_kinds: list[tuple[Any, ...]] = []

    def __call__(self, carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        versions = self._versions(carry + x)
        result = self.combine_fn(self.carry.unflatten(carry), self.x.unflatten(x))
        if versions != self._versions(carry + x):
            self._refuse_change(carry, x, versions)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            size = f" of {len(result)} items" if isinstance(result, (tuple, list)) else ""
            raise ScanError(f"combine_fn must return a pair (carry, y), not a {type(result).__name__}{size}")
        new_carry = self.carry.flatten(result[0])
        _check_same_kinds(self.carry, new_carry, self._carry_kinds)
        if self.y is None:
            self.y = Nesting("y", result[1], none_allowed=True)
            self._y_kinds = _kinds(self.y.flatten(result[1]))
        y = self.y.flatten(result[1])
        _check_same_kinds(self.y, y, self._y_kinds)
        return new_carry, y

    @staticmethod
    def _versions(leaves: Leaves) -> list[int]:
        if torch.compiler.is_dynamo_compiling():
            return []
        with without_torch_functions():
            return list(map(version, leaves))

    def _refuse_change(self, carry: Leaves, x: Leaves, versions: list[int]) -> None:
        index = next(index for index, leaf in enumerate(carry + x) if version(leaf) != versions[index])
        name = self.carry.leaf_name(index) if index < len(carry) else self.x.leaf_name(index - len(carry))
        raise ScanError(f"combine_fn modified its argument {name} in place; write a = a + b for a += b")
