"""The backward of a native scan in plain torch, for second derivatives and for batched cotangents."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._backend import UnsupportedError
from ..record.autograd_graph import local_gradients, outside_backward
from ..record.recording import Recording
from ..record.replay import replay
from ..record.trace import slot_at
from ..step import FlatStep, Leaves
from .run import Inputs, Run


def _replayed_step(recording: Recording, captured: Leaves) -> FlatStep:
    def step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        inputs = {slot_at(index): leaf.contiguous() for index, leaf in enumerate(carry + x)}
        inputs |= dict(zip(recording.trace.captured, captured, strict=True))
        tensors = replay(recording.trace, recording.forward_calls, inputs)
        outputs = [tensors[slot] for slot in recording.outputs]
        return outputs[: len(carry)], outputs[len(carry) :]

    return step


def backward_in_torch(
    step: FlatStep,
    record: Callable[[Leaves, Leaves], Recording],
    run: Run,
    inputs: Inputs,
    cotangents: Sequence[Tensor | None],
) -> list[Tensor | None]:
    recording = run.recording
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # New identities, since one tensor may fill several places.
        init, xs, captured = ([leaf.view_as(leaf) for leaf in group] for group in inputs)
        if recording.custom_functions():
            # Operators alone do not show a Function's own backward, so the step itself has to run again.
            again = record(recording.carry, recording.x)
            again.record_backward()
            if (difference := recording.difference(again)) is not None:
                raise UnsupportedError(
                    f"scan cannot take this second derivative: now and in the forward pass, the steps {difference}. "
                    'Pass backend="torch".'
                )
            captured = recording.captured()
        else:
            step = _replayed_step(recording, captured)
        carry, ys = init, []
        slices = [leaf.unbind(0) for leaf in xs]
        for time in range(run.length)[:: -1 if run.reverse else 1]:
            carry, y = step(carry, [leaf[time] for leaf in slices])
            ys.append(y)
        by_leaf = zip(*(ys[::-1] if run.reverse else ys), strict=True)
        stacked = [torch.stack(steps, axis) for steps, axis in zip(by_leaf, run.stack_axes, strict=True)]
    outputs, leaves = carry + stacked, init + xs + captured
    if recording.custom_functions():
        return outside_backward(lambda: local_gradients(outputs, cotangents, leaves))
    pairs = [
        pair
        for pair in zip(outputs, cotangents, strict=True)
        if pair[0].requires_grad and pair[1] is not None
    ]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    ends, given = [end for end, _ in pairs], [cotangent for _, cotangent in pairs if cotangent is not None]
    found = iter(
        torch.autograd.grad(ends, wanted, given, create_graph=torch.is_grad_enabled(), allow_unused=True)
    )
    return [next(found) if leaf.requires_grad else None for leaf in leaves]
