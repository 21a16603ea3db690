"""A compiled step over given tensors: its forward pass, and its backward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..capture.trace import Constants
from ..compiled import CompiledStep, Phase, Program, Role
from ..errors import Fault
from ..trees import Leaves
from .call_outs import call_out_function
from .engine import Engine, Launch
from .planes import Gradients
from .wiring import Wiring, wiring_of

# An enum's members are slow to look up.
_CARRY, _Y, _FAILURE = Role.CARRY, Role.Y, Role.FAILURE


class Inputs(NamedTuple):
    carries: Leaves
    xs: Leaves
    captured: Leaves
    # Planes, whatever the others are.
    noise: Leaves


class Kept(NamedTuple):
    """What the forward pass leaves, in the engine's dtypes. `ys` has time on the caller's axis."""

    ys: dict[int, Tensor]
    residuals: Leaves
    snapshots: Leaves


class Given(NamedTuple):
    """All that a program may read, but for Python's numbers. It starts with the fields of `Inputs` and of `Kept`."""

    carries: Leaves
    xs: Leaves
    captured: Leaves
    noise: Leaves
    ys: Mapping[int, Tensor]
    residuals: Sequence[Tensor]
    snapshots: Sequence[Tensor]
    fresh: Sequence[Tensor]
    cotangents: Sequence[Tensor | None]
    turn: Sequence[None] = (None,)


@dataclass(eq=False, repr=False)
class Passes:
    """What the two passes of one call share."""

    step: CompiledStep
    engine: Engine
    constants: Constants
    length: int
    reverse: bool
    stack_axes: tuple[int, ...]
    # Whether each complex input, output and gradient is two real tensors.
    are_planes: bool = False

    def inputs(self, flat: Leaves) -> Inputs:
        groups = self.step.lowered if self.are_planes else self.step.trace
        carries, end = len(groups.carries), len(flat) - len(self.step.lowered.noise)
        given = carries + len(groups.xs)
        return Inputs(flat[:carries], flat[carries:given], flat[given:end], flat[end:])

    def with_length(self, length: int) -> "Passes":
        return self if length == self.length else replace(self, length=length)

    @property
    def replay_steps(self) -> int | None:
        steps = self.step.memory.replay_steps
        return None if steps is None else min(steps, self.length)

    def _wiring(self, program: Program) -> Wiring:
        key = self.are_planes, self.stack_axes, self.reverse
        wiring: Wiring | None = program.wirings.get(key)
        if wiring is None:
            wiring = program.wirings[key] = wiring_of(self.step, program, *key)
        return wiring

    def _execute(
        self,
        program: Program,
        wiring: Wiring,
        given: Given,
        outputs: Leaves,
        steps: tuple[int, int],
        reverse: bool,
        segments: tuple[int, int] | None,
    ) -> int:
        inputs = []
        for group, number, shape, dtype in wiring.sources:
            if group == "numbers":
                tensor = torch.tensor(self.constants.numbers, dtype=dtype, device="cpu")
            elif (tensor := getattr(given, group)[number]) is None:
                tensor = self.engine.empty(shape, dtype, self.step.trace.device).zero_()
            elif tensor.dtype is not dtype:
                tensor = tensor.detach().to(dtype)
            inputs.append(tensor)
        call_out = call_out_function(self.step, self.constants) if program.has_call_outs else None
        launch = Launch(self.length, inputs, outputs, wiring, steps, reverse, segments, call_out)
        return self.engine.execute(program, launch)

    def forward(self, inputs: Inputs) -> tuple[Leaves, Kept, int]:
        """The final carries and the ys in their own dtypes, what is kept, and the number of steps that ran."""
        step, every, length = self.step, self.replay_steps, self.length
        wiring, empty, device = self._wiring(step.forward), self.engine.empty, step.trace.device
        times = {"stacks": (length,), "snapshots": (-(-length // (every or 1)),)}
        outputs = []
        for group, _, _, before, after, dtype, _ in wiring.targets:
            outputs.append(empty(before + times.get(group, ()) + after, dtype, device))
        given = Given(*inputs, {}, (), (), self.constants.fresh, ())
        segments = None if every is None else (every, every)
        ran = self._execute(step.forward, wiring, given, outputs, (0, length), self.reverse, segments)

        results, kept = [], Kept({}, [], [])
        for (group, role, number, before, _, _, _), output in zip(wiring.targets, outputs, strict=True):
            if group == "stacks":
                # Only scans that go forward stop.
                stack = output if ran == length else output.narrow(len(before), 0, ran).clone()
                if role is _Y:
                    results.append(stack)
                    kept.ys[number] = stack
                else:
                    kept.residuals.append(stack)
            elif role is _CARRY and group == "finals":
                results.append(output)
            elif role is _CARRY and every:
                kept.snapshots.append(output if ran == length else output[: -(-ran // every)])
            elif role is _FAILURE and output.any():
                raise Fault(
                    "a value that the step checks or branches on is not as in its first steps", number
                )
        if step.converts_results:
            dtypes = (
                step.dtypes
                if self.are_planes
                else [step.trace.type(each).dtype for each in step.trace.outputs]
            )
            results = list(map(Tensor.to, results, dtypes))
        return results, kept, ran

    def phases(self, cotangents: Sequence[Tensor | None]) -> list[Phase]:
        planes = cotangents if self.are_planes else map(cotangents.__getitem__, self.step.output_of_plane)
        return self.step.backward(frozenset([at for at, each in enumerate(planes) if each is not None]))

    def backward(
        self, phases: Sequence[Phase], inputs: Inputs, kept: Kept, cotangents: Sequence[Tensor | None]
    ) -> Gradients:
        """The gradient of every carry, slice and captured tensor, in the engine's dtypes."""
        every, length, done, count = self.replay_steps, self.length, 0, len(inputs.carries)
        empty, device = self.engine.empty, self.step.trace.device
        gradients: Gradients = [*cotangents[:count], *[None] * (len(inputs.xs) + len(inputs.captured))]
        for program, steps, _, reached in phases:
            end, wiring, outputs = length if steps is None else done + steps, self._wiring(program), []
            for group, _, number, _, shape, dtype, planes in wiring.targets:
                is_stack = group == "stacks"
                if not is_stack or (output := gradients[number]) is None:
                    output = empty((length, *shape) if is_stack else shape, dtype, device)
                    # Other phases may not reach this input.
                    if (is_stack and end - done < length) or (len(planes) == 1 and dtype.is_complex):
                        output.zero_()
                outputs.append(output)
            given = Given(*inputs, *kept, self.constants.fresh, [*gradients[:count], *cotangents[count:]])
            segments = None if every is None or not program.replayed else ((length - 1) % every + 1, every)
            if outputs:
                self._execute(program, wiring, given, outputs, (done, end), not self.reverse, segments)

            gradients[:count] = [None] * count
            for (group, role, number, _, _, _, planes), output in zip(wiring.targets, outputs, strict=True):
                if role is _FAILURE:
                    if output.any():
                        raise Fault("a check in the step's backward fails", number)
                elif group == "sums" and (earlier := gradients[number]) is not None:
                    earlier.add_(output)
                elif group != "finals" or not reached.isdisjoint(planes):
                    gradients[number] = output
            done = end
            if done == length:
                break
        return gradients
