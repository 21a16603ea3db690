"""Per-row lengths, as a rewrite of the step that every back end can run."""

# Dynamo cannot evaluate the annotations of a nested function.
from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .errors import ScanError
from .step import FlatStep, Leaves, Nesting, Step
from .torch_private import has_values, is_building_graph


def _check_rows(nesting: Nesting, leaves: Leaves, rows: int, axis: int = 0) -> None:
    for index, leaf in enumerate(leaves):
        if leaf.ndim <= axis or leaf.shape[axis] != rows:
            raise ScanError(
                f"lengths has {rows} rows, which must be axis 0 of {nesting.leaf_name(index)} in each step, "
                f"but its shape there is {tuple(leaf.shape[axis:])}"
            )


def _any_row_runs(lengths: Any, length: int) -> bool:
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
    if torch.compiler.is_dynamo_compiling() or is_building_graph() or not has_values(lengths):
        return length != 0
    shortest, longest = torch.stack(lengths.aminmax()).tolist()
    if shortest < 0 or longest > length:
        raise ScanError(f"lengths must lie in 0..{length}, but holds {shortest if shortest < 0 else longest}")
    return bool(longest > 0)


def _per_row(running: Tensor, when_running: Tensor, otherwise: Tensor) -> Tensor:
    shape = (-1,) + (1,) * (when_running.ndim - 1)
    return torch.where(running.to(when_running.device).reshape(shape), when_running, otherwise)


def hold_finished_rows(
    step: Step, init: Leaves, xs: Leaves, lengths: Tensor, length: int, reverse: bool
) -> tuple[FlatStep, Leaves, bool]:
    """A step and inputs under which row b runs `lengths[b]` steps, and whether any row runs at all.

    A row that is not running evaluates its own first step again, detached, and the result is thrown away.
    Zeros or padding would not do: under `w * log(x)` they turn the gradient of `w` into NaN.
    """
    any_row_runs = _any_row_runs(lengths, length)
    rows = lengths.shape[0]
    _check_rows(step.carry, init, rows)
    _check_rows(step.x, xs, rows, axis=1)
    if not any_row_runs:
        return step, xs, False
    lengths = lengths.to(init[0].device, torch.int64)
    # A row of length 0 has no valid input of its own, so it borrows the longest row's.
    lender = torch.where(lengths > 0, torch.arange(rows, device=lengths.device), lengths.argmax())
    first = lengths[lender] - 1 if reverse else torch.zeros_like(lender)
    idle_carry = [leaf.detach()[lender.to(leaf.device)] for leaf in init]
    idle_x = [leaf.detach()[first.to(leaf.device), lender.to(leaf.device)] for leaf in xs]

    def masked_step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        running = x[-1]
        new_carry, y = step(
            [_per_row(running, leaf, idle) for leaf, idle in zip(carry, idle_carry, strict=True)],
            [_per_row(running, leaf, idle) for leaf, idle in zip(x[:-1], idle_x, strict=True)],
        )
        assert step.y is not None
        _check_rows(step.y, y, rows)
        return (
            [_per_row(running, new, old) for new, old in zip(new_carry, carry, strict=True)],
            [_per_row(running, leaf, leaf.new_zeros(())) for leaf in y],
        )

    return masked_step, [*xs, torch.arange(length, device=lengths.device)[:, None] < lengths], True
