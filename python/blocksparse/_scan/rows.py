"""Rows that end one by one: `lengths`, a `while_loop` with a condition for each row, and `Loop.end`.

A row that is not running evaluates its own first step again, detached, and the result is thrown away. Its frozen
state, its padding or zeros would not do: they may index out of range, or under `w * log(x)` turn the gradient of `w`
into NaN. A row that never runs borrows another's first step.
"""

# Dynamo cannot evaluate the annotations of a nested function.
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .errors import ScanError
from .step import FlatStep, Step
from .torch_private import has_values, is_building_graph, is_plain
from .trees import Leaves, Nesting


def by_row(running: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`chosen` in the rows that are running. A `running` without axes speaks for all rows."""
    running = running.reshape(running.shape + (1,) * (chosen.ndim - running.ndim))
    return torch.where(running.to(chosen.device), chosen, otherwise)


def each_by_row(running: Tensor, chosen: Sequence[Tensor], otherwise: Sequence[Tensor]) -> Leaves:
    return [by_row(running, *pair) for pair in zip(chosen, otherwise, strict=True)]


def zeros_by_row(running: Tensor, leaves: Sequence[Tensor]) -> Leaves:
    return [by_row(running, leaf, leaf.new_zeros(())) for leaf in leaves]


def lenders(lengths: Tensor) -> Tensor:
    """For each row, the row whose first step it evaluates while it is not running."""
    return torch.where(lengths > 0, torch.arange(len(lengths), device=lengths.device), lengths.argmax())


def is_unmade(leaf: Tensor) -> bool:
    return leaf.ndim == 1 and leaf.shape[0] == 0


def check_rows(
    nesting: Nesting,
    leaves: Leaves,
    rows: int,
    axis: int = 0,
    may_be_unmade: bool = False,
    source: str = "lengths",
) -> None:
    for index, leaf in enumerate(leaves):
        if (leaf.ndim <= axis or leaf.shape[axis] != rows) and not (may_be_unmade and is_unmade(leaf)):
            raise ScanError(
                f"{source} has {rows} rows, which must be axis 0 of {nesting.tensor_name(index)} in each step, "
                f"but its shape there is {tuple(leaf.shape[axis:])}"
            )


def any_row_runs(lengths: Any, length: int) -> bool:
    if not isinstance(lengths, Tensor):
        raise ScanError(f"lengths must be an integer tensor [B], not a {type(lengths).__name__}")
    if (
        lengths.ndim != 1
        or lengths.is_floating_point()
        or lengths.is_complex()
        or lengths.dtype == torch.bool
    ):
        raise ScanError(
            f"lengths must be an integer tensor [B], got {lengths.dtype} of shape {tuple(lengths.shape)}"
        )
    if lengths.numel() == 0:
        return False
    if (
        torch.compiler.is_dynamo_compiling()
        or is_building_graph()
        or not has_values(lengths)
        or not is_plain(lengths)
    ):
        return length != 0
    shortest, longest = torch.stack(lengths.aminmax()).tolist()
    if shortest < 0 or longest > length:
        raise ScanError(f"lengths must lie in 0..{length}, but holds {shortest if shortest < 0 else longest}")
    return bool(longest > 0)


def lent(leaves: Leaves, lender: Tensor) -> Leaves:
    return [leaf if is_unmade(leaf) else leaf[lender.to(leaf.device)] for leaf in leaves]


def first_inputs(init: Leaves, xs: Leaves, lengths: Tensor, reverse: bool) -> tuple[Leaves, Leaves]:
    """The carry and the slices of each row's first step, or of its lender's."""
    lender = lenders(lengths)
    first = lengths[lender] - 1 if reverse else torch.zeros_like(lender)
    return lent(init, lender), [leaf[first.to(leaf.device), lender.to(leaf.device)] for leaf in xs]


def holding_finished_rows(
    step: Step, init: Leaves, xs: Leaves, lengths: Tensor, length: int, reverse: bool
) -> tuple[FlatStep, Tensor, Leaves]:
    """A step under which row b runs `lengths[b]` steps, its further leaf of `xs`, and its further arguments."""
    check_rows(step.carry, init, lengths.shape[0])
    lengths = lengths.to((init + xs + [lengths])[0].device, torch.int64)
    idle_carry, idle_x = first_inputs(
        [leaf.detach() for leaf in init], [leaf.detach() for leaf in xs], lengths, reverse
    )
    idle_count = len(init) + len(xs)

    def held_step(carry: Leaves, x: Sequence[Tensor], args: Leaves) -> tuple[Leaves, Leaves]:
        running, own = x[-1], len(args) - idle_count
        inputs = each_by_row(running, [*carry, *x[:-1]], args[own:])
        new_carry, y = step(inputs[: len(carry)], inputs[len(carry) :], args[:own])
        if step.is_checked and step.y is not None:
            check_rows(step.y, y, running.shape[0])
        return each_by_row(running, new_carry, carry), zeros_by_row(running, y)

    return held_step, torch.arange(length, device=lengths.device)[:, None] < lengths, idle_carry + idle_x
