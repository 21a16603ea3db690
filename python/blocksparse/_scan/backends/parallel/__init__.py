"""`backend="parallel"`: plain torch over all steps at once, on any device, for steps that are linear in their carry.

The backward of such a step is linear in its cotangents, so the same engine runs it. `nodes.py` reads a program,
`evaluate.py` computes its nodes, `prefix.py` and `recurrence.py` find the carries, and `program.py` joins these.
"""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import torch_private as private
from ...compiled import CompiledStep, Program
from ...errors import Declined
from ...run.engine import Launch
from ..timeline import MOST_BYTES
from .program import ParallelProgram

# Estimates for `auto`, from counting: nothing has been timed on a GPU.
_BYTES_A_SECOND = 1e12
_PASSES = 4
_LEAST_STEPS_AT_ONCE = 256


class Parallel:
    name = backend = "parallel"
    # About a hundred operators, and a wait for the device.
    call_seconds = 1.5e-3

    def prepared(self, program: Program) -> ParallelProgram:
        prepared: ParallelProgram | None = program.kernels.get(self.name)
        if prepared is None:
            prepared = program.kernels[self.name] = ParallelProgram(program.text)
        return prepared

    def accept(self, step: CompiledStep) -> None:
        if (obstacle := self.prepared(step.forward).obstacle) is not None:
            raise Declined(obstacle)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def execute(self, program: Program, launch: Launch) -> int:
        with torch.no_grad(), private.without_autocast():
            self.prepared(program).run(program, launch)
        return launch.steps[1] - launch.steps[0]

    def describe(self, program: Program, segment: int, call_outs: Sequence[str]) -> str:
        prepared = self.prepared(program)
        size = prepared.main.coupled
        how = "element by element" if size == 1 else f"by {size} x {size} matrices"
        how = (
            f"linear in its carry, {how}"
            if prepared.main.is_parallel
            else "not linear, so it goes step by step"
        )
        return f"{how}\n{prepared.bytes_per_step} bytes of work for each step"

    def kernels(self, program: Program, segment: int) -> Counter[str]:
        return Counter(builtin=sum(len(node.statements) for node in self.prepared(program).nodes))

    def step_seconds(self, program: Program) -> float:
        """On a GPU. A step that does not fit the budget many times over takes longer than any loop."""
        moved = self.prepared(program).bytes_per_step
        return _PASSES * moved / _BYTES_A_SECOND if moved * _LEAST_STEPS_AT_ONCE <= MOST_BYTES else math.inf


PARALLEL = Parallel()
