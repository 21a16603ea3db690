"""The public functions. The other modules import transformers, and so are loaded at first use."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn

from .._backend import UnsupportedError, check_backend
from .._patterns import BlockPattern2d, TopKBlocks
from ..nn._reach import Patterns
from ._name import NAME

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

Model = TypeVar("Model", bound=nn.Module)


def use(
    model: Model,
    pattern: Patterns | Callable[[int], Patterns] | None = None,
    *,
    layers: str | Sequence[str] | None = None,
    backend: str = "auto",
) -> Model:
    """Make a transformers model attend through `blocksparse.attention`. Changes and returns the model.

    `pattern` is a `BlockPattern2d`, a list with one for each head, a `TopKBlocks`, or a function from a layer's
    index to one of those. It is stored in the model's config, and without it the stored patterns are restored.
    It applies to self-attention, on top of the model's own mask, and its tiles count from each sequence's first
    real token.

    `layers` is a glob, or a list of globs, over the dotted names of attention modules. The other layers keep the
    model's own mask. By default those are the vision and audio towers of a language model.

    `model.set_attn_implementation("sdpa")` undoes this.
    """
    owner = _owner(model)
    check_backend(backend)
    from . import _layers, _stored

    found = _layers.attention_layers(owner)
    if not any(layer.is_routed for layer in found):
        raise UnsupportedError(
            f"model is a {type(owner).__name__}, which does not use transformers' AttentionInterface; "
            "call blocksparse.attention in its attention layer instead"
        )
    if layers is not None:
        scope = _layers.matching(found, layers, model)
    else:
        scope = found if pattern is None else _layers.by_default(found, owner)
    if pattern is None:
        chosen = _stored.restore(owner, scope)
        scope = list(chosen)
    else:
        # Cross-attention has no pattern, which is news only to someone who names nothing else.
        scope = [layer for layer in scope if not layer.is_cross] or scope
        chosen = {layer: _pattern_of(pattern, layer.number) for layer in scope if not layer.is_cross}

    _switch(owner)
    patterns = {layer.module: each for layer, each in chosen.items() if not layer.obstacle}
    warned: set[str] = set()
    for layer in found:
        # Plain values, since they end up in pickles of the model.
        vars(layer.module).update(
            _blocksparse=(patterns.get(layer.module), backend), _blocksparse_warned=warned
        )
    if pattern is not None or layers is not None:
        _stored.store(owner, chosen)
    inside = set(owner.modules())
    if others := [name for name, each in _models(model) if each not in inside]:
        warnings.warn(
            f"model holds several transformers models, and only the first, a {type(owner).__name__}, gets the "
            f"pattern, not {others[0]}; call use on each one that should have it",
            stacklevel=2,
        )
    if left := [layer for layer in scope if layer.obstacle or not _is_switched(layer.module)]:
        warnings.warn(
            f"{len(left)} of {len(scope)} attention layers cannot take the pattern and stay as they were: "
            f"{left[0].name}, a {type(left[0].module).__name__}, "
            f"{left[0].obstacle or 'has a config that set_attn_implementation does not reach'}. "
            "Name the others with layers=... to silence this.",
            stacklevel=2,
        )
    return model


def new_cache(model: nn.Module) -> "Cache":
    """An empty cache for `generate(past_key_values=...)`, for a model that `use` has changed.

    It drops the keys that the patterns and the model's own windows hide from every later query, keeps the blocks'
    means for a `TopKBlocks`, and serves padded batches and beams. `nbytes` is its memory.
    """
    owner = _owner(model)
    if not any(hasattr(module, "_blocksparse") and _is_switched(module) for module in owner.modules()):
        raise ValueError(
            f"model is a {type(owner).__name__} that has no pattern; call blocksparse.hf.use on it first"
        )
    from ._cache import cache_for

    return cache_for(owner.config)


def _owner(model: object) -> "PreTrainedModel":
    """The outermost transformers model, which an adapter or DistributedDataParallel may have wrapped."""
    if found := _models(model):
        return found[0][1]
    raise TypeError(f"model is a {type(model).__name__}; pass a transformers.PreTrainedModel")


def _models(model: object) -> list[tuple[str, "PreTrainedModel"]]:
    try:
        import transformers
    except ImportError as error:
        raise ImportError(
            "blocksparse.hf needs transformers: install the `hf` extra, or transformers itself"
        ) from error
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return [(name, each) for name, each in modules if isinstance(each, transformers.PreTrainedModel)]


def _switch(owner: "PreTrainedModel") -> None:
    import transformers

    from ._attend import attend
    from ._closures import describe

    # The mask's numbers are read on the host, so `torch.compile` must break its graph here.
    transformers.AttentionInterface.register(NAME, torch.compiler.disable(attend))
    transformers.AttentionMaskInterface.register(NAME, torch.compiler.disable(describe))
    # Each part, since an encoder and a decoder may hold separate copies of the config.
    for part in owner.modules():
        if isinstance(part, transformers.PreTrainedModel) and part._can_set_attn_implementation():
            part.set_attn_implementation(NAME)


def _is_switched(module: nn.Module) -> bool:
    return getattr(getattr(module, "config", None), "_attn_implementation", NAME) == NAME


def _pattern_of(pattern: object, index: int) -> Patterns:
    source = "pattern"
    if callable(pattern):
        pattern, source = pattern(index), f"pattern({index})"
    if isinstance(pattern, BlockPattern2d | TopKBlocks):
        return pattern
    if (
        isinstance(pattern, Sequence)
        and pattern
        and all(isinstance(each, BlockPattern2d) for each in pattern)
    ):
        return tuple(pattern)
    raise TypeError(
        f"{source} is {pattern!r:.80}; it must be a BlockPattern2d, a list with one for each head, or a TopKBlocks"
    )
