"""Turns a pattern and the token rules into the tensors of a flex attention `BlockMask`.

Everything is worked out for tiles and for single tokens, never for pairs of tokens, and no value is read
back from the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._patterns import BlockPattern2d
from .layouts import Offsets
from .pieces import upload

LISTS = [f"{kind}_{part}" for kind in ("kv", "full_kv", "q", "full_q") for part in ("num_blocks", "indices")]


class Geometry(NamedTuple):
    """The sizes of a call and its rules of position."""

    queries: int
    keys: int
    query_block_size: int
    block_size: int
    tile: int  # The side of flex attention's blocks, which need not be the pattern's.
    least_distance: int
    most_distance: int

    @property
    def grid_shape(self) -> tuple[int, int]:
        """Room for blocks cut at both ends, and for a last column that is always off."""
        return (self.queries - 1) // self.query_block_size + 2, (self.keys - 1) // self.block_size + 3


class Tiles(NamedTuple):
    """Query `i` sees slot `n` if `grid[b, h, row[b, i], column[b, n]]` and `first[b, i] <= n <= last[b, i]`.

    Documents must also be equal. The axes `b` and `h` have size 1 where nothing varies along them.
    """

    grid: Tensor
    row: Tensor
    column: Tensor
    first: Tensor
    last: Tensor
    own_slot: Tensor  # The slot at a query's position, which may lie outside the keys.
    is_seen: Tensor  # [b, h, Tk]: whether some query sees the slot.
    lists: list[Tensor]  # As `LISTS` names them.

    def flat(self) -> list[Tensor]:
        return [*self[:-1], *self.lists]

    @classmethod
    def from_flat(cls, tensors: Sequence[Tensor]) -> "Tiles":
        grid, row, column, first, last, own_slot, is_seen, *lists = tensors
        return cls(grid, row, column, first, last, own_slot, is_seen, lists)


def pattern_grid(patterns: Sequence[str], offsets: Offsets, geometry: Geometry) -> Tensor:
    """The blocks from those of the first query and the first key on, for each pair of offsets and each head."""
    rows, columns = geometry.grid_shape
    cores = {text: BlockPattern2d.from_json(text)._core for text in patterns}
    # Each run adds 1 at its start and takes it off at its end.
    edges = np.zeros((len(offsets), len(patterns), rows, columns), np.int8)
    for pair, head in np.ndindex(edges.shape[:2]):
        top, left = (max(offset, 0) // geometry.block_size for offset in offsets[pair])
        bounds, runs = cores[patterns[head]].layout(top, top + rows, left + columns - 1)
        row = np.repeat(np.arange(rows), np.diff(bounds).astype(np.int64))
        for side, sign in zip((runs.view(np.int64) - left).clip(0).T, (1, -1), strict=True):
            np.add.at(edges[pair, head], (row, side), sign)
    return torch.from_numpy(edges.cumsum(-1, dtype=np.int8) > 0)


def listed_grid(indices: Tensor, offsets: Offsets, geometry: Geometry) -> Tensor:
    """The same for key blocks that are listed for each block of queries."""
    rows, columns = geometry.grid_shape
    left = upload([max(kv_offset, 0) // geometry.block_size for _, kv_offset in offsets], indices.device)
    column = indices[:, :, :rows].long() - left[:, None, None, None]
    column = column.masked_fill((column < 0) | (column >= columns), columns - 1)
    grid = column.new_zeros((*column.shape[:2], rows, columns), dtype=torch.bool).scatter_(3, column, True)
    grid[..., -1] = False
    return grid


def make_tiles(
    grid: Tensor,
    offsets: Offsets,
    geometry: Geometry,
    *,
    rows_follow_positions: bool,
    key_mask: Tensor | None,
    document_ids: Tensor | None,
) -> Tiles:
    queries, keys, query_block_size, block_size, tile, least, most = geometry
    batch = max(len(offsets), *(len(x) for x in (grid, key_mask, document_ids) if x is not None))
    grid = grid.expand(batch, -1, -1, -1)

    def bounded(number: int) -> int:
        return min(max(number, -queries - keys), queries + keys)

    numbers = [
        (
            bounded(-q_offset),
            bounded(-kv_offset),
            (q_offset % query_block_size if q_offset >= 0 else bounded(q_offset)) * rows_follow_positions,
            kv_offset % block_size if kv_offset >= 0 else bounded(kv_offset),
            bounded(q_offset - kv_offset - most),
            bounded(q_offset - kv_offset - least),
            q_offset - kv_offset,
        )
        for q_offset, kv_offset in offsets
    ]
    table = upload(numbers, grid.device).expand(batch, -1)
    least_query, least_slot, query_phase, slot_phase, behind, ahead, shift = table.split(1, dim=1)
    query, slot = torch.arange(queries, device=grid.device), torch.arange(keys, device=grid.device)
    row = (query + query_phase).clamp(min=0) // query_block_size
    column = (slot + slot_phase).clamp(min=0) // block_size
    own_slot = query + shift

    # The slots that each query may see, and the queries that may see each slot.
    first, last = torch.maximum(query + behind, least_slot), query + ahead
    earliest, latest = torch.maximum(slot - ahead, least_query), slot - behind
    if document_ids is not None:
        start, end = _extents(document_ids)
        own = own_slot.clamp(0, keys - 1)
        first, last = torch.maximum(first, start.gather(1, own)), torch.minimum(last, end.gather(1, own))
        earliest, latest = torch.maximum(earliest, start - shift), torch.minimum(latest, end - shift)
    is_blind = (query < least_query) | (first > last)
    first, last = first.masked_fill(is_blind, keys), last.masked_fill(is_blind, -1)
    is_shown = slot >= least_slot if key_mask is None else (slot >= least_slot) & key_mask

    blocks_on = _Areas(grid)
    is_in_reach = is_shown & (earliest <= latest) & (earliest < queries) & (latest >= 0)
    top, bottom = (row.gather(1, bound.clamp(0, queries - 1)) for bound in (earliest, latest))
    is_seen = is_in_reach[:, None] & (blocks_on(top, bottom, column, column) > 0)

    def down(values: Tensor) -> Sequence[Tensor]:
        return [bound[:, :, None] for bound in _tile_bounds(values, tile)]

    def across(values: Tensor) -> Sequence[Tensor]:
        return [bound[:, None] for bound in _tile_bounds(values, tile)]

    (top, bottom), (left, right), (start, end) = down(row), across(column), across(slot[None])
    (least_first, most_first), (least_last, most_last) = down(first), down(last)
    all_shown, any_shown = across(is_shown.int())
    some = (least_first <= end) & (most_last >= start) & (any_shown > 0)
    every = (most_first <= start) & (least_last >= end) & (all_shown > 0)
    if document_ids is not None:
        (least_own, most_own), (least_id, most_id) = down(document_ids.gather(1, own)), across(document_ids)
        some &= (least_own <= most_id) & (most_own >= least_id)
        every &= (least_own == most_id) & (most_own == least_id)
    # Flex attention skips `mask_mod` in full tiles. A tile cut by the edge counts as partial.
    every[:, queries // tile :] = False
    every[:, :, keys // tile :] = False
    count = blocks_on(top, bottom, left, right)
    full = every[:, None] & (count == ((bottom - top + 1) * (right - left + 1))[:, None])
    partial = some[:, None] & (count > 0) & ~full

    lists = [part for tiles in (partial, full, partial.mT, full.mT) for part in _listed(tiles)]
    column = column.masked_fill(~is_shown, grid.shape[3] - 1)
    vectors = (x.int() for x in (row, column, first.clamp(0, keys), last.clamp(-1, keys)))
    return Tiles.from_flat([grid.contiguous(), *vectors, own_slot, is_seen, *lists])


def empty_tiles(batch: int, heads: int, geometry: Geometry, device: torch.device) -> Tiles:
    """For tracers, whose sizes may be symbols."""

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty((batch, *shape), dtype=dtype, device=device)

    queries, keys, tile = geometry.queries, geometry.keys, geometry.tile
    rows, columns = (queries + tile - 1) // tile, (keys + tile - 1) // tile
    shapes = [(rows,), (rows, columns)] * 2 + [(columns,), (columns, rows)] * 2
    return Tiles.from_flat(
        [
            empty(torch.bool, heads, *geometry.grid_shape),
            *(empty(torch.int32, size) for size in (queries, keys, queries, queries)),
            empty(torch.int64, queries),
            empty(torch.bool, heads, keys),
            *(empty(torch.int32, heads, *shape) for shape in shapes),
        ]
    )


def _extents(document_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the last slot of each slot's document."""
    document_ids = document_ids.contiguous()
    ordered, slots = document_ids.sort(dim=1, stable=True)
    start, end = (torch.searchsorted(ordered, document_ids, right=right) for right in (False, True))
    return slots.gather(1, start), slots.gather(1, end - 1)


def _tile_bounds(values: Tensor, tile: int) -> tuple[Tensor, Tensor]:
    """The least and the greatest of each tile of `[b, T]`."""
    padded = torch.cat([values, values[:, -1:].expand(-1, -values.shape[1] % tile)], dim=1)
    return torch.aminmax(padded.unflatten(1, (-1, tile)), dim=2)


class _Areas:
    """Counts the blocks that are on in rectangles of a grid, from its sums over corners."""

    def __init__(self, grid: Tensor) -> None:
        self.sums = F.pad(grid.cumsum(2, dtype=torch.int32).cumsum(3, dtype=torch.int32), (1, 0, 1, 0))

    def __call__(self, top: Tensor, bottom: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """The bounds are inclusive, and broadcast to `[b, ...]`. The result is `[b, h, ...]`."""

        def corner(row: Tensor, column: Tensor) -> Tensor:
            at = row * self.sums.shape[3] + column
            found = self.sums.flatten(2).gather(2, at.flatten(1)[:, None].expand(-1, self.sums.shape[1], -1))
            return torch.unflatten(found, 2, at.shape[1:])

        bottom, right = bottom + 1, right + 1
        return corner(bottom, right) - corner(top, right) - corner(bottom, left) + corner(top, left)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's number of tiles, and its columns with the active ones first."""
    order = tiles.to(torch.uint8).argsort(dim=3, descending=True, stable=True)
    return tiles.sum(3, dtype=torch.int32).contiguous(), order.int().contiguous()
