"""Which of a sequence's tokens its later queries can still see, as runs of token numbers."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._patterns import BlockPattern2d, TopKBlocks

Patterns = BlockPattern2d | TopKBlocks | Sequence[BlockPattern2d]

# Half-open, ascending, and neither empty nor touching.
Runs = tuple[tuple[int, int], ...]

# The token that a pattern's tiles count from, which may be negative, and the end of the tokens that count so.
Span = tuple[int, int]


class Reach(NamedTuple):
    """What limits the past that a causal query sees."""

    pattern: Patterns
    window: int | None

    def needed(self, spans: Iterable[Span], length: int) -> Runs:
        """The tokens before `length` on which a query from `length` on may depend."""
        oldest = 0 if self.window is None else max(length - self.window + 1, 0)
        return merged(
            run for origin, stop in spans for run in self._within(origin, oldest, min(stop, length), length)
        )

    def _within(self, origin: int, start: int, stop: int, query: int) -> Iterator[tuple[int, int]]:
        start = max(start, origin)
        if start >= stop:
            return
        pattern = self.pattern
        if isinstance(pattern, TopKBlocks):
            if pattern.k:
                # Any block may be chosen, by the mean of all its keys.
                yield max(start - (start - origin) % pattern.block_size, 0), stop
                return
            pattern = pattern._fixed
        for each in [pattern] if isinstance(pattern, BlockPattern2d) else set(pattern):
            size = each.block_size
            row, first, last = ((token - origin) // size for token in (query, start, stop - 1))
            for low, high in each._core.later_runs(row, first, last + 1):
                yield max(origin + low * size, start), min(origin + high * size, stop)


def merged(runs: Iterable[tuple[int, int]]) -> Runs:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(runs):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif start < stop:
            joined.append((start, stop))
    return tuple(joined)


def common(left: Runs, right: Runs) -> Runs:
    shared = []
    for start, stop in left:
        at = bisect.bisect_right(right, start, key=lambda run: run[1])
        while at < len(right) and right[at][0] < stop:
            shared.append((max(start, right[at][0]), min(stop, right[at][1])))
            at += 1
    return tuple(shared)


def count(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)
