"""The interface of a back end that runs compiled steps."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..compiled import CompiledStep, Program
from ..trees import Leaves
from .wiring import Wiring


class Launch(NamedTuple):
    """The tensors and options of one run of a program. The engine fills `outputs`."""

    length: int
    inputs: Leaves
    outputs: Leaves
    wiring: Wiring
    # Which steps to run, counted in the order that they run.
    steps: tuple[int, int]
    # Whether the first step to run is the last in the tensors.
    reverse: bool
    # The steps of the first segment and of each later one.
    segments: tuple[int, int] | None
    # Given the number of a call-out and its operands, as tensors or NumPy arrays, it returns the result.
    call_out: Callable[[int, list[Any]], Tensor] | None


class Engine(Protocol):
    """Anything that it cannot do is a `Declined`, and data that makes an operation fail is a `Fault`."""

    name: str
    # The `backend` argument that asks for it.
    backend: str
    # What one run of a program costs, beyond what it does on the CPU's engine.
    call_seconds: float

    def accept(self, step: CompiledStep) -> None:
        """Get ready to run this step, or decline it."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Row-major memory for a result."""

    def execute(self, program: Program, launch: Launch) -> int:
        """Returns the number of steps that ran, which is less than was asked if the program stops."""

    def describe(self, program: Program, segment: int, call_outs: Sequence[str]) -> str:
        """For `explain`. `segment` is the length of a replay, and `call_outs` has their names by number."""

    def kernels(self, program: Program, segment: int) -> Counter[str]:
        """How many of each kind it runs."""

    def step_seconds(self, program: Program) -> float:
        """Roughly, without the time of the call-outs. `auto` compares it with the plain loop's."""
