"""The effects that a recorded step may have on torch's side: reading values, drawing numbers, changing tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from ..._runtime import is_out_of_memory
from .. import torch_private as private
from ..errors import describe_line
from ..torch_private import Operator
from .autograd_graph import edge_of
from .operators import Rules, fails_for_any_values
from .recorder import Recorder, user_line
from .trace import OperatorCall, Slot, Stream, slot_at


class DrawSeen(NamedTuple):
    """The state of a generator on each side of one operator."""

    stream: Stream
    before: Tensor
    after: Tensor


class Overwritten(NamedTuple):
    """A tensor from outside the step, as it was before the step first wrote to it."""

    tensor: Tensor
    # With its history, if gradients are on.
    value: Tensor
    # Where its gradient went, if it needed one.
    edge: Hashable
    version: int

    def was_counted(self) -> bool:
        return private.version(self.tensor) != self.version


def overwrite(tensor: Tensor, value: Tensor, counts_change: bool) -> None:
    """Give `tensor` the elements and the history of `value`. Batch norm's updates do not count as changes."""
    if tensor.grad_fn is not None and not private.is_view(tensor):
        tensor.detach_()
    if value.requires_grad and not (tensor.is_leaf and tensor.requires_grad):
        tensor.copy_(value)
        return
    with torch.no_grad():
        (tensor if counts_change else tensor.data).copy_(value)


def _copy_with_history(tensor: Tensor) -> Tensor:
    """Autograd is off where operators are seen. It has yet to give the tensor the history of the one that runs."""
    with enable_reentrant_dispatch(), torch.enable_grad():
        return tensor.clone()


def states_of(generators: Sequence[torch.Generator]) -> list[Tensor]:
    return list(map(torch.Generator.get_state, generators))


def set_states(generators: Sequence[torch.Generator], states: Sequence[Tensor]) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)


def stream_of(call: OperatorCall) -> Stream | None:
    """`None` stands for the device's default generator."""
    return next((each for each in (*call.args, *dict(call.kwargs).values()) if type(each) is Stream), None)


class StepRecorder(Recorder):
    """Allows what a forward step may do, and notes what it takes to repeat or undo it."""

    def __init__(self, inputs: list[Tensor], rules: Callable[[Operator], Rules], carry_count: int) -> None:
        super().__init__(inputs, rules)
        self.draws: list[DrawSeen] = []
        self.overwritten: dict[Slot, Overwritten] = {}
        self.allows_effects = True
        self.runs_autograd = False
        self.graph_edits: list[Hashable] = []
        # The step must not modify its arguments, but `.data` and `detach_()` move no version and so get through.
        self.written_carries: set[Slot] = set()
        self.detached_carries: set[Slot] = set()
        self._carry_count = carry_count
        self.outsiders += map(slot_at, range(len(inputs)))
        self.device = inputs[0].device if inputs else torch.device("cpu")
        self._has_gradients = torch.is_grad_enabled()

    def on_read(self, operator: Operator) -> None:
        """The value is in the trace, and becomes a guard."""
        if not self.allows_effects:
            super().on_read(operator)

    def on_draw(self, call: OperatorCall, run: Callable[[], Any]) -> Any:
        if not self.allows_effects:
            return super().on_draw(call, run)
        stream = stream_of(call) or self.stream(private.default_generator(self.device))
        generator = self.generators[stream.index]
        before, returned = generator.get_state(), run()
        self.draws.append(DrawSeen(stream, before, generator.get_state()))
        return returned

    @private.never_compiled
    def on_error(self, operator: Any, args: Any, kwargs: Any, error: BaseException) -> None:
        if self.obstacle is not None or not isinstance(error, Exception) or type(error) is MemoryError:
            return
        # That trial imports hundreds of modules, which Python may not survive without memory.
        if is_out_of_memory(error) or not fails_for_any_values(operator, args, kwargs, type(error)):
            self.on_failure(str(operator))

    def on_failure(self, name: str) -> None:
        """It does not raise, so that an error which the step lets through is the one that is seen."""
        cause = f"the step catches an error of {name}, which other values may not raise"
        self.obstacle = self.obstacle or f"{cause} ({describe_line(user_line())})"

    def on_graph_edit(self, name: str, tensor: Tensor, settings: tuple[Any, ...]) -> None:
        # What is done to a wrapper of `torch.func` shows in the operators.
        if not private.is_plain(tensor):
            return
        slot = self.slot(tensor)
        if name == "detach_" and slot.index < self._carry_count:
            self.detached_carries.add(slot)
        elif name == "detach_" and slot in self.outsiders:
            self.object_to("detach_() changes a tensor that outlives the step")
        self.graph_edits.append((len(self.calls), name, slot, repr(settings)))

    def on_outside_write(self, operator: Operator, owners: list[Slot]) -> None:
        if self.allows_effects and owners[0].index < self._carry_count:
            return self.written_carries.add(owners[0])
        if not self.allows_effects or owners[0] not in self.captured:
            super().on_outside_write(operator, owners)
        for slot in owners:
            if slot not in self.overwritten:
                tensor = self.tensor(slot)
                edge = edge_of(tensor) if tensor.requires_grad else None
                value = _copy_with_history(tensor) if edge and self._has_gradients else tensor.clone()
                self.overwritten[slot] = Overwritten(tensor, value, edge, private.version(tensor))

    def first_states(self) -> list[Tensor]:
        """Of each generator, before the step drew from it."""
        states = {draw.stream.index: draw.before for draw in reversed(self.draws)}
        return [states.get(index, each.get_state()) for index, each in enumerate(self.generators)]

    def undo(self, spared: Sequence[Slot] = ()) -> None:
        for slot, before in self.overwritten.items():
            if slot in spared:
                continue
            if before.edge is None or before.value.requires_grad:
                overwrite(before.tensor, before.value, before.was_counted())
            else:
                before.tensor.data.copy_(before.value)
        set_states(self.generators, self.first_states())
