"""A cache of the most recently used items, safe under threads and forks."""

import sys
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from ._locked import Locked

_Item = TypeVar("_Item")


class Cache(Locked, Generic[_Item]):
    """Holds up to `most_items` items, whose sizes add up to at most `most_size`."""

    def __init__(self, most_items: int, most_size: int | None = None) -> None:
        super().__init__()
        self.most_items, self.most_size = most_items, most_size
        self._entries: OrderedDict[Hashable, tuple[_Item, int]] = OrderedDict()
        self.size = 0

    def _abandon(self) -> None:
        self.clear()

    @property
    def items(self) -> dict[Hashable, _Item]:
        """A snapshot, from the least recently used to the most."""
        with self._lock:
            return {key: item for key, (item, _) in self._entries.items()}

    def get(self, key: Hashable) -> _Item | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, item: _Item, size: int = 0) -> None:
        """Replaces what `key` held. An item that is too large by itself is not kept."""
        most_size = sys.maxsize if self.most_size is None else self.most_size
        with self._lock:
            self.size -= self._entries.pop(key, (None, 0))[1]
            if size > most_size:
                return
            self._entries[key] = item, size
            self.size += size
            while self._entries and (len(self._entries) > self.most_items or self.size > most_size):
                self.size -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.size = 0
