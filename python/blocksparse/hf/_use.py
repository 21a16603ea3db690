"""Finds a model's attention layers, gives each its pattern, and attends for them."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._attention import attention
from .._backend import UnsupportedError, check_backend
from .._patterns import BlockPattern2d
from ._masks import Mask, describe

# Transformers treats a name that holds "flash", "sdpa", "flex_attention" or "/" specially.
_NAME = "blocksparse"
_CROSS_ATTENTION = re.compile("cross|encoder_attn|encdec", re.IGNORECASE)

# Arguments of an attention function that change the result, and that `attention` has no way to express.
_REFUSED = ("softcap", "output_attentions", "head_mask", "indices", "block_indices", "sinks")

_EVERYTHING = BlockPattern2d.full(64)

Model = TypeVar("Model", bound=nn.Module)
Patterns = BlockPattern2d | Sequence[BlockPattern2d]


def use(model: Model, pattern: Patterns | Callable[[int], Patterns], *, backend: str = "auto") -> Model:
    """Make a transformers model attend through `blocksparse.attention`. Changes and returns the model.

    `pattern` is a `BlockPattern2d`, a list with one for each head, or a function from a layer's index to
    either. It applies to self-attention, on top of the model's own causality, padding, packing and sliding
    windows. Tiles count from each row's first real token. `model.set_attn_implementation("sdpa")` undoes
    this.
    """
    try:
        import transformers
    except ImportError as error:
        raise ImportError(
            "blocksparse.hf needs transformers: install the `hf` extra, or transformers itself"
        ) from error
    check_backend(backend)
    owners = model.modules() if isinstance(model, nn.Module) else ()
    # The outermost one, since the model may be wrapped by an adapter or by DistributedDataParallel.
    owner = next((module for module in owners if isinstance(module, transformers.PreTrainedModel)), None)
    if owner is None:
        raise TypeError(f"model is a {type(model).__name__}; pass a transformers.PreTrainedModel")
    # Plain tuples, since they end up in pickles of the model. Cross-attention has no pattern.
    settings = {
        layer: (None if _is_cross(path, layer) else _pattern_of(pattern, path, layer), backend)
        for path, layer in owner.named_modules()
        if not isinstance(layer, transformers.PreTrainedModel) and _is_attention(type(layer))
    }
    if not settings or not owner._can_set_attn_implementation():
        raise UnsupportedError(
            f"model is a {type(owner).__name__}, which does not use transformers' AttentionInterface; "
            "call blocksparse.attention in its attention layer instead"
        )
    # The mask's numbers are read on the host, so `torch.compile` must break its graph here.
    transformers.AttentionInterface.register(_NAME, torch.compiler.disable(_attend))
    transformers.AttentionMaskInterface.register(_NAME, torch.compiler.disable(describe))
    # Each part, since an encoder and a decoder may hold separate copies of the config.
    for part in owner.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation(_NAME)
    for layer, chosen in settings.items():
        layer._blocksparse = chosen  # type: ignore[assignment]
    return model


def _is_attention(kind: type) -> bool:
    methods = (
        method for base in kind.__mro__ for method in vars(base).values() if inspect.isfunction(method)
    )
    return any("ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(method).__code__.co_names for method in methods)


def _is_cross(path: str, layer: nn.Module) -> bool:
    return bool(getattr(layer, "is_cross_attention", False) or _CROSS_ATTENTION.search(path))


def _pattern_of(pattern: object, path: str, layer: nn.Module) -> Patterns:
    source = "pattern"
    if callable(pattern):
        index = getattr(layer, "layer_idx", None)
        if index is None:
            index = next((int(part) for part in path.split(".") if part.isdigit()), 0)
        pattern, source = pattern(index), f"pattern({index})"
    if isinstance(pattern, BlockPattern2d):
        return pattern
    if (
        isinstance(pattern, Sequence)
        and pattern
        and all(isinstance(each, BlockPattern2d) for each in pattern)
    ):
        return tuple(pattern)
    raise TypeError(
        f"{source} is {pattern!r:.80}; it must be a BlockPattern2d, or a list with one for each head"
    )


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. It returns `[batch, length, heads, width]`."""
    for name in _REFUSED:
        if options.get(name) is not None and options[name] is not False:
            raise UnsupportedError(
                f"{type(module).__name__} asks for {name}={options[name]!r:.40}, which blocksparse.hf cannot "
                'honour; leave it out, or go back with model.set_attn_implementation("eager")'
            )
    if not hasattr(module, "_blocksparse"):
        raise UnsupportedError(
            f"this {type(module).__name__} has no pattern. Its model may share a config object with one that "
            "blocksparse.hf.use changed; call use on this model too, or give it a config of its own"
        )
    pattern, backend = module._blocksparse  # type: ignore[misc]
    if attention_mask is None:
        mask = _implied_mask(module, key.shape[2] - query.shape[2], options)
    else:
        mask = Mask.unpack(attention_mask, query.device)
    is_aligned = mask.q_offset + query.shape[2] == mask.kv_offset + key.shape[2]
    # Queries and keys from different sequences have no tiles in common, and no padding either.
    if pattern is None or not (mask.causal or is_aligned):
        pattern, mask = _EVERYTHING, mask._replace(left_padding=None)
    shift = 0 if mask.left_padding is None else mask.left_padding
    sinks = options.get("s_aux")
    result = attention(  # type: ignore[call-overload, misc]
        query,
        key,
        value,
        pattern,
        causal=mask.causal,
        scale=None if scaling is None else float(scaling),
        window=mask.window,
        q_offset=mask.q_offset - shift,
        kv_offset=mask.kv_offset - shift,
        key_mask=mask.key_mask,
        document_ids=mask.document_ids,
        bias=options.get("position_bias"),
        dropout_p=dropout,
        return_lse=sinks is not None,
        backend=backend,
    )
    if sinks is not None:
        # A sink is one more score in each softmax, whose value is 0.
        out, lse = result
        result = out * torch.sigmoid(lse - sinks.view(-1, 1))[..., None].to(out.dtype)
    return result.transpose(1, 2).contiguous(), None


def _implied_mask(module: nn.Module, cached: int, options: dict[str, Any]) -> Mask:
    """For a model that builds no mask."""
    causal = options.get("is_causal")
    causal = bool(getattr(module, "is_causal", True) if causal is None else causal)
    return Mask(causal, options.get("sliding_window"), cached if causal else 0, 0)
