"""The patterns of a model's layers as an entry of its config, which `save_pretrained` writes.

"blocksparse": {"patterns": [JSON text, ...], "layers": {name: index, or an index for each head}}
"""

from typing import Any

from transformers import PreTrainedModel

from .._patterns import BlockPattern2d, PatternError
from .._patterns.top_k import read_time
from ..nn._reach import Patterns
from ._layers import Layer


def _key(layer: Layer, model: PreTrainedModel) -> str:
    """A name that stays the same when the weights are loaded under another head."""
    return layer.name if model.base_model is model else layer.name.removeprefix(f"{model.base_model_prefix}.")


def store(model: PreTrainedModel, chosen: dict[Layer, Patterns]) -> None:
    places: dict[str, int] = {}

    def place(pattern: Any) -> int | list[Any]:
        if isinstance(pattern, tuple):
            return [place(each) for each in pattern]
        return places.setdefault(pattern.to_json(), len(places))

    layers = {_key(layer, model): place(pattern) for layer, pattern in chosen.items()}
    model.config.blocksparse = {"patterns": list(places), "layers": layers}


def restore(model: PreTrainedModel, layers: list[Layer]) -> dict[Layer, Patterns]:
    entry = getattr(model.config, "blocksparse", None)
    if entry is None:
        raise ValueError(
            f"pattern=None, and the config of this {type(model).__name__} stores none; pass a pattern, "
            "which save_pretrained will then keep"
        )
    try:
        patterns = dict(enumerate(map(read_time, entry["patterns"])))
        stored: dict[str, Any] = {
            name: tuple(BlockPattern2d.from_json(patterns[each].to_json()) for each in at)
            if isinstance(at, list)
            else patterns[at]
            for name, at in entry["layers"].items()
        }
    except (PatternError, KeyError, TypeError, AttributeError) as error:
        raise PatternError(
            f'the config\'s "blocksparse" entry is damaged ({error!r}); pass a pattern'
        ) from error
    chosen = {layer: stored[_key(layer, model)] for layer in layers if _key(layer, model) in stored}
    if not chosen:
        raise ValueError(
            f"pattern=None, but the config stores patterns for other layers, such as {next(iter(stored), None)!r}, "
            f"than {layers[0].name!r} and the rest; pass a pattern"
        )
    return chosen
