"""The "traced" back end: torch's own loop operators, so that a captured graph does not grow with the length."""

# Dynamo cannot evaluate the annotations of a nested function.
from __future__ import annotations

import torch
from torch import Tensor

from ..errors import ScanError
from ..problem import Problem
from ..step import private_copies
from ..torch_private import scan_operator, while_operator
from ..trees import Leaves


def _copies(leaves: Leaves) -> Leaves:
    """The operators need every step to have the same strides."""
    return private_copies(leaves, torch.contiguous_format)


def _as_float(leaf: Tensor) -> Tensor:
    """The operator's autograd fails on a result that is not of floats. No bit is lost."""
    if leaf.is_floating_point() or leaf.is_complex() or not torch.is_grad_enabled():
        return leaf
    return leaf.view(torch.float64) if leaf.dtype == torch.int64 else leaf.double()


def _restored(leaves: Leaves, dtypes: list[torch.dtype]) -> Leaves:
    pairs = zip(leaves, dtypes, strict=False)
    return [leaf.detach().view(dtype) if dtype == torch.int64 else leaf.to(dtype) for leaf, dtype in pairs]


def _until_stopped(problem: Problem) -> Leaves:
    def goes_on(count: Tensor, *carry: Tensor) -> Tensor:
        return (count < problem.length) & carry[-1].any()

    def body(count: Tensor, *carry: Tensor) -> tuple[Tensor, ...]:
        return count + 1, *_copies(problem.step(list(carry), (), problem.args)[0])

    count = torch.zeros((), dtype=torch.int64, device=problem.init[0].device)
    return list(while_operator(goes_on, body, [count, *_copies(problem.init)])[1:])


def run_traced(problem: Problem) -> tuple[Leaves, Leaves]:
    """A scan with outputs takes every step even if it may stop, so steps after the end must change nothing."""
    xs = [leaf.flip(0) for leaf in problem.xs] if problem.reverse else problem.xs
    numbers = dict(problem.user_step.carry.others)
    # The operator's body may have no side effects, so the step learns the nesting of `y` out here.
    _, sample = problem.step(_copies(problem.init), _copies([leaf[0] for leaf in xs]), problem.args)
    if numbers != problem.user_step.carry.others:
        raise ScanError("a graph cannot hold a Python number that changes in the carry; make it a tensor")
    problem.user_step.is_checked = False
    if problem.stops and not xs and not sample:
        return _until_stopped(problem), []
    axes = [problem.stack_axis(index, leaf.shape) for index, leaf in enumerate(sample)]
    step, args, inputs, dtypes = problem.step, problem.args, len(xs), [leaf.dtype for leaf in problem.init]
    # The operator needs something to carry and something to scan.
    spare = torch.zeros((), device=(problem.leaves + sample)[0].device if problem.leaves + sample else None)

    def body(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        new_carry, y = step(_restored(carry, dtypes), list(x[:inputs]), args)
        new_carry = [_as_float(leaf) for leaf in new_carry] or list(carry)
        # It refuses results that alias anything, and needs at least one output.
        return _copies(new_carry), _copies([_as_float(leaf) for leaf in y] or new_carry[:1])

    clock = [] if xs else [spare.expand(problem.length).clone()]
    init = [_as_float(leaf) for leaf in problem.init] or [spare]
    carry, stacked = scan_operator(body, _copies(init), xs + clock)
    stacked = _restored(stacked, [leaf.dtype for leaf in sample])
    ys = [leaf.flip(0) if problem.reverse else leaf for leaf in stacked]
    return _restored(carry, dtypes), [leaf.movedim(0, axis) for leaf, axis in zip(ys, axes, strict=True)]
