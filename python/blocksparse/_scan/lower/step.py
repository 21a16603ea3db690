"""A recorded step as one graph: its forward pass, and its backward for any set of cotangents."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..record.recording import Recording
from ..record.trace import Slot, slot_at
from .assemble import add_gradients
from .calls import Lowering
from .dtypes import convert, kind_of, narrowed
from .graph import Graph
from .storage import Geometry
from .value import Value


class Backward(NamedTuple):
    # By output, carries first: the input node of its cotangent.
    cotangents: dict[int, int]
    # By input (carries, slices, then captured tensors): the node of its gradient, if it gets one.
    gradients: dict[int, int]
    # Which of the recorded autograd nodes take part.
    active_nodes: frozenset[int]


def constant_layout(tensor: Tensor) -> list[int]:
    """The order of axes in which a captured tensor goes to the engine: the one that reads its memory in order."""
    return list(range(tensor.ndim)) if tensor.is_contiguous() else Geometry.of(tensor).memory_order()


def _summed_to(gradient: Value, like: Tensor) -> Value:
    """What autograd does to a gradient between two nodes."""
    extra = gradient.ndim - like.ndim
    axes = [*range(extra), *(extra + axis for axis, extent in enumerate(like.shape) if extent == 1)]
    summed = gradient.fold("sum", axes).reshape(like.shape)
    return convert(
        replace(summed, dtype=gradient.dtype if summed.size == gradient.size else None), like.dtype
    )


class LoweredStep:
    """The constants are the captured tensors, then the tensors made from Python data, then all Python floats."""

    def __init__(self, recording: Recording) -> None:
        trace, carries = recording.trace, len(recording.carry)
        floats = [leaf.dtype for leaf in recording.carry + recording.x if leaf.is_floating_point()]
        self.graph = graph = Graph("f64" if floats[:1] == [torch.float64] else "f32")
        self._recording = recording
        numbers = Value.of(graph, graph.add_input("f64", [len(trace.numbers)]))
        self._lowering = lowering = Lowering(trace, graph, lambda number: numbers.select(0, number.index))

        def add_input(slot: Slot, order: list[int]) -> int:
            tensor = trace.tensor(slot)
            node = graph.add_input(kind_of(graph, tensor.dtype), [tensor.shape[axis] for axis in order])
            lowering.bind(
                slot, Value.of(graph, node).permute([order.index(axis) for axis in range(tensor.ndim)])
            )
            return node

        given = [slot_at(index) for index in range(carries + len(recording.x))]
        nodes = [add_input(slot, list(range(trace.tensor(slot).ndim))) for slot in given]
        self.carries, self.slices = nodes[:carries], nodes[carries:]
        self._inputs = given + trace.captured
        self.constants = [add_input(slot, constant_layout(trace.tensor(slot))) for slot in trace.captured]
        self.constants += [add_input(slot, list(range(value.ndim))) for slot, value in trace.fresh]
        self.constants.append(numbers.node)

        lowering.lower(range(recording.forward_calls))
        values = [
            lowering.value(slot).to(kind_of(graph, trace.tensor(slot).dtype)) for slot in recording.outputs
        ]
        outputs = [value.as_node() for value in values]
        self.next_carries, self.ys = outputs[:carries], outputs[carries:]
        self.failures = list(graph.failures)
        self.forward_nodes = len(graph.nodes)

    def backward(self, with_cotangent: Collection[int]) -> Backward:
        """A missing cotangent is not taken as zeros: times an infinite derivative, those would make NaN."""
        recording, lowering, graph = self._recording, self._lowering, self.graph
        totals: dict[Slot, Value] = {}

        def add(destination: Slot, gradient: Value) -> None:
            like = recording.trace.tensor(destination)
            gradient = _summed_to(gradient, like)
            if destination in totals:
                gradient = narrowed(add_gradients(totals[destination], gradient), like.dtype)
            totals[destination] = gradient

        cotangents = {}
        for output, seed in enumerate(recording.seeds):
            if seed is not None and output in with_cotangent:
                like = recording.trace.tensor(seed)
                cotangents[output] = graph.add_input(kind_of(graph, like.dtype), like.shape)
                add(seed, replace(Value.of(graph, cotangents[output]), dtype=like.dtype))
        active = set()
        for position, node in enumerate(recording.node_calls):
            if totals.keys().isdisjoint(node.placeholders):
                continue
            active.add(position)
            for slot in node.placeholders:
                like = recording.trace.tensor(slot)
                lowering.bind(
                    slot, totals.pop(slot, Value.literal(graph, kind_of(graph, like.dtype), 0, like.shape))
                )
            lowering.lower(node.calls)
            for result, destination in node.gradients:
                add(destination, lowering.value(result))
        gradients = {
            index: totals[slot].as_node() for index, slot in enumerate(self._inputs) if slot in totals
        }
        return Backward(cotangents, gradients, frozenset(active))
