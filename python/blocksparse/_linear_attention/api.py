"""The public function and its checks, which `torch.compile` traces."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from .._attention import arguments
from .._attention.call import compute_dtype
from .._backend import check_backend, fall_back
from . import ops
from .sweeps import Sweep


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool | Literal["strict"],
    scale: float | None = None,
    decay: Tensor | Sequence[float] | None = None,
    state: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Attention without a softmax over the whole past, in time linear in the length.

    `out[p]` is the sum of `scale * (q[p]·k[j]) * decay[h] ** (p - j) * v[j]` over the keys that `causal` allows.

    Args:
        q: `[B, H, T, D]`.
        k: `[B, Hk, T, D]`, where `Hk` divides `H`.
        v: `[B, Hv, T, Dv]`, where `Hv` divides `H`.
        causal: `True` for `j <= p`, or `"strict"` for `j < p`.
        scale: multiplies `q·k`; `D ** -0.5` by default.
        decay: `[H]`, each in (0, 1]; 1 by default.
        state: what an earlier call returned, to go on from its tokens.
        backend: `"auto"` (Rust for CPU tensors, otherwise torch), `"native"` or `"torch"`.

    Returns:
        `[B, H, T, Dv]` in the dtype of `q`, and the state `[B, H, D, Dv]` in at least float32: the sum of
        `decay[h] ** (T - 1 - j) * outer(k[j], v[j])`.
    """
    check_backend(backend)
    q, k, v = arguments.inputs(q, k, v)
    if q.shape[2] != k.shape[2]:
        raise ValueError(
            f"q has shape {tuple(q.shape)} and k {tuple(k.shape)}; their lengths (axis 2) must be equal, "
            "and earlier tokens come in through state"
        )
    if causal is not True and not (isinstance(causal, str) and causal == "strict"):
        raise ValueError(f'causal={causal!r} is not allowed in linear_attention; use True or "strict"')
    if backend == "native" and not q.is_cpu:
        fall_back("linear_attention", f"q is on {q.device}, and the Rust core needs CPU tensors", backend)
    dtype = compute_dtype(q.dtype)
    if decay is None:
        decay = q.new_ones(q.shape[1], dtype=dtype)
    elif isinstance(decay, list | tuple):
        decay = q.new_tensor([arguments.number("a number in decay", each) for each in decay], dtype=dtype)
    state_shape = (q.shape[0], q.shape[1], q.shape[3], v.shape[3])
    sweep = Sweep(
        q.to(dtype),
        k.to(dtype),
        v.to(dtype),
        _checked("decay", decay, "[heads]", (q.shape[1],), q).to(dtype),
        None
        if state is None
        else _checked("state", state, "[batch, heads, D, Dv]", state_shape, q).to(dtype),
        None if scale is None else arguments.number("scale", scale),
        causal == "strict",
        backend if q.is_cpu else "torch",
    )
    out, state = ops.attend(sweep)
    return out.to(q.dtype), state


def _checked(name: str, value: object, axes: str, shape: tuple[int, ...], q: Tensor) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} is of type {kind}; pass a floating-point tensor {axes}")
    if tuple(value.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it must be {axes} = {shape}")
    if value.device != q.device:
        raise ValueError(f"{name} is on {value.device} and q is on {q.device}; move it with .to(q.device)")
    return value


linear_attention.__module__ = "blocksparse"
