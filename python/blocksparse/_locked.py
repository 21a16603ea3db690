"""A lock that a forked child can use, whichever thread held it at the fork."""

import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod


class Locked(ABC):
    """An object with state that is changed only under `_lock`."""

    def __init__(self) -> None:
        # Reentrant, since a signal handler or a finalizer may run while it is held.
        self._lock = threading.RLock()
        _objects.add(self)

    @abstractmethod
    def _abandon(self) -> None:
        """Gives up that state, which a thread that is gone may have left half changed."""


_objects: "weakref.WeakSet[Locked]" = weakref.WeakSet()


def _after_fork() -> None:
    for each in _objects:
        if each._lock.acquire(blocking=False):
            each._lock.release()
        else:
            each._lock = threading.RLock()
            each._abandon()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
