"""Runs one program with torch operations that each take many steps."""

import json

import torch
from torch import Tensor

from ...._native.scan_devices import outline
from ...compiled import Program
from ...errors import Fault
from ...run.engine import Launch
from ..timeline import Timeline, budget, ports_of, with_memory
from .evaluate import Evaluator, Values
from .nodes import Node, schedule
from .recurrence import MOST_COUPLED, Follower, Recurrence

# Doubling gets one part in this many of the memory, and the values of a stretch get the rest.
_PARTS_OF_BUDGET = 8


class ParallelProgram:
    """It runs any program, but one whose carries are not linear goes step by step."""

    def __init__(self, program: str) -> None:
        self.outline = found = json.loads(outline(program))
        self.nodes = [Node.parse(**each) for each in found["nodes"]]
        self.main, self.replay = (Recurrence(self.nodes, **found[name]) for name in ("main", "replay"))
        self.totals: dict[int, int] = dict(found["totals"])
        self.results = [*found["stacks"], *self.totals]
        self.bytes_per_step = self._bytes_per_step()

    @property
    def obstacle(self) -> str | None:
        """Why its steps cannot be taken together."""
        if self.outline["may_stop"]:
            return "it may end early"
        if not self.main.is_linear:
            return "the step is not linear in its carry, or the carry is not all float32, float64 or complex"
        if not self.main.is_parallel:
            return f"{self.main.coupled} elements of the carry depend on one another, and the limit is {MOST_COUPLED}"
        return None

    def _bytes_per_step(self) -> int:
        """An upper bound. Inputs count, since one may have to be copied."""
        inside = range(self.outline["first_inside"], len(self.nodes))
        size = {index: self.nodes[index].size * self.nodes[index].dtype.itemsize for index in inside}
        size |= dict.fromkeys(self.totals, 0)
        kept = {index for index in self.outline["slices"] if index is not None}
        solving = 0
        for recurrence in (self.replay, self.main):
            kept |= {*recurrence.coefficients, *recurrence.carries, *recurrence.nexts}
            solving = max(solving, recurrence.state_bytes * (2 * recurrence.coupled + 8))
        held = most = 0
        for index, finished in schedule(self.nodes, [*kept, *self.results], range(inside.start)):
            # An operation may need its whole domain at once, and a copy of it.
            work = 2 * max(size.get(each, 0) for each in (index, *self.nodes[index].operands()))
            held += size[index] * (index not in kept)
            most = max(most, held + work)
            held -= sum(size[each] for each in finished)
        return sum(size.get(index, 0) for index in kept) + max(most, solving)

    def steps_at_once(self, device: torch.device) -> int:
        return max(
            budget(device) // _PARTS_OF_BUDGET * (_PARTS_OF_BUDGET - 1) // max(self.bytes_per_step, 1), 1
        )

    def run(self, program: Program, launch: Launch) -> None:
        found, timeline, ports = self.outline, Timeline.of(program, launch), ports_of(launch)
        device = launch.outputs[0].device
        evaluator = Evaluator(self.nodes, found["first_inside"], self.totals, device, launch.call_out)
        for index, constant in zip(found["constants"], ports.constants, strict=True):
            if index is not None:
                evaluator.fixed[index] = with_memory(constant)[None]
        state = [with_memory(each)[None] for each in ports.carries[: len(ports.finals)]]
        seeds = ports.carries[len(ports.finals) :]
        most_bytes, most_steps = budget(device) // _PARTS_OF_BUDGET, self.steps_at_once(device)
        main = Follower(self.main, evaluator, timeline.reverse, most_bytes)
        replay = Follower(self.replay, evaluator, not timeline.reverse, most_bytes)

        totals: Values = {}
        for start, count, span, segment, done in timeline.stretches(*launch.steps, most_steps):
            pairs = zip(found["slices"], ports.slices, strict=True)
            values: Values = {
                at: with_memory(timeline.take(each, start, span)) for at, each in pairs if at is not None
            }
            last = timeline.segment_of(start + span - 1)
            replay.follow(values, [each[len(each) - 1 - last][None] for each in seeds], span)
            if span > count:
                stepped = {
                    at: each for at, each in values.items() if isinstance(each, Tensor) and len(each) > 1
                }
                values |= {at: timeline.leading(each, count) for at, each in stepped.items()}
            # Copies, since a view would keep the whole stretch alive.
            state = [each.clone() for each in main.follow(values, state, count)]
            for index, snapshot in zip(self.main.carries, ports.snapshots, strict=False):
                states = evaluator.tensor(index, values[index], count)
                first = timeline.start_of(segment + 1) - start if done else 0
                at = torch.arange(min(first, count), count, timeline.every, device=device)
                snapshot[segment + (done > 0) :][: len(at)] = states[
                    count - 1 - at if timeline.reverse else at
                ]
                del states
            values = evaluator.evaluate(values, self.results, count)
            for index, stack in zip(found["stacks"], ports.stacks, strict=True):
                timeline.take([stack], start, count).copy_(evaluator.tensor(index, values[index]))
            for index, total in self.totals.items():
                part = evaluator.tensor(index, values[index])
                totals[total] = totals[total] + part if total in totals else part
            del values

        sums = evaluator.evaluate(totals, found["sums"], 1)
        if evaluator.faults:
            happened = torch.stack([flag.to(device) for _, flag in evaluator.faults]).tolist()
            if True in happened:
                raise Fault(evaluator.faults[happened.index(True)][0])
        results = state + [evaluator.tensor(at, sums[at]) for at in found["sums"]]
        for target, result in zip([*ports.finals, *ports.sums], results, strict=True):
            target.copy_(result[0])
