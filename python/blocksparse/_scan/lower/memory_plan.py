"""What the forward pass keeps for the backward. Everything else is computed again there."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .graph import Graph, Node, Op
from .step import Gradients, LoweredStep

# A stored element costs about as much as this many points of a fused loop, or of a matrix product.
_WORTH_OF_FOLD = 12
_WORTH_OF_PRODUCT = 96
# A state with more elements than this is cheaper to replay in the cache than to write to memory and read back.
_LARGE_STATE = 2048
# The steps of such a replay: their states must fit the L2 cache.
_REPLAY_STEPS = 8


class MemoryPlan(NamedTuple):
    # If set, only every so many carries are kept, and the backward replays the steps between.
    replay_steps: int | None = None
    # Nodes that the forward pass stacks for the backward alone.
    residuals: Sequence[int] = ()
    # Nodes whose values are in `ys`, with their leaf.
    in_ys: Mapping[int, int] = {}
    # By their position, the carries whose values are `init` and then a leaf of `ys`, with that leaf.
    earlier_ys: Mapping[int, int] = {}


def _multiplies_by_weights(node: Node, varying: set[int]) -> bool:
    return any(
        write.op.name == "dot"
        and any(read not in varying and 0 in access.strides for read, access in write.reads)
        for write in node.writes
    )


def _is_call_out(node: Node) -> bool:
    return any(write.op.name == "call_out" for write in node.writes)


def _is_extremum(graph: Graph, index: int) -> bool:
    """Its backward finds it among its operand's elements by equality, so both must come from one computation."""
    op = graph.nodes[index].only_op()
    if op is not None and op.name == "map" and op.function in ("copy", "round_half", "round_bfloat"):
        return _is_extremum(graph, graph.nodes[index].operands()[0])
    return op is not None and op.name == "fold" and op.function in ("max", "min")


def _is_small_excerpt(graph: Graph, node: Node, varying: set[int]) -> bool:
    """Of a value that changes, such as a buffer in the carry, all of which would have to be kept in its place."""
    source = node.operands()[0] if node.only_op() == Op.gather() else None
    return source in varying and graph.nodes[source].size >= _WORTH_OF_FOLD * node.size


def _costly_nodes(graph: Graph, live: set[int], varying: set[int]) -> set[int]:
    """Those that take far more work than their size, and whatever they become while nothing else reads them."""
    readers = Counter(operand for index in live for operand in set(graph.nodes[index].operands()))
    costly: set[int] = set()
    for index in sorted(live & varying):
        node = graph.nodes[index]
        work = sum(math.prod(write.domain) for write in node.writes if write.op.name in ("dot", "fold"))
        worth = _WORTH_OF_PRODUCT if _multiplies_by_weights(node, varying) else _WORTH_OF_FOLD
        inherits = getattr(node.only_op(), "name", None) == "map" and any(
            each in costly and readers[each] == 1 and graph.nodes[each].size == node.size
            for each in node.operands()
        )
        if (
            index in graph.costly
            or _is_call_out(node)
            or _is_small_excerpt(graph, node, varying)
            or ((inherits or work >= worth * node.size > 0) and not _is_extremum(graph, index))
        ):
            costly.add(index)
    return costly


def plan_memory(step: LoweredStep, backward: Gradients, checkpoint: int | None) -> MemoryPlan:
    """`backward` must have every cotangent, so that the plan serves whichever turn up."""
    if checkpoint is not None:
        return MemoryPlan(checkpoint, step.drawn)
    graph = step.graph
    varying = step.varying_nodes()
    live = graph.ancestors([*backward.results, *step.next_carries, *step.ys])
    forward = {index for index in varying if index < step.forward_nodes}
    costly = _costly_nodes(graph, live, varying) & forward
    in_ys = {
        node: leaf for leaf, node in enumerate(step.ys) if node in forward and not _is_extremum(graph, node)
    }
    # If the caller changes `ys`, the forward pass runs again, which a draw that is left to torch must not.
    in_ys = {
        node: leaf for node, leaf in in_ys.items() if node not in step.xs + step.noise and not step.drawn
    }
    needed = graph.ancestors(backward.results, costly | in_ys.keys())

    earlier_ys, unsaved = {}, []
    for position, (carry, following) in enumerate(zip(step.carries, step.next_carries, strict=True)):
        if carry in needed and carry not in in_ys:
            if following in step.ys and not step.drawn:
                earlier_ys[position] = step.ys.index(following)
            else:
                unsaved.append(carry)
    recurrence = graph.ancestors(step.next_carries) & varying
    nodes = [graph.nodes[index] for index in recurrence]
    is_cheap_to_replay = graph.costly.isdisjoint(recurrence) and not any(
        _is_call_out(node) or _multiplies_by_weights(node, varying) for node in nodes
    )
    if is_cheap_to_replay and sum(graph.nodes[carry].size for carry in unsaved) > _LARGE_STATE:
        return MemoryPlan(_REPLAY_STEPS, step.drawn)
    residuals = sorted(needed & costly - in_ys.keys()) + unsaved
    needed_ys = {node: leaf for node, leaf in in_ys.items() if node in needed}
    return MemoryPlan(None, residuals, needed_ys, earlier_ys)
