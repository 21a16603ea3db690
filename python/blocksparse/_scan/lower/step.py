"""A trace as one graph: its forward pass, and its backward for any set of cotangents.

From here on a complex tensor counts as two, its real and its imaginary plane, in every list of inputs and outputs.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from ..capture.operators import facts_of
from ..capture.trace import NodeCall, OperatorCall, Slot, TensorType, Trace
from ..errors import Declined, Defect
from .assemble import add_gradients
from .call_outs import CallOut, describe_call_out, has_fixed_shapes, is_faster_in_torch, lower_call_out
from .calls import Lowering, Results, draws, zeros
from .contents import Complex, from_planes, plane_count, planes_of
from .draws import Draw, plan_draw
from .dtypes import convert, kind_of, narrowed
from .graph import Graph
from .guards import guard
from .of_weights import describe_backward
from .value import Value

# A tensor, and which of its planes.
Plane = tuple[Slot, int]


class Gradients(NamedTuple):
    # By output, carries first: the input node of its cotangent.
    cotangents: dict[int, int]
    # By input (carries, slices, then captured tensors): the node of its gradient, if it gets one.
    nodes: dict[int, int]
    # By node: the position of the call that it checks.
    failures: dict[int, int]

    @property
    def results(self) -> list[int]:
        return [*self.nodes.values(), *self.failures]


class Reach(NamedTuple):
    """Where some cotangents flow to."""

    # The recorded autograd nodes that take part, in their order.
    active: list[NodeCall]
    # The inputs that get a gradient.
    inputs: frozenset[int]


def _summed_to(gradient: Value, like: TensorType) -> Value:
    """What autograd does to a gradient between two nodes."""
    if gradient.shape == like.shape:
        return convert(gradient, like.dtype.to_real())
    extra = gradient.ndim - like.ndim
    axes = [*range(extra), *(extra + axis for axis, extent in enumerate(like.shape) if extent == 1)]
    summed = gradient.fold("sum", axes).reshape(like.shape)
    dtype = gradient.dtype if summed.size == gradient.size else None
    return convert(summed.labelled(dtype), like.dtype.to_real())


class LoweredStep(Lowering):
    """The constants are the captured tensors, then the tensors made from Python data, then all Python floats."""

    def __init__(self, trace: Trace) -> None:
        floats = [trace.type(slot).dtype.to_real() for slot in trace.carries + trace.xs]
        is_double = [dtype for dtype in floats if dtype.is_floating_point][:1] == [torch.float64]
        graph = Graph("f64" if is_double else "f32")
        numbers = Value.of(graph, graph.add_input("f64", [trace.number_count]))
        super().__init__(trace.calls, trace.types, graph, numbers)
        self.trace = trace
        self.carries, self.xs = self._add_inputs(trace.carries), self._add_inputs(trace.xs)
        self.constants = self._add_inputs(trace.captured, in_memory_order=True)
        self.constants += [*self._add_inputs(trace.fresh), numbers.node]
        self.call_outs: dict[int, CallOut] = {}
        # Those that stand for a whole backward. They are numbered after the calls.
        self.backward_call_outs: dict[int, CallOut] = {}
        # By node: the position of the call that it checks.
        self.failures: dict[int, int] = {}
        # By the position of a call: the nodes that it added.
        self._nodes_of: dict[int, range] = {}
        # By the outputs that have a cotangent.
        self._backwards: dict[frozenset[int], Gradients] = {}

        plans = {at: plan_draw(trace, call) for at, call in enumerate(trace.calls) if draws(call)}
        # Draws keep their order, so one that must be left to torch takes all the others with it.
        self._draw_plans = plans if all(plans.values()) else {}
        self.draws: list[Draw] = []
        self.noise: list[int] = []
        # The nodes of the draws that are left to torch. Each waits for the last, and the first for `turn`, a carry.
        self.drawn: list[int] = []
        self.turn = graph.add_input("f64", [1])

        self.lower(range(trace.forward_calls))
        outputs = [
            plane.to(kind_of(graph, trace.type(slot).dtype.to_real())).as_node()
            for slot in trace.outputs
            for plane in planes_of(self.contents.read(slot))
        ]
        self.next_carries, self.ys = outputs[: len(self.carries)], outputs[len(self.carries) :]
        self.next_turn = None
        if self.drawn:
            self.next_turn = Value.of(graph, self.drawn[-1]).narrow(0, 0, 1).to("f64").as_node()
        self._keep_what_may_fault([*outputs, *self.failures, *self.drawn])
        self.forward_failures = dict(self.failures)
        self.forward_nodes = len(graph.nodes)

    def _keep_what_may_fault(self, roots: list[int]) -> None:
        """The step may make a call only to see whether it raises. A check that never fails keeps it in the program."""
        graph, needed = self.graph, self.graph.ancestors(roots)
        for position, made in self._nodes_of.items():
            for node in made:
                if node not in needed and graph.nodes[node].may_fault():
                    value = Value.of(graph, node)
                    self.failures[(value.eq(0) * value.ne(0)).to(graph.truth_kind).as_node()] = position

    def planes(self, slots: Sequence[Slot]) -> list[Plane]:
        return [(slot, at) for slot in slots for at in range(plane_count(self.trace.type(slot).dtype))]

    def owners(self, slots: Sequence[Slot]) -> list[int]:
        """For each of their planes, the position of its tensor."""
        return [at for at, slot in enumerate(slots) for _ in self.planes([slot])]

    def _new_input(self, like: TensorType, order: Sequence[int], nodes: list[int]) -> Value | Complex:
        planes = []
        for _ in range(plane_count(like.dtype)):
            kind = kind_of(self.graph, like.dtype.to_real())
            nodes.append(self.graph.add_input(kind, [like.shape[axis] for axis in order]))
            planes.append(
                Value.of(self.graph, nodes[-1]).permute([order.index(at) for at in range(like.ndim)])
            )
        return from_planes(planes)

    def _add_inputs(self, slots: Sequence[Slot], in_memory_order: bool = False) -> list[int]:
        nodes: list[int] = []
        for slot in slots:
            like = self.trace.type(slot)
            order = like.memory_order() if in_memory_order else range(like.ndim)
            self.contents.bind(slot, self._new_input(like, order, nodes))
        return nodes

    def lower_call(self, position: int, call: OperatorCall) -> None:
        known, first = len(self.graph.failures), len(self.graph.nodes)
        if facts_of(call.operator).is_read:
            guard(call, self.resolve)
        else:
            super().lower_call(position, call)
        for node in self.graph.failures[known:]:
            self.failures.setdefault(node, position)
        self._nodes_of[position] = range(first, len(self.graph.nodes))

    def results_of(self, position: int, call: OperatorCall) -> Results:
        if not has_fixed_shapes(self.trace, call):
            raise Declined("the shape of its result depends on values")
        if (plan := self._draw_plans.get(position)) is not None:
            (draw, finish), (result,) = plan, call.results
            assert result is not None
            self.draws.append(draw)
            value = self._new_input(draw.type, range(draw.type.ndim), self.noise)
            if finish is not None:
                args, kwargs = call.decoded(self.resolve)
                value = finish(self.context(call), value, *args, **kwargs)
            return {result: self.fitted(result, value, True)}
        if not draws(call) and not is_faster_in_torch(self.trace, call):
            known = len(self.graph.failures)
            try:
                return super().results_of(position, call)
            except Defect:
                raise
            except Declined:
                del self.graph.failures[known:]
        described = self.call_outs[position] = describe_call_out(self.trace, self.graph, call)
        after = [Value.of(self.graph, (self.drawn or [self.turn])[-1])] if draws(call) else []
        packed, values = lower_call_out(self.trace, self.contents, self.graph, position, described, after)
        if draws(call):
            self.drawn.append(packed.node)
        pairs = zip(described.results, values, strict=True)
        return {slot: self.fitted(slot, value, True) for slot, value in pairs}

    def _seeded(self, outputs: Collection[int]) -> dict[int, Plane]:
        return {at: seed for at, seed in enumerate(self.seeds()) if seed is not None and at in outputs}

    def _inputs(self) -> list[Plane]:
        return self.planes(self.trace.carries + self.trace.xs + self.trace.captured)

    def reach(self, with_cotangent: Collection[int]) -> Reach:
        """It follows from the trace alone, and costs a small part of what lowering the backward does."""
        reached, active = set(self._seeded(with_cotangent).values()), []
        for node in self.trace.node_calls:
            if not reached.isdisjoint(self.planes(node.placeholders)):
                active.append(node)
                for result, destination in node.gradients:
                    reached.update(self.planes([destination])[: plane_count(self.trace.type(result).dtype)])
        return Reach(active, frozenset(at for at, plane in enumerate(self._inputs()) if plane in reached))

    def backward(self, with_cotangent: Collection[int]) -> Gradients:
        """A missing cotangent is not taken as zeros: times an infinite derivative, those would make NaN."""
        key = frozenset(self._seeded(with_cotangent))
        if key not in self._backwards:
            self._backwards[key] = self._lower_backward(key)
        return self._backwards[key]

    def varying_nodes(self) -> set[int]:
        return self.graph.descendants([*self.carries, *self.xs, *self.noise, self.turn])

    def _as_one_call_out(self, node: NodeCall) -> Results | None:
        trace, varying = self.trace, self.varying_nodes()

        def varies(slot: Slot) -> bool:
            return any(plane.node in varying for plane in planes_of(self.contents.read(slot)))

        if (described := describe_backward(trace, self.graph, node, varies)) is None:
            return None
        number = len(trace.calls) + node.calls.start
        self.backward_call_outs[number] = described
        _, values = lower_call_out(trace, self.contents, self.graph, number, described, [])
        return dict(zip(described.results, values, strict=True))

    def _lower_node(self, node: NodeCall) -> Results:
        """The gradients of an autograd node whose placeholders are bound."""
        checks = len(self.graph.failures)
        self.lower(node.calls)
        is_costly = any(
            at in self.call_outs or not self.graph.costly.isdisjoint(self._nodes_of[at]) for at in node.calls
        )
        whole = self._as_one_call_out(node) if is_costly and len(self.graph.failures) == checks else None
        return whole or {result: self.contents.read(result) for result, _ in node.gradients}

    def _lower_backward(self, with_cotangent: frozenset[int]) -> Gradients:
        trace, graph = self.trace, self.graph
        totals: dict[Plane, Value] = {}

        def add(destination: Plane, gradient: Value) -> None:
            like = trace.type(destination[0])
            gradient = _summed_to(gradient, like)
            if destination in totals:
                gradient = narrowed(add_gradients(totals[destination], gradient), like.dtype.to_real())
            totals[destination] = gradient

        cotangents = {}
        for output, seed in self._seeded(with_cotangent).items():
            like = trace.type(seed[0])
            cotangents[output] = graph.add_input(kind_of(graph, like.dtype.to_real()), like.shape)
            add(seed, Value.of(graph, cotangents[output]).labelled(like.dtype.to_real()))
        known = len(graph.failures)
        for node in self.reach(with_cotangent).active:
            for slot in node.placeholders:
                planes = [
                    totals.pop(plane) if plane in totals else planes_of(zeros(graph, trace.type(slot)))[0]
                    for plane in self.planes([slot])
                ]
                self.contents.bind(slot, from_planes(planes))
            results = self._lower_node(node)
            for result, destination in node.gradients:
                for plane, gradient in zip(
                    self.planes([destination]), planes_of(results[result]), strict=False
                ):
                    add(plane, gradient)
        nodes = {at: totals[plane].as_node() for at, plane in enumerate(self._inputs()) if plane in totals}
        failures = {at: self.failures[at] for at in graph.failures[known:] if at not in self.forward_failures}
        return Gradients(cotangents, nodes, failures)

    def seeds(self) -> list[Plane | None]:
        """For each output, where its gradient goes."""
        pairs = zip(self.trace.outputs, self.trace.seeds or [None] * len(self.trace.outputs), strict=True)
        return [
            None if seed is None else (seed, at) for output, seed in pairs for _, at in self.planes([output])
        ]
