"""A transformers cache that drops the keys which no later query can see.

A cache is not told of masks or layers. So it marks the keys that it hands out, and the attention function, on
finding the mark, says what it will need. Keys that never reach attention as they were handed out are all kept.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, cache_utils

from .._attention import BlockMeans
from .._scan.torch_private import version
from ..nn._reach import Reach, Runs, merged
from ..nn._slots import Slots
from ._name import NAME


class Loan(NamedTuple):
    """The mark on a tensor of keys."""

    layer: "EvictingLayer"
    slots: Slots


class _Shared(NamedTuple):
    """A copy of a cache serves the same model, unless that is copied too, and must see its config change."""

    config: PreTrainedConfig | None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Shared":
        return _Shared(memo.get(id(self.config), self.config))


def _hide_the_same(old: Tensor | None, new: Tensor | None, tokens: int) -> bool:
    """Of the first so many tokens."""
    if old is None or new is None:
        return all(each is None or bool(each[:, :tokens].all()) for each in (old, new))
    return torch.equal(old[:, :tokens], new[:, :tokens])


class EvictingLayer(cache_utils.CacheLayerMixin):
    is_croppable = True
    supports_early_init = False

    def __init__(self, is_sliding: bool) -> None:
        # Transformers takes the sizes of a sliding mask from the first layer that says so.
        self.is_sliding = is_sliding
        self.reset()

    def reset(self) -> None:
        self._slots = Slots({})
        self._means: dict[int, BlockMeans] = {}
        # Several layers may share these keys. A reach of None needs them all.
        self._readers: dict[int, tuple[Reach | None, set[int]]] = {}
        self._reader = _Shared(None)
        # What the means were taken from: the keys that were not hidden, and the count of changes to the keys.
        self._key_mask: Tensor | None = None
        self._version = 0
        # Whether it has handed out keys with gaps, and our attention has not yet come for them.
        self.is_unread = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Copied keys count their changes afresh.
        vars(self).update(state, _version=-1)

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return bool(self._slots.stores)

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        if not self.is_initialized:
            return None
        keys = self._slots.view("k")
        keys._blocksparse = Loan(self, self._slots)  # type: ignore[attr-defined]
        return keys

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._slots.view("v") if self.is_initialized else None

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes + sum(means.nbytes for means in self._means.values())

    def means(self, block_size: int, key_mask: Tensor | None, earlier: int) -> BlockMeans:
        """`key_mask` covers every token, and may differ from the last call's on the `earlier` ones."""
        if not _hide_the_same(self._key_mask, key_mask, earlier):
            self._means = {}
        self._key_mask = None if key_mask is None else key_mask.clone()
        if block_size not in self._means:
            self._means[block_size] = BlockMeans()
        return self._means[block_size]

    def _changes(self) -> int:
        return version(self._slots.stores["k"]) if self.is_initialized else 0

    def _forget_means_of_edited_keys(self) -> None:
        if self._changes() != self._version:
            self._means = {}

    def note_reader(self, module: nn.Module, reach: Reach | None, origins: list[int]) -> bool:
        """Whether this is news."""
        self._reader, self.is_unread = _Shared(getattr(module, "config", None)), False
        before = self._readers.get(id(module))
        self._readers[id(module)] = reach, set(origins)
        return before != self._readers[id(module)]

    def _needed(self, length: int) -> Runs:
        readers = list(self._readers.values()) or [(None, set())]
        return merged(
            run
            for reach, origins in readers
            for run in (
                reach.needed({(origin, length) for origin in origins}, length) if reach else [(0, length)]
            )
        )

    @torch.compiler.disable
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        slots, config = self._slots, self._reader.config
        if config is not None and config._attn_implementation != NAME:
            raise ValueError(
                f"past_key_values is from blocksparse.hf.new_cache, but the model has gone back to "
                f"{config._attn_implementation} attention, which needs every key; use another cache"
            )
        if slots.length and slots.stores["k"].shape[0] != key_states.shape[0]:
            raise ValueError(
                f"past_key_values holds {slots.stores['k'].shape[0]} rows, but the input has {key_states.shape[0]}; "
                "use a new cache, or batch_repeat_interleave"
            )
        self._forget_means_of_edited_keys()
        # Evicting before adding lets assisted generation take back the tokens of the last call.
        if self._readers and slots.is_due():
            slots = slots.keeping(self._needed(slots.length))
        self._slots = slots.extended({"k": key_states, "v": value_states})
        self._version, self.is_unread = self._changes(), slots.has_dropped()
        return self.keys, self.values

    def crop(self, tokens_to_remove: int) -> None:
        """Takes a negative number of tokens. Early 5.x releases pass the length to keep instead."""
        total, count = self._slots.length, int(tokens_to_remove)
        length = min(count, total) if count > 0 else max(total + count, 0)
        if not self._slots.holds(self._needed(length)):
            raise ValueError(
                f"crop({count}) needs keys that this cache of {total} tokens has evicted; use a new cache"
            )
        self._slots, self.is_unread = self._slots.truncated(length), False
        for means in self._means.values():
            means.truncate(length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._forget_means_of_edited_keys()
        self._slots = self._slots.reordered(beam_idx)
        self._version = self._changes()
        if self._key_mask is not None:
            self._key_mask = self._key_mask.index_select(0, beam_idx.to(self._key_mask.device))
        for means in self._means.values():
            means.reorder(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            k = self._slots.stores["k"]
            self.reorder_cache(torch.arange(len(k), device=k.device)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.reorder_cache(torch.arange(len(self._slots.stores["k"])).repeat_interleave(repeats))

    def get_seq_length(self) -> int:
        return self._slots.length

    def get_mask_sizes(self, query_length: int | Tensor) -> tuple[int, int]:
        """Masks cover every token, evicted or not. Early 5.x releases pass the queries' positions."""
        return self._slots.length + (
            len(query_length) if isinstance(query_length, Tensor) else query_length
        ), 0

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length

    def lazy_initialization(self, *states: Tensor) -> None:
        """Nothing is allocated before the first tokens come."""


def _nbytes(layer: object) -> int:
    if isinstance(layer, EvictingLayer):
        return layer.nbytes
    return sum(x.nbytes for x in torch.utils._pytree.tree_leaves(vars(layer)) if isinstance(x, Tensor))


class EvictingCache(cache_utils.DynamicCache):
    """Make it with `blocksparse.hf.new_cache`. Layers that are not plain attention keep their usual cache."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config=config)
        plain = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
        self.layers = [
            EvictingLayer(getattr(each, "is_sliding", False)) if type(each) in plain else each
            for each in self.layers
        ]
        self._last_updated = 0

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self.layers and getattr(self.layers[self._last_updated], "is_unread", False):
            raise ValueError(
                "past_key_values is from blocksparse.hf.new_cache and has evicted keys, but the rest "
                "went to other attention, which needs every key; call blocksparse.hf.use on this model, "
                "and use a new cache"
            )
        self._last_updated = layer_idx
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    @property
    def nbytes(self) -> int:
        """The memory that the cache's tensors take, with their room to grow."""
        return sum(map(_nbytes, self.layers))


class EvictingEncoderDecoderCache(cache_utils.EncoderDecoderCache):
    @property
    def nbytes(self) -> int:
        """The memory that the tensors of both caches take."""
        return sum(map(_nbytes, [*self.self_attention_cache.layers, *self.cross_attention_cache.layers]))


def cache_for(config: PreTrainedConfig) -> cache_utils.Cache:
    if config.is_encoder_decoder:
        return EvictingEncoderDecoderCache(EvictingCache(config), cache_utils.DynamicCache())
    return EvictingCache(config)
