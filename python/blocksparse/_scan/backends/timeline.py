"""For the back ends that hold a value for every step: how they cut a run into stretches that fit in memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_private as private
from ..compiled import Program
from ..run.engine import Launch
from ..run.wiring import Ports, Tap
from ..trees import Leaves

MOST_BYTES = 2 << 30
"""What a call may take for its work, beside its inputs, its results and what the backward keeps."""


class Stretch(NamedTuple):
    """Steps are counted in the order that they run."""

    start: int
    steps: int
    span: int  # A replay starts from the far end of its segment, so it may need more than `steps`.
    segment: int  # The one that `start` is in, and how many of its steps have run.
    done: int


class Timeline(NamedTuple):
    """The steps of a sequence. Its segments have `first` steps, and then `every`."""

    length: int
    reverse: bool
    first: int
    every: int
    is_replayed: bool

    @classmethod
    def of(cls, program: Program, launch: Launch) -> "Timeline":
        first, every = launch.segments or (launch.length, launch.length)
        return cls(launch.length, launch.reverse, first, every, bool(program.replayed))

    def segment_of(self, step: int) -> int:
        return (step - self.first) // self.every + 1

    def start_of(self, segment: int) -> int:
        return min(max(self.first + (segment - 1) * self.every, 0), self.length)

    def stretches(self, start: int, end: int, most: int) -> Iterator[Stretch]:
        """Of about equal length, and at most `most` steps. A replay takes whole segments, and at least one."""
        while start < end:
            segment, left = self.segment_of(start), end - start
            stop = reach = start - (-left // -(-left // most))
            if self.is_replayed:
                if stop < end:
                    stop = min(self.start_of(max(self.segment_of(stop), segment + 1)), end)
                reach = self.start_of(self.segment_of(stop - 1) + 1)
            yield Stretch(start, stop - start, reach - start, segment, start - self.start_of(segment))
            start = stop

    def times(self, start: int, count: int) -> tuple[int, int]:
        """Where those steps begin and end in a sequence's tensors."""
        first = self.length - start - count if self.reverse else start
        return first, first + count

    def take(self, pieces: Sequence[Tensor], start: int, count: int) -> Tensor:
        """Those steps of a sequence that comes in pieces, in the sequence's own order."""
        (first, end), parts = self.times(start, count), []
        for piece in pieces:
            if first < len(piece) and end > 0:
                parts.append(piece if first <= 0 and end >= len(piece) else piece[max(first, 0) : end])
            first, end = first - len(piece), end - len(piece)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def leading(self, values: Tensor, count: int) -> Tensor:
        """Of consecutive steps in the sequence's order, the `count` that run first."""
        if count == len(values):
            return values
        return values[len(values) - count :] if self.reverse else values[:count]


def with_memory(tensor: Tensor) -> Tensor:
    """Torch has lazy zeros and lazy negations, which a raw address or a strided view would miss."""
    if private.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _view(tensors: Leaves, tap: Tap) -> Tensor:
    tensor = tensors[tap.tensor]
    if tap.part is not None:
        tensor = torch.view_as_real(with_memory(tensor).resolve_conj())[..., tap.part]
    if tap.axes is not None:
        tensor = tensor.permute([axis for axis in tap.axes if axis is not None])
        tensor = tensor[tuple(None if axis is None else slice(None) for axis in tap.axes)]
    return tensor if tap.trim is None else tensor[tap.trim[0] : len(tensor) - tap.trim[1]]


def ports_of(launch: Launch) -> Ports[Tensor]:
    def views(tensors: Leaves, taps: list[Tap]) -> Leaves:
        return [_view(tensors, tap) for tap in taps]

    carries, slices, constants, *filled = launch.wiring.taps
    return Ports(
        views(launch.inputs, carries),
        [views(launch.inputs, pieces) for pieces in slices],
        views(launch.inputs, constants),
        *(views(launch.outputs, taps) for taps in filled),
    )


def budget(device: torch.device) -> int:
    if device.type == "cuda":
        return min(MOST_BYTES, int(torch.cuda.get_device_properties(device).total_memory) // 8)
    return MOST_BYTES
