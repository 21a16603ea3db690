"""The attention function that transformers calls."""

import functools
import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._attention import PatternWith, attention
from .._backend import UnsupportedError
from .._patterns import BlockPattern2d, TopKBlocks
from ..nn._reach import Patterns, Reach, Runs, common
from ._cache import Loan
from ._lazy import LazyMask
from ._masks import Mask, escapes_the_choice, from_tensor

_EVERYTHING = BlockPattern2d.full(64)

# The options that `attend` honours, or that say again what the mask says.
_KNOWN = ("scaling", "dropout", "softcap", "position_bias", "s_aux", "sinks", "sliding_window", "is_causal")

# The keys that a model has chosen itself. We honour them only through a mask that holds the same choice.
_CHOICES = ("indices", "block_indices")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Returns `[batch, length, heads, width]`, and no weights."""
    _check(module, query, attention_mask, options)
    pattern, backend = module._blocksparse  # type: ignore[misc]
    loan: Loan | None = getattr(key, "_blocksparse", None)
    queries, tokens = query.shape[2], key.shape[2] if loan is None else loan.slots.length
    is_causal = (
        getattr(module, "is_causal", None) if options.get("is_causal") is None else options["is_causal"]
    )
    mask = _mask_of(module, attention_mask, query, key, tokens, is_causal, options)
    is_decoder = bool(is_causal or mask.causal)
    if queries > 1 and not mask.per_document and getattr(module, "layer_idx", None) == 0:
        _check_packing(module, mask, options.get("position_ids"))
    if mask.has_shifted_chunks:
        _warn_once(
            module,
            "chunks",
            "this release of transformers counts attention chunks from the start of a row, so a packed sequence "
            "differs from what it gives alone; upgrade transformers, or give each sequence its own row",
        )
    # Queries and keys from different sequences have no tiles in common.
    if pattern is not None and (is_decoder or mask.q_offset + queries == mask.kv_offset + tokens):
        pattern = _fitted(module, pattern, mask, is_decoder, tokens, options)
    else:
        pattern = None
    if pattern is None:
        pattern, mask = _EVERYTHING, mask._replace(origins=None, per_document=False, document_starts=None)

    bias = options.get("position_bias")
    if mask.bias is not None:
        bias = mask.bias if bias is None else bias + mask.bias
    # A model that computes with its mask or with a bias counts on getting every key.
    may_evict = is_decoder and bias is None and mask.visible is None
    reach = Reach(pattern, mask.window) if may_evict else None
    origins = [0] if mask.origins is None else mask.origins.tolist()
    held: Runs = ()
    means = (
        loan.layer.means(pattern.block_size, mask.key_mask, tokens - queries)
        if loan and isinstance(pattern, TopKBlocks)
        else None
    )
    if loan is not None:
        if loan.slots.has_dropped():
            held = loan.slots.held()
            mask, bias = _in_slots(mask, bias, loan, query.device)
        if loan.layer.note_reader(module, reach, origins) and held:
            _check_held(module, Reach(pattern, mask.window), origins, mask.q_offset, held)
    elif mask.kv_offset and is_decoder:
        _check_held(
            module, Reach(pattern, mask.window), origins, mask.q_offset, ((mask.kv_offset, mask.q_offset),)
        )

    shift = 0 if mask.origins is None else mask.origins
    key_mask, ids, starts = (
        None if each is None else each.to(query.device)
        for each in (mask.key_mask, mask.document_ids, mask.document_starts)
    )
    sinks = options.get("sinks") if options.get("s_aux") is None else options["s_aux"].view(-1, 1, 1)
    result = attention(  # type: ignore[call-overload, misc]
        query,
        key,
        value,
        PatternWith(pattern, held, starts, means, mask.visible, mask.function),
        causal=mask.causal,
        scale=None if scaling is None else float(scaling),
        softcap=options.get("softcap"),
        window=mask.window,
        q_offset=mask.q_offset - shift,
        kv_offset=mask.kv_offset - shift,
        key_mask=key_mask,
        document_ids=ids,
        per_document=mask.per_document,
        bias=bias,
        dropout_p=dropout,
        return_lse=sinks is not None,
        backend=backend,
    )
    if sinks is not None:
        # A sink is one more score in each softmax, whose value is 0.
        out, lse = result
        result = out * torch.sigmoid(lse[..., None] - sinks).to(out.dtype)
    return result.transpose(1, 2).contiguous(), None


def _unsupported(module: nn.Module, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(module).__name__} {cause}, which blocksparse.hf cannot honour; "
        'go back with model.set_attn_implementation("eager")'
    )


def _check(module: nn.Module, query: Tensor, mask: object, options: dict[str, Any]) -> None:
    source = type(module).__module__
    # Earlier 5.x releases put the choice into the mask only for eager attention and SDPA.
    is_in_mask = mask is not None and hasattr(sys.modules.get(source), "build_attention_mask_from_topk")
    for name in ("output_attentions", "head_mask", *(() if is_in_mask else _CHOICES), *_own_options(source)):
        if options.get(name) is not None and options[name] is not False:
            raise _unsupported(module, f"asks for {name}={options[name]!r:.40}")
    if not hasattr(module, "_blocksparse"):
        raise UnsupportedError(
            f"this {type(module).__name__} has no pattern. Its model may share a config object with one that "
            "blocksparse.hf.use changed; call use on this model too, or give it a config of its own"
        )
    if query.dim() != 4:
        raise _unsupported(
            module, f"has queries of shape {tuple(query.shape)}, not [batch, heads, length, width]"
        )
    if mask is not None and not isinstance(mask, Tensor):
        raise _unsupported(module, f"has a {type(mask).__name__} for its attention_mask, not a tensor")


@functools.cache
def _own_options(source: str) -> tuple[str, ...]:
    """What a model's eager attention takes and we do not know, as a later release of transformers may add."""
    eager = getattr(sys.modules.get(source), "eager_attention_forward", None)
    names = list(inspect.signature(eager).parameters)[5:] if eager else []
    return tuple(name for name in names if name not in _KNOWN)


def _mask_of(
    module: nn.Module,
    given: Tensor | None,
    query: Tensor,
    key: Tensor,
    tokens: int,
    is_causal: bool | None,
    options: dict[str, Any],
) -> Mask:
    batch, heads, queries, _ = query.shape
    if given is None:
        return Mask(True, options.get("sliding_window"), tokens - queries) if is_causal else Mask()
    if isinstance(given, LazyMask):
        # Once the values have been made, the model may have changed them.
        if given.made is None and given.shape == (batch, 1, queries, tokens):
            return given.description
        given = given.plain()
    scores = (batch, heads, queries, tokens)
    if given.dim() > 4 or any(
        size not in (1, whole) for size, whole in zip(given.shape[::-1], scores[::-1], strict=False)
    ):
        raise _unsupported(
            module, f"has an attention_mask of shape {tuple(given.shape)} for scores of shape {scores}"
        )
    if tokens != key.shape[2]:  # Evicted from our own cache, which has no unused slots.
        key = key.new_ones(()).expand(batch, 1, tokens, 1)
    # As in transformers, a layer that does not say is taken for a decoder's.
    positions, window = options.get("position_ids"), options.get("sliding_window")
    return from_tensor(given, query, key, positions, window, is_causal is not False)


def _in_slots(
    mask: Mask, bias: Tensor | None, loan: Loan, device: torch.device
) -> tuple[Mask, Tensor | None]:
    """What was said of each token, for the tokens that the cache still holds."""
    if all(each is None for each in (mask.key_mask, mask.document_ids, mask.visible, mask.function, bias)):
        return mask, bias
    tokens, function = loan.slots.tokens(device), mask.function
    key_mask, ids, visible, bias = (
        each if each is None or each.shape[-1] == 1 else each.to(device).index_select(-1, tokens)
        for each in (mask.key_mask, mask.document_ids, mask.visible, bias)
    )
    if function is not None:
        mask = mask._replace(function=lambda row, head, index, slot: function(row, head, index, tokens[slot]))
    return mask._replace(key_mask=key_mask, document_ids=ids, visible=visible), bias


def _warn_once(module: nn.Module, topic: str, message: str) -> None:
    """Once for each call of `use`, whose layers share the set."""
    warned = vars(module).setdefault("_blocksparse_warned", set())
    if topic not in warned:
        warned.add(topic)
        warnings.warn(message, stacklevel=3)


def _check_held(module: nn.Module, reach: Reach, origins: list[int], length: int, held: Runs) -> None:
    needed = reach.needed({(origin, length) for origin in origins}, length)
    if common(needed, held) != needed:
        _warn_once(
            module,
            "cache",
            f"the cache has dropped keys that {type(module).__name__} needs under its pattern, so the result "
            "differs from that without a cache; pass past_key_values=blocksparse.hf.new_cache(model), made anew",
        )


def _check_packing(module: nn.Module, mask: Mask, positions: Tensor | None) -> None:
    if positions is None or positions.dim() != 2 or positions.is_meta or mask.visible is not None:
        return
    lowest = positions.amin(1, keepdim=True)
    restarts = (positions[:, 1:] == lowest) & (positions[:, :-1] > lowest)
    if mask.key_mask is not None:
        is_real = mask.key_mask[:, mask.q_offset - mask.kv_offset :][:, : positions.shape[1]]
        if is_real.shape[1] != positions.shape[1]:
            return
        restarts = restarts & (is_real[:, 1:] & is_real[:, :-1]).to(restarts.device)
    if restarts.any():
        _warn_once(
            module,
            "packing",
            "position_ids start again within a row, but the model's mask lets those sequences see each other; "
            "transformers keeps packed sequences apart only with use_cache=False and no attention_mask",
        )


def _fitted(
    module: nn.Module, pattern: Patterns, mask: Mask, is_decoder: bool, tokens: int, options: dict[str, Any]
) -> Patterns | None:
    """The pattern for this call, with a warning if it will not do what was probably meant."""
    if any(options.get(name) is not None for name in _CHOICES):
        # Such a mask does not say where a padded sequence starts.
        _warn_once(
            module, "choice", f"{type(module).__name__} cannot take the pattern: it chooses its keys itself"
        )
        return None
    if mask.has_doubtful_origins and options.get("sliding_window") is None:
        _warn_once(
            module,
            "origins",
            "a 4-D attention_mask hides the first cached keys, but position_ids count them, and so do the "
            "pattern's tiles; if they are padding, pass position_ids that start at each row's first real token",
        )
    if isinstance(pattern, TopKBlocks) and pattern.k and escapes_the_choice(mask, is_decoder):
        _warn_once(
            module,
            "unchosen",
            "a TopKBlocks chooses among the earlier blocks of a query's sequence and window, whatever else a 4-D "
            "attention_mask says: it may choose blocks that this one hides, and a decoder sees all later ones that it "
            "shows; use a fixed pattern with such a mask",
        )
    if mask.causal:
        return pattern
    if isinstance(pattern, TopKBlocks) and pattern.k:
        return _choosing_from_the_past(pattern) if is_decoder else pattern
    # A decoder's function may be causal after all: it is not evaluated where the pattern is off.
    if (not is_decoder or mask.function is None or mask.looks_ahead) and _is_one_sided(pattern, tokens):
        _warn_once(
            module,
            "one-sided",
            f"{type(module).__name__} lets tokens see later ones, but its pattern has no tile above the diagonal "
            "(dense is the lower triangle); use BlockPattern2d.full or a window with after=..., or leave the layer "
            "out with layers=...",
        )
    return pattern


@functools.lru_cache(maxsize=64)
def _choosing_from_the_past(top: TopKBlocks) -> TopKBlocks:
    """Later blocks are left to the model's mask, so that they cannot sway a decoder's choice."""
    later = ~BlockPattern2d.dense(top.block_size)
    return TopKBlocks(top.block_size, top.k, later if top.always is None else top.always | later)


@functools.lru_cache(maxsize=64)
def _is_one_sided(pattern: Patterns, tokens: int) -> bool:
    fixed = pattern._fixed if isinstance(pattern, TopKBlocks) else pattern
    # A short input may end before the first tile above the diagonal.
    return not any(
        (each - BlockPattern2d.dense(each.block_size)).density(max(tokens // each.block_size + 1, 64))
        for each in ([fixed] if isinstance(fixed, BlockPattern2d) else fixed)
    )
