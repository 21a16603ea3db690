"""The Rust engine."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native.scan import Plan
from .. import torch_private as private
from ..compiled import CompiledStep, Program
from ..errors import Declined, Fault
from ..run.engine import Launch
from . import pool


def _capsule(tensor: Tensor) -> Any:
    # Some derivatives, such as that of `sgn`, are zero tensors with no memory behind them.
    if private.is_zero_tensor(tensor):
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return private.to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)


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
        call_out, export = launch.call_out, private.to_dlpack
        try:
            return self.plan(program).run(
                length=launch.length,
                steps=launch.steps,
                reverse=launch.reverse,
                segments=launch.segments,
                carries=list(map(_capsule, launch.carries)),
                slices=[list(map(_capsule, pieces)) for pieces in launch.slices],
                constants=list(map(_capsule, launch.constants)),
                finals=list(map(export, launch.finals)),
                snapshots=list(map(export, launch.snapshots)),
                stacks=list(map(export, launch.stacks)),
                stack_axes=launch.stack_axes,
                sums=list(map(export, launch.sums)),
                call_out=call_out and (lambda number, operands: _capsule(call_out(number, operands))),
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
