"""Refuses a recorded backward that, in the plain loop, would read or write other memory than its trace shows."""

from collections import Counter
from collections.abc import Iterable

from .. import torch_private as private
from ..errors import Declined
from .operators import written_slots
from .recording import Recording
from .trace import OperatorCall, Slot, slot_at


def check_backward_memory(recording: Recording) -> None:
    _check_captures_are_outsiders(recording)
    _check_saved_tensors_stay(recording)
    _check_changed_gradients_are_private(recording)


def _memories(recording: Recording, slots: Iterable[Slot]) -> set[int]:
    return {private.storage_id(recording.recorder.tensor(slot)) for slot in slots}


def _check_captures_are_outsiders(recording: Recording) -> None:
    """An unrecorded alias of one of the step's own tensors would be taken for a constant."""
    recorder, hidden = recording.recorder, {each.slot for each in recording.hidden}
    late = recorder.captured[recording.forward_captures :]
    if not late:
        return
    early = set(recorder.captured[: recording.forward_captures]) - hidden
    made = [slot for call in recorder.calls[: recording.forward_calls] for slot in call.results if slot]
    varying = [*map(slot_at, range(len(recording.carry) + len(recording.x))), *made, *hidden]
    if (_memories(recording, varying) - _memories(recording, early)) & _memories(recording, late):
        raise Declined("the backward uses a tensor of the step by a route that cannot be recorded")


def _read_by(call: OperatorCall) -> list[Slot]:
    """In training, batch norm's backward takes the running statistics and does not read them."""
    is_training = "batch_norm_backward" in private.operator_name(call.operator) and call.args[7] is not False
    return [slot for slot in call.operands() if not (is_training and slot in call.args[3:5])]


def _check_saved_tensors_stay(recording: Recording) -> None:
    """A write through `.data` moves no version, so the loop's backward would read the last value unawares."""
    recorder = recording.recorder
    unnoticed = [
        recorder.tensor(slot)
        for carry in recording.hidden
        if (before := recorder.overwritten.get(carry.slot)) and not before.was_counted()
        for slot in {carry.slot, carry.next}
    ]
    unnoticed += [recording.new_carry[slot.index] for slot in recorder.written_carries]
    for call in recorder.calls[recording.forward_calls :] if unnoticed else ():
        read = map(recorder.tensor, _read_by(call))
        if any(private.share_memory(each, written) for each in read for written in unnoticed):
            raise Declined("the backward reads a tensor that later steps overwrite")


def _check_changed_gradients_are_private(recording: Recording) -> None:
    """A sum hands one tensor to both of its operands, so a backward that writes to it changes the other's too."""
    recorder, backward = recording.recorder, recording.backward
    calls = recorder.calls[recording.forward_calls :]
    pending = _memories(recording, (slot for call in calls for slot in written_slots(call)))
    if not pending:
        return
    # The gradient of a carry goes on to the step before.
    carries = [*map(slot_at, range(len(recording.carry))), *(each.slot for each in recording.hidden)]
    earlier = dict(zip(carries, backward.seeds, strict=False))
    handed = [
        (private.storage_id(recorder.tensor(gradient)), _memories(recording, [earlier.get(slot) or slot]))
        for node in backward.node_calls
        for gradient, slot in node.gradients
    ]
    takers, seen = Counter(source for source, _ in handed), set(pending)
    while pending:
        pending = {source for source, destination in handed if destination & pending}
        if any(takers[source] > 1 for source in pending):
            raise Declined("a backward changes in place a gradient that another operation gets too")
        pending -= seen
        seen |= pending
