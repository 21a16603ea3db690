"""Matrix products, and attention. `matmul`, `linear` and `einsum` arrive as these."""

import math
from typing import Any

from ...errors import Declined
from ..assemble import concatenate
from ..table import Context, Group
from ..value import Value, dot, where
from .pointwise import exp, log
from .structure import triangle

entry = Group("Products")


@entry("mm", "bmm", may_decline=False)
def mm(context: Context, a: Value, b: Value) -> Value:
    return a @ b


@entry("mv", "dot", "vdot")
def mv(context: Context, a: Value, b: Value) -> Value:
    return dot(a, b, [-1], keepdim=False)


@entry("linalg_cross")
def cross(context: Context, a: Value, b: Value, dim: int = -1) -> Value:
    left, right = ([each.narrow(dim, at % 3, 1) for at in range(5)] for each in (a, b))
    return concatenate([left[at] * right[at + 1] - left[at + 1] * right[at] for at in (1, 2, 3)], dim)


def _scaled_sum(name: str, product: str) -> None:
    @entry(name, literal_floats=True, may_decline=False)
    def lower(context: Context, x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
        a, b = context.typed(a), context.typed(b)
        if product == "outer":
            result = a.unsqueeze(1) * b
        elif product == "vector":
            result = mv(context, a, b)
        else:
            result = (a @ b).fold("sum", [0] if product == "batch sum" else [], keepdim=False)
        # With beta = 0 torch does not read x, so NaN there must not spread.
        return result * alpha + context.typed(x) * beta if beta else result * alpha


_scaled_sum("addmm", "matrix")
_scaled_sum("baddbmm", "matrix")
_scaled_sum("addbmm", "batch sum")
_scaled_sum("addmv", "vector")
_scaled_sum("addr", "outer")


def _for_each_query_head(x: Value, q: Value) -> Value:
    grouped = x.unsqueeze(2)
    return grouped.expand((*x.shape[:2], q.shape[1] // x.shape[1], *x.shape[2:])).reshape(
        q.shape[:2] + x.shape[2:]
    )


def _summed_over_groups(grad: Value, x: Value) -> Value:
    return grad.reshape((*x.shape[:2], grad.shape[1] // x.shape[1], *x.shape[2:])).fold(
        "sum", [2], keepdim=False
    )


def _scores(q: Value, k: Value, dropout: float, is_causal: bool, mask: Value | None, scale: float) -> Value:
    if dropout:
        raise Declined("dropout draws random numbers")
    scores = q @ _for_each_query_head(k, q).transposed * scale + (0 if mask is None else mask)
    return (
        where(triangle(q.constant(1, scores.shape[-2:]), 0, lower=True), scores, -math.inf)
        if is_causal
        else scores
    )


@entry("_scaled_dot_product_flash_attention_for_cpu", literal_floats=True, is_deterministic=True)
def attention(
    context: Context,
    q: Value,
    k: Value,
    v: Value,
    dropout: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> list[Value]:
    scores = _scores(
        q, k, dropout, is_causal, options.get("attn_mask"), options.get("scale", q.shape[-1] ** -0.5)
    )
    largest = scores.fold("max", [-1])
    is_empty = largest.eq(-math.inf)
    weights = exp(scores - where(is_empty, 0, largest))
    total = weights.fold("sum", [-1])
    return [
        weights @ _for_each_query_head(v, q) / where(is_empty, 1, total),
        where(is_empty, 0, log(total) + largest).select(-1, 0),
    ]


@entry("_scaled_dot_product_flash_attention_for_cpu_backward", literal_floats=True, is_deterministic=True)
def attention_backward(
    context: Context, grad: Value, q: Value, k: Value, v: Value, *saved: Any, **options: Any
) -> list[Value]:
    out, log_total, dropout, is_causal = saved
    scale = options.get("scale", q.shape[-1] ** -0.5)
    weights = exp(
        _scores(q, k, dropout, is_causal, options.get("attn_mask"), scale) - log_total.unsqueeze(-1)
    )
    grad_scores = weights * (grad @ _for_each_query_head(v, q).transposed - dot(grad, out, [-1])) * scale
    grad_k, grad_v = grad_scores.transposed @ q, weights.transposed @ grad
    return [
        grad_scores @ _for_each_query_head(k, q),
        _summed_over_groups(grad_k, k),
        _summed_over_groups(grad_v, v),
    ]
