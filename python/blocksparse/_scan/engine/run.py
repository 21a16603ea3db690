"""One native scan over given tensors: its forward pass, and its backward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import Declined
from ..lower.step import constant_layout
from ..record.recording import Recording
from ..step import Leaves
from .execute import execute, new_stack
from .programs import Programs


class Inputs(NamedTuple):
    init: Leaves
    xs: Leaves
    captured: Leaves


class Kept(NamedTuple):
    """What the forward pass leaves, in the engine's dtypes. `ys` is by leaf, with time on the caller's axis."""

    ys: dict[int, Tensor]
    residuals: Leaves
    snapshots: Leaves


@dataclass
class Run:
    recording: Recording
    programs: Programs
    length: int
    reverse: bool
    stack_axes: list[int]

    def split(self, inputs: Sequence[Tensor]) -> Inputs:
        carries, given = len(self.recording.carry), len(self.recording.carry) + len(self.recording.x)
        return Inputs(list(inputs[:carries]), list(inputs[carries:given]), list(inputs[given:]))

    def _constants(self, captured: Leaves) -> Leaves:
        trace = self.recording.trace
        pairs = zip(captured, self.recording.captured(), strict=True)
        laid_out = [
            each if first.is_contiguous() else each.permute(constant_layout(first)) for each, first in pairs
        ]
        return [
            *laid_out,
            *(value for _, value in trace.fresh),
            torch.tensor(trace.numbers, dtype=torch.float64, device="cpu"),
        ]

    def _replay_steps(self) -> int | None:
        steps = self.programs.memory.replay_steps
        return None if steps is None else min(steps, self.length)

    def forward(self, inputs: Inputs) -> tuple[Leaves, Kept]:
        program, every = self.programs.forward, self._replay_steps()
        axes = self.stack_axes + [0] * (len(program.stacks) - len(self.stack_axes))
        stacks = [new_stack(port, self.length, axis) for port, axis in zip(program.stacks, axes, strict=True)]
        finals, snapshots, failures = execute(
            program,
            length=self.length,
            steps=(0, self.length),
            reverse=self.reverse,
            segments=None if every is None else (every, every),
            carries=inputs.init,
            slices=[[inputs.xs[port.source]] for port in program.slices],
            constants=self._constants(inputs.captured),
            stacks=stacks,
            stack_axes=axes,
            snapshot_count=0 if every is None else -(-self.length // every),
        )
        if any(failure.any() for failure in failures):
            raise Declined("a check of the data fails, such as that a matrix is not singular")
        return finals, Kept(
            dict(enumerate(stacks[: len(self.stack_axes)])), stacks[len(self.stack_axes) :], snapshots
        )

    def _slice(
        self, source: tuple[str, Any], inputs: Inputs, kept: Kept, cotangents: Sequence[Any]
    ) -> Leaves:
        """The pieces of one sequence that the backward reads; `programs.py` names them."""
        what, index = source
        if what == "xs":
            return [inputs.xs[index]]
        if what == "residuals":
            return [kept.residuals[index]]
        if what == "cotangents":
            return [cotangents[index].movedim(self.stack_axes[index - len(inputs.init)], 0)]
        if what == "ys":
            return [kept.ys[index].movedim(self.stack_axes[index], 0)]
        first, (ys,) = inputs.init[index[0]][None], self._slice(("ys", index[1]), inputs, kept, cotangents)
        return [ys[1:], first] if self.reverse else [first, ys[:-1]]

    def backward(
        self, inputs: Inputs, kept: Kept, cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The gradient of every input, in the engine's dtypes."""
        given = {index: cotangent for index, cotangent in enumerate(cotangents) if cotangent is not None}
        carried = {index: cotangent for index, cotangent in given.items() if index < len(inputs.init)}
        gradients: dict[int, Tensor] = {}
        constants, every, done = self._constants(inputs.captured), self._replay_steps(), 0
        for program, steps, reached in self.programs.backward(self.recording, frozenset(given)):
            end = self.length if steps is None else done + steps
            for port in program.stacks:
                if port.source not in gradients:
                    gradients[port.source] = new_stack(port, self.length)
                    # Other phases may not reach this input.
                    if (done, end) != (0, self.length):
                        gradients[port.source].zero_()
            starts = [
                carried[index] if index in carried else torch.zeros(shape, dtype=dtype, device="cpu")
                for index, shape, dtype in program.carries
            ]
            finals, _, sums = execute(
                program,
                length=self.length,
                steps=(done, end),
                reverse=not self.reverse,
                segments=None
                if every is None or not program.replayed
                else ((self.length - 1) % every + 1, every),
                carries=starts + [kept.snapshots[port.source] for port in program.replayed],
                slices=[self._slice(port.source, inputs, kept, cotangents) for port in program.slices],
                constants=constants,
                stacks=[gradients[port.source] for port in program.stacks],
            )
            carried = {
                port.source: final
                for port, final in zip(program.carries, finals, strict=True)
                if port.source in reached
            }
            for port, total in zip(program.sums, sums, strict=True):
                gradients[port.source] = (
                    gradients[port.source].add_(total) if port.source in gradients else total
                )
            done = end
            if done == self.length:
                break
        gradients |= carried
        return [gradients.get(index) for index in range(sum(map(len, inputs)))]
