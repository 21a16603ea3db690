"""The entry points, and the choice of back end. The engine loads at first use, to keep the package's import quick."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backend import BACKENDS, check_backend, fall_back
from . import torch_private as private
from .errors import Declined, Finished
from .explanation import Explanation, describe
from .plain import PlainLoop, without_steps
from .problem import Done, Problem
from .record.recorder import is_recording
from .step import Leaves
from .traced import run_traced

_SCAN_BACKENDS = (*BACKENDS, "traced")
# Recording costs about as much as this many steps of the plain loop.
_SHORTEST_NATIVE = 8


def _suits_engine(problem: Problem) -> bool:
    """Whether `auto` tries the engine. Where it does not, there is nothing to warn of."""
    leaves = problem.init + problem.xs
    return problem.length >= _SHORTEST_NATIVE and all(
        leaf.is_cpu and private.has_values(leaf) for leaf in leaves
    )


def _run_eagerly(problem: Problem, backend: str, done: Done | None) -> tuple[Leaves, Leaves]:
    loop = PlainLoop(problem, done)
    # A scan inside another's step is unrolled into that recording.
    if not is_recording() and (backend == "native" or (backend == "auto" and _suits_engine(problem))):
        from .engine.native import native_step

        cause, has_run = None, False
        try:
            step = native_step(loop, can_fall_back=backend == "auto")
            has_run = True
            return (
                step.run(problem.init, problem.xs, problem.length) if done is None else step.run_until(done)
            )
        except Finished:
            return loop.finish()
        except Declined as refusal:
            cause = str(refusal)
        if has_run:
            # The data made an operation fail. The plain loop will raise torch's own error at that step.
            loop.finish()
        fall_back("scan", cause, backend)
    can_checkpoint = torch.is_grad_enabled() and not (is_recording() or private.in_functorch_transform())
    if problem.checkpoint is not None and can_checkpoint and private.has_values(problem.init[0]):
        from .checkpoint import finish_with_checkpoints

        return finish_with_checkpoints(loop, problem.checkpoint)
    return loop.finish()


def _solve(
    combine_fn: Any, init: Any, xs: Any, backend: str, options: dict[str, Any], done: Any = None
) -> tuple[Any, Any]:
    problem = Problem(combine_fn, init, xs, **options)
    if problem.has_nothing_to_scan:
        return init, []
    if not problem.takes_steps:
        return problem.nest(*without_steps(problem))
    if backend == "traced":
        return problem.nest(*run_traced(problem))
    is_done = None if done is None else lambda carry: done(problem.user_step.carry.unflatten(carry))
    return problem.nest(*_run_eagerly(problem, backend, is_done))


_solve_outside_graph = private.outside_dynamo(_solve)


def _dispatch(
    combine_fn: Any, init: Any, xs: Any, backend: str, options: dict[str, Any], done: Any = None
) -> tuple[Any, Any]:
    check_backend(backend, _SCAN_BACKENDS)
    is_compiling = torch.compiler.is_dynamo_compiling()
    if backend == "auto" and (private.is_exporting() or (not is_compiling and private.is_building_graph())):
        backend = "traced"
    if (
        backend != "traced"
        and not private.is_exporting()
        and (is_compiling or "torch._dynamo" in sys.modules)
    ):
        return _solve_outside_graph(combine_fn, init, xs, backend, options, done)  # type: ignore[no-any-return]
    return _solve(combine_fn, init, xs, backend, options, done)


def scan(
    combine_fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    dim: int = 0,
    reverse: bool = False,
    out_dim: int = 0,
    steps: int | None = None,
    lengths: Tensor | None = None,
    checkpoint: int | None = None,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """Run `carry, y = combine_fn(carry, x)` for each slice `x` of `xs`; return the last carry and the stacked `y`s.

    Values and gradients equal the Python loop's. The native engine calls `combine_fn` only a few times, so a step
    that keeps Python state, such as a counter or a list, needs `backend="torch"`.

    Args:
        combine_fn: the step, in ordinary torch. Gradients reach every tensor that it captures.
        init: the first carry, a tensor or a pytree of tensors.
        xs: the inputs, a tensor or a pytree of tensors; or `None`, with `steps`.
        dim: the axis of `xs` to scan along.
        reverse: run from the last slice to the first. `ys` stays aligned with `xs`.
        out_dim: the axis that the steps are stacked on, whatever `dim` is.
        steps: how many steps to run when there are no inputs.
        lengths: integers `[B]`. Row `b`, on axis 0 of every leaf of a step, runs its first `lengths[b]` steps only.
        checkpoint: keep every so many carries, and recompute the rest in backward.
        backend: `"auto"`, `"native"`, `"torch"` or `"traced"`.
    """
    options = {
        "dim": dim,
        "reverse": reverse,
        "out_dim": out_dim,
        "steps": steps,
        "lengths": lengths,
        "checkpoint": checkpoint,
    }
    return _dispatch(combine_fn, init, xs, backend, options)


def scan_until(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    *,
    steps: int,
    done: Callable[[Any], bool],
    backend: str,
) -> tuple[Any, Any]:
    """`scan` for `steps` steps at most, which stops once `done(carry)`.

    The plain loop asks after every step. The engine asks between stretches of steps, and a traced graph never does,
    so steps after the end must leave the carry as it is.
    """
    xs = None if xs is None else private.pytree.tree_map(lambda leaf: leaf[:steps], xs)
    return _dispatch(step, init, xs, backend, {"steps": steps}, done)


def explain(
    combine_fn: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any = None, **scan_options: Any
) -> Explanation:
    """How `scan` would run this call natively, or why it cannot. The step is called a few times to find out."""
    from .engine.native import native_step

    backend = scan_options.pop("backend", "auto")
    check_backend(backend, _SCAN_BACKENDS)
    problem = Problem(combine_fn, init, xs, **scan_options)
    if backend in ("torch", "traced"):
        return Explanation(False, f"backend={backend!r} was asked for")
    if not problem.takes_steps:
        return Explanation(False, "there are no steps to run")
    try:
        return describe(native_step(PlainLoop(problem), can_fall_back=False))
    except Declined as refusal:
        return Explanation(False, str(refusal))
