"""Functions that take another way while a step is recorded than in the loop, and the data on which the two part.

Each check gives a cause or `None`. What it reads from a tensor is a guard, and so is checked at every step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import torch_private as private


def _ties(*args: Any, **kwargs: Any) -> str | None:
    """They decide where the gradient of a quantile goes."""
    given = args[0] if args else next(kwargs[name] for name in ("input", "x", "a", "self") if name in kwargs)
    dim, values = args[2] if len(args) > 2 else kwargs.get("dim"), private.unbatched(given)
    if not (values.requires_grad and torch.is_grad_enabled() and values.ndim):
        return None
    lines = (
        values.detach().flatten() if dim is None or values is not given else values.detach().movedim(dim, -1)
    )
    has_ties = (lines.sort(stable=True).values.diff() == 0).any()
    return (
        "quantile meets equal values, among which a recording picks others than torch" if has_ties else None
    )


def _masks_read_differently(
    queries: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
) -> bool:
    """The fused way reads masks as booleans, ignores the hint, and gives NaN for a query that sees nothing."""
    if any(((each != 0) & (each != -torch.inf)).any() for each in (mask, padding) if each is not None):
        return True
    length, batch = queries.shape[:2]
    is_hidden = queries.new_zeros(length, length, dtype=torch.bool) if mask is None else mask != 0
    if is_causal and (is_hidden != torch.ones_like(is_hidden).triu(1)).any():
        return True
    if padding is not None:
        by_row = is_hidden.unflatten(0, (batch, -1)) if is_hidden.ndim == 3 else is_hidden
        is_hidden = by_row | (padding != 0)[:, None, None]
    return bool(is_hidden.all(-1).any())


def _unfused_masks(queries: Tensor, *_: Any, **kwargs: Any) -> str | None:
    """In inference, torch's fused encoder also zeroes the padding."""
    masks = kwargs.get("attn_mask"), kwargs.get("key_padding_mask")
    is_causal = kwargs.get("is_causal", False)
    is_masked = is_causal or any(each is not None for each in masks)
    for module, padding in private.kept_from_fusing() if is_masked else ():
        if isinstance(module, nn.TransformerEncoder):
            differs = padding is not None
        else:
            differs = _masks_read_differently(queries, *masks, is_causal)
        if differs:
            return f"{type(module).__name__} has a fused way for inference, which reads this mask differently"
    return None


def without_hint(options: dict[str, Any]) -> dict[str, Any]:
    """The fused way ignores `is_causal`, and the other raises an error for one that comes with no mask."""
    return options | {"is_causal": False} if "is_causal" in options else options


def _runs_as(module: Any, kind: type, *methods: str) -> bool:
    return all(getattr(getattr(module, name), "__func__", None) is getattr(kind, name) for name in methods)


def _is_idle(module: Any) -> bool:
    is_dropout = _runs_as(module, nn.Dropout, "forward")
    return not (module.training and module.p) if is_dropout else _runs_as(module, nn.Identity, "forward")


def _fused_activation(function: Any) -> int | None:
    """Its number in `activation_relu_or_gelu`."""
    if function in (F.relu, torch.relu) or type(function) is nn.ReLU:
        return 1
    return 2 if function is F.gelu or (type(function) is nn.GELU and function.approximate == "none") else None


def _is_as_made(layer: nn.TransformerEncoderLayer) -> bool:
    attention = layer.self_attn
    return (
        _runs_as(layer, nn.TransformerEncoderLayer, "_sa_block", "_ff_block")
        and _runs_as(attention, nn.MultiheadAttention, "forward")
        and not (attention.training and attention.dropout)
        and not (attention.add_zero_attn or attention.bias_k is not None)
        and all(_runs_as(each, nn.Linear, "forward") for each in (layer.linear1, layer.linear2))
        and all(_runs_as(each, nn.LayerNorm, "forward") for each in (layer.norm1, layer.norm2))
        and all(map(_is_idle, (layer.dropout, layer.dropout1, layer.dropout2)))
        and _fused_activation(layer.activation) == layer.activation_relu_or_gelu
    )


def _altered_layer(*_: Any, **__: Any) -> str | None:
    """The fused way reads only the layer's weights, and calls none of its parts."""
    for module, _padding in private.kept_from_fusing():
        if isinstance(module, nn.TransformerEncoderLayer) and not _is_as_made(module):
            return (
                f"{type(module).__name__} has a fused way for inference, which ignores changes to its parts"
            )
    return None


Checks = dict[Any, Callable[..., str | None]]


def _spellings(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name)
    overloads = [getattr(packet, each) for each in packet.overloads()]
    return [getattr(torch, name), getattr(Tensor, name), packet, *overloads]


# These choose their way inside the call, so it can still be made unrecorded.
CHOOSING: Checks = dict.fromkeys([*_spellings("quantile"), *_spellings("nanquantile")], _ties)
# When one of these is called, its caller has already chosen.
CHOSEN: Checks = {F.multi_head_attention_forward: _unfused_masks, F.layer_norm: _altered_layer}
