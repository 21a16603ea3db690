"""Which keys each tile of queries sees. Rust plans that on the host, and plans that need no tensor are cached."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._backend import UnsupportedError
from .._cache import Cache
from .._native import attention as native
from .._runtime import as_capsule
from .call import MAX_OFFSET, Call
from .modes import unwrapped

MAX_LAYOUTS = 64
MAX_CACHED_SIZE = 1 << 21  # Tiles and spans in all: about 50 MB.

Offsets = tuple[tuple[int, int], ...]

cache: Cache[native.Layout] = Cache(MAX_LAYOUTS, MAX_CACHED_SIZE)

parse = functools.lru_cache(maxsize=256)(native.Pattern)


def layout_of(call: Call) -> native.Layout:
    """For a call with at least one batch row and one head."""
    offsets = checked_offsets(call)
    if call.document_ids is not None or call.indices is not None or call.mask is not None:
        return _plan(call, offsets)
    lengths = call.q.shape[2], call.k.shape[2]
    key = tuple(call.patterns), offsets, lengths, call.least_distance, call.most_distance, tuple(call.held)
    layout = cache.get(key)
    if layout is None:
        layout = _plan(call, offsets)
        cache.put(key, layout, layout.size())
    return layout


def _plan(call: Call, offsets: Offsets) -> native.Layout:
    batch, heads, queries, _ = call.q.shape
    numbers: dict[str, int] = {}
    of_head = [numbers.setdefault(text, len(numbers)) for text in call.patterns]
    indices = mask = None
    if call.indices is not None:
        indices = _strided(call.indices), call.block_size, call.query_block_size
    if call.mask is not None and call.mask_grid is not None:
        cells = (
            -(-n // side) for n, side in zip((queries, call.k.shape[2]), call.mask.shape[2:], strict=True)
        )
        mask = _strided(call.mask), _strided(call.mask_grid.cpu().expand(batch, heads, *cells))
    elif call.mask is not None:
        mask = _strided(call.mask.cpu().expand(batch, heads, queries, call.k.shape[2])), None
    patterns = [parse(text) for text in numbers]
    return native.Layout(tokens_of(call, offsets), (batch, heads), patterns, of_head, indices, mask)


def tokens_of(call: Call, offsets: Offsets) -> native.Tokens:
    return native.Tokens(
        offsets,
        (call.q.shape[2], call.k.shape[2]),
        (call.least_distance, call.most_distance),
        call.held,
        on_host(call.document_ids),
        call.per_document,
        on_host(call.document_starts),
    )


def fixed_blocks(call: Call, tokens: native.Tokens) -> Tensor:
    """`[B, Tq, places]`: the blocks of the call's one pattern that are in each query's reach, or -1."""
    pattern = parse(call.patterns[0])
    table = np.empty((call.q.shape[0], call.q.shape[2], tokens.count_blocks(pattern)), np.int64)
    tokens.write_blocks(pattern, table.__dlpack__())
    return torch.from_numpy(table).to(call.q.device)


def on_host(tensor: Tensor | None) -> object:
    """A capsule of the tensor, row-major and on the CPU."""
    return None if tensor is None else _strided(tensor.contiguous())


def _strided(tensor: Tensor) -> object:
    plain = unwrapped(tensor if tensor.is_cpu else tensor.cpu())
    if plain is None:
        raise UnsupportedError(
            "attention with per_document=True or a mask function cannot be mapped over document_ids or "
            "block indices; put them along the batch axis instead of using vmap"
        )
    return as_capsule(plain)


def checked_offsets(call: Call) -> Offsets:
    """(q_offset, kv_offset), for all batch rows or for each. This reads the values of tensors."""
    offsets: Offsets = ((call.q_offset, call.kv_offset),)
    if call.q_offsets is not None or call.kv_offsets is not None:
        rows = call.q.shape[0]
        of_queries = _values("q_offset", call.q_offset, call.q_offsets, rows)
        offsets = tuple(
            zip(of_queries, _values("kv_offset", call.kv_offset, call.kv_offsets, rows), strict=True)
        )
    if call.document_ids is not None:
        _check_slots(offsets, call.q.shape[2], call.held[-2:] or (0, call.k.shape[2]))
    return offsets


def _values(name: str, for_all: int, for_each: Tensor | None, rows: int) -> list[int]:
    if for_each is None:
        return [for_all] * rows
    try:
        values: list[int] = for_each.tolist()
    except RuntimeError:  # Under torch.func a tensor has no storage, but can still give its items.
        values = [int(value) for value in for_each]
    if any(abs(value) > MAX_OFFSET for value in values):
        raise ValueError(f"{name}={values} is too large; keep it within 2**60 of 0")
    return values * rows if len(values) == 1 else values


def _check_slots(offsets: Offsets, queries: int, tokens: Sequence[int]) -> None:
    for q_offset, kv_offset in offsets:
        first, end = max(q_offset, 0), q_offset + queries
        start, stop = kv_offset + tokens[0], kv_offset + tokens[1]
        if first < end and (first < start or end > stop):
            raise ValueError(
                f"document_ids covers positions {start} to {stop - 1} "
                f"(kv_offset={kv_offset}), but there are queries at {first} to {end - 1} "
                f"(q_offset={q_offset}); each query needs a key slot at its own position"
            )


def check_indices(indices: Tensor) -> None:
    """What Rust checks as it plans. Values that `vmap` hides are not checked, and count as unused."""
    plain = unwrapped(indices)
    if plain is not None and bool((plain < -1).any()):
        place = [int(index) for index in (plain < -1).nonzero()[0]]
        raise ValueError(
            f"indices{place} is {int(plain[tuple(place)])}; "
            "use the number of a key block, or -1 for an unused place"
        )
