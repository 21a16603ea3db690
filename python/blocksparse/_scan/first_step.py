"""A first step that is taken apart from the others. What is left is an ordinary scan.

It may change what the carry is where a leaf of `init` is not made yet, and under autocast.
"""

from typing import Any

import torch
from torch import Tensor

from .errors import ScanError
from .problem import Problem
from .rows import by_row, check_rows, first_inputs, is_unmade, zeros_by_row
from .sequences import concatenated, peeled
from .step import CARRIED, check_same_kind, kinds_of, private_copies
from .torch_private import is_autocast, is_building_graph, is_saving_hooked
from .trees import Nesting, filled

# Torch cannot assign these by index.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def may_change(carry: Nesting) -> bool:
    return bool(carry.others) or any(map(is_unmade, carry.tensors)) or is_autocast(carry.tensors)


def is_taken_apart(problem: Problem, tries_engine: bool = False) -> bool:
    if not problem.is_settled and may_change(problem.user_step.carry):
        return True
    # It may fill a cache, and must save the same tensors when activation checkpointing runs it again.
    return tries_engine and not problem.is_rest and is_saving_hooked()


def settled(carry: Nesting, tree: Any, running: Tensor | None = None) -> Any:
    """`tree`, checked as the successor of the example of `carry`. A row that is not `running` keeps its value."""
    old_leaves, parts = carry.parts(carry.unflatten(carry.tensors)), carry.parts(tree)
    for place, (old, part) in enumerate(zip(old_leaves, parts, strict=True)):
        is_made = isinstance(old, Tensor) and not is_unmade(old)
        new = Nesting(carry.place_name(place), part, CARRIED)
        if is_made and not new.is_bare:
            raise ScanError(f"{new.name} must be a tensor, but has type {type(part).__name__}")
        if is_made:
            dtype = part.dtype if is_autocast([old]) else old.dtype
            check_same_kind(new.name, (old.shape, dtype, old.device), kinds_of([part])[0])
        if running is not None:
            check_rows(new, new.tensors, running.shape[0])
            start: Any = old if is_made or (place in carry.others and old is not None) else 0
            parts[place] = new.unflatten(
                [
                    by_row(running, leaf, start.to(leaf.dtype) if is_made else leaf.new_full((), start))
                    for leaf in new.tensors
                ]
            )
    return filled(carry.outline, iter(parts))


class FirstStep:
    """Takes the step. `rest` is then the scan of the others, if there are any to take."""

    def __init__(self, problem: Problem) -> None:
        self._problem, step, lengths = problem, problem.user_step, problem.lengths
        pairs = [peeled(leaf, problem.reverse) for leaf in problem.xs]
        init, x, running = problem.init, [first for first, _ in pairs], None
        if lengths is not None:
            lengths = lengths.long()
            # Backwards, each row starts at its own end.
            starts = problem.xs if problem.reverse else [leaf[None] for leaf in x]
            (init, x), running = first_inputs(init, starts, lengths, problem.reverse), lengths > 0
        carry, y = step.call_on_leaves(private_copies(init), private_copies(x), problem.args)
        self._carry, self._y = settled(step.carry, carry, running), step.flatten_y(y)
        if running is not None:
            check_rows(problem.y, self._y, running.shape[0])
            self._y = zeros_by_row(running, self._y)
        rest = Problem(
            step.function,
            self._carry,
            step.x.unflatten([others for _, others in pairs]),
            () if step.args is None else step.args.unflatten(problem.args),
            reverse=problem.reverse,
            out_dim=problem.out_dim,
            steps=None if problem.xs else problem.length - 1,
            lengths=None if lengths is None else (lengths - 1).clamp(min=0),
            checkpoint=problem.checkpoint,
            stops=problem.stops,
            roots=problem.roots,
            made_of=problem.made_of,
            is_rest=True,
        )
        has_stopped = problem.stops and not is_building_graph() and not rest.init[-1].any()
        self.rest = rest if rest.takes_steps and not has_stopped else None

    def joined(self, rest: tuple[Any, Any] | None) -> tuple[Any, Any]:
        """The result of the whole scan, given that of `rest`."""
        nesting = self._problem.y
        others = [None] * len(self._y) if rest is None else nesting.flatten(rest[1])
        ys = [self._stacked(index, leaf) for index, leaf in enumerate(others)]
        return self._carry if rest is None else rest[0], nesting.unflatten(ys)

    def _stacked(self, index: int, others: Tensor | None) -> Tensor:
        problem, first = self._problem, self._y[index]
        number = problem.user_step.y_numbers.get(index)
        if (
            others is not None
            and number is not None
            and (others.is_floating_point() or not first.is_floating_point())
        ):
            # A carry that starts as a number may be the first `y`. It takes the form of the later ones.
            first = torch.full_like(others.select(problem.out_dim, 0), number)
            first = first if problem.lengths is None else zeros_by_row(problem.lengths > 0, [first])[0]
        axis = problem.stack_axis(index, first.shape)
        if others is None:
            idle = 0 if problem.stops else problem.length - 1
            others = first.new_zeros((*first.shape[:axis], idle, *first.shape[axis:]))
        shape = others.shape[:axis] + others.shape[axis + 1 :]
        dtype = first.dtype if is_autocast([first]) else others.dtype
        name = problem.y.tensor_name(index)
        check_same_kind(name, kinds_of([first])[0], (shape, dtype, others.device))
        if not problem.reverse:
            return concatenated([first.unsqueeze(axis), others], axis)
        if problem.lengths is None:
            return concatenated([others, first.unsqueeze(axis)], axis)
        # Each row's first step is at its own end. A row that never runs has zeros there, as everywhere.
        stack = concatenated([others, torch.zeros_like(first).unsqueeze(axis)], axis)
        ends = (problem.lengths.to(first.device, torch.int64) - 1).clamp(min=0)
        rows = torch.arange(first.shape[0], device=first.device)
        places: Any = (rows, *[slice(None)] * (axis - 1), ends) if axis else (ends, rows)
        first, signed = first.to(stack.dtype), _SIGNED.get(stack.dtype)
        (stack.view(signed) if signed else stack)[places] = first.view(signed) if signed else first
        return stack
