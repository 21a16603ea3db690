"""From the mask that transformers would build to the arguments of `attention`.

Transformers describes a mask as nested closures over (batch, head, query, key), and gives that, with the
padding and the cache's offsets, to a mask function. `describe` recognises the usual closures by name, and tries
what it read against the function itself. Whatever else is there, `attention` evaluates on the pattern's tiles.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .._backend import UnsupportedError
from ._lazy import LazyMask
from ._masks import Mask

Function = Callable[..., Tensor]


def describe(**request: Any) -> Tensor:
    """The mask function that transformers calls, once for each kind of layer in a forward pass."""
    if torch.compiler.is_exporting():
        raise UnsupportedError(
            "blocksparse.hf reads the values of a model's mask, which torch.export cannot do; use torch.compile, "
            'or go back with model.set_attn_implementation("sdpa")'
        )
    # A static cache's offset is a tensor that it goes on to change.
    request |= {name: int(request[name]) for name in ("q_offset", "kv_offset") if name in request}
    request |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    positions = request.get("cache_position")
    if positions is None:
        queries, q_offset = request["q_length"], request.get("q_offset", 0)
        device = torch.device(request.get("device", "cpu"))
    else:  # Early 5.x releases.
        queries, device = len(positions), positions.device
        q_offset = (
            request["kv_offset"] + request["kv_length"] - queries if positions.is_meta else int(positions[0])
        )
    shape = (request["batch_size"], 1, queries, request["kv_length"])
    mask = Mask(q_offset=q_offset, kv_offset=request.get("kv_offset", 0))
    if all(shape):
        mask = _with_padding(
            _with_rules(mask, shape, device, request), shape[3], request.get("attention_mask")
        )
    make = functools.partial(masking_utils.eager_mask, **request)
    return LazyMask(mask, make, shape, request.get("dtype", torch.float32), device)


def _with_rules(mask: Mask, shape: tuple[int, ...], device: torch.device, request: dict[str, Any]) -> Mask:
    function = request.get("mask_function", masking_utils.causal_mask_function)
    batch, _, queries, keys = shape
    tokens = torch.arange(mask.kv_offset, mask.kv_offset + keys, device=device)
    rules = _Rules(slice(mask.q_offset, mask.q_offset + queries))
    rows = tokens.new_tensor(sorted({0, queries // 2, queries - 1})) + mask.q_offset
    truth = _evaluated(function, rows, request)
    try:
        rules.read(function, tokens.expand(batch, -1))
        read = rules.applied_to(mask)
        shown = _shown(read, rows, tokens)
        is_trusted = truth.is_meta or not (truth != shown if rules.is_whole else truth & ~shown).any()
    except (KeyError, TypeError, IndexError, RuntimeError):  # A known name with other contents.
        is_trusted = False
    if is_trusted and rules.is_whole:
        return read
    evaluated = masking_utils.add_offsets_to_mask_function(function, mask.q_offset, mask.kv_offset)
    looks_ahead = (
        rules.has_images
        or bool((truth & (tokens > rows[:, None])).any())
        or _shows_a_next_key(function, rules.queries, tokens, request)
    )
    return (read if is_trusted else mask)._replace(function=evaluated, looks_ahead=looks_ahead)


@dataclass
class _Rules:
    """The rules that a mask's closures join by "and"."""

    queries: slice
    is_whole: bool = True  # Otherwise the mask hides more than these do.
    causal: bool = False
    past_windows: list[int] = field(default_factory=list)
    windows: list[int] = field(default_factory=list)
    # A query sees the keys that share its labels.
    chunks: Tensor | None = None
    sequences: Tensor | None = None
    is_remapped: bool = False
    has_images: bool = False

    def read(self, function: Function, positions: Tensor) -> None:
        name, captured = _opened(function)
        match name:
            case "and_masks":
                for operand in captured["mask_functions"]:
                    self.read(operand, positions)
            case "or_masks" if (
                len(live := [f for f in captured["mask_functions"] if not self._is_idle(f)]) == 1
            ):
                self.read(live[0], positions)
            case "causal_mask_function":
                self.causal = True
            case "bidirectional_mask_function":
                pass
            case "sliding_window_overlay":
                self.past_windows.append(captured["sliding_window"])
            case "sliding_window_bidirectional_overlay":
                self.windows.append(captured["sliding_window"] + 1)
            case "chunked_overlay" if self.chunks is None:
                self.chunks = (positions - captured["left_padding"][:, None]) // captured["chunk_size"]
                self.windows.append(captured["chunk_size"])
            case "packed_sequence_mask_function" if self.sequences is None:
                self.sequences = captured["packed_sequence_mask"].gather(1, positions)
            case "remap_positions_for_packed_sequence":
                # Within a packed sequence the positions are consecutive, so distances do not change.
                self.is_remapped = True
                self.read(captured["mask_function"], captured["position_ids"].gather(1, positions))
            case _:
                self.is_whole = False

    def _is_idle(self, function: Function) -> bool:
        """Whether this is the overlay for an image's tokens, and no query is one."""
        name, captured = _opened(function)
        if name != "blockwise_overlay":
            return False
        is_idle = bool((captured["block_sequence_ids"][:, self.queries] < 0).all())
        self.has_images |= not is_idle
        return is_idle

    def applied_to(self, mask: Mask) -> Mask:
        if self.is_remapped and self.sequences is None:
            self.is_whole = False
            return mask
        self.is_whole &= self.causal or not self.past_windows
        window = min(self.windows + (self.past_windows if self.causal else []), default=None)
        mask = mask._replace(causal=self.causal, window=window, document_ids=self.chunks)
        if self.sequences is None:
            return mask
        if self.chunks is None:
            return mask._replace(document_ids=self.sequences, per_document=True)
        pairs = torch.stack([self.sequences, self.chunks], dim=2).flatten(0, 1)
        ids = pairs.unique(dim=0, return_inverse=True)[1].view_as(self.chunks)
        starts = torch.searchsorted(self.sequences, self.sequences)
        mask = mask._replace(document_ids=ids, per_document=True, document_starts=starts)
        if self.is_remapped:
            return mask
        # Early 5.x releases count chunks from the start of the row.
        starts_within = self.chunks.gather(1, (starts - 1).clamp(min=0)) == self.chunks.gather(1, starts)
        goes_on = self.chunks > self.chunks.gather(1, starts)
        return mask._replace(has_shifted_chunks=bool(((starts > 0) & starts_within & goes_on).any()))


def _opened(function: Function) -> tuple[str | None, dict[str, Any]]:
    """The name of the function of transformers that made a closure, and the closure's variables."""
    if getattr(function, "__module__", None) != masking_utils.__name__ or not hasattr(function, "__code__"):
        return None, {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__qualname__.partition(".<locals>")[0], {name: cell.cell_contents for name, cell in cells}


def _evaluated(function: Function, rows: Tensor, request: dict[str, Any]) -> Tensor:
    """What the queries at `rows` see by `function`, as `[batch, rows, keys]`."""
    indices = torch.arange(len(rows), device=rows.device)
    sample: dict[str, Any] = {"cache_position": indices} if "cache_position" in request else {}
    sample |= {"q_length": len(rows), "q_offset": 0, "attention_mask": None}
    sample |= {"mask_function": lambda batch, head, index, key: function(batch, head, rows[index], key)}
    seen: Any = masking_utils.sdpa_mask(**request | sample)
    return torch.select(seen, 1, 0)


def _shows_a_next_key(function: Function, queries: slice, tokens: Tensor, request: dict[str, Any]) -> bool:
    """Whether any query sees the token after it. A few sampled rows can miss an image."""
    rows = tokens[(tokens > queries.start) & (tokens <= queries.stop)] - 1
    if not len(rows):
        return False
    request = request | {"kv_length": 1, "kv_offset": 1}  # The one "key" is a distance.
    return bool(_evaluated(lambda b, h, row, step: function(b, h, row, row + step), rows, request).any())


def _shown(mask: Mask, rows: Tensor, tokens: Tensor) -> Tensor:
    """What the queries at `rows` see by `mask`."""
    distances = rows[:, None] - tokens
    shown = distances >= 0 if mask.causal else torch.ones_like(distances, dtype=torch.bool)
    if mask.window is not None:
        shown = shown & (distances.abs() < mask.window)
    if mask.document_ids is not None:
        shown = shown & (mask.document_ids[:, rows - mask.kv_offset, None] == mask.document_ids[:, None])
    return shown


def _with_padding(mask: Mask, keys: int, attention_mask: Tensor | None) -> Mask:
    if attention_mask is None:
        return mask
    is_real = attention_mask.bool()
    # A static cache is longer than the padding mask. Its unused slots are hidden.
    shown = torch.nn.functional.pad(is_real, (-mask.kv_offset, mask.kv_offset + keys - is_real.shape[1]))
    if is_real.all() and (mask.causal or shown.all()):
        return mask
    return mask._replace(origins=is_real.byte().argmax(dim=1).cpu(), key_mask=shown.contiguous())
