"""The Rust engine."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._native.scan import Plan, Taps
from ..._runtime import as_capsule, exporter_of
from .. import torch_private as private
from ..compiled import CompiledStep, Program
from ..errors import Declined, Fault
from ..run.engine import Launch
from . import pool


def _exported(function: Callable[..., Tensor], *arguments: Any) -> object:
    return as_capsule(function(*arguments))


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

    empty = staticmethod(pool.empty)

    def execute(self, program: Program, launch: Launch) -> int:
        length, inputs, outputs, wiring, steps, reverse, segments, call_out = launch
        if (taps := wiring.prepared.get(self.name)) is None:
            taps = wiring.prepared[self.name] = Taps(*wiring.taps)
        run, export = self.plan(program).run, exporter_of(inputs)
        try:
            if call_out is None:
                return run(length, inputs, outputs, taps, steps, reverse, segments, None, export)
            with private.without_autocast():
                ask = partial(_exported, call_out)
                return run(length, inputs, outputs, taps, steps, reverse, segments, ask, export)
        except ArithmeticError as fault:
            raise Fault(str(fault)) from fault

    def describe(self, program: Program, segment: int, call_outs: Sequence[str]) -> str:
        return self.plan(program).describe(segment, call_outs)

    def kernels(self, program: Program, segment: int) -> Counter[str]:
        return Counter(self.plan(program).kernels(segment))

    def step_seconds(self, program: Program) -> float:
        return self.plan(program).step_seconds()


CPU = Cpu()
