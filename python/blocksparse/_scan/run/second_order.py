"""The backward of a compiled step in plain torch: for second derivatives, and for batched cotangents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._backend import fall_back
from .. import torch_private as private
from ..capture.autograd_graph import local_gradients, outside_backward
from ..capture.effects import set_states, states_of
from ..capture.replay import replay_forward
from ..errors import Declined, Fault
from ..trees import Leaves
from .passes import Inputs, Passes
from .planes import Gradients

# From all carries and the slices of one step, to its outputs.
Rerun = Callable[[Leaves, Leaves], Leaves]


@dataclass(eq=False, repr=False)
class InPlainTorch:
    """A backward pass that runs the steps again under autograd."""

    backend: str
    # Gives the user's own step and what it captures, for a trace whose operators do not show its derivatives.
    own_step: Callable[[], tuple[Rerun, Leaves]] | None
    # Of the generators, before the first step.
    states: Leaves

    def __call__(
        self, passes: Passes, inputs: Inputs, cotangents: Sequence[Tensor | None], refusal: Declined | None
    ) -> Gradients:
        # After a fault, plain torch raises its own error, unless the step's backward catches that.
        gradients = self._gradients(passes, inputs, cotangents) if isinstance(refusal, Fault) else None
        if refusal is not None:
            fall_back("scan's backward", str(refusal), self.backend)
        return gradients or self._gradients(passes, inputs, cotangents)

    def _gradients(self, passes: Passes, inputs: Inputs, cotangents: Sequence[Tensor | None]) -> Gradients:
        generators = passes.constants.generators
        now = states_of(generators)
        try:
            with torch.enable_grad():
                outputs, leaves = self._forward(passes, inputs)
        finally:
            set_states(generators, now)
        if self.own_step is not None:
            return list(outside_backward(lambda: local_gradients(outputs, cotangents, leaves)))
        pairs = zip(outputs, cotangents, strict=True)
        given = [(end, cotangent) for end, cotangent in pairs if end.requires_grad and cotangent is not None]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        ends, seeds = [end for end, _ in given], [cotangent for _, cotangent in given]
        found = iter(
            torch.autograd.grad(ends, wanted, seeds, create_graph=torch.is_grad_enabled(), allow_unused=True)
        )
        return [next(found) if leaf.requires_grad else None for leaf in leaves]

    def _forward(self, passes: Passes, inputs: Inputs) -> tuple[Leaves, Leaves]:
        """The outputs, and what they were made from."""
        trace = passes.step.trace
        # New identities, since one tensor may fill several places.
        groups = [[leaf.view_as(leaf) for leaf in group] for group in inputs[:3]]
        carries, xs, captured = groups

        def replayed(carries: Leaves, x: Leaves) -> Leaves:
            with private.without_autocast():
                tensors = replay_forward(trace, carries, x, captured, passes.constants)
            return [tensors[slot] for slot in trace.outputs]

        step: Rerun = replayed
        if self.own_step is not None:
            step, groups[2] = self.own_step()
        set_states(passes.constants.generators, self.states)
        slices, ys = [leaf.unbind(0) for leaf in xs], []
        for time in range(passes.length)[:: -1 if passes.reverse else 1]:
            outputs = step(carries, [leaf[time] for leaf in slices])
            carries = outputs[: len(carries)]
            ys.append(outputs[len(carries) :])
        by_leaf = zip(*(ys[::-1] if passes.reverse else ys), strict=True)
        stacked = [torch.stack(steps, axis) for steps, axis in zip(by_leaf, passes.stack_axes, strict=True)]
        return carries + stacked, [leaf for group in groups for leaf in group]
