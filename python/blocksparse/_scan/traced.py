"""The "traced" back end: torch's own scan operator, so that a captured graph does not grow with the length."""

# Dynamo cannot evaluate the annotations of a nested function.
from __future__ import annotations

import torch

from .plain import private_copies
from .problem import Problem
from .step import Leaves
from .torch_private import scan_operator


def run_traced(problem: Problem) -> tuple[Leaves, Leaves]:
    xs = [leaf.flip(0) for leaf in problem.xs] if problem.reverse else problem.xs
    # The operator's body may have no side effects, so the step learns the nesting of `y` out here.
    _, sample = problem.step(private_copies(problem.init), private_copies([leaf[0] for leaf in xs]))
    axes = [problem.stack_axis(index, leaf) for index, leaf in enumerate(sample)]
    step, inputs = problem.step, len(xs)

    def body(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        new_carry, y = step(list(carry), list(x[:inputs]))
        # The operator refuses results that alias anything, and needs at least one output.
        return private_copies(new_carry), private_copies(y or new_carry[:1])

    clock = [torch.zeros(problem.length, device=problem.init[0].device)] if not xs else []
    carry, stacked = scan_operator(body, private_copies(problem.init), xs + clock)
    ys = [leaf.flip(0) if problem.reverse else leaf for leaf in stacked[: len(sample)]]
    return list(carry), [leaf.movedim(0, axis) for leaf, axis in zip(ys, axes, strict=True)]
