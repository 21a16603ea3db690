"""Finds a step that has been recorded before by its fingerprint, so that a call need not run it."""

from collections.abc import Hashable
from typing import NamedTuple

from .._cache import Cache
from .capture.fingerprint import Fingerprint, has_plain_containers
from .capture.operators import facts_of
from .prepare import MOST_CACHED, Bound, known_step
from .problem import Problem
from .run.engine import Engine
from .trees import Nesting


class _Memory(NamedTuple):
    # Without tensors, and without the compiled step, which only the one cache keeps alive.
    bound: Bound
    # Of each captured tensor, among those of the fingerprint.
    places: list[int]
    y: Nesting


_memories: Cache[_Memory] = Cache(MOST_CACHED)


def _key(fingerprint: Fingerprint, engine: Engine) -> Hashable:
    return fingerprint.key, engine.name


def remember(fingerprint: Fingerprint, bound: Bound, problem: Problem) -> None:
    places = {id(tensor): at for at, tensor in enumerate(fingerprint.tensors)}
    if (
        bound.known_as is None
        or bound.homes
        or not all(id(each) in places for each in bound.captured)
        or not has_plain_containers(problem.y.outline)
        # A value that is read into Python may differ from call to call, and would fail its guard.
        or any(facts_of(call.operator).is_read for call in bound.step.trace.calls)
    ):
        return
    bare = bound._replace(carries=[], captured=[], step=None, generator_states=None)  # type: ignore[arg-type]
    memory = _Memory(bare, [places[id(each)] for each in bound.captured], problem.y)
    _memories.put(_key(fingerprint, bound.engine), memory)


def recall(fingerprint: Fingerprint, problem: Problem, engine: Engine) -> Bound | None:
    memory = _memories.get(_key(fingerprint, engine))
    if memory is None or (known := known_step(memory.bound.known_as, engine)) is None:
        return None
    problem.known_y = memory.y
    captured = [fingerprint.tensors[at] for at in memory.places]
    return Bound(problem.init, captured, known.step, *memory.bound[3:])
