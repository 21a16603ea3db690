"""`explain`: what would run a scan, found by recording its first steps and taking them back."""

import math
from collections import Counter
from dataclasses import dataclass, field
from textwrap import indent
from typing import TYPE_CHECKING, Any

from .._backend import check_backend
from .errors import Declined
from .first_step import FirstStep, is_taken_apart
from .plain import PlainLoop
from .problem import Problem
from .recordings import Recordings
from .route import SCAN_BACKENDS, why_not_tried

if TYPE_CHECKING:
    from .prepare import Bound


@dataclass(frozen=True, repr=False)
class Explanation:
    """How `scan` would run a step. Print it to see what runs before, inside and after the loop."""

    # Whether an engine can run it.
    native: bool
    # What stops the engine, with the line of the step that does it.
    reason: str | None
    _plan: str = ""
    # What `auto` would choose, and why.
    backend: str = "torch"
    why: str = ""
    # The operators that the engine calls torch for, forward or backward.
    left_to_torch: tuple[str, ...] = ()
    # How many of the engine's kernels are "compiled", "interpreted", a "product", a "call_out" or "builtin".
    kernels: dict[str, int] = field(default_factory=dict, hash=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In version 0.1, `auto` took the engine wherever it could.
        earlier: dict[str, Any] = {"backend": "native" if state["native"] else "torch", "kernels": {}}
        vars(self).update(earlier | state)

    def __repr__(self) -> str:
        if not self.native:
            return f"plain loop: {self.reason}"
        choice = "the plain loop" if self.backend == "torch" else f'"{self.backend}"'
        return f"native\nauto chooses {choice}: {self.why}\n{self._plan}"


def _describe(bound: "Bound", problem: Problem, is_kept: bool) -> Explanation:
    from .backends.engines import engine_for
    from .cost import break_even

    step, engine, memory = bound.step, bound.engine, bound.step.memory
    programs = {"forward:": (step.forward, 1)}
    if step.trace.seeds:
        kept = f"keeps {len(memory.residuals)} values a step besides xs and ys"
        kept = kept if memory.replay_steps is None else f"keeps the carry every {memory.replay_steps} steps"
        outputs = frozenset(index for index, flag in enumerate(step.is_differentiable) if flag)
        programs[f"backward ({kept}):"] = step.backward(outputs)[-1].program, memory.replay_steps or 1
    names = [str(call.operator) for call in step.trace.calls]
    names += ["the backward of an operator on weights"] * len(names)
    lines = [
        f"{heading}\n{indent(engine.describe(program, segment, names), '  ')}"
        for heading, (program, segment) in programs.items()
    ]
    kernels = sum((engine.kernels(*each) for each in programs.values()), start=Counter())
    left = tuple(dict.fromkeys(names[position] for position in sorted(step.lowered.call_outs)))
    lines[:0] = [f"left to torch: {', '.join(left)}"] if left else []
    why, engine = why_not_tried(problem, is_kept), engine_for("auto", step.trace.device)
    try:
        engine.accept(step)
        shortest = break_even(bound._replace(engine=engine), records=not is_kept)
    except Declined as refusal:
        shortest, why = math.inf, why or str(refusal)
    is_chosen = why is None and problem.length >= shortest
    if why is None and math.isinf(shortest):
        why = "the time goes to large operators, which torch runs as fast"
    why = why or f"the engine is faster from about {math.ceil(shortest)} steps on"
    return Explanation(
        True, None, "\n".join(lines), engine.backend if is_chosen else "torch", why, left, dict(kernels)
    )


def _declined(reason: str) -> Explanation:
    return Explanation(False, reason, why=reason)


def explain_problem(problem: Problem, backend: str, recordings: Recordings | None = None) -> Explanation:
    from .capture.probe import Probe
    from .lower.calls import rules_for
    from .native import checked_engine
    from .prepare import prepare

    check_backend(backend, SCAN_BACKENDS)
    if backend in ("torch", "traced"):
        return _declined(f"backend={backend!r} was asked for")
    probes, problems = [], [problem if problem.takes_steps else None]
    try:
        engine = checked_engine(problem, backend)
        if problem.takes_steps and is_taken_apart(problem):
            probes.append(Probe(PlainLoop(problem), rules_for))
            probes[0].watch_effects(lambda: problems.append(FirstStep(problem).rest))
        if (rest := problems[-1]) is None:
            return _declined("there are no steps to run")
        rest.hold_finished_rows()
        probes.append(Probe(PlainLoop(rest), rules_for))
        bound = prepare(probes[-1], engine)
        is_kept = recordings is not None and recordings.can_watch(probes[-1])
        return _declined("there are no steps to run") if bound is None else _describe(bound, rest, is_kept)
    except Declined as refusal:
        return _declined(str(refusal))
    finally:
        for probe in reversed(probes):
            probe.undo()
