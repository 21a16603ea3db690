"""The one place that chooses what runs a scan."""

import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .._backend import BACKENDS, check_backend
from . import torch_private as private
from . import vmap
from .backends.loop import run_loop
from .backends.operator import run_as_operator
from .backends.traced import run_traced
from .capture.functions import this_thread
from .first_step import FirstStep, is_taken_apart
from .outside_state import taken_back, warning_of_row_state
from .plain import PlainLoop, without_steps
from .problem import Problem
from .recordings import Recordings

if TYPE_CHECKING:
    from .native import Attempt

Result = TypeVar("Result")

SCAN_BACKENDS = (*BACKENDS, "parallel", "traced")
# No recording costs less than so many steps of the plain loop.
SHORTEST_RECORDED = 16

_ONE_GRAPH = (
    "blocksparse runs this loop outside the graph. For one graph, make the step a module and use "
    'blocksparse.nn.Scan, or pass backend="traced".'
)


def why_not_tried(problem: Problem, is_kept: bool) -> str | None:
    """Why `auto` takes the plain loop without a look at the step. There is then nothing to warn of."""
    if problem.length < SHORTEST_RECORDED and not is_kept:
        return "recording a step takes longer than running so few"
    if not all(map(private.has_values, problem.leaves)):
        return "the tensors hold no values"
    return None


@cache
def _attempt() -> "type[Attempt]":
    """The engine loads at its first use."""
    from .native import Attempt

    return Attempt


def solve(
    problem: Problem, backend: str, recordings: Recordings | None = None, as_operator: bool = False
) -> tuple[Any, Any]:
    if not problem.takes_steps:
        return problem.nest(*taken_back(lambda: without_steps(problem), problem.roots))
    if as_operator:
        assert recordings is not None
        return _solve_as_operator(problem, backend, recordings)
    if problem.ending_rows is not None:
        return warning_of_row_state(lambda: _solve(problem, backend, recordings), problem)
    return _solve(problem, backend, recordings)


def _solve(
    problem: Problem, backend: str, recordings: Recordings | None = None, is_batching_settled: bool = False
) -> tuple[Any, Any]:
    tries_engine = backend not in ("torch", "traced") and (
        backend != "auto" or why_not_tried(problem, recordings is not None) is None
    )
    if tries_engine and this_thread.watchers:
        this_thread.watchers[-1].on_unrolled_scan()
        tries_engine = False
    batching = private.vmap_level() if tries_engine else None
    if is_taken_apart(problem, tries_engine) or (
        batching and not is_batching_settled and vmap.is_partly_batched(problem, batching[0])
    ):
        first = FirstStep(problem)
        if first.rest is None:
            return first.joined(None)
        is_batching_settled = not (batching and vmap.batches_more(problem, first.rest, *batching))
        return first.joined(_solve(first.rest, backend, recordings, is_batching_settled))
    problem.hold_finished_rows()
    if batching:
        return problem.nest(*vmap.run_batched(problem, *batching, lambda inner: _solve(inner, backend)))
    if not tries_engine:
        return problem.nest(*(run_traced(problem) if backend == "traced" else run_loop(PlainLoop(problem))))
    return problem.nest(*_attempt()(problem, backend, recordings).run(problem.length < SHORTEST_RECORDED))


def _solve_as_operator(problem: Problem, backend: str, recordings: Recordings) -> tuple[Any, Any]:
    if is_taken_apart(problem):
        first = FirstStep(problem)
        return first.joined(
            None if first.rest is None else _solve_as_operator(first.rest, backend, recordings)
        )
    result = run_as_operator(problem, recordings)
    if not isinstance(result, str):
        return result
    private.break_graph(f"blocksparse.nn.Scan cannot be one operator here: {result}.")
    return _call_outside_graph(lambda chosen: solve(problem, chosen, recordings), backend)  # type: ignore[no-any-return]


def is_one_operator(backend: str) -> bool:
    """Whether a module's scan is to become an operator of the graph that is being compiled."""
    return (
        torch.compiler.is_dynamo_compiling() and backend in ("auto", "native") and not private.is_exporting()
    )


def _call(run: Callable[[str], Result], backend: str) -> Result:
    return run(backend)


_call_outside_graph = private.outside_dynamo(_call)


def enter(run: Callable[[str], Result], backend: str) -> Result:
    """Calls `run` with the back end to use: within the graph that is being built if that is "traced", else outside."""
    if backend not in SCAN_BACKENDS:
        check_backend(backend, SCAN_BACKENDS)
    if private.is_eager():
        return run(backend)
    is_compiling, is_exporting = torch.compiler.is_dynamo_compiling(), private.is_exporting()
    if backend == "auto" and (is_exporting or (not is_compiling and private.is_building_graph())):
        backend = "traced"
    if backend == "traced" or is_exporting or not (is_compiling or "torch._dynamo" in sys.modules):
        return run(backend)
    if is_compiling:
        private.break_graph(_ONE_GRAPH)
    return _call_outside_graph(run, backend)  # type: ignore[no-any-return]
