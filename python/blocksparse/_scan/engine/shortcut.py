"""Finds the programs of a step from its call log alone, when it needs no gradients and has been seen before.

The step still runs twice and is still compared with itself. Only the recording of its operators is saved, and with it
most of the fixed cost of a call. A backward pass has no such shortcut, since its functions are not called from Python.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private as private
from ..errors import Declined, Finished
from ..problem import Problem
from ..record.recording import Recording, Watch
from ..record.trace import Slot
from .cache import Cache
from .probe import Probe
from .programs import Programs, programs_for
from .verify import verify


class _Known(NamedTuple):
    programs: Programs
    # Where in the log's captured tensors those of the trace are.
    captured: list[int]
    numbers: list[float]
    fresh: list[tuple[Slot, Tensor]]


_known: Cache[_Known] = Cache()
# By setting: whether the last step in it could be known by its log. This only decides what is tried first.
_is_worth_trying: Cache[bool] = Cache()


def _setting(problem: Problem) -> tuple[Any, ...]:
    """All but the log that decides which operators run, and a hint at which step this is."""
    step = problem.user_step.combine_fn
    return (
        getattr(step, "__code__", type(step)),
        tuple((leaf.shape, leaf.dtype, leaf.requires_grad) for leaf in problem.init),
        tuple((leaf.shape[1:], leaf.dtype, leaf.requires_grad) for leaf in problem.xs),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
    )


def _learn(setting: Hashable, first: Recording, second: Recording, programs: Programs) -> bool:
    log, trace = second.log, second.trace
    if log is None or first.log is None or second.seeds or first.log.entries != log.entries:
        return False
    is_whole_story = log.is_complete and log.operators_covered == len(trace.calls)
    places = {id(tensor): place for place, tensor in enumerate(log.captured)}
    captured = [places.get(id(tensor), -1) for tensor in second.captured()]
    if (
        not is_whole_story
        or -1 in captured
        or not all(log.shares_captures_with(first.log))
        or log.key() is None
    ):
        return False
    _known.put((setting, log.key()), _Known(programs, captured, trace.numbers, trace.fresh))
    return True


def _check_alike(first: Recording, later: Recording, among: list[bool] | None = None) -> None:
    assert first.log is not None and later.log is not None
    if first.log.entries != later.log.entries or len(first.log.captured) != len(later.log.captured):
        raise Declined("the first two steps call different functions")
    shared = first.log.shares_captures_with(later.log)
    if any(counts and not same for same, counts in zip(shared, among or [True] * len(shared), strict=True)):
        raise Declined("the first two steps capture different tensors")


def find_programs(probe: Probe, problem: Problem) -> tuple[Recording, Programs]:
    """A recording that stands for every step, and its programs."""
    setting = _setting(problem)
    is_worth_trying = (
        problem.length > 2 and not private.has_function_modes() and _is_worth_trying.get(setting)
    )
    glimpse = probe.next_step(Watch.FUNCTIONS) if is_worth_trying else None
    if glimpse is not None and glimpse.log is not None:
        known = _known.get((setting, glimpse.log.key())) if glimpse.log.is_complete else None
        if known is not None:
            if not probe.is_finished:
                _check_alike(glimpse, probe.next_step(Watch.FUNCTIONS))
            glimpse.adopt(
                [glimpse.log.captured[place] for place in known.captured], known.numbers, known.fresh
            )
            return glimpse, known.programs

    if probe.is_finished:
        # It stopped early, on the glimpse. That leaves nothing to record, and nothing to run.
        raise Finished
    first, recording = probe.typical_step(Watch.OPERATORS if is_worth_trying is False else Watch.BOTH)
    if glimpse is not None and first.log is not None and recording.log is not None:
        # What the log takes for captured may be new at each step. What stays must have been there all along.
        is_comparable = len(first.log.captured) == len(recording.log.captured)
        _check_alike(glimpse, first, first.log.shares_captures_with(recording.log) if is_comparable else None)
    programs = programs_for(recording, problem.checkpoint)
    if not programs.is_verified:
        verify(recording, programs)
    if is_worth_trying is not False:
        _is_worth_trying.put(setting, _learn(setting, first, recording, programs))
    return recording, programs
