"""A cache of bounded size."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")

MOST_CACHED = 128


class Cache(Generic[Item]):
    """Drops what was used least recently."""

    def __init__(self) -> None:
        self.items: OrderedDict[Hashable, Item] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Item | None:
        with self._lock:
            item = self.items.get(key)
            if item is not None:
                self.items.move_to_end(key)
            return item

    def put(self, key: Hashable, item: Item) -> None:
        with self._lock:
            self.items[key] = item
            while len(self.items) > MOST_CACHED:
                self.items.popitem(last=False)
