"""Applying a selector across a tree: masks, partitions and optimizer groups."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from .selector import Algebra, m
from .tree import Position, Tree, child_keys, split


class Mask(Algebra):
    """Applies the selector `x` to every leaf of a tree.

    Matches stay and the rest become None. With `map_to=(a, b)`, the rest become `a` and matches `b`.
    """

    __module__ = "blocksparse"

    def __init__(self, x: Any, map_to: tuple[Any, Any] | None = None) -> None:
        if map_to is not None and not (isinstance(map_to, tuple | list) and len(map_to) == 2):
            raise ValueError(f"map_to must be a pair (for rejected leaves, for matches), got {map_to!r}")
        self._test = m(x)
        self._map_to = None if map_to is None else tuple(map_to)

    def __call__(self, pydag: Any, is_pytree: bool = False) -> Any:
        """A tree of the same shape, in which each module has become a dict by dotted name.

        A tensor that is reachable twice can match only at its first position, unless `is_pytree`.
        """

        def result(position: Position) -> Any:
            matches = (is_pytree or not position.is_repeat) and self._test._matches(position.leaf)
            return (self._map_to or (None, position.leaf.value))[matches]

        return Tree(pydag).map(result)

    @staticmethod
    def apply(selector: Any, leaf: Any) -> bool:
        """Test one bare leaf."""
        return m(selector)(leaf)

    def _selector(self) -> m:
        return self._test

    def __repr__(self) -> str:
        return f"Mask({self._test!r}{'' if self._map_to is None else f', map_to={self._map_to!r}'})"


def partition(tree: Any, selector: Any) -> tuple[Any, Any]:
    """Split a tree into `(selected, rest)`, each with None where the other has the leaf.

    A module becomes two dicts that omit each other's names, as `torch.func.functional_call` wants them.
    """
    test, flat = m(selector), Tree(tree)
    chosen = {id(at) for at in flat.positions() if not at.is_repeat and test._matches(at.leaf)}
    return (
        flat.map(lambda at: at.leaf.value if id(at) in chosen else None, omit_none=True),
        flat.map(lambda at: None if id(at) in chosen else at.leaf.value, omit_none=True),
    )


def combine(*trees: Any) -> Any:
    """Undo `partition`: each position takes its first leaf that is not None, and dicts pool their keys."""
    if not trees:
        raise TypeError("combine needs at least one tree")
    return _combine(trees, "")


def _combine(nodes: Any, path: str) -> Any:
    nodes = [node for node in nodes if node is not None]
    if len(nodes) < 2:
        return nodes[0] if nodes else None
    first = nodes[0]
    levels = [split(node) for node in nodes]
    if all(spec.is_leaf() for _, spec in levels):
        return first
    if all(isinstance(node, dict) for node in nodes):
        merged = first.copy()
        for key in dict.fromkeys(key for node in nodes for key in node):
            merged[key] = _combine([node.get(key) for node in nodes], f"{path}.{key}")
        return merged
    children, spec = levels[0]
    if any(other != spec for _, other in levels):
        found = " and ".join(
            type(node).__name__ + ("" if level.is_leaf() else f" of {level.num_leaves}")
            for node, (_, level) in zip(nodes, levels, strict=True)
        )
        where = repr(path[1:]) if path else "the root"
        raise ValueError(f"combine needs trees of one shape, as partition makes, but {where} holds {found}")
    merged = [
        _combine([siblings[index] for siblings, _ in levels], f"{path}.{key}")
        for index, key in enumerate(child_keys(first, len(children)))
    ]
    return pytree.tree_unflatten(merged, spec)


def param_groups(model: Any, *rules: tuple[Any, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Optimizer groups for a module, or a container of modules, from `(selector, options)` rules.

    Each trainable parameter goes to the first rule that matches it, or else to a last group without options.
    Empty groups are left out, and a rule that wins nothing warns.
    """
    tests = [_rule_selector(index, rule) for index, rule in enumerate(rules)] + [m()]
    groups: list[dict[str, Any]] = [{"params": [], **options} for _, options in (*rules, (None, {}))]
    for position in Tree(model).positions():
        tensor = position.leaf.value
        if not position.leaf.names:
            raise TypeError(
                f"model must be a module or a container of modules, got {type(model).__name__}; "
                "pass the model itself rather than model.parameters()"
            )
        trainable = isinstance(tensor, Tensor) and tensor.requires_grad and not position.is_buffer
        if trainable and not position.is_repeat:
            winner = next(index for index, test in enumerate(tests) if test._matches(position.leaf))
            groups[winner]["params"].append(tensor)
    for index, group in enumerate(groups[:-1]):
        if not group["params"]:
            warnings.warn(
                f"param_groups: rule {index}, {tests[index]!r}, wins no parameter: it matches none that is "
                "trainable, or earlier rules took them all. Correct it, move it up or remove it.",
                stacklevel=2,
            )
    return [group for group in groups if group["params"]]


def _rule_selector(index: int, rule: Any) -> m:
    if not (isinstance(rule, tuple | list) and len(rule) == 2 and isinstance(rule[1], Mapping)):
        raise TypeError(
            f"rule {index} must be a pair (selector, options), such as "
            f'(m.named("*.bias"), {{"weight_decay": 0.0}}), got {rule!r:.120}'
        )
    if "params" in rule[1]:
        raise ValueError(f'the options of rule {index} hold "params"; remove it, since the selector fills it')
    return m(rule[0])
