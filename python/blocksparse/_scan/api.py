"""`scan` and `explain`."""

# Dynamo cannot evaluate the annotations of a nested function.
from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .explanation import Explanation, explain_problem
from .problem import Problem
from .route import enter, solve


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

    Values, gradients, and what the step leaves in attributes, buffers and torch's generators equal the Python loop's.

    Args:
        combine_fn: the step, in ordinary torch. Gradients reach every tensor that it captures.
        init: the first carry: a tensor, or a pytree or dataclass of them. A leaf that is `None`, a number or a
            tensor of shape `[0]` is whatever the first step makes of it.
        xs: the inputs, a tensor or a tree of tensors and `None`; or `None`, with `steps`.
        dim: the axis of `xs` to scan along.
        reverse: run from the last slice to the first. `ys` stays aligned with `xs`.
        out_dim: the axis that the steps are stacked on, whatever `dim` is.
        steps: how many steps to run when there are no inputs.
        lengths: integers `[B]`. Row `b`, on axis 0 of every leaf of a step, runs its first `lengths[b]` steps only.
        checkpoint: keep every so many carries, and recompute the rest in backward.
        backend: `"auto"`, `"native"`, `"parallel"`, `"torch"` or `"traced"`.
    """

    def run(chosen: str) -> tuple[Any, Any]:
        problem = Problem(
            combine_fn,
            init,
            xs,
            dim=dim,
            reverse=reverse,
            out_dim=out_dim,
            steps=steps,
            lengths=lengths,
            checkpoint=checkpoint,
        )
        return (init, []) if problem.has_nothing_to_scan else solve(problem, chosen)

    return enter(run, backend)


def explain(
    combine_fn: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any = None, **scan_options: Any
) -> Explanation:
    """How `scan` would run this call, and why. The step is called a few times to find out, and that is undone."""
    backend = scan_options.pop("backend", "auto")
    return explain_problem(Problem(combine_fn, init, xs, **scan_options), backend)
