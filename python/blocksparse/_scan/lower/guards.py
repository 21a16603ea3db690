"""What Python read when the step was recorded must be so at every step. The engine counts the steps where it is not."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..capture.operators import aten
from ..capture.trace import OperatorCall, decode
from ..errors import Declined
from .contents import Complex
from .dtypes import common_dtype, convert
from .value import Value, where


def require(holds: Value) -> None:
    graph = holds.graph
    graph.failures.append(holds.eq(0).to(graph.truth_kind).as_node())


def _range(dtype: torch.dtype) -> tuple[int, int]:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return int(limits.min), int(limits.max)


def require_fit(value: Value | float, dtype: torch.dtype) -> None:
    """For a 0-d tensor that torch reads as a number of `dtype`. It raises an error where a cast would overflow."""
    if not isinstance(value, Value) or value.dtype is None or torch.bool in (value.dtype, dtype):
        return
    (low, high), (least, most) = _range(dtype), _range(value.dtype)
    if low <= least and most <= high:
        return
    if value.kind != "i64" and dtype.is_floating_point:
        value = where(abs(value) < math.inf, value, 0)
    require((value >= max(low, least)) * (value <= min(high, most)))


def _throughout(holds: Value) -> Value:
    return holds.fold("min", range(holds.ndim), keepdim=False) if holds.size else holds.constant(1)


def _are_equal(a: Value, b: Value) -> Value:
    dtype = common_dtype(a, b)
    return _throughout(convert(a, dtype).eq(convert(b, dtype))) if a.shape == b.shape else a.constant(0)


def _are_close(a: Value, b: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Value:
    if a.kind == "i64":
        raise Declined("only floats are compared with a tolerance")
    distance = abs(a - b)
    is_near = (distance <= abs(b * rtol) + atol) * (distance < math.inf)
    return _throughout((a.eq(b) + is_near + a.ne(a) * b.ne(b) * equal_nan).ne(0))


def guard(call: OperatorCall, resolve: Callable[[Any], Any]) -> None:
    args, kwargs = call.decoded(resolve)
    if any(isinstance(each, Complex) for each in args):
        raise Declined("it reads a complex value into Python")
    if call.operator is aten.equal.default:
        found = _are_equal(*args)
    else:
        found = _are_close(*args, **kwargs) if call.operator is aten.allclose.default else args[0]
    require(found.eq(decode(call.detail, resolve)))
