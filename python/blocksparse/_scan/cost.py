"""From what length on an engine is faster than the plain loop.

It counts operators and does not read a clock, so that the same call always takes the same way and gives the same
bits. The figures, in seconds, are rough ones for a server core; only their ratios matter.
"""

import math
from collections.abc import Iterable

from . import torch_private as private
from .capture.trace import OperatorCall, Slot, Trace
from .lower.call_outs import multiplications
from .prepare import Bound

# In the plain loop: a step as such, an operator, a view, an element, a multiplication, and an autograd node.
_STEP, _OPERATOR, _VIEW, _ELEMENT, _MULTIPLICATION, _NODE = 5e-6, 2.5e-6, 1e-6, 2e-10, 2.5e-11, 5e-6
# In an engine: the way to torch and back, and a draw.
_CALL_OUT, _DRAW = 12e-6, 2e-6
# The backward programs are not made until they are needed, and take about so many times the forward's time.
_BACKWARD = 2.5
# For each call: running a bound step, the same with its backward, a recording, and each operator that it records.
# A recording is counted as it is with cold caches, as between other work. Warm, it takes half of that.
_RUN, _RUN_AND_BACKWARD, _RECORDING, _RECORDED_OPERATOR = 80e-6, 250e-6, 400e-6, 42e-6

# Finding one of the Python objects that the step can reach, and comparing it.
_WATCHED_OBJECT = 6e-6
# An engine copies the captured tensors at each call, but for tables whose rows the step looks up.
_CAPTURED_BYTE = 1e-10

# The position of the right-hand matrix.
_PRODUCTS = {"mm": 1, "bmm": 1, "addmm": 2, "baddbmm": 2}
# These read only as many elements as they give.
_LOOK_UPS = frozenset(("embedding", "gather", "index", "index_select", "take"))


def _in_torch(trace: Trace, calls: Iterable[OperatorCall]) -> float:
    total = 0.0
    for call in calls:
        if call.operator.is_view:
            total += _VIEW
            continue
        name = private.operator_name(call.operator)
        operands = () if name in _LOOK_UPS else call.operands()
        sizes = [trace.type(slot).numel() for slot in [*operands, *filter(None, call.results)]]
        products = multiplications(trace, call)
        if (right := _PRODUCTS.get(name)) is not None:
            products = sizes[-1] * trace.type(call.args[right]).shape[-2]
        total += _OPERATOR + _ELEMENT * max(sizes, default=0) + _MULTIPLICATION * products
    return total


def _looks_up_rows(trace: Trace, call: OperatorCall) -> bool:
    name, args = private.operator_name(call.operator), call.args
    if name in ("select", "narrow", "index_select"):
        return isinstance(args[2], Slot) and args[1] in range(trace.type(args[0]).ndim - 1)
    return name == "embedding" or (name == "index" and args[1][0] is not None)


def _copied_bytes(trace: Trace) -> int:
    read: set[Slot] = set()
    for call in trace.calls[: trace.forward_calls]:
        read.update(call.operands()[_looks_up_rows(trace, call) :])
    copied = [trace.type(slot) for slot in trace.captured if slot in read]
    return sum(each.numel() * each.dtype.itemsize for each in copied)


def _saving_and_copying(bound: Bound) -> tuple[float, float]:
    """What the engine saves at each step, and what it spends on the captured tensors in each pass."""
    step, trace = bound.step, bound.step.trace
    known = step.savings
    if bound.engine.name not in known:
        loop = _STEP + _in_torch(trace, trace.calls) + _NODE * len(trace.node_calls)
        left = [trace.calls[position] for position in list(step.lowered.call_outs)]
        own = bound.engine.step_seconds(step.forward) * (1 + _BACKWARD * bool(trace.seeds))
        engine = own + _in_torch(trace, left) + _CALL_OUT * len(left) + _DRAW * len(step.lowered.draws)
        known[bound.engine.name] = loop - engine, _CAPTURED_BYTE * _copied_bytes(trace)
    return known[bound.engine.name]


def break_even(bound: Bound, records: bool) -> float:
    """The length at which both take the same time. `records` is whether each call must record the step again."""
    trace, (saving, copying) = bound.step.trace, _saving_and_copying(bound)
    fixed = _RUN_AND_BACKWARD if trace.seeds else _RUN
    fixed += (bound.engine.call_seconds + copying) * (1 + bool(trace.seeds))
    if records:
        fixed += _RECORDING + _RECORDED_OPERATOR * trace.forward_calls + _WATCHED_OBJECT * bound.watched
    if records and not bound.is_known:
        fixed += _RECORDING + _RECORDED_OPERATOR * len(trace.calls) + _WATCHED_OBJECT * bound.watched
    return fixed / saving if saving > 0 else math.inf
