"""Pytree operations that are quick for the bare leaves and tuples that most loops hold."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree


def leaves(tree: Any) -> list[Any]:
    if type(tree) is tuple:
        return [leaf for part in tree for leaf in leaves(part)]
    return [tree] if pytree.tree_is_leaf(tree) else pytree.tree_leaves(tree)


def map_tensors(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`tree_map` over tensors, which keeps None."""
    if isinstance(tree, Tensor):
        return function(tree, *others)
    if type(tree) is tuple:
        return tuple([map_tensors(function, *parts) for parts in zip(tree, *others, strict=True)])
    return pytree.tree_map(lambda *found: None if found[0] is None else function(*found), tree, *others)
