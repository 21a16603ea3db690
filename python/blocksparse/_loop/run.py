"""Running a program on `scan`, and holding the rows that have ended."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._scan import scan, scan_until
from .arguments import Extent
from .nodes import Node
from .program import Program, Values
from .trees import leaves, map_tensors


def run(
    program: Program, inputs: Mapping[Node, Any], extent: Extent, backend: str
) -> tuple[Values, Values, Tensor]:
    """The final states, the stacks of the emitted nodes, and each row's length."""
    (steps, rows, lengths, device), init = extent, program.init
    # Slicing a whole input would cost a copy of its gradient.
    xs = map_tensors(
        lambda x: x if len(x) == steps else x[:steps], tuple(inputs[node] for node in program.inputs)
    )
    # scan's own `lengths` serves unless something is shared by the rows.
    has_shared = program.uses_step or any(x.ndim == 1 for x in leaves(xs))
    if steps and (program.end or (lengths is not None and has_shared)):
        return _run_until_ended(program, xs, extent, backend)
    if program.uses_step:
        xs += (torch.arange(steps, device=device),)
    is_ragged = lengths is not None and steps > 0

    def step(states: Values, sources: Values) -> tuple[Values, Values]:
        new_states, emitted, _ = program(states if init else (), sources)
        if is_ragged:
            emitted = _with_rows(program.emitted, emitted, (rows,))
        return new_states or states, emitted

    if is_ragged:
        _check_rows(program.refs, init, (rows,))
    # scan needs something to carry.
    carry = init or (torch.zeros(rows or 0, dtype=torch.bool, device=device),)
    states, stacks = scan(
        step, carry, xs, steps=steps, lengths=lengths if is_ragged else None, backend=backend
    )
    if rows is None:
        rows = next((stack.shape[1] for stack in leaves(stacks) if _has_rows(stack)), None)
    if lengths is None:
        lengths = torch.full(() if rows is None else (rows,), steps, device=device)
    return states if init else (), stacks, lengths


def _run_until_ended(
    program: Program, xs: Values, extent: Extent, backend: str
) -> tuple[Values, Values, Tensor]:
    """A row that has ended evaluates its first step again, detached, and the result is thrown away.

    Its frozen state or its padding would not do: either may index out of range, or turn a gradient into NaN.
    """
    (steps, rows, lengths, device), init = extent, program.init
    idle_states, idle_xs = map_tensors(Tensor.detach, init), map_tensors(lambda x: x.detach()[0], xs)
    if rows is None:
        # Only the end itself can tell how many rows there are.
        first_step = (torch.zeros((), dtype=torch.int64, device=device),) * program.uses_step
        batch = tuple(getattr(program(idle_states, idle_xs + first_step)[2], "shape", ())[:1])
    else:
        batch = (rows,)
    _check_rows(program.refs, init, batch)
    limits = torch.full(batch, steps, device=device) if lengths is None else lengths
    if lengths is not None:
        # A row of length 0 has no valid input of its own, so it borrows the longest row's.
        lenders = torch.where(lengths > 0, torch.arange(len(lengths), device=device), lengths.argmax())
        idle_states, idle_xs = map_tensors(lambda x: x[lenders] if x.ndim else x, (idle_states, idle_xs))

    def step(carry: Any, x: Values) -> tuple[Any, Values]:
        states, running, counts = carry
        sources = map_tensors(functools.partial(_source, running), x, idle_xs)
        if program.uses_step:
            # The count of any running row, and 0 in steps past the end of all.
            sources += (torch.where(running, counts, 0).amax() if rows != 0 else counts.sum(),)
        new_states, emitted, end = program(_select(running, states, idle_states), sources)
        goes_on = running & ~_end_flag(program.end, end, batch) if program.end else running
        counted = running if program.include_eos else goes_on
        counts = counts + counted
        frames = map_tensors(
            lambda value: _where(counted, value, value.new_zeros(())),
            _with_rows(program.emitted, emitted, batch),
        )
        if lengths is not None:
            goes_on = goes_on & (counts < lengths)
        return (_select(counted, new_states, states), goes_on, counts), frames

    carry = init, limits > 0, torch.zeros_like(limits)
    if program.end and not limits.is_meta:
        carry, stacks = scan_until(step, carry, xs, steps=steps, done=_has_ended, backend=backend)
        longest = int(carry[2].max()) if rows != 0 else 0
        stacks = map_tensors(lambda stack: stack if len(stack) == longest else stack[:longest], stacks)
    else:
        carry, stacks = scan(step, carry, xs, steps=steps, backend=backend)
    return carry[0], stacks, carry[2]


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
        return _where(lengths > 0 if has_rows else lengths.any(), frame, start.to(frame).expand_as(frame))

    frames = map_tensors(last, stacks)
    return frames if start is None else map_tensors(or_start, frames, start)


def _has_rows(stack: Tensor | None) -> bool:
    return stack is not None and stack.ndim > 1


def _has_ended(carry: Any) -> bool:
    return not carry[1].any()


def _where(rows: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    rows = rows.reshape(rows.shape + (1,) * (chosen.ndim - rows.ndim))
    return torch.where(rows.to(chosen.device), chosen, otherwise)


def _select(rows: Tensor, chosen: Values, otherwise: Values) -> Any:
    return map_tensors(functools.partial(_where, rows), chosen, otherwise)


def _source(running: Tensor, x: Tensor, idle: Tensor) -> Tensor:
    """An input that the rows share is valid while any of them runs."""
    return _where(running if x.ndim else running.any(), x, idle)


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
