"""The "torch" back end: the plain loop, and `checkpoint=k` for it.

Autograd's saved tensors are dropped after each segment and remade in backward. They are remade by replaying the
segment's operators, not by calling the step again, which may have changed since.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..._backend import FallbackWarning, user_frame
from .. import torch_private as private
from ..capture.functions import FunctionWatcher, this_thread
from ..capture.operators import facts_of
from ..capture.recorder import Recorder
from ..capture.replay import replay
from ..capture.trace import OperatorCall, Slot, as_results
from ..plain import PlainLoop
from ..trees import Leaves


@dataclass
class _Saved:
    """Either the tensor itself, or the slot of the segment that it can be remade from."""

    tensor: Tensor | None
    version: int
    slot: Slot | None = None


class _Segment(Recorder):
    def __init__(self) -> None:
        super().__init__([])
        self._saved: list[_Saved] = []
        self._outcomes: dict[int, Leaves] = {}
        self._inputs: dict[Slot, _Saved] = {}
        self._wanted: set[Slot] = set()
        self._remade: dict[Slot, Tensor] = {}
        self._unpacks_left = self._dropped = 0

    def on_hidden_read(self, name: str) -> None:
        """What the step did with the value is in the trace."""

    def on_draw(self, call: OperatorCall, run: Callable[[], Any]) -> Any:
        """The numbers that were drawn are kept."""
        if any(position != 0 for position, _ in facts_of(call.operator).written):
            self.object_to(f"{call.operator} writes random numbers to an argument")
        returned = run()
        self._outcomes[len(self.calls)] = [
            each.clone() for each in as_results(returned) if isinstance(each, Tensor)
        ]
        return returned

    def pack(self, tensor: Tensor) -> _Saved:
        self._saved.append(_Saved(tensor, private.version(tensor)))
        return self._saved[-1]

    def close(self) -> None:
        """Drop what can be remade. If the step did something that cannot be replayed, everything is kept."""
        captured = set(self.captured)
        for saved in self._saved:
            assert saved.tensor is not None
            slot, is_intact = self.known_slot(saved.tensor), private.version(saved.tensor) == saved.version
            if self.obstacle is None and is_intact and slot is not None and slot not in captured:
                saved.tensor, saved.slot = None, slot
                self._wanted.add(slot)
                self._dropped += 1
            else:
                saved.tensor = saved.tensor.detach()
        for slot in captured if self._dropped else ():
            self._inputs[slot] = _Saved(self.tensor(slot).detach(), private.version(self.tensor(slot)))
        self._saved.clear()
        self.forget_tensors()

    def unpack(self, saved: _Saved) -> Tensor:
        if saved.slot is None:
            assert saved.tensor is not None
            return private.unchanged(saved.tensor, saved.version)
        if not self._unpacks_left:
            tensors = {slot: self.unpack(kept) for slot, kept in self._inputs.items()}
            tensors |= {
                slot: value.clone() for slot, value in zip(self.fresh, self.fresh_values, strict=True)
            }
            with private.without_autocast():
                replay(self.calls, range(len(self.calls)), tensors, self.constants, self._outcomes)
            self._remade, self._unpacks_left = {slot: tensors[slot] for slot in self._wanted}, self._dropped
        tensor = self._remade[saved.slot]
        self._unpacks_left -= 1
        if not self._unpacks_left:
            self._remade = {}
        return tensor


def run_loop(loop: PlainLoop) -> tuple[Leaves, Leaves]:
    """Take the steps that are left."""
    every = loop.problem.checkpoint
    if (
        every is None
        or not torch.is_grad_enabled()
        or this_thread.watchers
        or private.in_functorch_transform()
    ):
        return loop.finish()
    slices = loop.remaining_slices()
    while not loop.is_finished and all(map(private.has_values, loop.problem.leaves)):
        segment = _Segment()
        saving = torch.autograd.graph.saved_tensors_hooks(segment.pack, segment.unpack)
        with saving, segment, FunctionWatcher(segment, {}):
            loop.advance(islice(slices, min(every, loop.problem.length)))
        segment.close()
        if segment.why_astray is not None:
            warnings.warn(
                f"checkpoint= records the step, so the results differ from the loop's: {segment.why_astray}",
                FallbackWarning,
                stacklevel=user_frame()[1],
            )
    return loop.finish()
