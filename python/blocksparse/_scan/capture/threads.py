"""Tells the changes that a step made from those that other threads made meanwhile."""

import sys
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

from ..torch_private import ScriptModule
from .holders import ATTRIBUTES, MISSING
from .reach import Search, is_library, mentions, shared_generators
from .state import Change

# With these, code reaches attributes that it does not name.
_SETS_ANY_NAME = frozenset(("setattr", "delattr", "__dict__", "__setattr__"))
_BY_ANY_NAME = _SETS_ANY_NAME | {"getattr", "vars", "attrgetter"}


def has_other_threads() -> bool:
    return len(sys._current_frames()) > 1


class Witness:
    """Notes the code that this thread runs. What that code has no name for, it did not change."""

    def __init__(self) -> None:
        self._ran: dict[CodeType, dict[str, Any]] = {}

    def __enter__(self) -> None:
        self._profiler = sys.getprofile()
        # A profiler written in C could not be put back.
        if self._profiler is None:
            sys.setprofile(self._note)

    def __exit__(self, *_: object) -> None:
        if self._profiler is None:
            sys.setprofile(None)

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            self._ran[frame.f_code] = frame.f_globals

    def blamed(self, changes: list[Change], roots: Mapping[str, Any]) -> list[Change]:
        if not self._ran:
            return changes
        names: set[str] = set()
        roots, by_any_name = dict(roots), False
        for code, namespace in self._ran.items():
            module, mentioned = str(namespace.get("__name__")), mentions(code)
            if not module.startswith("blocksparse._scan"):
                names |= mentioned.names
            if not is_library(module):
                by_any_name |= bool(mentioned.names & _BY_ANY_NAME)
                roots |= {f"{module}.{name}": namespace.get(name) for name in mentioned.globals}
            elif not module.startswith(("torch", "blocksparse")):
                by_any_name |= bool(mentioned.names & _SETS_ANY_NAME)
        search = Search(roots, only=None if by_any_name else names)
        if "random" in search.names:
            search = Search(roots | shared_generators(), only=None if by_any_name else names)
        reached = {id(holder.owner) for holder in search.holders}

        def is_blamed(change: Change) -> bool:
            holder = change.holder
            # TorchScript's code is not seen to run.
            if isinstance(holder.owner, ScriptModule):
                return True
            if by_any_name and holder.root not in shared_generators():
                return True
            if holder.access is ATTRIBUTES:
                return id(holder.owner) in reached and change.key in names
            return id(holder.owner) in reached or (change.key is not MISSING and change.key in names)

        return list(filter(is_blamed, changes))
