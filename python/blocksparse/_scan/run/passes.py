"""A compiled step over given tensors: its forward pass, and its backward. It reads planes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture.trace import Constants
from ..compiled import CompiledStep, Phase, Port, Program, Role
from ..errors import Fault
from ..trees import Leaves
from .call_outs import call_out_function
from .engine import Engine, Launch
from .planes import Gradients, split


class Inputs(NamedTuple):
    carries: Leaves
    xs: Leaves
    captured: Leaves
    noise: Leaves

    def as_planes(self) -> "Inputs":
        return Inputs(*map(split, self))


class Kept(NamedTuple):
    """What the forward pass leaves, in the engine's dtypes. `ys` is by plane, with time on the caller's axis."""

    ys: dict[int, Tensor]
    residuals: Leaves
    snapshots: Leaves


def _as(tensor: Tensor, port: Port) -> Tensor:
    return tensor if tensor.dtype == port.dtype else tensor.detach().to(port.dtype)


@dataclass(eq=False, repr=False)
class Passes:
    """What the two passes of one call share."""

    step: CompiledStep
    engine: Engine
    constants: Constants
    length: int
    reverse: bool
    # By plane.
    stack_axes: list[int]
    # Whether both planes of a complex sequence are written into one tensor, which saves a pass to join them.
    fills_complex: bool = False

    def inputs(self, flat: Leaves, *, are_planes: bool) -> Inputs:
        """The noise is planes in any case."""
        groups = self.step.lowered if are_planes else self.step.trace
        carries, end = len(groups.carries), len(flat) - len(self.step.lowered.noise)
        given = carries + len(groups.xs)
        return Inputs(flat[:carries], flat[carries:given], flat[given:end], flat[end:])

    @property
    def axes_of_leaves(self) -> list[int]:
        return [axis for at, axis in enumerate(self.stack_axes) if at not in self.step.imaginary_ys]

    def with_length(self, length: int) -> "Passes":
        return self if length == self.length else replace(self, length=length)

    @property
    def replay_steps(self) -> int | None:
        steps = self.step.memory.replay_steps
        return None if steps is None else min(steps, self.length)

    def _new(self, port: Port) -> Tensor:
        return self.engine.empty(port.shape, port.dtype, self.step.trace.device)

    def _new_stack(self, port: Port, length: int, axis: int = 0, is_complex: bool = False) -> Tensor:
        shape = (*port.shape[:axis], length, *port.shape[axis:]) if axis else (length, *port.shape)
        dtype = port.dtype.to_complex() if is_complex else port.dtype
        return self.engine.empty(shape, dtype, self.step.trace.device)

    def _constants(self, program: Program, captured: Leaves) -> Leaves:
        layouts, count = self.step.layouts, len(captured)
        others = split(list(self.constants.fresh)) if self.constants.fresh else []
        found = []
        for port in program.constants:
            at = port.number
            if at < count:
                tensor = captured[at].permute(layouts[at]) if at in layouts else captured[at]
            elif at < count + len(others):
                tensor = others[at - count]
            else:
                tensor = torch.tensor(self.constants.numbers, dtype=torch.float64, device="cpu")
            found.append(tensor if tensor.dtype is port.dtype else _as(tensor, port))
        return found

    def _call_out(self, program: Program) -> Any:
        return call_out_function(self.step, self.constants) if program.has_call_outs else None

    def forward(self, inputs: Inputs) -> tuple[Leaves, Kept, int]:
        """The final carries and the ys in their own dtypes, what is kept, and the number of steps that ran."""
        program, every, length = self.step.forward, self.replay_steps, self.length
        given, ys = len(inputs.carries), len(self.stack_axes)
        axes = self.stack_axes + [0] * (len(program.stacks) - ys)
        carries, slices, stacks, finals, snapshots = [], [], [], [], []
        for port in program.carries:
            is_given = port.role is Role.CARRY
            carries.append(_as(inputs.carries[port.number], port) if is_given else self._new(port).zero_())
            finals.append(self._new(port))
            if every is not None:
                snapshots.append(self._new_stack(port, -(-length // every)))
        for port in program.slices:
            slices.append([_as((inputs.xs if port.role is Role.X else inputs.noise)[port.number], port)])
        # The planes that have no tensor of their own.
        joined = self.step.imaginary_ys if self.fills_complex else ()
        for at, port in enumerate(program.stacks):
            if at not in joined:
                stacks.append(self._new_stack(port, length, axes[at], is_complex=at + 1 in joined))
        launch = Launch(
            length=length,
            carries=carries,
            slices=slices,
            constants=self._constants(program, inputs.captured),
            finals=finals,
            stacks=stacks,
            steps=(0, length),
            reverse=self.reverse,
            segments=None if every is None else (every, every),
            snapshots=snapshots,
            stack_axes=axes,
            sums=list(map(self._new, program.sums)),
            call_out=self._call_out(program),
        )
        ran = self.engine.execute(program, launch)
        for at, failure in enumerate(launch.sums):
            if failure.any():
                cause = "a value that the step checks or branches on is not as in its first steps"
                raise Fault(cause, program.sums[at].number)
        if ran < length:
            # Only scans that go forward stop.
            own = [axis for at, axis in enumerate(axes) if at not in joined]
            stacks = [stack.narrow(axis, 0, ran).clone() for stack, axis in zip(stacks, own, strict=True)]
            snapshots = [each[: -(-ran // (every or 1))] for each in snapshots]
        results, planes = finals[:given] + stacks[: ys - len(joined)], split(stacks) if joined else stacks
        if self.step.converts_results:
            results = list(map(Tensor.to, finals[:given] + planes[:ys], self.step.dtypes))
        return results, Kept(dict(enumerate(planes[:ys])), planes[ys:], snapshots[:given]), ran

    def _pieces(self, port: Port, inputs: Inputs, kept: Kept, cotangents: Sequence[Any]) -> Leaves:
        """The pieces of one sequence that the backward reads."""
        role, at = port.role, port.number
        if role is Role.COTANGENT:
            sequence, axis = cotangents[at], self.stack_axes[at - len(inputs.carries)]
        elif role is Role.Y or role is Role.EARLIER_Y:
            leaf = at if role is Role.Y else self.step.memory.earlier_ys[at]
            sequence, axis = kept.ys[leaf], self.stack_axes[leaf]
        else:
            sequences = (
                inputs.xs if role is Role.X else inputs.noise if role is Role.NOISE else kept.residuals
            )
            sequence, axis = sequences[at], 0
        sequence = _as(sequence.movedim(axis, 0) if axis else sequence, port)
        if role is not Role.EARLIER_Y:
            return [sequence]
        first = _as(inputs.carries[at].unsqueeze(0), port)
        return [sequence[1:], first] if self.reverse else [first, sequence[:-1]]

    def _joined_gradients(self, phases: Sequence[Phase]) -> set[int]:
        """The imaginary planes of `xs` whose gradient is written, and in the same phases as that of the real plane."""
        written = [{port.number for port in phase.program.stacks} for phase in phases]
        imaginary = self.step.imaginary_inputs & set().union(*written)
        return {at for at in imaginary if all((at - 1 in each) == (at in each) for each in written)}

    def backward(
        self, phases: Sequence[Phase], inputs: Inputs, kept: Kept, cotangents: Sequence[Tensor | None]
    ) -> Gradients:
        """The gradient of every carry, slice and captured tensor, in the engine's dtypes."""
        carried = {at: each for at, each in enumerate(cotangents[: len(inputs.carries)]) if each is not None}
        gradients: dict[int, Tensor] = {}
        every, length, done = self.replay_steps, self.length, 0
        joined = self._joined_gradients(phases) if self.fills_complex else ()
        for program, steps, _, reached in phases:
            end = length if steps is None else done + steps
            for port in program.stacks:
                if port.number not in gradients and port.number not in joined:
                    gradients[port.number] = self._new_stack(
                        port, length, is_complex=port.number + 1 in joined
                    )
                    # Other phases may not reach this input.
                    if (done, end) != (0, length):
                        gradients[port.number].zero_()
            starts = [
                _as(carried[port.number], port) if port.number in carried else self._new(port).zero_()
                for port in program.carries
            ]
            finals, sums = list(map(self._new, program.carries)), list(map(self._new, program.sums))
            launch = Launch(
                length=length,
                steps=(done, end),
                reverse=not self.reverse,
                segments=None if every is None or not program.replayed else ((length - 1) % every + 1, every),
                carries=starts + [kept.snapshots[port.number] for port in program.replayed],
                slices=[self._pieces(port, inputs, kept, cotangents) for port in program.slices],
                constants=self._constants(program, inputs.captured),
                finals=finals,
                snapshots=[],
                stacks=[gradients[port.number] for port in program.stacks if port.number not in joined],
                stack_axes=(),
                sums=sums,
                call_out=self._call_out(program),
            )
            self.engine.execute(program, launch)
            ends = zip(program.carries, finals, strict=True)
            carried = {port.number: final for port, final in ends if port.number in reached}
            for port, total in zip(program.sums, sums, strict=True):
                if port.role is Role.GRADIENT:
                    earlier = gradients.get(port.number)
                    gradients[port.number] = total if earlier is None else earlier.add_(total)
                elif total.any():
                    raise Fault("a check in the step's backward fails", port.number)
            done = end
            if done == length:
                break
        gradients |= carried
        return [gradients.get(at) for at in range(sum(map(len, inputs[:3]))) if at not in joined]
