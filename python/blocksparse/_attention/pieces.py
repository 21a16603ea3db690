"""Cuts a layout into pieces of index tensors, each small enough for the torch kernel to gather."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .call import Call
from .layouts import layout_of

# The most elements in a piece's scores or gathered keys: to fit a CPU's cache, or to keep a GPU busy.
_CPU_ELEMENTS = 1 << 21
_DEVICE_ELEMENTS = 1 << 25

_Table = NDArray[np.int64]


class Piece(NamedTuple):
    """Tiles of about one size. All the tensors broadcast to `[batch rows, heads, tiles, queries, keys]`."""

    batch: Tensor
    head: Tensor
    query: Tensor
    slot: Tensor
    visible: Tensor  # False in the padding that makes the tiles equal in size.
    offset: int  # q_offset - kv_offset


def pieces(call: Call, *, may_read_values: bool) -> Iterator[Piece]:
    """Each query that may see a key is in exactly one piece, beside its copies in the padding."""
    (batches, heads, queries, width), device = call.q.shape, call.q.device
    if batches * heads * queries == 0:
        return
    layout = layout_of(call)
    patterns = max(layout.of_head) + 1
    most_elements = _CPU_ELEMENTS if call.q.is_cpu else _DEVICE_ELEMENTS
    for plan in range(len(layout.offsets) * patterns):
        q_offset, kv_offset = layout.offsets[plan // patterns]
        batch = _upload(np.flatnonzero(np.broadcast_to(layout.of_batch, batches) == plan // patterns), device)
        head = _upload(np.flatnonzero(np.broadcast_to(layout.of_head, heads) == plan % patterns), device)
        batch, head = batch.view(-1, 1, 1, 1, 1), head.view(1, -1, 1, 1, 1)
        tiles, spans = layout.core.tables(plan)
        most_keys = most_elements // (batch.numel() * head.numel() * max(64, width, call.v.shape[3]))
        for alike in _alike(tiles, most_keys):
            piece = Piece(batch, head, *_expand(alike, spans, device), offset=q_offset - kv_offset)
            if call.key_mask is not None or call.document_ids is not None:
                piece = _hide_keys(call, piece)
                if may_read_values and call.q.is_cpu:
                    piece = _drop_unseen(piece)
            yield piece


def _upload(array: NDArray[np.integer], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def _alike(tiles: _Table, most_keys: int) -> Iterator[_Table]:
    """Groups of tiles of about one size, each with at most `most_keys` keys or else a single tile."""
    tiles = tiles[tiles[:, 4] > 0]
    classes = np.ceil(2 * np.log2(tiles[:, [1, 4]])) @ (1000, 1)
    for size_class in np.unique(classes):
        alike = tiles[classes == size_class]
        step = max(1, most_keys // int(alike[:, 4].max()))
        for start in range(0, len(alike), step):
            yield alike[start : start + step]


def _expand(tiles: _Table, spans: _Table, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, slots and visibility. Padding repeats a tile's last query and last key, so it adds no NaN."""
    first_query, queries, first_span, span_count, keys = tiles.T[..., None]
    lane = np.arange(queries.max())
    query = _upload(first_query + np.minimum(lane, queries - 1), device)
    first_key, length, lanes = spans[
        first_span + np.minimum(np.arange(span_count.max()), span_count - 1)
    ].transpose(2, 0, 1)
    ends = length.cumsum(axis=1)
    ends, to_slot, lanes = _upload(np.stack([ends, first_key - (ends - length), lanes]), device)

    column = torch.arange(int(keys.max()), device=device)
    real_column = torch.minimum(column, _upload(keys - 1, device))
    span = torch.searchsorted(ends, real_column, right=True)
    lanes = lanes.gather(1, span).masked_fill(column != real_column, 0)
    visible = (lanes[:, None] >> _upload(lane, device)[:, None]) & 1 == 1
    slot = real_column + to_slot.gather(1, span)
    return query[None, None, :, :, None], slot[None, None, :, None], visible[None, None]


def _hide_keys(call: Call, piece: Piece) -> Piece:
    visible = piece.visible
    if call.key_mask is not None:
        visible = visible & call.key_mask[piece.batch, piece.slot]
    if (ids := call.document_ids) is not None:
        visible = visible & (ids[piece.batch, piece.query + piece.offset] == ids[piece.batch, piece.slot])
    return piece._replace(visible=visible)


def _drop_unseen(piece: Piece) -> Piece:
    """Skips the keys that nobody sees. Counting them would stall a GPU, so this is for the CPU."""
    is_seen = piece.visible.any(dim=(0, 3), keepdim=True)
    order = is_seen.argsort(dim=4, descending=True, stable=True)[..., : max(1, int(is_seen.sum(4).max()))]
    return piece._replace(
        slot=piece.slot.take_along_dim(order, 4), visible=piece.visible.take_along_dim(order, 4)
    )
