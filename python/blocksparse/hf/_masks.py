"""A model's mask in the terms of `attention`, and how to find those terms in a mask that is a tensor."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Masks are often written with -1e4 or -1e9 for minus infinity. This is -1e4 in bfloat16.
_HIDING = -9984.0


class Mask(NamedTuple):
    """A query sees a key if all of this allows it. Offsets count tokens, padding included."""

    causal: bool = False
    window: int | None = None
    q_offset: int = 0
    kv_offset: int = 0
    # `[batch]` on the CPU: the token that each row's tiles count from.
    origins: Tensor | None = None
    has_doubtful_origins: bool = False
    key_mask: Tensor | None = None
    document_ids: Tensor | None = None
    per_document: bool = False
    # Where tiles count from something else than the first token with the query's id.
    document_starts: Tensor | None = None
    has_shifted_chunks: bool = False  # Whether a packed sequence is cut elsewhere than it would be alone.
    function: Callable[..., Tensor] | None = None  # Of batch row, head, query index and key slot.
    looks_ahead: bool = False  # Whether `function` was seen to show a later key.
    visible: Tensor | None = None
    bias: Tensor | None = None


def from_tensor(
    mask: Tensor,
    query: Tensor,
    key: Tensor,
    position_ids: Tensor | None,
    window: int | None,
    may_be_cached: bool,
) -> Mask:
    """Reads a boolean mask as SDPA does, and any other as eager attention does, by adding it to the scores.

    The tensor alone gives the right values. The rest is found so that tiles start where the sequences do,
    and so that a `TopKBlocks` does not spend its choice on hidden keys. `window` is the layer's own, which the mask
    may or may not hold.
    """
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    if not (batch and queries and keys):
        return Mask()
    visible, bias = _split(mask[(None,) * (4 - mask.dim())].to(query.device), query.dtype)
    seen = visible.any(1).expand(-1, queries, keys)
    key_mask = seen.any(1).expand(batch, -1)
    found = Mask(key_mask=None if key_mask.all() else key_mask, visible=visible, bias=bias)
    if queries > keys or (queries < keys and not may_be_cached):
        return found

    # The queries are the last tokens, but for the unused slots of a static cache: hidden, and full of zeros.
    end = keys
    if queries < keys and not key_mask[:, -1].any():
        is_used = key_mask.any(0) | key.any(3).any(1).any(0)
        end = max(queries, keys - int(is_used.flip(0).byte().argmax()))
    slots = torch.arange(end - queries, end, device=query.device)
    sees_any = seen.any(2)
    first = torch.where(sees_any, seen.byte().argmax(2), slots).minimum(slots)
    last = torch.where(sees_any, keys - 1 - seen.flip(2).byte().argmax(2), slots).maximum(slots)
    found = found._replace(causal=bool((last == slots).all()), q_offset=end - queries)
    if found.causal and isinstance(window, int) and (slots - first < window).all():
        found = found._replace(window=window)

    # A sequence starts where no query looks across, in either direction.
    none_back, none_ahead = first.flip(1).cummin(1).values.flip(1) == slots, last.cummax(1).values == slots
    starts = torch.nn.functional.pad(none_back[:, 1:] & none_ahead[:, :-1], (1, 0)).expand(batch, -1)
    ids = torch.nn.functional.pad(starts, (end - queries, keys - end)).cumsum(1)
    if starts.any():
        found = found._replace(document_ids=ids, per_document=True)
    if end == queries:
        return found

    # The first query's sequence may have started in the cache.
    origins = hidden = first.amin(1).expand(batch)
    if position_ids is not None and position_ids.shape in ((1, queries), (batch, queries)):
        # The first keys may be hidden by a window, or gone from a sliding cache, rather than be padding.
        # Padding, which is hidden even from itself, may have any position.
        is_real = (ids[:, end - queries : end] == 0) & seen.diagonal(end - queries, 1, 2)
        its_last = (is_real * torch.arange(queries, device=slots.device)).amax(1, keepdim=True)
        counted_from = (slots - position_ids.to(slots.device)).expand(batch, -1).gather(1, its_last)[:, 0]
        origins = origins.minimum(counted_from)
    if found.window is not None:
        # What has only left the window still counts in the mean of its block.
        every = torch.arange(keys, device=slots.device)
        key_mask = key_mask | ((every >= origins[:, None]) & (every <= slots[0] - found.window))
        found = found._replace(key_mask=None if key_mask.all() else key_mask)
    if found.per_document:
        positions = (slots - origins[:, None]).where(starts, 0).cummax(1).values
        found = found._replace(document_starts=positions)
    is_doubtful = bool(((origins >= 0) & (origins < hidden) & sees_any[:, 0]).any())
    return found._replace(origins=origins.cpu(), has_doubtful_origins=is_doubtful)


def escapes_the_choice(mask: Mask, is_decoder: bool) -> bool:
    """Whether its tensor says more than the other fields, which are all that a `TopKBlocks` heeds."""
    visible = mask.visible
    if visible is None or 1 in visible.shape[2:]:
        return False
    if is_decoder and not mask.causal:
        return True
    keys = torch.arange(visible.shape[3], device=visible.device)
    slots = torch.arange(visible.shape[2], device=visible.device)[:, None] + mask.q_offset
    # A query that sees nothing is padding, and so is a key that no other query sees.
    hidden = ~visible & visible.any(3, keepdim=True) & (visible & (keys != slots)).any((1, 2), keepdim=True)
    if mask.causal:
        hidden &= (keys <= slots) & (slots - keys < (mask.window or len(keys)))
    if (ids := mask.document_ids) is not None:
        hidden = hidden & (ids[:, slots] == ids[:, None])[:, None]
    return bool(hidden.any())


def _split(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """What is visible, and what is added to it, if anything."""
    if mask.dtype == torch.bool:
        return mask, None
    mask = mask if mask.is_floating_point() else mask.to(dtype)
    is_hidden = mask <= _HIDING
    bias = mask.masked_fill(is_hidden, 0)
    return ~is_hidden, bias if bias.requires_grad or bias.any() else None
