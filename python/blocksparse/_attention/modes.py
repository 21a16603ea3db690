"""What torch is doing around a call. Attention's uses of torch's private API are all here."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .call import DIFFERENTIABLE

_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))
_is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)


def is_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocast(device) else contextlib.nullcontext()


def unwrapped(tensor: Tensor) -> Tensor | None:
    """The tensor inside the wrappers of `torch.func`, or None if it has no single value, as under `vmap`."""
    functorch = torch._C._functorch
    while functorch.is_gradtrackingtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return None if functorch.is_functorch_wrapped_tensor(tensor) else tensor


def needs_gradient(call: Sequence[Any]) -> bool:
    """Here and below, `call` is a `Call` or any sequence that starts with its differentiable tensors."""
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*call[:DIFFERENTIABLE])


def is_transformed(call: Sequence[Any]) -> bool:
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in call[:DIFFERENTIABLE]
    )


def is_traced(tensors: Sequence[Any]) -> bool:
    """Whether something may be recording operators, or the tensors may hold no data."""
    return bool(
        torch.compiler.is_compiling()
        or tensors[0].is_meta
        or not _PLAIN.issuperset(map(type, tensors))
        or torch._C._len_torch_dispatch_stack()
        or torch.overrides.has_torch_function_unary(tensors[0])
        or torch._is_functional_tensor(tensors[0])
        or _is_jit_tracing()
    )


def are_plain(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether these are ordinary CPU tensors, with no gradient to find and nothing else going on around them."""
    return (
        not torch.compiler.is_compiling()
        and type(q) is type(k) is type(v) is Tensor
        and q.is_cpu
        and not (
            ((q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled())
            or q.is_neg()
            or k.is_neg()
            or v.is_neg()
            or torch._C._is_any_autocast_enabled()
            or torch._C._are_functorch_transforms_active()
            or forward_ad._current_level >= 0
            or torch._C._len_torch_dispatch_stack()
            or torch.overrides.has_torch_function_unary(q)
            or torch._is_functional_tensor(q)
            or _is_jit_tracing()
        )
    )


def why_backward_needs_torch(grad_out: Tensor) -> str | None:
    if torch.is_grad_enabled():
        return "create_graph=True asks for a gradient that can be differentiated again"
    if torch._C._are_functorch_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(grad_out):
        return "its incoming gradient is batched or under a torch.func transform"
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(grad_out).tangent is not None:
        return "its incoming gradient has a forward-mode tangent"
    return None
