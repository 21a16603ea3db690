"""One attempt to hand a plain loop to an engine. It loads with its first use, to keep the package's import quick."""

import math
import os
from collections.abc import Hashable
from functools import cache

import torch

from .._backend import fall_back
from .._cache import Cache
from . import torch_private as private
from .backends.engines import engine_for
from .backends.loop import run_loop
from .bound import run_bound
from .capture.fingerprint import fingerprint_of
from .capture.functions import StepSetting
from .capture.probe import Probe, check_setting
from .cost import break_even
from .errors import Astray, Declined, Defect, Fault
from .lower.calls import rules_for
from .plain import PlainLoop
from .prepare import Bound, prepare
from .problem import Problem
from .recall import recall, remember
from .recordings import Recordings, setting_of
from .run.engine import Engine
from .trees import Leaves

# Steps are told apart only roughly, so what was learnt of one decides for no longer a scan than this.
_ALWAYS_RECORDED = 4096
# The same, for a step that the engine never makes faster. Such a step is slow, and hides the time of a recording.
_SLOW_STEP_RECORDED = 256

# A step that has been seen is recorded once or not at all, and a new one so many times.
_USUALLY_RECORDED = 2

_STAYS_ASTRAY = (
    "An early step went the other way and cannot be taken back, so the results differ from the loop's"
)

# By step and shapes: the length below which recording it was found not to pay.
_break_evens: Cache[float] = Cache(256)


@cache
def self_check() -> None:
    """The engines rest on parts of torch that may change. On a torch where they have, none must be used."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            rate = torch.tensor(0.5, dtype=torch.float64, device="cpu", requires_grad=True)
            xs = torch.arange(1, 4, dtype=torch.float64, device="cpu")
            loop = PlainLoop(Problem(lambda c, x: ((rate * c).add_(x),) * 2, xs.new_zeros(()), xs))
            with StepSetting():
                bound = prepare(Probe(loop, rules_for), engine_for("native", xs.device))
                assert bound is not None
                _, (ys,) = run_bound(bound, loop, "native")
                found = [*ys.tolist(), torch.autograd.grad(ys.sum(), rate)[0].item()]
        if found != [1, 2.5, 4.25, 4]:
            raise ArithmeticError(f"it gave {found}")
    except MemoryError:
        raise
    except Exception as error:
        raise Declined(f"the engine's self-check fails on torch {torch.__version__}: {error!r}") from error


def _device_of(leaves: Leaves) -> torch.device:
    return leaves[0].device if leaves else torch.device("cpu")


def checked_engine(problem: Problem, backend: str) -> Engine:
    leaves = problem.leaves
    check_setting(leaves)
    engine = engine_for(backend, _device_of(leaves))
    self_check()
    return engine


class Attempt:
    """Activation checkpointing reruns a call, and takes the tensors that it saves for those of the first, by position.

    So under hooks for saved tensors, the way that a call takes must not depend on what earlier calls have learnt.
    """

    def __init__(self, problem: Problem, backend: str, recordings: Recordings | None) -> None:
        self._loop, self._backend, self._recordings = PlainLoop(problem), backend, recordings
        self._probe: Probe | None = None
        self._may_be_rerun = private.is_saving_hooked()

    def run(self, is_short: bool) -> tuple[Leaves, Leaves]:
        """`is_short` says that recording a step for this one call would not pay."""
        loop, backend = self._loop, self._backend
        try:
            engine = checked_engine(loop.problem, backend)
            result = self._kept(engine, is_short) if self._may_keep() else self._recorded(engine)
            return result or self._finish()
        except Declined as error:
            if isinstance(error, Defect) and os.environ.get("BLOCKSPARSE_STRICT"):
                raise
            cause, is_fault, is_astray = str(error), isinstance(error, Fault), isinstance(error, Astray)
        if is_astray and backend == "auto" and not self._start_again():
            fall_back("scan", f"{cause}. {_STAYS_ASTRAY}", backend)
            return self._finish()
        # After a fault, the plain loop raises torch's own error at that step, or takes the other branch.
        result = self._finish() if is_fault and backend == "auto" else None
        if backend != "auto":
            self._refuse(is_fault)
        is_unasked = is_short and self._recordings is not None and self._recordings.is_implicit
        # Off the CPU the loop is what most steps get, and nothing to warn of.
        is_usual = engine_for("auto", _device_of(loop.problem.leaves)).backend != "native"
        if backend != "auto" or not (is_unasked or is_usual):
            fall_back("scan", cause, backend)
        return result or self._finish()

    def _start_again(self) -> bool:
        """Takes the recorded steps back, if it can."""
        if self._probe is None or not self._probe.can_undo():
            return False
        self._probe.undo()
        self._loop, self._probe = PlainLoop(self._loop.problem), None
        return True

    def _finish(self) -> tuple[Leaves, Leaves]:
        """The plain loop takes over."""
        if self._probe is not None and self._probe.reruns_differently:
            self._start_again()
        loop = self._loop
        # The caller's hooks do not see a recorded step. They miss as many steps if none was recorded.
        while self._may_be_rerun and len(loop.ys) < _USUALLY_RECORDED and not loop.is_finished:
            with StepSetting():
                loop.advance(iter([loop.peel_slice()]))
        return run_loop(loop)

    def _may_keep(self) -> bool:
        """What is set on an argument is not watched."""
        return self._recordings is not None and not any(map(vars, self._loop.problem.args))

    def _refuse(self, is_fault: bool) -> None:
        """A refusal leaves no trace of the steps that were run, unless they have shown an error of the loop's own."""
        if is_fault:
            probe = self._probe or Probe(self._loop, rules_for)
            probe.watch_effects(lambda: run_loop(self._loop))
            self._probe = probe
        if self._probe is not None:
            self._probe.undo()

    def _prepare(self, engine: Engine) -> Bound | None:
        self._probe = Probe(self._loop, rules_for)
        return prepare(self._probe, engine)

    def _recall_or_prepare(self, engine: Engine) -> Bound | None:
        problem = self._loop.problem
        fingerprint = fingerprint_of(problem)
        if fingerprint is not None and (bound := recall(fingerprint, problem, engine)) is not None:
            return bound
        bound = self._prepare(engine)
        if fingerprint is not None and bound is not None:
            remember(fingerprint, bound, problem)
        return bound

    def _run_if_it_pays(self, bound: Bound | None, records: bool) -> tuple[Leaves, Leaves] | None:
        loop, records = self._loop, records and not self._may_be_rerun
        if bound is None or (
            self._backend == "auto" and (loop.is_finished or loop.problem.length < break_even(bound, records))
        ):
            return None
        return run_bound(bound, loop, self._backend)

    def _recorded(self, engine: Engine) -> tuple[Leaves, Leaves] | None:
        """A recalled step is charged for a recording too, so that the same call always goes the same way."""
        problem = self._loop.problem
        if self._backend != "auto" or problem.length >= _ALWAYS_RECORDED or self._may_be_rerun:
            return self._run_if_it_pays(self._recall_or_prepare(engine), records=True)
        shapes = [leaf.shape for leaf in problem.init] + [leaf.shape[1:] for leaf in problem.xs]
        key: Hashable = problem.identity, engine.name, torch.is_grad_enabled(), *shapes
        if problem.length < (_break_evens.get(key) or 0):
            return None
        bound = self._recall_or_prepare(engine)
        if bound is not None:
            shortest = break_even(bound, records=True)
            _break_evens.put(key, _SLOW_STEP_RECORDED if math.isinf(shortest) else shortest)
        return self._run_if_it_pays(bound, records=True)

    def _kept(self, engine: Engine, is_short: bool) -> tuple[Leaves, Leaves] | None:
        problem, recordings = self._loop.problem, self._recordings
        assert recordings is not None
        setting = setting_of(problem), engine.name
        if (bound := recordings.find(setting, problem)) is not None:
            try:
                return self._run_if_it_pays(bound, records=False)
            except Fault:
                # The value of a tensor that the step reads into Python may have changed since it was recorded.
                recordings.forget(setting)
        was_declined = setting in recordings.declined.copy()
        if was_declined and is_short and self._backend == "auto" and not self._may_be_rerun:
            return None
        # New identities, so that an argument is not taken for an attribute or a global that is the same tensor now.
        problem.args = [leaf.view_as(leaf) for leaf in problem.args]
        try:
            bound = self._recall_or_prepare(engine) if was_declined else self._prepare(engine)
        except Declined:
            recordings.declined.append(setting)
            raise
        is_kept = (
            bound is not None and self._probe is not None and recordings.keep(setting, bound, self._probe)
        )
        if self._probe is not None and not recordings.can_watch(self._probe):
            recordings.declined.append(setting)
        return self._run_if_it_pays(bound, records=not is_kept)
