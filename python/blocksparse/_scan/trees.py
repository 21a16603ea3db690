"""The containers around a step's tensors: pytrees, and dataclasses whether registered or not."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .errors import ScanError
from .torch_private import pytree_node

Leaves = list[Tensor]

NUMBERS = (bool, int, float, complex)


class Branch(NamedTuple):
    """A container without its contents."""

    kind: type
    # The keys of a dictionary, the fields of a dataclass, or the context of a registered node.
    keys: Any
    # `None` stands for a leaf.
    children: tuple["Branch | None", ...]


def _opened(tree: Any) -> tuple[Any, Sequence[Any]] | None:
    """The keys and the children of a container."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return None, tree
    if kind is dict:
        return tuple(tree), list(tree.values())
    if tree is None or kind in NUMBERS or isinstance(tree, Tensor):
        return None
    if (node := pytree_node(kind)) is not None:
        children, context = node.flatten_fn(tree)
        return context, children
    if dataclasses.is_dataclass(kind):
        # `__post_init__` may have added attributes, and is not run again.
        names = [field.name for field in dataclasses.fields(tree)]
        names += [name for name in getattr(tree, "__dict__", ()) if name not in names]
        return tuple(names), [getattr(tree, name) for name in names]
    return None


def _closed(branch: Branch, children: list[Any]) -> Any:
    kind = branch.kind
    if kind is tuple or kind is list:
        return kind(children)
    if kind is dict:
        return dict(zip(branch.keys, children, strict=True))
    if (node := pytree_node(kind)) is not None:
        return node.unflatten_fn(children, branch.keys)
    made: Any = object.__new__(kind)
    for name, child in zip(branch.keys, children, strict=True):
        object.__setattr__(made, name, child)
    return made


def outline_of(tree: Any, leaves: list[Any], only_tuples: bool = False) -> Branch | None:
    """The containers of `tree`. Its leaves are added to `leaves`."""
    opened = None if only_tuples and type(tree) is not tuple else _opened(tree)
    if opened is None:
        leaves.append(tree)
        return None
    return Branch(type(tree), opened[0], tuple([outline_of(each, leaves, only_tuples) for each in opened[1]]))


def filled(outline: Branch | None, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    return _closed(outline, [filled(child, leaves) for child in outline.children])


def _dictionary_keys(branch: Branch) -> Sequence[Any] | None:
    if branch.kind is dict:
        return branch.keys  # type: ignore[no-any-return]
    if issubclass(branch.kind, dict) and branch.kind.__module__ == "collections":
        return list(_closed(branch, [None] * len(branch.children)))
    return None


def _children_like(branch: Branch, tree: Any) -> Sequence[Any]:
    """The children of `tree` in the order of those of `branch`. Dictionaries are matched by key."""
    keys = _dictionary_keys(branch) if isinstance(tree, dict) else None
    if keys is not None:
        if len(tree) != len(keys) or any(key not in tree for key in keys):
            raise ValueError(f"the keys {list(keys)} became {list(tree)}")
        return [tree[key] for key in keys]
    opened = _opened(tree) if type(tree) is branch.kind else None
    if opened is None:
        raise ValueError(f"a {branch.kind.__name__} became a {type(tree).__name__}")
    if len(opened[1]) != len(branch.children) or opened[0] != branch.keys:
        raise ValueError(f"a {branch.kind.__name__} of {len(branch.children)} items changed its items")
    return opened[1]


def _collect(outline: Branch | None, tree: Any, parts: list[Any]) -> None:
    if outline is None:
        parts.append(tree)
        return
    for child, part in zip(outline.children, _children_like(outline, tree), strict=True):
        _collect(child, part, parts)


def _paths(outline: Branch | None) -> list[str]:
    if outline is None:
        return [""]
    keys = _dictionary_keys(outline)
    fields = getattr(outline.kind, "_fields", None)
    if fields is None and pytree_node(outline.kind) is None:
        fields = outline.keys
    if keys is None and fields is not None:
        steps = [f".{name}" for name in fields]
    else:
        steps = [f"[{key!r}]" for key in keys or range(len(outline.children))]
    return [
        step + rest for step, child in zip(steps, outline.children, strict=True) for rest in _paths(child)
    ]


class Nesting:
    """One tree apart from its tensors, learnt from an example.

    A leaf that is no tensor must be of one of the types `others`, and is kept here.
    """

    def __init__(self, name: str, example: Any, others: tuple[type, ...], only_tuples: bool = False) -> None:
        self.name = name
        # By the position among all leaves.
        self.others: dict[int, Any] = {}
        if isinstance(example, Tensor):
            self.outline, self.tensors, self.count = None, [example], 1
            self.is_bare, self._is_flat = True, False
            return
        leaves: list[Any] = []
        self.outline = outline_of(example, leaves, only_tuples)
        self.tensors, self.count = [leaf for leaf in leaves if isinstance(leaf, Tensor)], len(leaves)
        if len(self.tensors) != len(leaves):
            self.others = {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
            for place, leaf in self.others.items():
                if not isinstance(leaf, others):
                    raise self._not_a_tensor(place, leaf)
        self.is_bare = False
        self._is_flat = type(example) is tuple and not self.others and not any(self.outline.children)  # type: ignore[union-attr]

    def key(self) -> Hashable:
        """The containers, and where the leaves are that are no tensors. The keys of some containers are lists."""
        return self.count if self._is_flat else (repr(self.outline), *self.others)

    def place_name(self, place: int) -> str:
        return self.name + _paths(self.outline)[place]

    def tensor_name(self, index: int) -> str:
        return self.place_name([place for place in range(self.count) if place not in self.others][index])

    def parts(self, tree: Any) -> list[Any]:
        """What a tree like the example has where that has its leaves."""
        parts: list[Any] = []
        try:
            _collect(self.outline, tree, parts)
        except ValueError as error:
            raise ScanError(f"the nesting of {self.name} must not change between steps: {error}") from None
        return parts

    def flatten(self, tree: Any) -> Leaves:
        """The tensors of a tree like the example. Its Python numbers replace those kept here."""
        if self.is_bare and isinstance(tree, Tensor):
            return [tree]
        is_flat = self._is_flat and type(tree) is tuple and len(tree) == self.count
        parts = list(tree) if is_flat else self.parts(tree)
        for place, part in enumerate(parts):
            if place in self.others:
                self._take_other(place, part)
            elif not isinstance(part, Tensor):
                raise self._not_a_tensor(place, part)
        return [part for part in parts if isinstance(part, Tensor)] if self.others else parts

    def unflatten(self, tensors: Sequence[Tensor]) -> Any:
        if self.is_bare:
            return tensors[0]
        if self._is_flat:
            return tuple(tensors)
        leaves = list(tensors)
        for place, other in self.others.items():
            leaves.insert(place, other)
        return filled(self.outline, iter(leaves))

    def _take_other(self, place: int, new: Any) -> None:
        old = self.others[place]
        if new is old:
            return
        if not (isinstance(old, NUMBERS) and isinstance(new, NUMBERS)):
            raise ScanError(
                f"the nesting of {self.name} must not change between steps, but {self.place_name(place)} "
                f"went from {old!r} to a {type(new).__name__}"
            )
        if type(new) is not type(old) or new != old:
            self.others[place] = new

    def _not_a_tensor(self, place: int, leaf: Any) -> ScanError:
        return ScanError(f"{self.place_name(place)} must be a tensor, but has type {type(leaf).__name__}")
