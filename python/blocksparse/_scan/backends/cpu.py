"""The Rust engine."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native.scan import Plan
from ..._runtime import as_capsule, to_dlpack
from .. import torch_private as private
from ..compiled import CompiledStep, Program
from ..errors import Declined, Fault
from ..run.engine import Launch
from . import pool


class Cpu:
    name, backend, call_seconds = "cpu", "native", 0.0

    def plan(self, program: Program) -> Plan:
        plan: Plan | None = program.kernels.get(self.name)
        if plan is None:
            try:
                plan = program.kernels[self.name] = Plan(program.text)
            except OverflowError as error:
                raise Declined(str(error)) from error
        return plan

    def accept(self, step: CompiledStep) -> None:
        self.plan(step.forward)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return pool.empty(shape, dtype)

    def execute(self, program: Program, launch: Launch) -> int:
        call_out = launch.call_out
        if call_out is None:
            return self._run(program, launch, None)
        with private.without_autocast():
            return self._run(program, launch, lambda number, arrays: as_capsule(call_out(number, arrays)))

    def _run(self, program: Program, launch: Launch, call_out: Callable[[int, list[Any]], Any] | None) -> int:
        try:
            return self.plan(program).run(
                length=launch.length,
                steps=launch.steps,
                reverse=launch.reverse,
                segments=launch.segments,
                carries=list(map(as_capsule, launch.carries)),
                slices=[list(map(as_capsule, pieces)) for pieces in launch.slices],
                constants=list(map(as_capsule, launch.constants)),
                finals=list(map(to_dlpack, launch.finals)),
                snapshots=list(map(to_dlpack, launch.snapshots)),
                stacks=list(map(to_dlpack, launch.stacks)),
                stack_axes=launch.stack_axes,
                sums=list(map(to_dlpack, launch.sums)),
                call_out=call_out,
            )
        except ArithmeticError as fault:
            raise Fault(str(fault)) from fault

    def describe(self, program: Program, segment: int, call_outs: Sequence[str]) -> str:
        return self.plan(program).describe(segment, call_outs)

    def kernels(self, program: Program, segment: int) -> Counter[str]:
        return Counter(self.plan(program).kernels(segment))

    def step_seconds(self, program: Program) -> float:
        return self.plan(program).step_seconds()


CPU = Cpu()
