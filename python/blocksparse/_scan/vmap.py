"""A scan under `vmap`, as an ordinary scan whose leaves show their batch axis.

The recorder sees operators after `vmap` has batched them, so the step need only be entered and left in the right way.
"""

from collections.abc import Callable
from typing import Any

from . import torch_private as private
from .problem import Problem
from .trees import Leaves


def is_partly_batched(problem: Problem, level: int) -> bool:
    return not all(private.is_batched(leaf, level) for leaf in problem.init)


def batches_more(before: Problem, after: Problem, level: int, size: int) -> bool:
    """Whether a step has batched a carry that was not. One that was batched is made to stay so."""
    if len(before.init) != len(after.init):
        return True
    grew = False
    for index, (old, new) in enumerate(zip(before.init, after.init, strict=True)):
        if private.is_batched(old, level):
            after.init[index] = private.with_batch_hidden(
                private.with_batch_shown(new, 0, level, size), 0, level
            )
        else:
            grew |= private.is_batched(new, level)
    return grew


def run_batched(
    problem: Problem, level: int, size: int, solve: Callable[[Problem], tuple[Any, Any]]
) -> tuple[Leaves, Leaves]:
    """No step may batch a carry that is not batched already."""
    carries, xs = (
        [private.is_batched(leaf, level) for leaf in group] for group in (problem.init, problem.xs)
    )
    ys: list[bool] = []

    def shown(leaves: Leaves, flags: list[bool], axis: int = 0) -> Leaves:
        pairs = zip(leaves, flags, strict=True)
        return [private.with_batch_shown(leaf, axis, level, size) if flag else leaf for leaf, flag in pairs]

    def hidden(leaves: Leaves, flags: list[bool], axis: int = 0) -> Leaves:
        pairs = zip(leaves, flags, strict=True)
        return [private.with_batch_hidden(leaf, axis, level) if flag else leaf for leaf, flag in pairs]

    def step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        with inside():
            new_carry, y = problem.step(hidden(carry, carries), hidden(x, xs), problem.args)
            ys[:] = [private.is_batched(leaf, level) for leaf in y]
            return shown(new_carry, carries), shown(y, ys)

    init, inputs = shown(problem.init, carries), shown(problem.xs, xs, 1)
    with private.outside_transform() as inside:
        options: dict[str, Any] = {
            "reverse": problem.reverse,
            "checkpoint": problem.checkpoint,
            "stops": problem.stops,
        }
        finals, stacks = solve(
            Problem(step, init, inputs, steps=problem.length, roots=problem.roots, is_rest=True, **options)
        )
    stacks = hidden(stacks, ys, 1)
    moved = [stack.movedim(0, problem.stack_axis(at, stack.shape[1:])) for at, stack in enumerate(stacks)]
    return hidden(finals, carries), moved
