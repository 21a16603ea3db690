"""Checking what a call of a loop was given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._patterns.arguments import length
from .nodes import PREV, Node, PrevTensorRef
from .trees import leaves


class Extent(NamedTuple):
    """How far a call runs, as far as is known before it does."""

    steps: int
    # None where neither an input, `lengths` nor a state has an axis of rows.
    rows: int | None
    # At most `steps`, which one of them reaches. None where every row may run that far.
    lengths: Tensor | None
    device: torch.device


def check_tensors(label: str, tree: Any) -> None:
    found = leaves(tree)
    if not found or not all(isinstance(leaf, Tensor) for leaf in found):
        raise TypeError(f"{label} must be a tensor, or a tuple or dict of tensors, got {tree!r:.80}")


def starting_values(
    nodes: Mapping[str, Node], given: Mapping[Node, Any], finals: Sequence[Node]
) -> dict[Node, Any]:
    """The overridden starting values, by reference or, for a node in `last` that has none, by that node.

    A key means the reference to that node, as the keys of `last` do. Only if all the keys are references
    do they mean themselves; the two readings differ only under a delay of two.
    """
    all_refs = all(isinstance(node, PrevTensorRef) for node in given)
    starts: dict[Node, Any] = {}
    for node, value in given.items():
        owner = node if all_refs else nodes.get(PREV + node.name, node)
        if not isinstance(owner, PrevTensorRef) and owner not in finals:
            targets = [ref.target for ref in nodes.values() if isinstance(ref, PrevTensorRef)]
            raise ValueError(f"initial names {node.name!r}, which has no prev(); use some of {targets}")
        if owner in starts:
            raise ValueError(f"initial gives two values for {owner.name!r}, by name and by target; keep one")
        starts[owner] = value
    return starts


def read_extent(
    given: Mapping[Node, Any],
    needed: Sequence[Node],
    init: Any,
    lengths: Tensor | Iterable[int] | None,
    max_seq_len: int | None,
) -> Extent:
    for node in needed:
        if node not in given:
            raise ValueError(f"the outputs need the input {node.name!r}; pass inputs={{{node.name!r}: ...}}")
    steps, rows = _input_sizes(given)
    if max_seq_len is not None:
        most = length("max_seq_len", max_seq_len)
        steps = most if steps is None else min(steps, most)
    if steps is None:
        raise ValueError("the loop has no length: pass inputs, or max_seq_len")
    tensors = leaves((init, *(given[node] for node in needed), *given.values()))
    device = tensors[0].device if tensors else torch.get_default_device()
    if lengths is None:
        if rows is None:
            rows = next((leaf.shape[0] for leaf in leaves(init) if leaf.ndim), None)
        return Extent(steps, rows, None, device)
    lengths = _read_lengths(lengths, rows).clamp(max=steps)
    return Extent(int(lengths.max()) if len(lengths) else 0, len(lengths), lengths.to(device), device)


def _input_sizes(given: Mapping[Node, Any]) -> tuple[int | None, int | None]:
    shapes = []
    for node, tree in given.items():
        if node._kind != "input":
            raise ValueError(f"inputs names {node!r}, which is not an input; declare inputs with input(name)")
        shapes += [(node.name, tuple(leaf.shape)) for leaf in leaves(tree)]
    widest = max((shape[:2] for _, shape in shapes), key=len, default=())
    if any(not shape or shape[:2] != widest[: len(shape)] for _, shape in shapes):
        found = ", ".join(f"{name!r} is {shape}" for name, shape in shapes)
        raise ValueError(f"inputs must be [T, B, ...] with one T and one B, but {found}")
    return widest[0] if widest else None, widest[1] if len(widest) > 1 else None


def _read_lengths(given: Tensor | Iterable[int], rows: int | None) -> Tensor:
    lengths = torch.as_tensor(given)
    is_integer = not (lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool)
    if not is_integer or lengths.ndim != 1 or rows not in (None, len(lengths)):
        raise ValueError(
            f"lengths must be integers of shape ({'B' if rows is None else rows},), "
            f"got {lengths.dtype} of shape {tuple(lengths.shape)}"
        )
    if (lengths < 0).any():
        raise ValueError(f"lengths must be 0 or more, but holds {int(lengths.min())}")
    return lengths.long()
