"""Which of a call's tensors each port of a program reads or fills. It is worked out once, and holds no tensor."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from ..capture.trace import Slot
from ..compiled import CompiledStep, Port, Program, Role
from ..lower.graph import Shape

_Item = TypeVar("_Item")
# The number of a tensor, and which part of it if it is complex.
Place = tuple[int, int | None]
# The field of `passes.Given` that a port of each role reads.
_GROUPS = {
    Role.CARRY: "carries",
    Role.EARLIER_Y: "carries",
    Role.TURN: "turn",
    Role.X: "xs",
    Role.NOISE: "noise",
    Role.RESIDUAL: "residuals",
    Role.COTANGENT: "cotangents",
}


class Tap(NamedTuple):
    """A view of a tensor. Making it with torch would take longer than a short run of the engine does."""

    tensor: int
    part: int | None = None
    # A new order for its axes, in which `None` adds one.
    axes: tuple[int | None, ...] | None = None
    # How many steps to leave out at each end.
    trim: tuple[int, int] | None = None


class Ports(NamedTuple, Generic[_Item]):
    """Each list matches the program's ports, dtypes included. Time is on axis 0."""

    # The first value of each carry, then the snapshots of each replayed one.
    carries: list[_Item]
    # Each may come in pieces, which follow one another in time.
    slices: list[list[_Item]]
    constants: list[_Item]
    # The engine fills the rest.
    finals: list[_Item]
    stacks: list[_Item]
    # The carries at the start of each segment, or nothing.
    snapshots: list[_Item]
    sums: list[_Item]


class Source(NamedTuple):
    """A tensor to read: a field of `passes.Given`, and a place in it. If there is none, it is zeros of `shape`."""

    group: str
    number: int
    shape: Shape
    dtype: torch.dtype


class Target(NamedTuple):
    """A tensor to fill, for a field of `Ports`."""

    group: str
    role: Role
    number: int
    # The extents on either side of time, if it has that axis.
    before: Shape
    after: Shape
    dtype: torch.dtype
    # The numbers of the ports that fill it. A complex tensor that has only one must start as zeros.
    planes: list[int]


class Wiring(NamedTuple):
    sources: list[Source]
    # In the order of `Ports`.
    targets: list[Target]
    taps: Ports[Tap]
    # By the name of a back end: what it has made of the taps.
    prepared: dict[str, Any]


def _time_first(axis: int, rank: int) -> tuple[int, ...] | None:
    return (axis, *range(axis), *range(axis + 1, rank + 1)) if axis else None


class _Wirer:
    def __init__(
        self, step: CompiledStep, are_planes: bool, stack_axes: Sequence[int], reverse: bool
    ) -> None:
        self.sources: list[Source] = []
        self.targets: list[Target] = []
        self._step, self._axes, self._reverse, trace = step, stack_axes, reverse, step.trace
        self._numbers: dict[tuple[object, ...], int] = {}

        def places(slots: Sequence[Slot], is_split: bool = are_planes) -> list[Place]:
            parts = [(0, 1) if trace.type(slot).dtype.is_complex else (None,) for slot in slots]
            whole: list[Place] = [(at, part) for at, each in enumerate(parts) for part in each]
            return [(at, None) for at in range(len(whole))] if is_split else whole

        carries, ys = places(trace.carries), places(trace.outputs[len(trace.carries) :])
        self._carry_count = carries[-1][0] + 1 if carries else 0
        self._places = {
            Role.CARRY: carries,
            Role.EARLIER_Y: carries,
            Role.X: places(trace.xs),
            Role.Y: ys,
            Role.COTANGENT: places(trace.outputs),
            Role.GRADIENT: places(trace.carries + trace.xs + trace.captured),
        }
        self._constants = [
            *(("captured", place) for place in places(trace.captured)),
            *(("fresh", place) for place in places(trace.fresh, is_split=False)),
            ("numbers", (0, None)),
        ]

    def _place(self, port: Port) -> Place:
        return self._places[port.role][port.number] if port.role in self._places else (port.number, None)

    def _read(self, group: str, place: Place, port: Port, axes: Sequence[int | None] | None = None) -> Tap:
        (number, part), key = place, (group, place[0], port.dtype)
        if key not in self._numbers:
            self._numbers[key] = len(self.sources)
            dtype = port.dtype if part is None else port.dtype.to_complex()
            self.sources.append(Source(group, number, port.shape, dtype))
        return Tap(self._numbers[key], part, None if axes is None else tuple(axes))

    def read(self, port: Port, axes: Sequence[int | None] | None = None) -> Tap:
        return self._read(_GROUPS[port.role], self._place(port), port, axes)

    def seed(self, port: Port) -> Tap:
        return self._read("snapshots", self._place(port), port)

    def constant(self, port: Port) -> Tap:
        return self._read(*self._constants[port.number], port, self._step.layouts.get(port.number))

    def _y(self, plane: int, port: Port) -> Tap:
        place = self._places[Role.Y][plane]
        return self._read("ys", place, port, _time_first(self._axes[place[0]], len(port.shape)))

    def pieces(self, port: Port) -> list[Tap]:
        rank = len(port.shape)
        if port.role is Role.Y:
            return [self._y(port.number, port)]
        if port.role is Role.EARLIER_Y:
            first = self.read(port, (None, *range(rank)))
            rest = self._y(self._step.memory.earlier_ys[port.number], port)
            return (
                [rest._replace(trim=(1, 0)), first] if self._reverse else [first, rest._replace(trim=(0, 1))]
            )
        if port.role is Role.COTANGENT:
            axis = self._axes[self._place(port)[0] - self._carry_count]
            return [self.read(port, _time_first(axis, rank))]
        return [self.read(port)]

    def fill(self, group: str, port: Port) -> Tap:
        number, part = self._place(port)
        axis, key = self._axes[number] if port.role is Role.Y else 0, (group, port.role, number)
        # Several checks may have one position.
        if part is None or key not in self._numbers:
            self._numbers[key] = len(self.targets)
            dtype = port.dtype if part is None else port.dtype.to_complex()
            self.targets.append(
                Target(group, port.role, number, port.shape[:axis], port.shape[axis:], dtype, [])
            )
        self.targets[self._numbers[key]].planes.append(port.number)
        return Tap(self._numbers[key], part, _time_first(axis, len(port.shape)))


def wiring_of(
    step: CompiledStep, program: Program, are_planes: bool, stack_axes: Sequence[int], reverse: bool
) -> Wiring:
    """`are_planes` says that each complex input and output is two real tensors."""
    wirer = _Wirer(step, are_planes, stack_axes, reverse)
    has_snapshots = program is step.forward and step.memory.replay_steps is not None
    taps = Ports(
        carries=[*map(wirer.read, program.carries), *map(wirer.seed, program.replayed)],
        slices=list(map(wirer.pieces, program.slices)),
        constants=list(map(wirer.constant, program.constants)),
        finals=[wirer.fill("finals", port) for port in program.carries],
        stacks=[wirer.fill("stacks", port) for port in program.stacks],
        snapshots=[wirer.fill("snapshots", port) for port in program.carries if has_snapshots],
        sums=[wirer.fill("sums", port) for port in program.sums],
    )
    return Wiring(wirer.sources, wirer.targets, taps, {})
