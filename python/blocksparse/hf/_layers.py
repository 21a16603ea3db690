"""Finds a model's attention layers, and those that a pattern is meant for."""

import inspect
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_CROSS_ATTENTION = re.compile("cross|encoder_attn|encdec", re.IGNORECASE)


class Layer(NamedTuple):
    name: str  # As in the `named_modules` of the transformers model.
    module: nn.Module
    parents: tuple[nn.Module, ...]  # From that model inward.
    is_routed: bool  # Whether it asks transformers' AttentionInterface for its attention function.

    @property
    def is_cross(self) -> bool:
        return bool(getattr(self.module, "is_cross_attention", False) or _CROSS_ATTENTION.search(self.name))

    @property
    def obstacle(self) -> str | None:
        """Why no pattern applies to this layer."""
        config = getattr(self.module, "config", None)
        kinds = getattr(config, "layer_types", None) or ()
        if self.is_cross:
            return "is cross-attention"
        if not self.is_routed:
            return "does not attend through transformers' AttentionInterface"
        if self.number < len(kinds) and "compressed" in str(kinds[self.number]):
            return "attends to compressed keys, which are not tokens"
        return None

    @property
    def number(self) -> int:
        index: int | None = getattr(self.module, "layer_idx", None)
        return (
            next((int(part) for part in self.name.split(".") if part.isdigit()), 0)
            if index is None
            else index
        )


def attention_layers(model: PreTrainedModel) -> list[Layer]:
    # A module that is used in two places counts once, under its first name.
    return list({layer.module: layer for layer in reversed(list(_walk(model, "", ())))}.values())[::-1]


def _walk(module: nn.Module, name: str, parents: tuple[nn.Module, ...]) -> Iterator[Layer]:
    inner = [
        layer
        for key, child in module.named_children()
        for layer in _walk(child, f"{name}.{key}" if name else key, (*parents, module))
    ]
    if isinstance(module, PreTrainedModel):
        yield from inner
    elif _asks_the_interface(type(module)):
        owner = next(parent for parent in reversed(parents) if isinstance(parent, PreTrainedModel))
        yield Layer(name, module, parents, owner._can_set_attn_implementation())
        yield from (layer for layer in inner if layer.is_routed)
    elif inner:
        yield from inner
    elif type(module).__name__.endswith("Attention") and not any(
        "Pool" in type(each).__name__ for each in parents
    ):
        yield Layer(name, module, parents, False)


def _asks_the_interface(kind: type) -> bool:
    methods = (
        method for base in kind.__mro__ for method in vars(base).values() if inspect.isfunction(method)
    )
    return any("ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(method).__code__.co_names for method in methods)


def matching(layers: list[Layer], globs: object, model: nn.Module) -> list[Layer]:
    """`model` is what the user holds, which may wrap the transformers model. Its names match too."""
    globs = [globs] if isinstance(globs, str) else globs
    if not isinstance(globs, Sequence) or not globs or not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f'layers={globs!r:.80} must be a glob, such as "*.layers.1?.*", or a list of globs')
    outer = {module: name for name, module in model.named_modules()}
    chosen = set()
    for glob in globs:
        found = {
            each.module
            for each in layers
            if fnmatchcase(each.name, glob) or fnmatchcase(outer[each.module], glob)
        }
        if not found:
            names = ", ".join(repr(name) for name in dict.fromkeys([layers[0].name, layers[-1].name]))
            raise ValueError(f"layers={glob!r} matches no attention module; their names are like {names}")
        chosen |= found
    return [layer for layer in layers if layer.module in chosen]


def by_default(layers: list[Layer], model: PreTrainedModel) -> list[Layer]:
    """The language model's layers if there are towers around one, and otherwise all. CLIP's halves are equals."""
    if hasattr(model, "get_text_features") and not model.can_generate():
        return layers
    try:
        text = model.config.get_text_config()
    except ValueError:  # It has several.
        text = model.config.get_text_config(decoder=True)
    return [layer for layer in layers if _is_language(layer, type(text), model)] or layers


def _is_language(layer: Layer, text: type, model: PreTrainedModel) -> bool:
    configs = [getattr(module, "config", None) for module in (*layer.parents, layer.module)]
    configs = [config for config in configs if isinstance(config, PreTrainedConfig)]
    if not hasattr(configs[-1], "vocab_size") and type(configs[-1]) is not text:
        return False
    # The text config of an encoder-decoder model is its decoder's.
    reads_text = model.config.is_encoder_decoder and model.main_input_name == "input_ids"
    return reads_text or any(type(config) is text for config in configs)
