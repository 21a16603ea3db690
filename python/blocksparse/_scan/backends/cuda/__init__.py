"""`backend="native"` on CUDA: one generated kernel for a program's loop. rust/scan/src/cuda writes the source."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import torch_private as private
from ...compiled import CompiledStep, Program
from ...errors import Declined
from ...run.engine import Launch
from .kernels import STAGES, Kernels


class Cuda:
    backend, call_seconds = "native", 0.0

    def __init__(self, device: torch.device) -> None:
        # Each device has its own kernels, and so its own check of them.
        self.name, self.device = f"cuda:{device.index}", device

    def compiled(self, program: Program) -> Kernels:
        kernels: Kernels | None = program.kernels.get(self.name)
        if kernels is None:
            kernels = program.kernels[self.name] = Kernels(program.text, self.device)
        return kernels

    def accept(self, step: CompiledStep) -> None:
        # The backward's too, so that a refusal comes before the forward pass.
        if left := sorted(step.lowered.call_outs):
            raise Declined(f"the CUDA kernel has no {step.trace.calls[left[0]].operator}", left[0])
        self.compiled(step.forward)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def execute(self, program: Program, launch: Launch) -> int:
        with torch.no_grad(), private.without_autocast():
            self.compiled(program).run(program, launch)
        return launch.steps[1] - launch.steps[0]

    def describe(self, program: Program, segment: int, call_outs: Sequence[str]) -> str:
        loop, others = self.compiled(program).plan["recurrence"], self.kernels(program, segment)
        return (
            f"one kernel for the loop: {loop['threads']} threads in blocks of {loop['block']}, "
            f"with {loop['shared_bytes']} bytes of shared memory\n"
            f"outside it: {others['compiled'] - 1} kernels and {others['product']} matrix products"
        )

    def kernels(self, program: Program, segment: int) -> Counter[str]:
        launches = [each for stage in STAGES for each in self.compiled(program).plan[stage]]
        return Counter(["compiled", *("product" if "product" in each else "compiled" for each in launches)])

    def step_seconds(self, program: Program) -> float:
        raise Declined("the CUDA kernel has not been timed, and `auto` does not take it")
