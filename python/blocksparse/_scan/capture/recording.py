"""One step that was run and watched, with its tensors."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private as private
from ..errors import Declined, ScanError, describe_line
from ..step import FlatStep, memory_orders, private_copies
from ..torch_private import Operator
from ..trees import Leaves
from .autograd_graph import edge_of, nodes_between, outside_backward
from .backward import Backward, record_backward
from .effects import StepRecorder, overwrite
from .functions import FunctionWatcher, StepSetting
from .operators import Rules, facts_of
from .state import Changes, Place
from .trace import Number, OperatorCall, Slot, Trace, slot_at


class InPlace(NamedTuple):
    """A tensor that the step changes in place. Like a `Place`, it can be read and set."""

    tensor: Tensor
    counts_changes: bool

    @property
    def identity(self) -> Hashable:
        return id(self.tensor)

    def get(self) -> Tensor:
        return self.tensor

    def set(self, value: Tensor) -> None:
        overwrite(self.tensor, value, self.counts_changes)


Home = Place | InPlace


def put(homes: Sequence[Home], value: Tensor) -> None:
    for home in homes:
        home.set(value)


class HiddenCarry(NamedTuple):
    """A tensor that one step leaves for the next outside the carry."""

    homes: list[Home]
    slot: Slot
    next: Slot
    # Its value before the step, and where the gradient of that goes.
    start: Tensor
    edge: Hashable


class _Calls(tuple[OperatorCall, ...]):
    """A part of a key. Operators are slow to hash, and quick to compare."""

    __slots__ = ()
    __hash__ = tuple.__len__


def _edge(tensor: Tensor) -> Hashable:
    return edge_of(tensor) if tensor.requires_grad else None


def _same_values(first: Tensor, second: Tensor) -> bool:
    alike = first.shape == second.shape and first.dtype == second.dtype
    return alike and bool(((first == second) | (first.isnan() & second.isnan())).all())


def check_tensor(tensor: Tensor, role: str, device: torch.device | None) -> None:
    if not private.is_plain(tensor):
        raise Declined(f"{role} is not a plain dense tensor ({type(tensor).__name__}, {tensor.layout})")
    if tensor.device != device and not (tensor.is_cpu and tensor.ndim == 0):
        raise Declined(f"{role} is on {tensor.device}")


class Recording:
    """Runs `step` once. Its inputs take the first slots: the carry, then `x`."""

    def __init__(
        self,
        step: FlatStep,
        inputs: tuple[Leaves, Leaves, Leaves],
        rules: Callable[[Operator], Rules],
        is_first: bool = False,
    ) -> None:
        self.given, x, args = inputs
        self.carry, self.x = private_copies(self.given), private_copies(x)
        self.recorder = recorder = StepRecorder(self.carry + self.x, rules, len(self.carry))
        self._given_edges = list(map(_edge, self.carry + self.x))
        self._first_node = private.next_node_number()
        originals = {} if is_first else dict(zip(map(id, self.carry), self.given, strict=True))
        for copy in self.carry if originals else ():
            vars(copy).update(vars(originals[id(copy)]))
        versions = private.versions(self.given)
        with StepSetting(), recorder, FunctionWatcher(recorder, originals):
            self.new_carry, self.y = step(self.carry, self.x, args)
        self._node_count = private.next_node_number() - self._first_node
        # The carry may also be one part of a tensor that the step writes to elsewhere.
        self._shares_start = private.versions(self.given) != versions
        if self._shares_start and not all(map(_same_values, self.given, self.carry)):
            raise ScanError(
                "the step modified its carry in place, by another name; write a = a + b for a += b"
            )
        if originals:
            self._pass_edits_back()
        self.hidden: list[HiddenCarry] = []
        self.changes = Changes([], [])
        self.backward = Backward()

    def _pass_edits_back(self) -> None:
        """In the loop, what the step did to its copies happens to the results of the step before."""
        written, detached = self.recorder.written_carries, self.recorder.detached_carries
        originals, self.given = self.given, list(self.given)
        for slot in written | detached:
            self.given[slot.index] = originals[slot.index].clone()
        for slot in written:
            originals[slot.index].data.copy_(self.carry[slot.index].data)
        for slot in detached:
            originals[slot.index].detach_()

    def close(self, changes: Changes) -> None:
        """Take in what the step changed among Python's objects."""
        recorder, self.changes = self.recorder, changes
        own = list(map(recorder.slot, self.new_carry + self.y))
        if changes.swaps or recorder.overwritten:
            self._find_hidden_carries(own)
        for tensor in self.new_carry + [swap.new for swap in changes.swaps]:
            if vars(tensor) and recorder.slot(tensor) not in recorder.captured:
                self._refuse(
                    f"the step sets `{next(iter(vars(tensor)))}` on a tensor that it leaves for the next"
                )
        count = len(self.carry)
        self.outputs = (*own[:count], *(each.next for each in self.hidden), *own[count:])
        for slot in recorder.written_carries | recorder.detached_carries:
            if self._is_shared(slot):
                self._refuse(
                    "the step changes its carry in place, and keeps or returns that tensor elsewhere too"
                )
        # Taken now, since a later step may change a tensor in place, and with it its history.
        self._output_edges = list(map(_edge, self.results()))
        self.forward_calls, self.forward_captures = len(recorder.calls), len(recorder.captured)
        self.forward_numbers, self.forward_fresh = len(recorder.numbers), len(recorder.fresh)

    def _refuse(self, cause: str) -> None:
        self.recorder.obstacle = self.recorder.obstacle or cause

    def _is_shared(self, carry: Slot) -> bool:
        """Whether the next step's change to this carry would reach anything else."""
        recorder, following = self.recorder, self.new_carry[carry.index]
        others = [slot for at, slot in enumerate(self.outputs) if at != carry.index]
        others += [slot for slot in recorder.outsiders if slot is not carry]
        if carry in recorder.written_carries:
            return any(private.share_memory(following, recorder.tensor(slot)) for slot in others)
        return self.outputs[carry.index] in others

    def _find_hidden_carries(self, own: list[Slot]) -> None:
        recorder = self.recorder
        found: dict[Slot, HiddenCarry] = {}
        for place, old, new in self.changes.swaps:
            slot, following = recorder.slot(old), recorder.slot(new)
            before = recorder.overwritten.get(slot)
            start, edge = (old, _edge(old)) if before is None else (before.value, before.edge)
            carry = found.setdefault(slot, HiddenCarry([], slot, following, start, edge))
            carry.homes.append(place)
            if carry.next is not following or (old.shape, old.dtype) != (new.shape, new.dtype):
                self._refuse(f"the step gives `{place.name}` a tensor of another shape, dtype or origin")
        results = [*own, *(carry.next for carry in found.values())]
        memories = [
            private.storage_id(each) for each in map(recorder.tensor, results) if private.is_plain(each)
        ]
        outsiders = list(map(recorder.tensor, recorder.outsiders))
        for slot, before in recorder.overwritten.items():
            # The next step will write to what takes its place, too.
            successor = recorder.tensor(found[slot].next) if slot in found else None
            if (
                sum(private.share_memory(before.tensor, each) for each in outsiders) > 1
                or private.storage_id(before.tensor) in memories
                or (successor is not None and memories.count(private.storage_id(successor)) > 1)
            ):
                self._refuse(
                    "the step changes a tensor in place that it also returns, or reads by another view"
                )
            if slot in found and found[slot].next in recorder.captured:
                self._refuse("the step changes a tensor in place, and puts an older one where that was")
            if slot not in found:
                home = InPlace(before.tensor, before.was_counted())
                found[slot] = HiddenCarry([home], slot, slot, before.value, before.edge)
        self.hidden = list(found.values())

    @property
    def has_whole_start(self) -> bool:
        """Whether the values from before the step still have their history, and later steps leave them alone."""
        return not self._shares_start and all(
            each.start.requires_grad or each.edge is None for each in self.hidden
        )

    def check(self) -> None:
        if self.recorder.obstacle is not None:
            raise Declined(self.recorder.obstacle)
        for slot in self.recorder.captured:
            check_tensor(self.recorder.tensor(slot), "a captured tensor", self.recorder.device)

    def captured_slots(self) -> list[Slot]:
        hidden = [each.slot for each in self.hidden]
        return [slot for slot in self.recorder.captured if slot not in hidden]

    def captured(self) -> Leaves:
        return list(map(self.recorder.tensor, self.captured_slots()))

    def starts(self) -> Leaves:
        """Every carry before the step."""
        return self.given + [each.start for each in self.hidden]

    def results(self) -> Leaves:
        return list(map(self.recorder.tensor, self.outputs))

    def carries_need_grad(self) -> list[bool]:
        edges = self._given_edges[: len(self.carry)] + [each.edge for each in self.hidden]
        return [edge is not None for edge in edges]

    def results_need_grad(self) -> list[bool]:
        return [edge is not None for edge in self._output_edges]

    def has_homes_of(self, other: "Recording") -> bool:
        ours, theirs = ([[home.identity for home in c.homes] for c in each.hidden] for each in (self, other))
        return ours == theirs

    def _roles(self) -> Hashable:
        return self.outputs, tuple(self.recorder.captured), tuple(each.slot for each in self.hidden)

    def difference(self, other: "Recording") -> str | None:
        """How the forward pass of `other` differs from this one's, when both or neither have a backward."""
        ours, theirs = self.recorder, other.recorder
        if ours.calls != theirs.calls or self._roles() != other._roles():
            pairs = enumerate(zip(ours.calls, theirs.calls, strict=False))
            at = next((at for at, (mine, its) in pairs if mine != its), None)
            if at is not None and ours.calls[at]._replace(detail=None) == theirs.calls[at]._replace(
                detail=None
            ):
                return f"read different values into Python{self._line_of(at)}"
            return "run different operations"
        if repr(ours.numbers) != repr(theirs.numbers):
            return f"read or use different Python numbers as values{self._line_of(self._read_that_differs(other))}"
        if any(mine is not its for mine, its in zip(self.captured(), other.captured(), strict=True)):
            return "capture different tensors"
        if not self.has_homes_of(other):
            return "change different tensors"
        if list(map(private.generator_id, ours.generators)) != list(
            map(private.generator_id, theirs.generators)
        ):
            return "draw random numbers from different generators"
        if ours.draws and (
            self._draw_orders() != other._draw_orders() or not other._keeps_memory_orders(self)
        ):
            return "draw random numbers for tensors that are laid out differently"
        if ours.follows_layouts and not other._keeps_memory_orders(self):
            return "reshape and write to tensors that are laid out differently"
        fresh = zip(ours.fresh_values, theirs.fresh_values, strict=False)
        if len(ours.fresh) != len(theirs.fresh) or not all(_same_values(*pair) for pair in fresh):
            return "make constants of different values"
        if (
            self.carries_need_grad() == other.carries_need_grad()
            and self._backward_codes() != other._backward_codes()
        ):
            return "use different autograd Functions"
        return None

    def _line_of(self, position: int | None) -> str:
        line = None if position is None else self.recorder.lines.get(position)
        return "" if line is None else f" ({describe_line(line)})"

    def _read_that_differs(self, other: "Recording") -> int | None:
        ours, theirs = self.recorder.numbers, other.recorder.numbers
        reads = [
            (at, call.detail)
            for at, call in enumerate(self.recorder.calls)
            if isinstance(call.detail, Number)
        ]
        return next((at for at, number in reads if ours[number.index] != theirs[number.index]), None)

    def _draw_orders(self) -> list[list[int]]:
        drawn = [
            slot for call in self.recorder.calls if facts_of(call.operator).is_random for slot in call.results
        ]
        return memory_orders([self.recorder.tensor(slot) for slot in drawn if slot])

    def _keeps_memory_orders(self, earlier: "Recording") -> bool:
        """Whether the next step gets carries that are laid out as one of these two got them."""
        following = memory_orders(self.results()[: len(self.starts())])
        return following in (memory_orders(self.starts()), memory_orders(earlier.starts()))

    def _backward_codes(self) -> set[object]:
        """The same for a Function class that the step defines anew each time."""
        return {
            getattr(getattr(each, "backward", None), "__code__", each) for each in self.custom_functions()
        }

    def _input_edges(self) -> dict[Hashable, Slot]:
        edges = {_edge(self.recorder.tensor(slot)): slot for slot in self.captured_slots()}
        edges |= {each.edge: each.slot for each in self.hidden}
        edges |= {edge: slot_at(index) for index, edge in enumerate(self._given_edges)}
        edges.pop(None, None)
        return edges

    @cached_property
    def _nodes(self) -> list[Any]:
        return nodes_between(filter(None, self._output_edges), self._input_edges())

    def custom_functions(self) -> list[type]:
        if not torch.is_grad_enabled():
            return []
        return [each for each in map(private.custom_function, self._nodes) if each is not None]

    def record_backward(self) -> None:
        arguments = self._nodes, self._input_edges(), self._output_edges, self._first_node
        with StepSetting():
            self.backward = outside_backward(lambda: record_backward(self.recorder, *arguments))
        self.check()

    def key(self) -> Hashable:
        """Equal for two recordings exactly when they have the same trace, up to `has_own_derivatives`.

        Whatever ambient state decides what an operator does, such as autocast, has by now chosen the operators and
        the dtypes of their results.
        """
        recorder = self.recorder
        inputs = self.carry + self.x + list(map(recorder.tensor, recorder.captured)) + recorder.fresh_values
        return (
            _Calls(recorder.calls),
            (len(self.carry), len(self.x), self.forward_calls, recorder.device),
            tuple(
                [(leaf.shape, leaf.stride(), leaf.dtype, leaf.is_conj(), leaf.is_neg()) for leaf in inputs]
            ),
            tuple(recorder.fresh),
            self._roles(),
            self.backward,
        )

    def graph_key(self) -> Hashable:
        """What decides the autograd graph, besides the operators. A custom Function shows as one more node."""
        return self._node_count, self.recorder.runs_autograd, *self.recorder.graph_edits

    def has_own_derivatives(self) -> bool:
        return self.recorder.runs_autograd or bool(self.custom_functions())

    def trace(self) -> Trace:
        recorder, count = self.recorder, len(self.carry)
        for position, call in enumerate(recorder.calls):
            for slot in filter(None, call.results):
                try:
                    check_tensor(recorder.tensor(slot), f"the result of {call.operator}", recorder.device)
                except Declined as refusal:
                    raise Declined(str(refusal), position) from None
        return Trace(
            calls=tuple(recorder.calls),
            forward_calls=self.forward_calls,
            types=recorder.types(),
            carries=(*map(slot_at, range(count)), *(each.slot for each in self.hidden)),
            xs=tuple(map(slot_at, range(count, count + len(self.x)))),
            captured=tuple(self.captured_slots()),
            fresh=tuple(recorder.fresh),
            number_count=len(recorder.numbers),
            outputs=self.outputs,
            seeds=self.backward.seeds,
            node_calls=self.backward.node_calls,
            device=recorder.device,
            has_own_derivatives=self.has_own_derivatives(),
        )
