"""Walking a tree of containers and modules, and what a selector may know about each leaf."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree


@dataclass
class Leaf:
    """A value with every dotted name and owning module that it has. A bare leaf has no name."""

    value: Any
    names: list[str] = field(default_factory=list)
    owners: list[nn.Module] = field(default_factory=list)


@dataclass
class Position:
    """One place of a leaf in a tree."""

    leaf: Leaf
    is_repeat: bool
    is_buffer: bool = False


class Tree:
    """A tree flattened to positions, in which a module stands for a dict of its tensors by dotted name."""

    def __init__(self, root: Any) -> None:
        self._tensors: dict[int, Leaf] = {}
        self._root = self._walk(root, ())

    def positions(self) -> Iterator[Position]:
        return _positions(self._root)

    def map(self, result: Callable[[Position], Any], *, omit_none: bool = False) -> Any:
        """The tree with each leaf replaced; `omit_none` drops a module's names whose result is None."""

        def build(node: "_Node") -> Any:
            if node is None:
                return None
            if isinstance(node, Position):
                return result(node)
            if isinstance(node, dict):
                results = {name: result(position) for name, position in node.items()}
                return {name: value for name, value in results.items() if value is not None or not omit_none}
            children, spec = node
            return pytree.tree_unflatten([build(child) for child in children], spec)

        return build(self._root)

    def _walk(self, node: Any, path: tuple[str, ...]) -> "_Node":
        if node is None:
            return None
        if isinstance(node, nn.Module):
            return self._walk_module(node, path)
        children, spec = split(node)
        if spec.is_leaf():
            return self._place(node, path)
        keyed = zip(child_keys(node, len(children)), children, strict=True)
        return [self._walk(child, (*path, key)) for key, child in keyed], spec

    def _walk_module(self, root: nn.Module, path: tuple[str, ...]) -> dict[str, Position]:
        modules = list(root.named_modules(remove_duplicate=False))
        listed: dict[int, tuple[str, Position]] = {}
        for is_buffer, (prefix, module) in itertools.product((False, True), modules):
            members = module.named_buffers if is_buffer else module.named_parameters
            for name, tensor in members(prefix, recurse=False, remove_duplicate=False):
                position = self._place(tensor, (*path, name))
                position.is_buffer = is_buffer
                position.leaf.owners.append(module)
                listed.setdefault(id(tensor), (name, position))
        return dict(listed.values())

    def _place(self, value: Any, path: tuple[str, ...]) -> Position:
        # Only tensors are tied by identity: equal small integers and strings are one object by accident.
        is_repeat = id(value) in self._tensors
        leaf = self._tensors.setdefault(id(value), Leaf(value)) if isinstance(value, Tensor) else Leaf(value)
        if path:
            leaf.names.append(".".join(path))
        return Position(leaf, is_repeat)


# None, a leaf, a module, or a container's children with the recipe that rebuilds it.
_Node = Position | dict[str, Position] | tuple[list[Any], pytree.TreeSpec] | None


def _positions(node: _Node) -> Iterator[Position]:
    if isinstance(node, Position):
        yield node
    elif isinstance(node, dict):
        yield from node.values()
    elif node is not None:
        for child in node[0]:
            yield from _positions(child)


def split(node: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """Flatten one level of a container. For a leaf the spec says so."""
    return pytree.tree_flatten(node, is_leaf=lambda child: child is not node)


def child_keys(node: Any, count: int) -> list[str]:
    """The part that each child of a container adds to a dotted name."""
    if isinstance(node, Mapping):
        return [str(key) for key in node]
    try:
        keyed, _ = pytree.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    except ValueError:  # A container registered without names for its children.
        return [str(index) for index in range(count)]
    return [str(path[0]).strip(".[]'") for path, _ in keyed]
