"""One step, recorded forward and, for training, backward."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private as private
from ..errors import Declined
from ..plain import private_copies
from ..step import FlatStep, Leaves
from ..torch_private import Operator
from .autograd_graph import (
    call_node,
    edge_of,
    edges_from,
    may_take_none,
    nodes_between,
    outside_backward,
    zero_gradient,
)
from .call_log import CallLog
from .guards import guarded
from .recorder import Recorder, Rules
from .trace import Slot


class Watch(Flag):
    OPERATORS = auto()
    FUNCTIONS = auto()
    BOTH = OPERATORS | FUNCTIONS


class NodeCall(NamedTuple):
    """The backward of one autograd node. A gradient goes to a slot: an input, or a later node's placeholder."""

    placeholders: tuple[Slot, ...]
    # Its part of the trace.
    calls: range
    # Each result, and where it goes.
    gradients: tuple[tuple[Slot, Slot], ...]


def _same_values(first: Tensor, second: Tensor) -> bool:
    alike = first.shape == second.shape and first.dtype == second.dtype
    return alike and bool(((first == second) | (first.isnan() & second.isnan())).all())


class Recording:
    """Runs `step` once. Its inputs take the first slots: the carry, then `x`."""

    def __init__(
        self,
        step: FlatStep,
        carry: Leaves,
        x: Leaves,
        rules: Callable[[Operator], Rules],
        random_state: Callable[..., list[Any]],
        is_probing: bool = True,
        watch: Watch = Watch.OPERATORS,
    ) -> None:
        self.carry, self.x = private_copies(carry), private_copies(x)
        self._recorder = recorder = Recorder(self.carry + self.x, rules)
        recorder.is_probing, self._random_state = is_probing, random_state
        self.trace = recorder.trace
        self._first_node = private.next_node_number()
        self.log = CallLog(self.carry + self.x, self.trace) if Watch.FUNCTIONS in watch else None
        with guarded(recorder, random_state, Watch.OPERATORS in watch), self.log or nullcontext():
            self.new_carry, self.y = step(self.carry, self.x)
        if self.log is not None:
            self.log.close(self.new_carry + self.y)
        self.outputs = tuple(map(recorder.slot, self.new_carry + self.y)) if Watch.OPERATORS in watch else ()
        self.forward_calls = len(self.trace.calls)
        self.forward_captures = len(self.trace.captured)
        # For each output, where its gradient goes.
        self.seeds: tuple[Slot | None, ...] = ()
        self.node_calls: tuple[NodeCall, ...] = ()
        self._nodes: list[Any] | None = None

    def adopt(self, captured: Leaves, numbers: list[float], fresh: list[tuple[Slot, Tensor]]) -> None:
        """For a step whose operators were not watched: take the constants that its programs need."""
        self.trace.captured, self.trace.numbers, self.trace.fresh = (
            list(map(self._recorder.add, captured)),
            numbers,
            fresh,
        )

    def check(self) -> None:
        if self._recorder.obstacle is not None:
            raise Declined(self._recorder.obstacle)
        for tensor in self.captured():
            check_tensor(tensor, "a captured tensor")

    def captured(self) -> Leaves:
        return [self.trace.tensor(slot) for slot in self.trace.captured]

    def carry_needs_grad(self) -> list[bool]:
        return [leaf.requires_grad for leaf in self.carry]

    def difference(self, other: "Recording") -> str | None:
        """How the forward pass of `other` differs from this one's, before either has a backward."""
        ours, theirs = self.trace, other.trace
        if ours.calls != theirs.calls or self.outputs != other.outputs or ours.captured != theirs.captured:
            return "run different operations"
        if repr(ours.numbers) != repr(theirs.numbers):
            return "use different Python numbers"
        if any(mine is not its for mine, its in zip(self.captured(), other.captured(), strict=True)):
            return "capture different tensors"
        fresh = zip(ours.fresh, theirs.fresh, strict=False)
        if len(ours.fresh) != len(theirs.fresh) or not all(_same_values(a, b) for (_, a), (_, b) in fresh):
            return "make different constants"
        return None

    def _input_edges(self) -> dict[Hashable, Slot]:
        inputs = self.carry + self.x + self.captured()
        return {edge_of(tensor): self._recorder.slot(tensor) for tensor in inputs if tensor.requires_grad}

    def nodes(self) -> list[Any]:
        if self._nodes is None:
            outputs = [edge_of(leaf) for leaf in self.new_carry + self.y if leaf.requires_grad]
            self._nodes = nodes_between(outputs, self._input_edges())
        return self._nodes

    def custom_functions(self) -> list[type]:
        # A Function's forward runs with gradients off.
        if all(call.grad_enabled for call in self.trace.calls[: self.forward_calls]):
            return []
        return [function for function in map(private.custom_function, self.nodes()) if function is not None]

    def record_backward(self) -> None:
        outside_backward(self._record_backward)

    def _record_backward(self) -> None:
        """Call each of the step's autograd nodes on placeholders, so that the lowering can wire them up at will."""
        recorder, trace = self._recorder, self.trace
        recorder.is_probing = True
        recorder.protect_all()
        if any(map(may_take_none, self.nodes())):
            raise Declined("an autograd Function with several outputs uses set_materialize_grads")
        inputs = self._input_edges()
        destinations = dict(inputs)
        outputs = [edge_of(leaf) if leaf.requires_grad else None for leaf in self.new_carry + self.y]
        edges = [edges_from(node) for node in self.nodes()]
        for edge in [*filter(None, outputs), *(edge for own in edges for edge in own)]:
            if edge in destinations:
                continue
            if not isinstance(edge, tuple) or private.node_number(edge[0]) < self._first_node:
                raise Declined("a gradient flows to a tensor that no operation of the step reads")
            placeholder = zero_gradient(private.node_inputs(edge[0])[edge[1]])
            assert placeholder is not None
            destinations[edge] = recorder.add(placeholder)
        self.seeds = tuple(None if edge is None else destinations[edge] for edge in outputs)

        node_calls = []
        with torch.no_grad(), guarded(recorder, partial(self._random_state, with_spare=True)):
            for node, own in zip(self.nodes(), edges, strict=True):
                ends = [(node, index) for index in range(len(private.node_inputs(node)))]
                slots = [None if edge in inputs else destinations.get(edge) for edge in ends]
                start = len(trace.calls)
                recorder.pending_index = recorder.index_of_node.get(private.node_number(node))
                returned = self._call(node, [None if slot is None else trace.tensor(slot) for slot in slots])
                pairs = zip(returned, own, strict=True)
                gradients = tuple(
                    (recorder.slot(each), destinations[edge]) for each, edge in pairs if each is not None
                )
                node_calls.append(
                    NodeCall(tuple(filter(None, slots)), range(start, len(trace.calls)), gradients)
                )
        self.node_calls = tuple(node_calls)
        self.check()
        self._check_captures_are_outsiders()

    @staticmethod
    def _call(node: Any, placeholders: list[Tensor | None]) -> list[Tensor | None]:
        try:
            return call_node(node, placeholders)
        except Declined:
            raise
        except Exception as error:
            raise Declined(f"{node.name()} fails: {error}") from error

    def _check_captures_are_outsiders(self) -> None:
        """An unrecorded alias of one of the step's own tensors would be taken for a constant."""
        trace = self.trace
        if len(trace.captured) > self.forward_captures:
            outside = {private.storage_id(tensor) for tensor in self.captured()[: self.forward_captures]}
            made = [slot for call in trace.calls[: self.forward_calls] for slot in call.results if slot]
            own = {
                private.storage_id(tensor) for tensor in self.carry + self.x + list(map(trace.tensor, made))
            }
            if any(private.storage_id(tensor) in own - outside for tensor in self.captured()):
                raise Declined("the backward uses a tensor of the step by a route that cannot be recorded")

    def key(self) -> Hashable:
        """Equal for two recordings exactly when one program serves both."""
        inputs = self.carry + self.x + self.captured() + [value for _, value in self.trace.fresh]
        return (
            tuple(self.trace.calls),
            (len(self.carry), len(self.x), self.forward_calls),
            tuple((leaf.shape, leaf.stride(), leaf.dtype) for leaf in inputs),
            tuple(self.trace.captured),
            tuple(slot for slot, _ in self.trace.fresh),
            self.outputs,
            self.seeds,
            self.node_calls,
        )


def check_tensor(tensor: Tensor, role: str) -> None:
    if not private.is_plain(tensor):
        raise Declined(f"{role} is not a plain dense tensor ({type(tensor).__name__}, {tensor.layout})")
    if not tensor.is_cpu:
        raise Declined(f"{role} is on {tensor.device}")
