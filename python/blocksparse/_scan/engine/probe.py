"""Records the first steps of a scan, and decides whether one recording can stand for every step."""

from functools import partial

import torch

from .. import torch_private as private
from ..errors import Declined
from ..lower.calls import rules_for
from ..plain import PlainLoop
from ..record.generators import random_state_reader
from ..record.guards import has_global_module_hooks
from ..record.recording import Recording, Watch, check_tensor
from ..step import Leaves


def check_setting(inputs: Leaves) -> None:
    causes = {
        "it is inside a torch.func transform": private.in_functorch_transform(),
        "forward-mode differentiation is on": private.in_dual_level(),
        "autocast is on": torch.is_autocast_enabled("cpu"),
        "torch.jit.trace is watching": private.is_jit_tracing(),
        "there are global module hooks": has_global_module_hooks(),
        "a TorchDispatchMode is active": bool(private.dispatch_modes()),
    }
    for cause, holds in causes.items():
        if holds:
            raise Declined(cause)
    for tensor in inputs:
        check_tensor(tensor, "a leaf of init or xs")


class Probe:
    """The steps that it records are the loop's real ones, so the loop can go on from there at any refusal.

    Where nothing will go on, a step is stopped before it changes a tensor or draws a number.
    """

    def __init__(self, loop: PlainLoop, can_fall_back: bool) -> None:
        problem = loop.problem
        self._loop, self._can_fall_back = loop, can_fall_back
        self.record = partial(
            Recording,
            problem.step,
            rules=rules_for,
            random_state=random_state_reader(problem.user_step.combine_fn),
        )

    @property
    def is_finished(self) -> bool:
        return self._loop.is_finished

    def next_step(self, watch: Watch = Watch.OPERATORS) -> Recording:
        loop = self._loop
        recording = self.record(
            loop.carry, loop.slice(len(loop.ys)), is_probing=not self._can_fall_back, watch=watch
        )
        loop.accept(recording.new_carry, recording.y)
        recording.check()
        return recording

    def _rehearse(self, step: Recording, needs_grad: list[bool]) -> Recording:
        """That step again. It does not count, so the step must have been seen to have no effects."""
        carry = [
            leaf.detach().requires_grad_(needed) for leaf, needed in zip(step.carry, needs_grad, strict=True)
        ]
        recording = self.record(carry, step.x)
        recording.check()
        return recording

    def _compare(self, first: Recording, second: Recording) -> None:
        difference = first.difference(second)
        if difference is not None and first.carry_needs_grad() != second.carry_needs_grad():
            # `matmul` picks its operators by which operands need gradients. See whether that explains it all.
            difference = None if self._loop.is_finished else second.difference(self.next_step())
            difference = difference or first.difference(self._rehearse(first, first.carry_needs_grad()))
        if difference is None and torch.is_grad_enabled():
            ours, theirs = (
                {_backward_code(each) for each in step.custom_functions()} for step in (first, second)
            )
            if not (ours <= theirs or theirs <= ours) or (
                ours != theirs and first.carry_needs_grad() == second.carry_needs_grad()
            ):
                difference = "use different autograd Functions"
        if difference is not None:
            raise Declined(f"the first two steps {difference}")

    def typical_step(self, watch: Watch) -> tuple[Recording, Recording]:
        """The first recording, and one whose carry needs gradients wherever it does at any step."""
        recording = first = self.next_step(watch)
        if not self.is_finished:
            recording = self.next_step(watch)
            self._compare(first, recording)
        turns_gradients_on = not torch.is_grad_enabled() and any(
            call.grad_enabled for call in recording.trace.calls
        )
        if turns_gradients_on and any(leaf.requires_grad for leaf in recording.new_carry):
            raise Declined("the step turns gradients on inside no_grad")
        starts = zip(self._loop.problem.init, first.carry, strict=True)
        needs_grad = [given.requires_grad or recorded.requires_grad for given, recorded in starts]
        while torch.is_grad_enabled():
            ends = zip(needs_grad, recording.carry, recording.new_carry, strict=True)
            needs_grad = [needed or old.requires_grad or new.requires_grad for needed, old, new in ends]
            if needs_grad == recording.carry_needs_grad():
                if any(leaf.requires_grad for leaf in recording.new_carry + recording.y):
                    recording.record_backward()
                break
            recording = self._rehearse(recording, needs_grad)
        return first, recording


def _backward_code(function: type) -> object:
    """The same for a Function class that the step defines anew each time."""
    return getattr(getattr(function, "backward", None), "__code__", function)
