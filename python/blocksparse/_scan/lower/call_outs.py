"""One operator left to torch. The instruction is numbered by the call's position in the trace.

Each operand is one node, laid out as its memory was, since some operators choose their method by that. All results
share one node.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import torch_private as private
from ..capture.operators import aten, written_slots
from ..capture.trace import OperatorCall, Slot, TensorType, Trace
from ..errors import Declined
from .assemble import concatenate
from .contents import Complex, Contents, plane_count, planes_of
from .dtypes import kind_of
from .graph import Graph
from .value import Value, call_out

# Past so many multiplications torch's convolution outruns the engine's by more than a call-out costs.
_MOST_CONVOLVED = 1 << 20
_MASKS = (torch.bool, torch.uint8)


class CallOut(NamedTuple):
    operands: list[Slot]
    # What it returns, then whatever else it writes to.
    results: list[Slot]
    kind: str
    # For the whole backward of an autograd node: its calls, and how many of the first operands are its cotangents.
    calls: range = range(0)
    cotangents: int = 0


def multiplications(trace: Trace, call: OperatorCall) -> int:
    """Of a convolution or its backward; 0 for any other operator."""
    if call.operator is aten.convolution.default:
        images, weight = call.args[0] if call.args[6] else call.results[0], call.args[1]
    elif call.operator is aten.convolution_backward.default:
        images, weight = call.args[1 if call.args[7] else 0], call.args[2]
    else:
        return 0
    assert images is not None
    return trace.type(images).numel() * math.prod(trace.type(weight).shape[1:])


def is_faster_in_torch(trace: Trace, call: OperatorCall) -> bool:
    return trace.device.type == "cpu" and multiplications(trace, call) > _MOST_CONVOLVED


def has_fixed_shapes(trace: Trace, call: OperatorCall) -> bool:
    name = private.operator_name(call.operator)
    if name == "index":
        return all(trace.type(slot).dtype not in _MASKS for slot in call.operands()[1:])
    # The shapes of these may depend on values, but seldom do, and each call-out checks its own.
    return (
        name in ("linalg_lstsq", "repeat_interleave")
        or torch.Tag.dynamic_output_shape not in call.operator.tags
    )


def describe_call_out(trace: Trace, graph: Graph, call: OperatorCall) -> CallOut:
    if torch.Tag.inplace_view in call.operator.tags:
        raise Declined("it changes the shape or the memory of a tensor")
    written = [slot for slot in written_slots(call) if trace.type(slot).numel()]
    results = list(dict.fromkeys([*filter(None, call.results), *written]))
    if not results:
        raise Declined("it is called only for its effect")
    for slot in call.operands():
        kind_of(graph, trace.type(slot).dtype.to_real())
    kinds = {kind_of(graph, trace.type(slot).dtype.to_real()) for slot in results}
    # Integers that come with floats are indices or counts, which a double holds exactly.
    return CallOut(call.operands(), results, kinds.pop() if len(kinds) == 1 else "f64")


def real_size(like: TensorType) -> int:
    return like.numel() * plane_count(like.dtype)


def _operand(value: Value | Complex, like: TensorType) -> Value:
    planes = [plane.permute(like.memory_order()) for plane in planes_of(value)]
    return planes[0] if len(planes) == 1 else concatenate([plane.unsqueeze(-1) for plane in planes], -1)


def lower_call_out(
    trace: Trace, contents: Contents, graph: Graph, position: int, described: CallOut, after: Sequence[Value]
) -> tuple[Value, list[Value | Complex]]:
    """The instruction's node, and each result. It runs `after` some values, which torch is not given."""
    operands = [_operand(contents.read(slot), trace.type(slot)) for slot in described.operands]
    types = list(map(trace.type, described.results))
    packed = call_out(
        graph,
        position,
        [*operands, *after],
        described.kind,
        [max(sum(map(real_size, types)), 1)],
        described.cotangents,
    )
    results: list[Value | Complex] = []
    start = 0
    for like in types:
        flat, start = packed.narrow(0, start, real_size(like)), start + real_size(like)
        if like.dtype.is_complex:
            pairs = flat.reshape((*like.shape, 2))
            results.append(Complex(pairs.select(-1, 0), pairs.select(-1, 1)))
        else:
            results.append(flat.reshape(like.shape))
    return packed, results
