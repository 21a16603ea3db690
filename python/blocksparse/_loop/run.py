"""A program as a scan, which holds the rows that have ended."""

# Dynamo cannot evaluate the annotations of a nested function.
from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .._scan.outside_state import taken_back
from .._scan.problem import Problem
from .._scan.rows import by_row, lenders
from .._scan.trees import Nesting
from .arguments import Extent
from .nodes import Node
from .program import Program, Values
from .trees import leaves, map_tensors

# From a scan's last carry, its stacks and whether it was traced: the final states, the stacks and each row's length.
Finish = Callable[[Any, Values, bool], tuple[Values, Values, Tensor]]


def pose(
    program: Program, inputs: Mapping[Node, Any], extent: Extent, roots: dict[str, Any]
) -> tuple[Problem, Finish]:
    """The scan that runs a program, and how to read its result."""
    (steps, rows, lengths, device), init = extent, program.init
    # Slicing a whole input would cost a copy of its gradient.
    xs = map_tensors(
        lambda x: x if len(x) == steps else x[:steps], tuple(inputs[node] for node in program.inputs)
    )
    # scan's own `lengths` serves unless something is shared by the rows.
    has_shared = program.uses_step or any(x.ndim == 1 for x in leaves(xs))
    if steps and (program.end or (lengths is not None and has_shared)):
        return _pose_until_ended(program, xs, extent, roots)
    if program.uses_step:
        xs += (torch.arange(steps, device=device),)
    is_ragged = lengths is not None and steps > 0

    def step(states: Values, sources: Values) -> tuple[Values, Values]:
        new_states, emitted, _ = program(states if init else (), sources)
        if is_ragged:
            emitted = _with_rows(program.emitted, emitted, (rows,))
        return new_states or states, emitted

    def finish(states: Values, stacks: Values, is_traced: bool) -> tuple[Values, Values, Tensor]:
        count = (
            next((stack.shape[1] for stack in leaves(stacks) if _has_rows(stack)), None)
            if rows is None
            else rows
        )
        counts = (
            torch.full(() if count is None else (count,), steps, device=device)
            if lengths is None
            else lengths
        )
        return states if init else (), stacks, counts

    if is_ragged:
        _check_rows(program.refs, init, (rows,))
    # scan needs something to carry.
    carry = init or (torch.zeros(rows or 0, dtype=torch.bool, device=device),)
    options: dict[str, Any] = {"lengths": lengths if is_ragged else None, "is_settled": program.keeps_dtypes}
    options["made_of"] = lambda: ("to the last step", program.outline(), rows)
    return Problem(step, carry, xs, steps=steps, roots=roots, **options), finish


def _pose_until_ended(
    program: Program, xs: Values, extent: Extent, roots: dict[str, Any]
) -> tuple[Problem, Finish]:
    """Rows that have ended are held as `_scan/rows.py` describes. Here they may share inputs, and the step index."""
    (steps, rows, lengths, device), init = extent, program.init
    idle = map_tensors(Tensor.detach, init), map_tensors(lambda x: x.detach()[0], xs)
    if rows is None:
        # Only the end itself can tell how many rows there are.
        first_step = (torch.zeros((), dtype=torch.int64, device=device),) * program.uses_step
        end = taken_back(lambda: program(idle[0], idle[1] + first_step)[2], roots)
        batch = tuple(getattr(end, "shape", ())[:1])
    else:
        batch = (rows,)
    _check_rows(program.refs, init, batch)
    limits = torch.full(batch, steps, device=device) if lengths is None else lengths
    if lengths is not None:
        lender = lenders(lengths)
        idle = map_tensors(lambda x: x[lender] if x.ndim else x, idle)
    idle_nesting = Nesting("initial", idle, (NoneType,))

    def step(carry: Any, x: Values, limits: Tensor, *idle_leaves: Tensor) -> tuple[Any, Values]:
        (states, counts, running), (idle_states, idle_xs) = carry, idle_nesting.unflatten(idle_leaves)
        sources = map_tensors(functools.partial(_source, running), x, idle_xs)
        if program.uses_step:
            # The count of any running row, and 0 in steps past the end of all.
            sources += (torch.where(running, counts, 0).amax() if rows != 0 else counts.sum(),)
        new_states, emitted, end = program(_select(running, states, idle_states), sources)
        goes_on = running & ~_end_flag(program.end, end, batch) if program.end else running
        counted = running if program.include_eos else goes_on
        counts = counts + counted
        frames = map_tensors(
            lambda value: by_row(counted, value, value.new_zeros(())),
            _with_rows(program.emitted, emitted, batch),
        )
        if lengths is not None:
            goes_on = goes_on & (counts < limits)
        return (_select(counted, new_states, states), counts, goes_on), frames

    stops = program.end is not None and not limits.is_meta

    def finish(carry: Any, stacks: Values, is_traced: bool) -> tuple[Values, Values, Tensor]:
        states, counts, _ = carry
        # The shapes in a graph cannot depend on values.
        if stops and not is_traced:
            longest = int(counts.max()) if rows != 0 else 0
            stacks = map_tensors(lambda stack: stack if len(stack) == longest else stack[:longest], stacks)
        return states, stacks, counts

    carry, args = (init, torch.zeros_like(limits), limits > 0), (limits, *idle_nesting.tensors)
    roots = roots | {"has lengths": lengths is not None}
    options: dict[str, Any] = {
        "stops": stops,
        "is_settled": program.keeps_dtypes,
        "ending_rows": batch[0] if batch else None,
    }
    options["made_of"] = lambda: ("until ended", program.outline(), rows, lengths is None)
    return Problem(step, carry, xs, args, steps=steps, roots=roots, **options), finish


def last_frames(stacks: Any, lengths: Tensor, start: Any) -> Any:
    """Each row's frame at its last step. For a row without steps, its value in `start`, or 0."""

    def last(stack: Tensor) -> Tensor:
        if len(stack) == 0:
            return stack.sum(0, dtype=stack.dtype)
        if lengths.ndim == 0 or stack.shape[1:2] != lengths.shape:
            return stack[-1].clone()
        # A row without steps reads frame -1, which is 0 like all of its frames.
        return stack[lengths.to(stack.device) - 1, torch.arange(len(lengths), device=stack.device)]

    def or_start(frame: Tensor, start: Tensor) -> Tensor:
        has_rows = frame.shape[: lengths.ndim] == lengths.shape
        return by_row(lengths > 0 if has_rows else lengths.any(), frame, start.to(frame).expand_as(frame))

    frames = map_tensors(last, stacks)
    return frames if start is None else map_tensors(or_start, frames, start)


def _has_rows(stack: Tensor | None) -> bool:
    return stack is not None and stack.ndim > 1


def _select(rows: Tensor, chosen: Values, otherwise: Values) -> Any:
    """In the dtypes of `chosen`, which autocast may have changed."""
    return map_tensors(lambda new, old: by_row(rows, new, old.to(new.dtype)), chosen, otherwise)


def _source(running: Tensor, x: Tensor, idle: Tensor) -> Tensor:
    """An input that the rows share is valid while any of them runs."""
    return by_row(running if x.ndim else running.any(), x, idle)


def _end_flag(node: Node, value: Any, batch: tuple[Any, ...]) -> Tensor:
    if isinstance(value, Tensor) and value.dtype == torch.bool and value.shape in ((), batch, (*batch, 1)):
        return value.reshape(batch) if value.ndim else value
    found = (
        f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    )
    raise ValueError(f"the end, {node.name!r}, must be a boolean tensor of shape {batch}, got {found}")


def _with_rows(nodes: Sequence[Node], values: Values, batch: tuple[Any, ...]) -> Any:
    """The values, of which one without axes, such as the step index, is repeated for each row."""
    values = map_tensors(lambda value: value if value.ndim else value.expand(batch), values)
    _check_rows(nodes, values, batch)
    return values


def _check_rows(nodes: Sequence[Node], values: Values, batch: tuple[Any, ...]) -> None:
    def check(node: Node, value: Tensor) -> None:
        if value.shape[: len(batch)] != batch:
            raise ValueError(
                f"rows end one by one, so axis 0 of {node.name!r} must be the {batch[0]} rows, "
                f"but its shape is {tuple(value.shape)}"
            )

    for node, value in zip(nodes, values, strict=True):
        map_tensors(functools.partial(check, node), value)
