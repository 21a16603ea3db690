"""The programs of a recorded step, made on first use and cached by what was recorded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from ..._native.scan import Plan
from ..errors import Declined
from ..lower import ops  # noqa: F401 (importing it fills the table)
from ..lower.calls import CallDeclined
from ..lower.dtypes import STORED_AS
from ..lower.graph import Graph, Shape
from ..lower.step import Backward, LoweredStep
from ..lower.value import Value
from ..record.recorder import describe_line
from ..record.recording import Recording
from .cache import Cache
from .memory_plan import MemoryPlan, plan_memory

_MOST_CACHED_BACKWARDS = 16
# Each last step that has cotangents of its own costs a program. Past these, missing ones are taken as zeros.
_MOST_PEELED_STEPS = 8


class Port(NamedTuple):
    """One input or output of a program."""

    # What it is: see where the ports are made.
    source: Any
    shape: Shape
    dtype: torch.dtype


def _ports(graph: Graph, nodes: dict[Any, int]) -> list[Port]:
    return [
        Port(source, graph.nodes[node].shape, STORED_AS[graph.nodes[node].kind])
        for source, node in nodes.items()
    ]


@dataclass
class Program:
    plan: Plan
    carries: list[Port]
    replayed: list[Port]
    slices: list[Port]
    constants: list[Port]
    stacks: list[Port]
    sums: list[Port]


def _program(
    step: LoweredStep,
    *,
    carries: dict[int, tuple[int, int]],
    replayed: dict[int, tuple[int, int]],
    slices: dict[Any, int],
    stacks: dict[Any, int],
    sums: dict[Any, int],
) -> Program:
    """Of `slices` and of the step's constants, only those that the outputs need become ports."""
    graph, carried = step.graph, [*carries.values(), *replayed.values()]
    needed = graph.ancestors(
        [*(following for _, following in carried), *stacks.values(), *sums.values()], set(slices.values())
    )
    slices = {source: node for source, node in slices.items() if node in needed}
    constants = {index: node for index, node in enumerate(step.constants) if node in needed}
    text = graph.to_json(
        carries=[(*pair, position >= len(carries)) for position, pair in enumerate(carried)],
        slices=list(slices.values()),
        constants=list(constants.values()),
        stacks=list(stacks.values()),
        sums=list(sums.values()),
    )
    try:
        plan = Plan(text)
    except OverflowError as error:
        raise Declined(str(error)) from error
    inputs = [{index: node for index, (node, _) in group.items()} for group in (carries, replayed)]
    return Program(plan, *(_ports(graph, nodes) for nodes in (*inputs, slices, constants, stacks, sums)))


def _forward_program(step: LoweredStep, memory: MemoryPlan) -> Program:
    return _program(
        step,
        carries=dict(enumerate(zip(step.carries, step.next_carries, strict=True))),
        replayed={},
        slices=dict(enumerate(step.slices)),
        stacks=dict(enumerate(step.ys + memory.residuals)),
        sums=dict(enumerate(step.failures)),
    )


def _backward_program(step: LoweredStep, memory: MemoryPlan, backward: Backward) -> Program:
    graph, count, inputs = step.graph, len(step.carries), len(step.carries) + len(step.slices)
    carries = {}
    for index in sorted(
        each for each in backward.cotangents.keys() | backward.gradients.keys() if each < count
    ):
        kind, shape = graph.nodes[step.carries[index]][:2]
        cotangent = (
            backward.cotangents[index] if index in backward.cotangents else graph.add_input(kind, shape)
        )
        carries[index] = (
            cotangent,
            backward.gradients.get(index, Value.literal(graph, kind, 0, shape).as_node()),
        )

    replayed: dict[int, tuple[int, int]] = {}
    while memory.replay_steps is not None:
        needed = graph.ancestors(
            [*backward.gradients.values(), *(following for _, following in replayed.values())]
        )
        pairs = enumerate(zip(step.carries, step.next_carries, strict=True))
        if replayed == (replayed := {index: pair for index, pair in pairs if pair[0] in needed}):
            break

    slices: dict[Any, int] = {("xs", index): node for index, node in enumerate(step.slices)}
    slices |= {("cotangents", index): node for index, node in backward.cotangents.items() if index >= count}
    slices |= {("residuals", index): node for index, node in enumerate(memory.residuals)}
    slices |= {("ys", leaf): node for node, leaf in memory.in_ys.items()}
    slices |= {
        ("before_ys", (step.carries.index(node), leaf)): node for node, leaf in memory.before_ys.items()
    }
    return _program(
        step,
        carries=carries,
        replayed=replayed,
        slices=slices,
        stacks={index: node for index, node in backward.gradients.items() if count <= index < inputs},
        sums={index: node for index, node in backward.gradients.items() if index >= inputs},
    )


class Phase(NamedTuple):
    """A stretch of the backward pass in which the same cotangents exist."""

    program: Program
    # `None` for all that remain.
    steps: int | None
    # The carries that have a gradient after it.
    reached: frozenset[int]


class Programs:
    """It holds no tensor, and nothing of the user's code."""

    def __init__(self, recording: Recording, checkpoint: int | None) -> None:
        step = LoweredStep(recording)
        self.memory = MemoryPlan()
        if recording.seeds:
            self.memory = plan_memory(step, step.backward(range(len(recording.seeds))), checkpoint)
        self.forward = _forward_program(step, self.memory)
        # Whether it has been seen to give what torch gave.
        self.is_verified = False
        self._backwards: dict[frozenset[int], list[Phase]] = {}

    def backward(self, recording: Recording, with_cotangent: frozenset[int]) -> list[Phase]:
        """The phases from the last step back. Lowering is repeatable, so its nodes are those of `memory`."""
        phases = self._backwards.get(with_cotangent)
        if phases is None:
            if len(self._backwards) >= _MOST_CACHED_BACKWARDS:
                self._backwards = {}
            phases = self._backwards[with_cotangent] = self._phases(LoweredStep(recording), with_cotangent)
        return phases

    def _phases(self, step: LoweredStep, with_cotangent: frozenset[int]) -> list[Phase]:
        every_carry = frozenset(range(len(step.carries)))
        backward: Callable[[frozenset[int]], Backward] = cache(
            lambda carries: step.backward(carries | (with_cotangent - every_carry))
        )

        def reached(carries: frozenset[int]) -> frozenset[int]:
            return every_carry.intersection(backward(carries).gradients)

        sets = [with_cotangent & every_carry]
        while reached(sets[-1]) != sets[-1] and len(sets) <= _MOST_PEELED_STEPS:
            sets.append(reached(sets[-1]))
        steady = sets.pop()
        while not reached(steady) <= steady:
            steady |= reached(steady)
        # Zeros do no harm where they only join another cotangent.
        while (
            sets and sets[-1] <= steady and backward(sets[-1]).active_nodes == backward(steady).active_nodes
        ):
            sets.pop()
        stretches = [*((carries, 1) for carries in sets), (steady, None)]
        return [
            Phase(_backward_program(step, self.memory, backward(each)), steps, reached(each))
            for each, steps in stretches
        ]


_cache: Cache[Programs | tuple[str, int | None]] = Cache()


def programs_for(recording: Recording, checkpoint: int | None) -> Programs:
    """That a step cannot be lowered is cached too."""
    key = (recording.key(), checkpoint if recording.seeds else None)
    found = _cache.get(key)
    if found is None:
        try:
            found = Programs(recording, checkpoint)
        except Declined as refusal:
            found = str(refusal), refusal.position if isinstance(refusal, CallDeclined) else None
        _cache.put(key, found)
    if isinstance(found, Programs):
        return found
    cause, position = found
    if position is None:
        raise Declined(cause)
    side = "" if position < recording.forward_calls else "in the backward, "
    line = recording.trace.lines.get(position)
    raise Declined(f"{side}{cause}" + ("" if line is None else f" ({describe_line(line)})"))
