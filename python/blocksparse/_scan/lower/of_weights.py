"""The backward of a costly operator that sees only weights, such as `matrix_exp` in a parametrisation.

Torch's own derivatives are linear in their cotangents, which the single operators of one do not show. As one call-out
that says so, the engine runs it once, on the sum of all steps' cotangents.
"""

from collections.abc import Callable, Iterable

import torch

from .. import torch_private as private
from ..capture.operators import written_slots
from ..capture.trace import NodeCall, OperatorCall, Slot, Trace
from .call_outs import CallOut
from .calls import draws
from .dtypes import kind_of
from .graph import Graph


def _made_by(calls: Iterable[OperatorCall]) -> set[Slot | None]:
    return {slot for call in calls for slot in call.results}


def _saved_for(trace: Trace, node: NodeCall) -> list[Slot]:
    """What its backward reads besides the cotangents."""
    calls = [trace.calls[position] for position in node.calls]
    own = _made_by(calls).union(node.placeholders)
    return list(dict.fromkeys(slot for call in calls for slot in call.operands() if slot not in own))


def _is_of_weights(trace: Trace, node: NodeCall, varies: Callable[[Slot], bool]) -> bool:
    """Whether it, and all that its gradients go through, is the same at every step."""
    reached, of_backward = set(node.placeholders), _made_by(trace.calls[trace.forward_calls :])
    for each in trace.node_calls:
        if not reached.isdisjoint(each.placeholders):
            if any(slot in of_backward or varies(slot) for slot in _saved_for(trace, each)):
                return False
            reached.update(destination for _, destination in each.gradients)
    return reached.isdisjoint(trace.carries + trace.xs)


def describe_backward(
    trace: Trace, graph: Graph, node: NodeCall, varies: Callable[[Slot], bool]
) -> CallOut | None:
    """`None` unless the node is of weights, and can run on dense copies of what it reads."""
    calls = [trace.calls[position] for position in node.calls]
    operands = [*node.placeholders, *_saved_for(trace, node)]
    results = list(dict.fromkeys(result for result, _ in node.gradients))
    written = [slot for call in calls for slot in written_slots(call)]
    dtypes = {trace.type(slot).dtype.to_real() for slot in [*node.placeholders, *results]}
    if (
        trace.has_own_derivatives
        or dtypes not in ({torch.float32}, {torch.float64})
        or not (results and _made_by(calls).issuperset(results + written))
        or any(each.span != each.numel() or each.is_conj or each.is_neg for each in map(trace.type, operands))
        or any(draws(call) or private.operator_name(call.operator).startswith("as_strided") for call in calls)
        or not _is_of_weights(trace, node, varies)
    ):
        return None
    return CallOut(operands, results, kind_of(graph, dtypes.pop()), node.calls, len(node.placeholders))
