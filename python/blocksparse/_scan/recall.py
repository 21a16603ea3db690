"""Finds a step that has been recorded before by its fingerprint, so that a call need not run it."""

import weakref
from operator import is_
from typing import Any, NamedTuple

from .._cache import Cache
from .capture.fingerprint import Fingerprint, fingerprint_of, has_plain_containers
from .capture.operators import facts_of
from .compiled import CompiledStep
from .prepare import MOST_CACHED, Bound
from .problem import Problem
from .run.engine import Engine
from .trees import Nesting


class _Memory(NamedTuple):
    # Only the one cache keeps it alive.
    step: weakref.ref[CompiledStep]
    # The fields of a `Bound` that follow its step.
    rest: tuple[Any, ...]
    # Of each captured tensor, among those of the fingerprint.
    places: list[int]
    y: Nesting


_memories: Cache[_Memory] = Cache(MOST_CACHED)


def remember(fingerprint: Fingerprint, bound: Bound, problem: Problem) -> None:
    places = {id(tensor): at for at, tensor in enumerate(fingerprint.tensors)}
    if (
        not bound.is_known
        or bound.homes
        or not all(id(each) in places for each in bound.captured)
        or not has_plain_containers(problem.y.outline)
        # A value that is read into Python may differ from call to call, and would fail its guard.
        or any(facts_of(call.operator).is_read for call in bound.step.trace.calls)
    ):
        return
    # Another thread may have changed the step before it was recorded.
    again = fingerprint_of(problem)
    if again is None or again.key != fingerprint.key or not all(map(is_, again.tensors, fingerprint.tensors)):
        return
    rest = bound._replace(generator_states=None)[3:]
    memory = _Memory(weakref.ref(bound.step), rest, [places[id(each)] for each in bound.captured], problem.y)
    _memories.put((fingerprint.key, bound.engine.name), memory)


def recall(fingerprint: Fingerprint, problem: Problem, engine: Engine) -> Bound | None:
    memory = _memories.get((fingerprint.key, engine.name))
    if memory is None or (step := memory.step()) is None:
        return None
    problem.known_y = memory.y
    return Bound(problem.init, list(map(fingerprint.tensors.__getitem__, memory.places)), step, *memory.rest)
