"""The public functions."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, TypedDict, Unpack, overload

import torch
from torch import Tensor

from .._backend import check_backend, fall_back
from .._patterns import BlockPattern2d, TopKBlocks
from . import arguments, choice, decoding, forms, route
from .call import FAR, Call, compute_dtype
from .indices import BlockIndices

Patterns: TypeAlias = "forms.Form | forms.PatternWith"
Causal = bool | Literal["strict"]

_USUAL = (("softmax", 0.0, "auto"), ("softmax", 0.0, "native"))


class _Options(TypedDict, total=False):
    scale: float | None
    normalize: str
    window: int | None
    q_offset: int | Tensor
    kv_offset: int | Tensor
    key_mask: Tensor | None
    document_ids: Tensor | None
    alibi: Tensor | Sequence[float] | None
    bias: Tensor | None
    softcap: float | None
    per_document: bool
    dropout_p: float
    backend: str


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Patterns,
    *,
    causal: Causal,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Patterns,
    *,
    causal: Causal,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Patterns,
    *,
    causal: Causal,
    scale: float | None = None,
    normalize: str = "softmax",
    window: int | None = None,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    alibi: Tensor | Sequence[float] | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    backend: str = "auto",
    softcap: float | None = None,
    per_document: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over the active tiles of `pattern`, in time proportional to their number.

    Query i sits at position `p = i + q_offset` and key slot n at `j = n + kv_offset`. A query sees a key if
    neither position is negative, the tile `(p // block_size, j // block_size)` is on, and every rule below
    allows it. A query that sees nothing gives 0.

    Args:
        q: `[B, H, Tq, D]`.
        k: `[B, Hk, Tk, D]`, where `Hk` divides `H`.
        v: `[B, Hv, Tk, Dv]`, where `Hv` divides `H`.
        pattern: a `BlockPattern2d`, or a sequence with one for each of the `H` heads; a `TopKBlocks` or a
            `BlockIndices`; a boolean tensor that broadcasts to `[B, H, Tq, Tk]`; or a flex attention
            `BlockMask`.
        causal: `True` for `j <= p`, `"strict"` for `j < p`, or `False`.
        scale: multiplies `q·k`; `D ** -0.5` by default.
        normalize: `"softmax"`, `"none"` (the scores are the weights) or `"l1"` (divided by the sum of their
            magnitudes plus 1e-6).
        window: keeps `abs(p - j) < window`.
        q_offset: an int, or an integer tensor `[B]`.
        kv_offset: likewise.
        key_mask: boolean `[B, Tk]`; true means visible.
        document_ids: integer `[B, Tk]`; the slots at positions p and j must have equal ids.
        alibi: `[H]` slopes; `alibi[h] * abs(p - j)` is taken off the score.
        bias: added to the scores, broadcast to `[B, H, Tq, Tk]`.
        softcap: `softcap * tanh(scale * q·k / softcap)` replaces the product, before `alibi` and `bias`.
        per_document: with `document_ids`, blocks count from each document's first token.
        dropout_p: applied after normalisation, whenever it is above 0.
        return_lse: also return the `[B, H, Tq]` log-sum-exp, in at least float32.
        backend: `"auto"` (Rust for CPU tensors, otherwise torch), `"native"` or `"torch"`.

    Returns:
        `[B, H, Tq, Dv]` in the dtype of `q`, or that and the log-sum-exp.
    """
    if (
        type(pattern) is BlockPattern2d
        and key_mask is document_ids is alibi is bias is None
        and softcap is None
        and return_lse is per_document is False
        and type(dropout_p) is float
        and (normalize, dropout_p, backend) in _USUAL
    ):
        decoded = decoding.step(q, k, v, pattern._json, causal, scale, window, (q_offset, kv_offset))
        if decoded is not None:
            return decoded
    check_backend(backend)
    q, k, v = arguments.inputs(q, k, v)
    is_static = isinstance(pattern, BlockPattern2d) or type(pattern) in (list, tuple)
    patterns = arguments.patterns(pattern, q.shape[1]) if is_static else ()
    arguments.normalization(normalize, return_lse)
    q_offset, q_offsets = arguments.offset("q_offset", q_offset, q)
    kv_offset, kv_offsets = arguments.offset("kv_offset", kv_offset, q)
    least_distance, most_distance = arguments.distances(causal, window)
    if backend == "native" and not q.is_cpu:
        fall_back("attention", f"q is on {q.device}, and the Rust core needs CPU tensors", backend)
    call = Call(
        q=q,
        k=k,
        v=v,
        bias=None if bias is None else arguments.bias(bias, q, k, compute_dtype(q.dtype)),
        alibi=None if alibi is None else arguments.alibi(alibi, q, compute_dtype(q.dtype)),
        key_mask=None if key_mask is None else arguments.key_mask(key_mask, k),
        document_ids=None if document_ids is None else arguments.document_ids(document_ids, k),
        q_offsets=q_offsets,
        kv_offsets=kv_offsets,
        q_offset=q_offset,
        kv_offset=kv_offset,
        patterns=[each._json for each in patterns],
        least_distance=least_distance,
        most_distance=most_distance,
        scale=None if scale is None else arguments.number("scale", scale),
        normalize=normalize,
        dropout_p=arguments.probability("dropout_p", dropout_p),
        backend=backend,
        softcap=None if softcap is None else arguments.softcap(softcap),
        per_document=per_document is not False and arguments.per_document(per_document, document_ids),
    )
    if not is_static:
        call = forms.resolved(call, pattern)
    out, statistics = route.attend(call, patterns, return_lse)
    if out.dtype != q.dtype:
        out = out.to(q.dtype)
    return (out, _log_sum_exp(statistics)) if return_lse and statistics is not None else out


def select_blocks(
    top: TopKBlocks,
    q: Tensor,
    k: Tensor,
    *,
    causal: Causal,
    window: int | None = None,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    per_document: bool = False,
    backend: str = "auto",
) -> BlockIndices:
    """See `TopKBlocks.select`."""
    check_backend(backend)
    q, k, _ = arguments.inputs(q, k, k)
    q_offset, q_offsets = arguments.offset("q_offset", q_offset, q)
    kv_offset, kv_offsets = arguments.offset("kv_offset", kv_offset, q)
    least_distance, most_distance = arguments.distances(causal, window)
    if backend == "native" and not q.is_cpu:
        fall_back("select", f"q is on {q.device}, and the Rust core needs CPU tensors", backend)
    call = Call(
        q=q,
        k=k,
        v=k,
        key_mask=None if key_mask is None else arguments.key_mask(key_mask, k),
        document_ids=None if document_ids is None else arguments.document_ids(document_ids, k),
        q_offsets=q_offsets,
        kv_offsets=kv_offsets,
        q_offset=q_offset,
        kv_offset=kv_offset,
        patterns=[top._fixed._json],
        block_size=min(top.block_size, FAR),
        least_distance=least_distance,
        most_distance=most_distance,
        backend=backend,
        per_document=arguments.per_document(per_document, document_ids),
    )
    chosen = choice.choose(call, min(top.k, FAR), with_fixed=True)
    return BlockIndices(chosen, top.block_size, 1)


def _log_sum_exp(statistics: Tensor) -> Tensor:
    shift, total = statistics.unbind()
    is_empty = total == 0
    return (shift.detach() + total.masked_fill(is_empty, 1).log()).masked_fill(is_empty, -torch.inf)


attention.__module__ = "blocksparse"
