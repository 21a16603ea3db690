"""Indexing by 0-d tensors: `x[:, t]` and `x[:, t : t + 8]`, read, assigned to, or changed in place.

Torch reads such a tensor into Python, and the number differs from step to step. Here it stays in the trace.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._native.scan import is_basic_index
from .. import torch_private as private
from .items import CLONE_ADVICE, Layout, never_cross, windowed
from .operators import written_slots
from .recorder import Recorder
from .trace import Slot, may_overlap_itself

_CHANGES = "add_ sub_ mul_ div_ __idiv__ __iand__ __ior__ __ixor__ copy_ fill_ zero_ clamp_ lerp_"
# The methods that may change a picked item in place.
CHANGES = frozenset(getattr(Tensor, name) for name in _CHANGES.split())


def index_parts(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _is_position(part: Any) -> bool:
    return type(part) is Tensor and part.ndim == 0 and part.dtype in (torch.int32, torch.int64)


def _is_window(part: Any) -> bool:
    """With one end fixed, the length is the same at every step only if the other end is too."""
    return type(part) is slice and _is_position(part.start) and _is_position(part.stop) and part.step is None


def _is_moving(part: Any) -> bool:
    return _is_position(part) or _is_window(part)


def _is_same(first: Any, second: Any) -> bool:
    """From Python 3.12 on, `x[a:b] += y` makes its slice twice."""
    if type(first) is type(second) is slice:
        return first.start is second.start and first.stop is second.stop and first.step is second.step
    return first is second


def _is_seen_as_it_is(target: Tensor) -> bool:
    """The recorder sees only what lies inside the wrappers of `torch.func`."""
    return private.is_plain(target) and not private.in_functorch_transform() and not private.in_dual_level()


def narrows_at_tensor(*args: Any) -> bool:
    """Of the arguments of `narrow`. An empty result shows nothing of its start, which torch checks all the same."""
    return (
        len(args) == 4
        and _is_position(args[2])
        and type(args[1]) is type(args[3]) is int
        and args[3] > 0
        and _is_seen_as_it_is(args[0])
    )


def selects_at_tensor(*args: Any) -> bool:
    """Of the arguments of `select`."""
    is_usual = len(args) == 3 and _is_position(args[2]) and type(args[1]) is int
    return is_usual and _is_seen_as_it_is(args[0]) and -args[0].ndim <= args[1] < args[0].ndim


def is_pick(target: Tensor, index: Any) -> bool:
    parts = index_parts(index)
    return (
        any(map(_is_moving, parts))
        and all(_is_moving(part) or is_basic_index(part) for part in parts)
        and _is_seen_as_it_is(target)
        and sum(part is ... for part in parts) <= 1
    )


def _fixed_view(target: Tensor, index: Any) -> tuple[Tensor, list[tuple[int, Any]]]:
    """`target` under the fixed parts of the index, and each other part with its axis in that view."""
    parts = index_parts(index)
    view = target[tuple(slice(None) if _is_moving(part) else part for part in parts)]
    kept = [part for part in parts if type(part) is not int]
    gap = next((at for at, part in enumerate(kept) if part is ...), len(kept))
    axes = [at if at < gap else at - len(kept) + view.ndim for at in range(len(kept))]
    return view, [(axis, part) for axis, part in zip(axes, kept, strict=True) if _is_moving(part)]


def _extent(window: slice, size: int) -> tuple[Tensor, int]:
    """Where it starts, by Python's rules, and its length, which is read and so must be the same at every step."""
    start, stop = (
        torch.where(end < 0, end + size, end).clamp(0, size)
        for end in (window.start.long(), window.stop.long())
    )
    length = int((stop - start).clamp(min=0))
    # A window that the end cuts short is then found by its length, and not taken for a bad index.
    return start.clamp(max=size - length), length


def _overlaps_itself(target: Tensor) -> bool:
    """Torch writes to the item alone, and `_put` to all of the target."""
    return may_overlap_itself(target.shape, target.stride())


def _put(target: Tensor, index: Any, value: Tensor | float) -> None:
    """`target[index] = value`, for an index that `is_pick`."""
    view, moving = _fixed_view(target, index)
    positions = {axis: part for axis, part in moving if _is_position(part)}
    windows = {axis: _extent(part, view.shape[axis]) for axis, part in moving if _is_window(part)}
    left = [axis for axis in range(view.ndim) if axis not in positions]
    # The copy is for a value that is a view of the target.
    value = value.to(view, copy=True) if isinstance(value, Tensor) else view.new_full((), value)
    while value.ndim > len(left) and value.shape[0] == 1:
        value = value.squeeze(0)
    grids: list[Tensor] = []
    for start, length in windows.values():
        grid = start + torch.arange(length, device=start.device)
        grids = [*(each.unsqueeze(-1) for each in grids), grid]
    if windows:
        value = value.expand([windows[axis][1] if axis in windows else view.shape[axis] for axis in left])
        value = value.movedim([left.index(axis) for axis in windows], list(range(len(windows))))
    axes = [*windows, *positions]
    # Autograd keeps the positions, which the step may change, and which may be a part of the target.
    places = *grids, *map(Tensor.clone, positions.values())
    view.movedim(axes, list(range(len(axes)))).index_put_(places, value)


class _Pick(NamedTuple):
    target: Tensor
    index: Any
    # As they were: the slots of the target and of the tensors in the index, and whether autograd was on.
    setting: tuple[Any, ...]
    # How many calls came before it.
    time: int
    # Whether it is what a change in place has returned.
    is_changed: bool


def _tensors_in(index: Any) -> list[Tensor]:
    parts = index_parts(index)
    ends = [end for part in parts if _is_window(part) for end in (part.start, part.stop)]
    return [*filter(_is_position, parts), *ends]


class Picks:
    """The items that one recording has picked."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._picks: dict[Slot | None, _Pick] = {}

    def narrow(self, target: Tensor, axis: int, start: Tensor, length: int) -> Tensor:
        recorder = self._recorder
        before, recorder.pending_index = recorder.pending_index, recorder.slot(start.clone())
        try:
            return recorder.reading_values(Tensor.narrow, target, axis, start, length)[0]
        finally:
            recorder.pending_index = before

    def select(self, target: Tensor, axis: int, position: Tensor) -> Tensor:
        return self.read(target, (slice(None),) * (axis % target.ndim) + (position,))

    def read(self, target: Tensor, index: Any, is_changed: bool = False) -> Tensor:
        """`target[index]`, for an index that `is_pick`. It is a view, as in torch."""
        recorder = self._recorder
        if any(map(_is_window, index_parts(index))):
            item, moving = _fixed_view(target, index)
            for axis, part in reversed(moving):
                if _is_window(part):
                    item = self.narrow(item, axis, *_extent(part, item.shape[axis]))
                else:
                    item = self.select(item, axis, part)
        else:
            item = recorder.index(target, index)
        setting, time = self._setting(target, index), len(recorder.calls)
        self._picks[recorder.slot(item)] = _Pick(target, index, setting, time, is_changed)
        return item

    def _may_copy(self, target: Tensor, index: Any, value: Tensor) -> bool:
        """Where the value overlaps the item in part, torch raises an error or has its own order of writes."""
        if not private.share_memory(value, target):
            return True
        view, moving = _fixed_view(target, index)
        left = [axis for axis in range(view.ndim) if axis not in dict(moving)]
        item = Layout(
            [view.shape[at] for at in left], [view.stride(at) for at in left], Layout.of(view).offset
        )
        windows = map(self._recorder.tensor, windowed(self._recorder.calls))
        return (
            value.dtype == target.dtype
            and not any(_is_window(part) for _, part in moving)
            and not any(private.share_memory(each, target) for each in windows)
            and never_cross(Layout.of(value), item, Layout.of(target), is_copy=True)
        )

    def assign(self, target: Tensor, index: Any, value: Tensor | float) -> None:
        """`x[i] += y` ends by assigning the item to its own place, which needs no second write."""
        pick = self._picks.get(self._recorder.known_slot(value)) if isinstance(value, Tensor) else None
        is_latest = pick is not None and pick.is_changed and pick.time == len(self._recorder.calls)
        if pick and is_latest and pick.target is target and _is_same(pick.index, index):
            return
        if isinstance(value, Tensor) and not self._may_copy(target, index, value):
            self._recorder.object_to(f"an assignment at a tensor's index: {CLONE_ADVICE}")
            target[index] = value
        elif _overlaps_itself(target):
            target[index] = value
        else:
            _put(target, index, value)

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """For a backward that runs inside the step: each node of a pick runs with its index."""
        recorder = self._recorder

        def enter(index: Slot, _: Any) -> None:
            if private.in_functorch_transform():
                recorder.object_to("torch.func differentiates an item that was indexed by a tensor")
            else:
                recorder.pending_index = index

        def leave(*_: Any) -> None:
            recorder.pending_index = None

        with ExitStack() as stack:
            for node, index in recorder.indexed.index_of_node.items():
                stack.enter_context(node.register_prehook(partial(enter, index)))
                stack.enter_context(node.register_hook(leave))
            stack.callback(leave)
            yield
        recorder.indexed.find_nodes(len(recorder.calls))

    def check_versions(self) -> None:
        recorder = self._recorder
        if recorder.indexed.have_moved_unseen(recorder.calls, recorder.tensor):
            recorder.object_to(
                "a tensor that was indexed by a tensor is reshaped in place, or marked as changed"
            )

    def _setting(self, target: Tensor, index: Any) -> tuple[Any, ...]:
        return *map(self._recorder.known_slot, [target, *_tensors_in(index)]), torch.is_grad_enabled()

    def _is_current(self, pick: _Pick) -> bool:
        """Whether the same index would pick the same item now."""
        recorder = self._recorder
        written = [
            recorder.tensor(slot) for call in recorder.calls[pick.time :] for slot in written_slots(call)
        ]
        return pick.setting == self._setting(pick.target, pick.index) and not any(
            private.share_memory(each, other) for each in written for other in _tensors_in(pick.index)
        )

    def _may_rewrite(self, pick: _Pick, operands: list[Any]) -> bool:
        """Where an operand overlaps the item, torch raises an error or has its own order of writes."""
        read = [each for each in operands if isinstance(each, Tensor)] + _tensors_in(pick.index)
        overlaps = _overlaps_itself(pick.target) or any(
            private.share_memory(each, pick.target) for each in read
        )
        return self._is_current(pick) and not overlaps

    def change(self, method: Any, args: Any, kwargs: Any) -> Any:
        """`method(item, ...)`. The backward of a write through a view would hold the view's place as a number."""
        pick = self._picks.get(self._recorder.known_slot(args[0]))
        if pick is None or not self._may_rewrite(pick, [*args[1:], *kwargs.values()]):
            return method(*args, **kwargs)
        # The item itself may have been picked before an earlier write.
        item = self.read(pick.target, pick.index)
        _put(pick.target, pick.index, method(item.clone(), *args[1:], **kwargs))
        return self.read(pick.target, pick.index, is_changed=True)
