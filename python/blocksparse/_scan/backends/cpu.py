"""The Rust engine."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from ..._native.scan import Plan
from ..._runtime import as_capsule, exporter_of
from .. import torch_private as private
from ..compiled import CompiledStep, Program
from ..errors import Declined, Fault
from ..run.engine import Launch
from . import pool


class Cpu:
    name, backend, call_seconds, fills_complex = "cpu", "native", 0.0, True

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
        export = exporter_of([*launch.carries, *launch.constants, *chain(*launch.slices)])
        try:
            if (call_out := launch.call_out) is None:
                return self.plan(program).run(*launch, export)
            launch = launch._replace(call_out=lambda number, arrays: as_capsule(call_out(number, arrays)))  # type: ignore[arg-type,return-value]
            with private.without_autocast():
                return self.plan(program).run(*launch, export)
        except ArithmeticError as fault:
            raise Fault(str(fault)) from fault

    def describe(self, program: Program, segment: int, call_outs: Sequence[str]) -> str:
        return self.plan(program).describe(segment, call_outs)

    def kernels(self, program: Program, segment: int) -> Counter[str]:
        return Counter(self.plan(program).kernels(segment))

    def step_seconds(self, program: Program) -> float:
        return self.plan(program).step_seconds()


CPU = Cpu()
