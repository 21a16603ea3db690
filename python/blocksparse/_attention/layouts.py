"""Which keys each tile of queries sees: made in Rust from the patterns' block lists, and cached."""

import functools
import os
import sys
import threading
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from .._native import attention as native
from .call import MAX_OFFSET, Call

MAX_LAYOUTS = 64
MAX_CACHED_SIZE = 1 << 21  # Tiles and spans in all: about 50 MB.

_Item = TypeVar("_Item", bound=Hashable)


class Layout(NamedTuple):
    """A plan for each distinct pair of offsets with each distinct pattern, the patterns varying fastest."""

    core: native.Layout
    size: int
    offsets: list[tuple[int, int]]
    of_batch: list[int]  # Indices into `offsets`. Here and below, a single entry holds for all.
    of_head: list[int]  # Indices of the distinct patterns.


class _Cache:
    """The most recently used layouts."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.layouts: dict[Hashable, Layout] = {}
        self.size = 0

    def get(self, key: Hashable) -> Layout | None:
        with self.lock:
            layout = self.layouts.pop(key, None)
            if layout is not None:
                self.layouts[key] = layout
            return layout

    def add(self, key: Hashable, layout: Layout) -> None:
        with self.lock:
            if layout.size > MAX_CACHED_SIZE or key in self.layouts:
                return
            self.layouts[key] = layout
            self.size += layout.size
            while len(self.layouts) > MAX_LAYOUTS or self.size > MAX_CACHED_SIZE:
                self.size -= self.layouts.pop(next(iter(self.layouts))).size


cache = _Cache()
if sys.platform != "win32":
    # Another thread may hold the lock at the moment of a fork.
    os.register_at_fork(after_in_child=cache.reset)

_parse = functools.lru_cache(maxsize=256)(native.Pattern)


def layout_of(call: Call) -> Layout:
    """For a call with at least one batch row and one head."""
    lengths = call.q.shape[2], call.k.shape[2]
    offsets = checked_offsets(call)
    distances = call.least_distance, call.most_distance
    key = tuple(call.patterns), offsets, lengths, distances
    layout = cache.get(key)
    if layout is None:
        distinct_offsets, of_batch = _distinct(offsets)
        patterns, of_head = _distinct(call.patterns)
        parsed = [_parse(text) for text in patterns]
        core = native.Layout(parsed, distinct_offsets, lengths, distances, of_batch, of_head)
        layout = Layout(core, core.size(), distinct_offsets, of_batch, of_head)
        cache.add(key, layout)
    return layout


def _distinct(items: Sequence[_Item]) -> tuple[list[_Item], list[int]]:
    indices: dict[_Item, int] = {}
    of_items = [indices.setdefault(item, len(indices)) for item in items]
    return list(indices), of_items if len(indices) > 1 else [0]


def checked_offsets(call: Call) -> tuple[tuple[int, int], ...]:
    """(q_offset, kv_offset), for all batch rows or for each. This reads the values of tensors."""
    offsets: tuple[tuple[int, int], ...] = ((call.q_offset, call.kv_offset),)
    if call.q_offsets is not None or call.kv_offsets is not None:
        rows = call.q.shape[0]
        of_queries = _values("q_offset", call.q_offset, call.q_offsets, rows)
        offsets = tuple(
            zip(of_queries, _values("kv_offset", call.kv_offset, call.kv_offsets, rows), strict=True)
        )
    if call.document_ids is not None:
        _check_slots(offsets, call.q.shape[2], call.k.shape[2])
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


def _check_slots(offsets: Sequence[tuple[int, int]], queries: int, keys: int) -> None:
    for q_offset, kv_offset in offsets:
        first, end = max(q_offset, 0), q_offset + queries
        if first < end and (first < kv_offset or end > kv_offset + keys):
            raise ValueError(
                f"document_ids covers positions {kv_offset} to {kv_offset + keys - 1} "
                f"(kv_offset={kv_offset}), but there are queries at {first} to {end - 1} "
                f"(q_offset={q_offset}); each query needs a key slot at its own position"
            )
