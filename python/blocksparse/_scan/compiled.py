"""A step's forward and backward programs, with typed ports. It holds no tensor and none of the user's code."""

from collections.abc import Hashable, Mapping
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch

from .._locked import Locked
from .capture.trace import Trace
from .capture.trace_json import trace_from_json, trace_to_json
from .errors import bugs_as_defects
from .lower.dtypes import STORED_AS
from .lower.graph import Shape
from .lower.memory_plan import MemoryPlan, plan_memory
from .lower.step import Gradients, LoweredStep
from .lower.value import Value

_MOST_CACHED_BACKWARDS = 16
# Each last step that has cotangents of its own costs a program. Past these, missing ones are taken as zeros.
_MOST_PEELED_STEPS = 8


class Role(Enum):
    """What a port carries. Its number counts things of that role, and a complex tensor as two."""

    CARRY = auto()
    # A carry of no meaning, which keeps the draws that are left to torch in their order.
    TURN = auto()
    X = auto()
    NOISE = auto()
    CONSTANT = auto()
    Y = auto()
    # A value that the forward pass keeps for the backward.
    RESIDUAL = auto()
    # A carry before each step: its first value, and then a leaf of `ys`.
    EARLIER_Y = auto()
    # By output, carries first.
    COTANGENT = auto()
    # By input: carries, slices, then captured tensors.
    GRADIENT = auto()
    # Not zero where the call at this position of the trace fails its check.
    FAILURE = auto()


class Port(NamedTuple):
    role: Role
    number: int
    shape: Shape
    dtype: torch.dtype


Wire = tuple[Role, int]


class Program(NamedTuple):
    """One step of a loop, as `rust/scan/src/ir` defines it."""

    text: str
    carries: list[Port]
    # Forward carries within a backward program, which run the other way from snapshots.
    replayed: list[Port]
    slices: list[Port]
    constants: list[Port]
    stacks: list[Port]
    sums: list[Port]
    has_call_outs: bool
    # By the name of a back end: what it has made of this program.
    kernels: dict[str, Any]
    # The back ends on which it has been seen to give what torch gives.
    verified: set[str]
    # What `run/wiring.py` has worked out.
    wirings: dict[Hashable, Any]


def _program(
    step: LoweredStep,
    *,
    carries: Mapping[Wire, tuple[int, int]],
    replayed: Mapping[Wire, tuple[int, int]],
    slices: Mapping[Wire, int],
    stacks: Mapping[Wire, int],
    sums: list[tuple[Wire, int]],
    goes_on: int | None = None,
) -> Program:
    """Of `slices` and of the step's constants, only those that the outputs need become ports."""
    graph, carried = step.graph, [*carries.values(), *replayed.values()]
    outputs = [*(following for _, following in carried), *stacks.values(), *(node for _, node in sums)]
    needed = graph.ancestors(outputs, set(slices.values()))
    slices = {wire: node for wire, node in slices.items() if node in needed}
    constants = {(Role.CONSTANT, index): node for index, node in enumerate(step.constants) if node in needed}
    text = graph.to_json(
        carries=[(*pair, position >= len(carries)) for position, pair in enumerate(carried)],
        slices=list(slices.values()),
        constants=list(constants.values()),
        stacks=list(stacks.values()),
        sums=[node for _, node in sums],
        goes_on=goes_on,
    )

    def ports(wires: Any) -> list[Port]:
        return [
            Port(role, number, graph.nodes[node].shape, STORED_AS[graph.nodes[node].kind])
            for (role, number), node in wires
        ]

    computed = (graph.nodes[node].only_op() for node in needed - set(slices.values()))
    return Program(
        text,
        carries=ports((wire, node) for wire, (node, _) in carries.items()),
        replayed=ports((wire, node) for wire, (node, _) in replayed.items()),
        slices=ports(slices.items()),
        constants=ports(constants.items()),
        stacks=ports(stacks.items()),
        sums=ports(sums),
        has_call_outs=any(op is not None and op.name == "call_out" for op in computed),
        kernels={},
        verified=set(),
        wirings={},
    )


def _numbered(role: Role, items: Any) -> dict[Wire, Any]:
    return {(role, index): item for index, item in enumerate(items)}


def _forward_program(step: LoweredStep, memory: MemoryPlan, stop: int | None) -> Program:
    turn = {} if step.next_turn is None else {(Role.TURN, 0): (step.turn, step.next_turn)}
    return _program(
        step,
        carries=_numbered(Role.CARRY, zip(step.carries, step.next_carries, strict=True)) | turn,
        replayed={},
        slices=_numbered(Role.X, step.xs) | _numbered(Role.NOISE, step.noise),
        stacks=_numbered(Role.Y, step.ys) | _numbered(Role.RESIDUAL, memory.residuals),
        sums=[((Role.FAILURE, position), node) for node, position in step.forward_failures.items()],
        goes_on=None if stop is None else step.next_carries[len(step.planes(step.trace.carries[:stop]))],
    )


def _backward_program(step: LoweredStep, memory: MemoryPlan, gradients: Gradients) -> Program:
    graph, count, inputs = step.graph, len(step.carries), len(step.carries) + len(step.xs)
    carries = {}
    for index in sorted(
        each for each in gradients.cotangents.keys() | gradients.nodes.keys() if each < count
    ):
        kind, shape = graph.nodes[step.carries[index]][:2]
        given = gradients.cotangents[index] if index in gradients.cotangents else graph.add_input(kind, shape)
        zero = Value.literal(graph, kind, 0, shape).as_node()
        carries[Role.COTANGENT, index] = given, gradients.nodes.get(index, zero)

    replayed: dict[Wire, tuple[int, int]] = {}
    while memory.replay_steps is not None:
        roots = [*gradients.results, *(following for _, following in replayed.values())]
        needed = graph.ancestors(roots, set(memory.residuals))
        pairs = _numbered(Role.CARRY, zip(step.carries, step.next_carries, strict=True))
        if replayed == (replayed := {wire: pair for wire, pair in pairs.items() if pair[0] in needed}):
            break

    slices = _numbered(Role.X, step.xs) | _numbered(Role.NOISE, step.noise)
    slices |= {
        (Role.COTANGENT, index): node for index, node in gradients.cotangents.items() if index >= count
    }
    slices |= _numbered(Role.RESIDUAL, memory.residuals)
    slices |= {(Role.Y, leaf): node for node, leaf in memory.in_ys.items()}
    slices |= {(Role.EARLIER_Y, index): step.carries[index] for index in memory.earlier_ys}
    return _program(
        step,
        carries=carries,
        replayed=replayed,
        slices=slices,
        stacks={(Role.GRADIENT, at): node for at, node in gradients.nodes.items() if count <= at < inputs},
        sums=[((Role.GRADIENT, at), node) for at, node in gradients.nodes.items() if at >= inputs]
        + [((Role.FAILURE, position), node) for node, position in gradients.failures.items()],
    )


class Phase(NamedTuple):
    """A stretch of the backward pass in which the same cotangents exist."""

    program: Program
    # `None` for all that remain.
    steps: int | None
    # The outputs that have a cotangent in it, and the carries that have one after it.
    given: frozenset[int]
    reached: frozenset[int]

    @property
    def differentiated(self) -> frozenset[int]:
        """The input planes that get a gradient from it."""
        ports = *self.program.stacks, *self.program.sums
        return self.reached.union(port.number for port in ports if port.role is Role.GRADIENT)


class CompiledStep(Locked):
    """`checkpoint` is the distance between kept carries, and `stop` the carry that says whether any row goes on."""

    @bugs_as_defects()
    def __init__(self, trace: Trace, checkpoint: int | None = None, stop: int | None = None) -> None:
        super().__init__()
        self.trace, self._options = trace, {"checkpoint": checkpoint, "stop": stop}
        self.lowered = step = LoweredStep(trace)
        # By output plane.
        self.is_differentiable = [seed is not None for seed in step.seeds()]
        self.dtypes = [trace.type(slot).dtype.to_real() for slot, _ in step.planes(trace.outputs)]
        # By captured plane, where it is not the plain one: the order of axes that reads its memory in order.
        orders = enumerate(trace.type(slot).memory_order() for slot, _ in step.planes(trace.captured))
        self.layouts = {at: order for at, order in orders if order != sorted(order)}
        self.output_of_plane = step.owners(trace.outputs)
        inputs = trace.carries + trace.xs + trace.captured
        self.memory = MemoryPlan()
        # The inputs that some gradient reaches.
        self.reached: frozenset[int] = frozenset()
        if trace.seeds:
            gradients = step.backward(range(len(self.dtypes)))
            owners = step.owners(inputs)
            self.memory = plan_memory(step, gradients, checkpoint)
            self.reached = frozenset(owners[plane] for plane in gradients.nodes)
        self.stop = stop
        self.forward = _forward_program(step, self.memory, stop)
        # Whether an engine stores any output in another dtype than its own.
        results = self.forward.carries[: len(step.carries)] + self.forward.stacks[: len(step.ys)]
        self.converts_results = [port.dtype for port in results] != self.dtypes
        # The leaves of `ys` that the backward reads.
        leaves = step.owners(trace.outputs[len(trace.carries) :])
        self.kept_ys = sorted(
            {leaves[at] for at in (*self.memory.in_ys.values(), *self.memory.earlier_ys.values())}
        )
        # By the name of an engine: what `cost.py` has worked out.
        self.savings: dict[str, tuple[float, float]] = {}
        self._backwards: dict[frozenset[int], list[Phase]] = {}
        # How many more backwards may be added to the graph of `lowered`.
        self._room = _MOST_CACHED_BACKWARDS

    def _abandon(self) -> None:
        self._room = 0

    def to_json(self) -> str:
        """The trace is what is stored, since torch's operators outlive any one release of the instruction set."""
        return trace_to_json(self.trace, self._options)

    @staticmethod
    def from_json(text: str) -> "CompiledStep":
        trace, options = trace_from_json(text)
        return CompiledStep(trace, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledStep.from_json, (self.to_json(),)

    def backward(self, with_cotangent: frozenset[int]) -> list[Phase]:
        """The phases from the last step back. Each set of cotangents has its own, made at first use."""
        phases = self._backwards.get(with_cotangent)
        if phases is None:
            with self._lock:
                if not self._room:
                    # The graph has grown with each of them. Lowering is repeatable, so `memory` still holds.
                    self._backwards, self.lowered = {}, LoweredStep(self.trace)
                    self.lowered.backward(range(len(self.dtypes)))
                    self._room = _MOST_CACHED_BACKWARDS
                self._room -= 1
                phases = self._backwards[with_cotangent] = self._phases(with_cotangent)
        return phases

    @bugs_as_defects()
    def _phases(self, with_cotangent: frozenset[int]) -> list[Phase]:
        step = self.lowered
        every_carry = frozenset(range(len(step.carries)))
        ys = with_cotangent - every_carry
        reach = cache(lambda carries: step.reach(carries | ys))

        def reached(carries: frozenset[int]) -> frozenset[int]:
            return every_carry & reach(carries).inputs

        sets = [with_cotangent & every_carry]
        while reached(sets[-1]) != sets[-1] and len(sets) <= _MOST_PEELED_STEPS:
            sets.append(reached(sets[-1]))
        steady = sets.pop()
        while not reached(steady) <= steady:
            steady |= reached(steady)
        # Zeros do no harm where they only join another cotangent.
        while sets and sets[-1] <= steady and reach(sets[-1]).active == reach(steady).active:
            sets.pop()
        stretches = [*((carries, 1) for carries in sets), (steady, None)]
        return [
            Phase(
                _backward_program(step, self.memory, step.backward(each | ys)),
                steps,
                each | ys,
                reached(each),
            )
            for each, steps in stretches
        ]
