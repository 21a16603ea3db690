"""From a scan's first steps to a compiled step that is checked and bound to its tensors: capture, look up, verify."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch

from .._cache import Cache
from . import torch_private as private
from .capture.effects import states_of
from .capture.probe import Capture, Probe
from .capture.recording import Home, Recording
from .capture.trace import Constants
from .compiled import CompiledStep
from .errors import Declined, Line
from .problem import Problem
from .run.engine import Engine
from .run.passes import Inputs, Passes
from .run.planes import split
from .run.verify import is_verified, verify_forward
from .trees import Leaves

MOST_CACHED = 256


class Bound(NamedTuple):
    """A compiled step, with what one call gives it."""

    # Before step `start`: the scan's own, then the hidden ones.
    carries: Leaves
    captured: Leaves
    step: CompiledStep
    engine: Engine
    # The steps before this one are the plain loop's.
    start: int
    # Where each hidden carry is kept.
    homes: list[list[Home]]
    constants: Constants
    # What to set the generators to first, if anything.
    generator_states: Leaves | None
    lines: Mapping[int, Line]
    # The carries for which the step has a gradient.
    needs_grad: list[bool]
    # Whether what it computes may depend on the order of its arguments' axes in memory.
    follows_layouts: bool
    # Whether its first recording is all that a later call will need.
    is_known: bool
    # How many of Python's objects a recording searches and compares.
    watched: int

    def given(self, carries: Leaves, captured: Leaves) -> "Bound":
        return Bound(carries, captured, *self[2:])


class _Known(NamedTuple):
    """What was learnt from more recordings of a step whose first looked like this."""

    step: CompiledStep
    needs_grad: list[bool]
    # The backward follows from the forward's numbers, in a way that is not recorded.
    numbers: list[float]


# By the key of a whole recording: its step, or why it has none. By that of a first recording: a `_Known`.
cache: Cache[CompiledStep | _Known | tuple[str, int | None]] = Cache(MOST_CACHED)


def _options(problem: Problem, has_backward: bool) -> tuple[int | None, int | None]:
    return problem.checkpoint if has_backward else None, len(problem.init) - 1 if problem.stops else None


def _compiled(recording: Recording, problem: Problem) -> CompiledStep:
    options = _options(problem, bool(recording.backward.seeds))
    key = recording.key(), recording.has_own_derivatives(), options
    found = cache.get(key)
    if found is None:
        try:
            found = CompiledStep(recording.trace(), *options)
        except Declined as refusal:
            if type(refusal) is Declined:
                cache.put(key, (str(refusal), refusal.position))
            raise
        cache.put(key, found)
    if isinstance(found, CompiledStep):
        return found
    raise Declined(*found)  # type: ignore[arg-type]


def _first_key(first: Recording, probe: Probe) -> Hashable:
    """`None` unless the step left all of Python as it was, and did nothing to a generator but draw from it."""
    if (
        any(first.changes)
        or first.recorder.obstacle
        or not (first.has_whole_start and probe.draws_plainly(first))
        # The backward runs such hooks, and they may read anything.
        or probe.mentions("saved_tensors_hooks")
    ):
        return None
    problem = probe.loop.problem
    needs_grad = first.carries_need_grad() + [leaf.requires_grad for leaf in first.x + first.captured()]
    setting = tuple(needs_grad), torch.is_grad_enabled(), _options(problem, True)
    return problem.identity, first.key(), first.graph_key(), setting, private.caches_parametrizations()


def _stands_for_all(first: Recording, capture: Capture) -> bool:
    typical = capture.typical
    return (
        capture.start == 0
        and not typical.custom_functions()
        and typical.recorder.calls[: typical.forward_calls] == first.recorder.calls[: first.forward_calls]
        and typical.recorder.captured == first.recorder.captured[: first.forward_captures]
        and len(typical.recorder.fresh) == first.forward_fresh
    )


def _bound(step: CompiledStep, engine: Engine, probe: Probe, capture: Capture, is_known: bool) -> Bound:
    first, typical = capture.first, capture.typical
    return Bound(
        step=step,
        engine=engine,
        start=capture.start,
        carries=first.starts(),
        homes=[hidden.homes for hidden in first.hidden],
        captured=typical.captured(),
        constants=typical.recorder.constants,
        generator_states=capture.generator_states,
        lines=typical.recorder.lines,
        needs_grad=typical.carries_need_grad(),
        follows_layouts=bool(typical.recorder.draws) or typical.recorder.follows_layouts,
        is_known=is_known,
        watched=len(probe.snapshot.holders),
    )


def _recognised(probe: Probe, first: Recording, key: Hashable, engine: Engine) -> Bound | None:
    known = cache.get(key)
    if not isinstance(known, _Known) or engine.name not in known.step.forward.verified:
        return None
    numbers = first.recorder.numbers
    if known.step.trace.seeds:
        if repr(known.numbers[: len(numbers)]) != repr(numbers):
            return None
        numbers = known.numbers
    first.check()
    capture = Capture(0, first, first, first, first.recorder.first_states())
    bound = _bound(known.step, engine, probe, capture, is_known=True)
    return bound._replace(constants=bound.constants._replace(numbers=numbers), needs_grad=known.needs_grad)


def _verify(bound: Bound, last: Recording) -> None:
    passes = Passes(bound.step, bound.engine, bound.constants, 1, False, ())
    if not is_verified(passes, bound.step.forward):
        bound.engine.accept(bound.step)
        with torch.no_grad():
            inputs = Inputs(split(last.starts()), split(last.x), split(bound.captured), [])
            states = last.recorder.first_states(), states_of(last.recorder.generators)
            verify_forward(passes, inputs, split(last.results()), states)


def prepare(probe: Probe, engine: Engine) -> Bound | None:
    """It advances the probe's loop by a few steps. `None` if that leaves nothing to compile."""
    problem, first = probe.loop.problem, probe.next_step()
    key = _first_key(first, probe)
    if key is not None and (bound := _recognised(probe, first, key, engine)) is not None:
        return bound
    capture = probe.capture(first)
    if capture is None:
        return None
    is_known = key is not None and _stands_for_all(first, capture)
    try:
        bound = _bound(_compiled(capture.typical, problem), engine, probe, capture, is_known)
        _verify(bound, capture.last)
    except Declined as refusal:
        raise refusal.located(capture.typical.recorder.lines) from refusal.__cause__
    if is_known:
        cache.put(key, _Known(bound.step, bound.needs_grad, list(bound.constants.numbers)))
    return bound
