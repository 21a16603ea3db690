"""The keys that a table of block indices names, found on the device, since they are new at each call."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .call import MAX_OFFSET, Call
from .layouts import check_indices, checked_offsets, fixed_blocks, tokens_of

_TILE_QUERIES = 64
_PAST_EVERY_POSITION = 2 * MAX_OFFSET


def held_tokens(call: Call) -> Tensor | None:
    """The token in each slot, if some were dropped."""
    if not call.held:
        return None
    runs = zip(call.held[::2], call.held[1::2], strict=True)
    return torch.cat([torch.arange(start, stop, device=call.q.device) for start, stop in runs])


def tiles(call: Call, most_elements: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Queries, slots, visibility and `q_offset - kv_offset`, as `[batch, heads, tiles, queries, keys]`.

    Padding repeats a query or a key, and is not visible.
    """
    assert call.indices is not None
    check_indices(call.indices)
    (batch, heads, queries, width), keys, device = call.q.shape, call.k.shape[2], call.q.device
    offsets = checked_offsets(call)
    q_offset, kv_offset = torch.tensor(offsets, device=device).view(-1, 1, 1, 1, 1, 2).unbind(5)
    indices, origins, tokens = call.indices, None, held_tokens(call)
    if call.patterns or call.per_document:
        found = tokens_of(call if call.per_document else call._replace(document_ids=None), offsets)
        if call.patterns:
            indices = torch.cat([fixed_blocks(call, found)[:, None].expand(-1, heads, -1, -1), indices], 3)
        if call.per_document:
            table = np.empty((batch, queries), np.int64)
            found.write_origins(table.__dlpack__())
            origins = torch.from_numpy(table).to(device)
    size = min(call.block_size, _PAST_EVERY_POSITION)
    within = torch.arange(min(size, keys), device=device)
    columns = indices.shape[3] * len(within)
    if not columns:
        return

    def slot_at(position: Tensor) -> Tensor:
        token = position - kv_offset
        return token.clamp(0, keys) if tokens is None else torch.searchsorted(tokens, token.contiguous())

    # The queries of a row may lie in different documents, whose blocks start at different positions.
    height = min(call.query_block_size, queries)
    lanes = 1 if call.per_document else min(height, _TILE_QUERIES)
    tops = torch.arange(0, queries, height, device=device)[:, None]
    firsts = (tops + torch.arange(0, height, lanes, device=device)).flatten()
    ends = (firsts // height + 1).mul(height).clamp(max=queries)
    step = max(1, most_elements // (batch * heads * columns * max(lanes, width, call.v.shape[3])))
    for first, end in zip(firsts.split(step), ends.split(step), strict=True):
        query = first[:, None] + torch.arange(lanes, device=device)
        is_query = (query < end[:, None])[None, None, :, :, None]
        query = query.minimum(end[:, None] - 1)
        blocks = indices[:, :, first // height].sort(3).values
        is_new = blocks != torch.nn.functional.pad(blocks, (1, -1), value=-1)
        is_used = is_new & (blocks >= 0) & (blocks <= _PAST_EVERY_POSITION // size)
        start = (blocks.where(is_used, 0) * size)[..., None]
        if origins is not None:
            start = start + origins[:, None, query, None]
        slot = slot_at(start) + within
        is_key = ((slot < slot_at(start + size)) & is_used[..., None]).flatten(3).unsqueeze(3)
        slot, query = slot.clamp(max=keys - 1).flatten(3).unsqueeze(3), query[None, None, :, :, None]
        distance = (query + q_offset) - ((slot if tokens is None else tokens[slot]) + kv_offset)
        is_near = (distance >= call.least_distance) & (distance <= call.most_distance)
        visible = is_query & (query + q_offset >= 0) & is_key & is_near
        if 1 < slot.shape[1] < heads:
            slot, visible = (x.repeat_interleave(heads // x.shape[1], 1) for x in (slot, visible))
        yield query, slot, visible, q_offset - kv_offset
