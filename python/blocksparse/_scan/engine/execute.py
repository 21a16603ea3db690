"""Hands tensors to a program and takes its results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor

from ..._runtime import as_array
from ..errors import Declined
from ..step import Leaves
from .pool import empty
from .programs import Port, Program


class Results(NamedTuple):
    finals: Leaves
    snapshots: Leaves
    sums: Leaves


def _array(tensor: Tensor, port: Port) -> NDArray[Any]:
    return as_array(tensor if tensor.dtype == port.dtype else tensor.detach().to(port.dtype))


def new_stack(port: Port, length: int, axis: int = 0) -> Tensor:
    return empty((*port.shape[:axis], length, *port.shape[axis:]), port.dtype)


def execute(
    program: Program,
    *,
    length: int,
    steps: tuple[int, int],
    reverse: bool,
    segments: tuple[int, int] | None,
    carries: Leaves,
    slices: Sequence[Leaves],
    constants: Leaves,
    stacks: Leaves,
    stack_axes: Sequence[int] = (),
    snapshot_count: int = 0,
) -> Results:
    """`carries` and `slices` match the program's ports; `constants` are all of the step's. It fills `stacks`."""
    finals = [empty(port.shape, port.dtype) for port in program.carries]
    snapshots = [new_stack(port, snapshot_count) for port in program.carries if snapshot_count]
    sums = [empty(port.shape, port.dtype) for port in program.sums]
    try:
        program.plan.run(
            length=length,
            steps=steps,
            reverse=reverse,
            segments=segments,
            carries=list(map(_array, carries, program.carries + program.replayed)),
            slices=[
                [_array(piece, port) for piece in pieces]
                for pieces, port in zip(slices, program.slices, strict=True)
            ],
            constants=[_array(constants[port.source], port) for port in program.constants],
            finals=list(map(as_array, finals)),
            snapshots=list(map(as_array, snapshots)),
            stacks=list(map(as_array, stacks)),
            stack_axes=stack_axes,
            sums=list(map(as_array, sums)),
        )
    except ArithmeticError as fault:
        raise Declined(str(fault)) from fault
    return Results(finals, snapshots, sums)
