"""Key blocks listed in a tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from . import arguments


@dataclass(frozen=True, eq=False, init=False)
class BlockIndices:
    """Query `i` sees the key blocks listed in row `i // query_block_size` of `indices`.

    Args:
        indices: an integer tensor `[B or 1, Hi, rows, S]`, where `Hi` divides the number of query heads. -1 is
            an unused place, order and repeats do not matter, and a block without keys is ignored.
        block_size: the key at position `j` is in block `j // block_size`.
        query_block_size: `block_size` by default; 1 gives each query its own blocks.
    """

    __module__ = "blocksparse"

    indices: Tensor
    block_size: int
    query_block_size: int

    def __init__(self, indices: Tensor, block_size: int, query_block_size: int | None = None) -> None:
        height = block_size if query_block_size is None else query_block_size
        object.__setattr__(self, "indices", arguments.indices(indices))
        object.__setattr__(self, "block_size", arguments.positive("block_size", block_size))
        object.__setattr__(self, "query_block_size", arguments.positive("query_block_size", height))


def _rebuilt(leaves: Iterable[Any], sizes: Sequence[int]) -> BlockIndices:
    """Without the checks, since a tree's leaves may be anything."""
    rebuilt = object.__new__(BlockIndices)
    for name, value in zip(("indices", "block_size", "query_block_size"), (*leaves, *sizes), strict=True):
        object.__setattr__(rebuilt, name, value)
    return rebuilt


torch.serialization.add_safe_globals([BlockIndices])

# So that it can be an argument of an exported program, or of `vmap`.
pytree.register_pytree_node(
    BlockIndices,
    lambda listed: ([listed.indices], [listed.block_size, listed.query_block_size]),
    _rebuilt,
    serialized_type_name="blocksparse.BlockIndices",
    flatten_with_keys_fn=lambda listed: (
        [(pytree.GetAttrKey("indices"), listed.indices)],
        [listed.block_size, listed.query_block_size],
    ),
)
