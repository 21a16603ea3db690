"""`checkpoint=k` for the plain loop: autograd's saved tensors are dropped after each segment and remade in backward.

They are remade by replaying the segment's operators, not by calling the step again, which may have changed since.
"""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from . import torch_private as private
from .plain import PlainLoop
from .record.guards import FunctionGuard
from .record.recorder import Recorder, being_watched
from .record.replay import replay
from .record.trace import Slot, as_results
from .step import Leaves
from .torch_private import Operator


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

    def object_to_randomness(self, operator: Operator) -> None:
        """The numbers that were drawn are kept."""

    def object_to_reading(self, name: str) -> None:
        """What the step did with the value is in the trace."""

    def _record(self, operator: Operator, facts: Any, args: Any, kwargs: Any) -> Any:
        returned = super()._record(operator, facts, args, kwargs)
        if facts.is_random:
            if any(position != 0 for position, _ in facts.written):
                self.object_to(f"{operator} writes random numbers to an argument")
            results = [result.clone() for result in as_results(returned) if isinstance(result, Tensor)]
            self._outcomes[len(self.trace.calls) - 1] = results
        return returned

    def pack(self, tensor: Tensor) -> _Saved:
        self._saved.append(_Saved(tensor, private.version(tensor)))
        return self._saved[-1]

    def close(self) -> None:
        """Drop what can be remade. If the step did something that cannot be replayed, everything is kept."""
        captured = set(self.trace.captured)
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
            self._inputs[slot] = _Saved(
                self.trace.tensor(slot).detach(), private.version(self.trace.tensor(slot))
            )
        self._saved.clear()
        self.forget_tensors()

    def unpack(self, saved: _Saved) -> Tensor:
        if saved.slot is None:
            assert saved.tensor is not None
            return private.unchanged(saved.tensor, saved.version)
        if not self._unpacks_left:
            inputs = {slot: self.unpack(kept) for slot, kept in self._inputs.items()}
            with torch.autocast(next(iter(inputs.values()), torch.empty(0)).device.type, enabled=False):
                tensors = replay(self.trace, len(self.trace.calls), inputs, outcomes=self._outcomes)
            self._remade, self._unpacks_left = {slot: tensors[slot] for slot in self._wanted}, self._dropped
        tensor = self._remade[saved.slot]
        self._unpacks_left -= 1
        if not self._unpacks_left:
            self._remade = {}
        return tensor


def finish_with_checkpoints(loop: PlainLoop, every: int) -> tuple[Leaves, Leaves]:
    slices = loop.remaining_slices()
    while not loop.is_finished:
        segment = _Segment()
        inputs = list(islice(slices, min(every, loop.problem.length)))
        hooks = torch.autograd.graph.saved_tensors_hooks(segment.pack, segment.unpack)
        with hooks, being_watched(), segment, FunctionGuard(segment):
            for x in inputs:
                loop.advance(x)
        segment.close()
    return loop.finish()
