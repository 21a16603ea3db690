"""What a step keeps outside its carry, in the two cases where the plain loop alone would leave it wrong."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from .._backend import user_frame
from .._cache import Cache
from . import torch_private as private
from .capture.holders import MISSING
from .capture.operators import default_rules
from .capture.probe import roots_of
from .capture.recording import Recording
from .capture.state import Place, Snapshot
from .problem import Problem
from .trees import Leaves

Result = TypeVar("Result")

# The steps that were seen to keep nothing for each row, by identity. The search takes as long as a short scan.
_without_row_state: Cache[bool] = Cache(256)


def taken_back(work: Callable[[], Result], roots: Mapping[str, Any]) -> Result:
    """For a step that is run only to learn its shapes: all that it changes is put back, as far as can be done."""
    if not private.is_eager() or private.why_watched() is not None:
        return work()
    snapshot, results = Snapshot.around(roots), []

    def step(*_: object) -> tuple[Leaves, Leaves]:
        results.append(work())
        return [], []

    recording = Recording(step, ([], [], []), default_rules)
    # The first values of a lazy module's parameters stay.
    if not snapshot.made_modules():
        recording.recorder.undo()
    snapshot.restore([snapshot.changes()])
    return results[0]


def warning_of_row_state(work: Callable[[], Result], problem: Problem) -> Result:
    """Only the carry is held in a row that is not running, so a tensor that the step keeps for each row goes on."""
    if not private.is_eager() or _without_row_state.get(problem.identity):
        return work()
    snapshot = Snapshot.around(roots_of(problem))
    result = work()
    swaps, others = snapshot.changes()
    values = {swap.place.name: swap.new for swap in swaps}
    for holder, key in others:
        if key is not MISSING and key in holder.access.read(holder.owner):
            place = Place(holder, key, ())
            values[place.name] = place.get()
    tensors = {name: each for name, each in values.items() if isinstance(each, Tensor)}
    if not tensors:
        _without_row_state.put(problem.identity, True)
    elif names := [f"`{name}`" for name, each in tensors.items() if each.shape[:1] == (problem.ending_rows,)]:
        warnings.warn(
            f"the rows end one by one, and only the carry is held in a row that is not running: {', '.join(names)} "
            "goes on changing there. Keep such state in the carry.",
            stacklevel=user_frame()[1],
        )
    return result
