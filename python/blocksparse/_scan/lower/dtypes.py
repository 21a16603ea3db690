"""torch's dtypes in terms of the engine's three kinds."""

from typing import Any

import torch

from ..errors import Declined
from .graph import Graph, Op
from .value import Value

STORED_AS = {"f32": torch.float32, "f64": torch.float64, "i64": torch.int64}
_ROUNDINGS = {torch.float16: "round_half", torch.bfloat16: "round_bfloat"}
_NARROW_INTEGERS = {torch.uint8: 8, torch.int8: 8, torch.int16: 16, torch.int32: 32}
_KINDS = {
    **{dtype: kind for kind, dtype in STORED_AS.items()},
    **dict.fromkeys(_ROUNDINGS, "f32"),
    **dict.fromkeys(_NARROW_INTEGERS, "i64"),
}


def kind_of(graph: Graph, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return graph.truth_kind
    if dtype not in _KINDS:
        raise Declined(f"the engine has no {dtype}")
    return _KINDS[dtype]


def narrowed(value: Value, dtype: torch.dtype) -> Value:
    """A result of the right kind, rounded or wrapped as a tensor of `dtype` would hold it."""
    if dtype == torch.bool:
        return value.ne(0)
    if dtype in _ROUNDINGS and value.number is not None:
        return value.constant(
            torch.tensor(value.number, device="cpu", dtype=torch.float32).to(dtype).item(), value.shape
        )
    if dtype in _ROUNDINGS and value.graph.nodes[value.node].only_op() != Op.map(_ROUNDINGS[dtype]):
        return value.map(_ROUNDINGS[dtype])
    if dtype == torch.uint8:
        return value.map("and", 255)
    if dtype in _NARROW_INTEGERS:
        half: int = 1 << (_NARROW_INTEGERS[dtype] - 1)
        if value.number is not None:
            return value.constant((value.number + half) % (2 * half) - half, value.shape)
        return (value + half).map("and", 2 * half - 1) - half
    return value


def convert(value: Value, dtype: torch.dtype) -> Value:
    """`Tensor.to`. Booleans stay in whatever kind they were computed in."""
    if dtype != torch.bool:
        value = value.to(kind_of(value.graph, dtype))
    return (value if value.dtype in (dtype, torch.bool) else narrowed(value, dtype)).labelled(dtype)


def common_dtype(a: Value | float, b: Value | float) -> torch.dtype:
    """`torch.result_type` of two operands."""

    def example(operand: Value | float) -> Any:
        if not isinstance(operand, Value):
            return operand
        return 0.0 if operand.dtype is None else torch.empty((0,) * min(operand.ndim, 1), dtype=operand.dtype)

    return torch.result_type(example(a), example(b))
