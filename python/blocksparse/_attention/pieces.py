"""Cuts a layout into pieces of index tensors, each small enough for the torch kernel to gather."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .._cache import Cache
from . import listed, patches
from .call import Call
from .layouts import MAX_LAYOUTS, checked_offsets, layout_of
from .modes import unwrapped

# The most elements in a piece's scores or gathered keys: to fit a CPU's cache, or to keep a GPU busy.
_CPU_ELEMENTS = 1 << 21
_DEVICE_ELEMENTS = 1 << 25

KEEPING_DEVICES = ("cuda", "mps", "xpu")
_MOST_KEPT_BYTES = 256 << 20

_Table = NDArray[np.int64]


class Piece(NamedTuple):
    """Tiles of about one size. All the tensors broadcast to `[batch rows, heads, tiles, queries, keys]`."""

    batch: Tensor
    head: Tensor
    query: Tensor
    slot: Tensor
    visible: Tensor  # False in the padding that makes the tiles equal in size.
    offset: int | Tensor  # q_offset - kv_offset


_on_devices: Cache[list[Piece]] = Cache(MAX_LAYOUTS, _MOST_KEPT_BYTES)


def has_unseen_keys(call: Call) -> bool:
    """Whether a piece may hold keys that none of its queries sees."""
    rules = call.key_mask, call.document_ids, call.mask, call.bias, call.indices
    return any(rule is not None for rule in rules)


def pieces(call: Call, *, may_read_values: bool) -> Iterator[Piece]:
    """Each query that may see a key is in exactly one piece, beside its copies in the padding."""
    if call.q.shape[:3].numel() == 0:
        return
    most_elements = _CPU_ELEMENTS if call.q.is_cpu else _DEVICE_ELEMENTS
    # What is made under a transform belongs to it, and cannot be kept.
    planned = _kept if may_read_values and call.q.device.type in KEEPING_DEVICES else _planned
    for piece in (planned if call.indices is None else _listed)(call, most_elements):
        if has_unseen_keys(call):
            piece = _hide_keys(call, piece)
            if may_read_values and call.q.is_cpu:
                piece = _drop_unseen(piece)
        yield piece


def _listed(call: Call, most_elements: int) -> Iterator[Piece]:
    batch, head = (torch.arange(size, device=call.q.device) for size in call.q.shape[:2])
    for tiles in listed.tiles(call, most_elements):
        yield Piece(batch.view(-1, 1, 1, 1, 1), head.view(1, -1, 1, 1, 1), *tiles)


def _kept(call: Call, most_elements: int) -> Iterator[Piece]:
    """The pieces of a plan that depends on no tensor stay on the device, so that a later call uploads nothing."""
    plain, device = _for_the_host(call), call.q.device
    if plain.document_ids is not None or plain.mask is not None:
        yield from _planned(call, most_elements)
        return
    # Another stream could read the pieces before they are written.
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    rules = (
        tuple(call.patterns),
        checked_offsets(call),
        call.least_distance,
        call.most_distance,
        tuple(call.held),
    )
    key = device, stream, call.q.shape, call.v.shape[2:], rules
    if (known := _on_devices.get(key)) is not None:
        yield from known
        return
    made: list[Piece] = []
    size, remaining = 0, _planned(call, most_elements)
    while size <= _MOST_KEPT_BYTES:
        # A later call may save them for backward, which inference tensors cannot be.
        with torch.inference_mode(False):
            piece = next(remaining, None)
        if piece is None:
            _on_devices.put(key, made, size)
            return
        made.append(piece)
        size += sum(each.nbytes for each in piece[:5])
        yield piece
    yield from remaining


def _planned(call: Call, most_elements: int) -> Iterator[Piece]:
    (batches, heads, _, width), device = call.q.shape, call.q.device
    offsets, layout = checked_offsets(call), layout_of(_for_the_host(call))
    of_batch, of_head = layout.classes()
    head_classes = max(of_head) + 1
    for plan in range((max(of_batch) + 1) * head_classes):
        rows = np.flatnonzero(np.broadcast_to(of_batch, batches) == plan // head_classes)
        q_offset, kv_offset = offsets[rows[0] % len(offsets)]
        head = upload(np.flatnonzero(np.broadcast_to(of_head, heads) == plan % head_classes), device)
        batch, head = upload(rows, device).view(-1, 1, 1, 1, 1), head.view(1, -1, 1, 1, 1)
        tiles, spans = layout.tables(plan)
        most_keys = most_elements // (batch.numel() * head.numel() * max(64, width, call.v.shape[3]))
        for alike in _alike(tiles, most_keys):
            yield Piece(batch, head, *_expand(alike, spans, device), offset=q_offset - kv_offset)


def _for_the_host(call: Call) -> Call:
    """Without what the planner cannot read, or would wait for in vain. `_hide_keys` applies all of that."""
    if call.mask is not None:
        call = patches.outline(call)
        if call.mask_grid is None or unwrapped(call.mask_grid) is None:
            call = call._replace(mask=None, mask_grid=None)
    ids = call.document_ids
    if ids is not None and not call.per_document and not (ids.is_cpu and unwrapped(ids) is not None):
        call = call._replace(document_ids=None)
    return call


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    # CUDA has read pageable memory by the time that the copy returns. Other devices may read it after it is freed.
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=device.type == "cuda")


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
    query = upload(first_query + np.minimum(lane, queries - 1), device)
    first_key, length, lanes = spans[
        first_span + np.minimum(np.arange(span_count.max()), span_count - 1)
    ].transpose(2, 0, 1)
    ends = length.cumsum(axis=1)
    ends, to_slot, lanes = upload(np.stack([ends, first_key - (ends - length), lanes]), device)

    column = torch.arange(int(keys.max()), device=device)
    real_column = torch.minimum(column, upload(keys - 1, device))
    span = torch.searchsorted(ends, real_column, right=True)
    lanes = lanes.gather(1, span).masked_fill(column != real_column, 0)
    visible = (lanes[:, None] >> upload(lane, device)[:, None]) & 1 == 1
    slot = real_column + to_slot.gather(1, span)
    return query[None, None, :, :, None], slot[None, None, :, None], visible[None, None]


def _hide_keys(call: Call, piece: Piece) -> Piece:
    visible = piece.visible
    if call.key_mask is not None:
        visible = visible & call.key_mask[piece.batch, piece.slot]
    if (ids := call.document_ids) is not None:
        dropped = call.held[-1] - ids.shape[1] if call.held else 0
        own = (piece.query + piece.offset - dropped).clamp(0, ids.shape[1] - 1)
        visible = visible & (ids[piece.batch, own] == ids[piece.batch, piece.slot])
    if call.mask is not None:
        visible = visible & patches.shows(call, piece.batch, piece.head, piece.query, piece.slot)
    if call.bias is not None and call.normalize == "softmax":
        visible = visible & (patches.at(call.bias.detach(), *piece[:4]) != -torch.inf)
    return piece._replace(visible=visible)


def _drop_unseen(piece: Piece) -> Piece:
    """Skips the keys that nobody sees. Counting them would stall a GPU, so this is for the CPU."""
    is_seen = piece.visible.any(3, keepdim=True)
    order = is_seen.argsort(dim=4, descending=True, stable=True)[..., : max(1, int(is_seen.sum(4).max()))]
    return piece._replace(
        slot=piece.slot.take_along_dim(order, 4), visible=piece.visible.take_along_dim(order, 4)
    )
