"""Self-attention with its projections."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from .._attention import PatternWith, arguments, attention
from .._backend import check_backend
from .._patterns import BlockPattern2d, TopKBlocks
from ._cache import AttentionCache, backward_pass
from ._checks import check_input
from ._reach import Patterns, Reach
from ._rotary import rotated


class BlockSparseAttention(nn.Module):
    """Multi-head self-attention over the tiles of `pattern`: `[batch, length, dim]` to the same shape.

    `kv_heads` (a divisor of `heads`) groups the keys and values, `head_dim` is `dim // heads` by default,
    `bias` is that of the four projections, and `dropout` acts in training only. `rotary` is the base of rotary
    positions, which turn the two halves of a head as in Llama. The other options are those of
    `blocksparse.attention`. The `state_dict` holds `q_proj`, `k_proj`, `v_proj` and `out_proj`.
    """

    __module__ = "blocksparse.nn"

    # For pickles from before these options.
    softcap: float | None = None
    rotary: float | None = None
    per_document: bool = False

    def __init__(
        self,
        dim: int,
        heads: int,
        pattern: Patterns,
        *,
        causal: bool | Literal["strict"],
        kv_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = True,
        scale: float | None = None,
        normalize: str = "softmax",
        window: int | None = None,
        alibi: Tensor | Sequence[float] | None = None,
        dropout: float = 0.0,
        softcap: float | None = None,
        rotary: float | None = None,
        per_document: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.heads = arguments.positive("dim", dim), arguments.positive("heads", heads)
        self.kv_heads = self.heads if kv_heads is None else arguments.positive("kv_heads", kv_heads)
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads={kv_heads} must divide heads={heads}")
        if head_dim is None and self.dim % self.heads:
            raise ValueError(f"heads={heads} must divide dim={dim}, unless head_dim is given")
        self.head_dim = (
            self.dim // self.heads if head_dim is None else arguments.positive("head_dim", head_dim)
        )
        if not isinstance(pattern, BlockPattern2d | TopKBlocks | Sequence):
            raise TypeError(
                f"pattern is a {type(pattern).__name__}; the layer takes a BlockPattern2d, such as a config's .time, "
                "a list with one for each head, or a TopKBlocks"
            )
        arguments.patterns(pattern, self.heads)
        arguments.distances(causal, window)
        arguments.normalization(normalize)
        check_backend(backend)
        self.pattern = tuple(pattern) if isinstance(pattern, Sequence) else pattern
        self.causal, self.normalize, self.window, self.backend = causal, normalize, window, backend
        self.scale = None if scale is None else arguments.number("scale", scale)
        self.dropout = arguments.probability("dropout", dropout)
        self.alibi = _slopes(alibi, self.heads)
        self.softcap = None if softcap is None else arguments.softcap(softcap)
        self.rotary = None if rotary is None else _base(rotary, self.head_dim)
        self.per_document = _flag("per_document", per_document)

        inner, shared = self.heads * self.head_dim, self.kv_heads * self.head_dim
        self.q_proj = nn.Linear(self.dim, inner, bias, device, dtype)
        self.k_proj = nn.Linear(self.dim, shared, bias, device, dtype)
        self.v_proj = nn.Linear(self.dim, shared, bias, device, dtype)
        self.out_proj = nn.Linear(inner, self.dim, bias, device, dtype)

    def new_cache(self, *, evict: bool = False) -> AttentionCache:
        """An empty cache. Passing it with each piece of a sequence equals passing the whole.

        With `evict`, it drops the keys that the pattern and the window hide from every later query.
        """
        if not self.causal:
            raise ValueError("a cache needs causal=True or 'strict'; causal=False sees later tokens")
        return AttentionCache(id(self), Reach(self.pattern, self.window) if _flag("evict", evict) else None)

    def forward(
        self,
        x: Tensor,
        *,
        cache: AttentionCache | None = None,
        key_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        offset: int | Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Attend over the tokens in `cache` and then `x`, and add `x` to the cache.

        `key_mask` and `document_ids` are `[batch, length]`, for the tokens of `x` alone. `offset` is the
        position of the sequence's first token: minus each row's amount of left padding, say. The cache
        remembers all three. `bias` is added to the scores, whose keys include the cached ones.
        """
        self._check(x, cache, offset)
        q, k, v = (
            project(x).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        held = 0 if cache is None else cache.length
        start = cache._offset if cache is not None and held else _start(offset, q)
        first = start + held if held else start
        if self.rotary is not None:
            q, k = rotated(q, k, self.rotary, first)
        attend = partial(
            attention,
            q,
            causal=self.causal,
            scale=self.scale,
            softcap=self.softcap,
            normalize=self.normalize,
            window=self.window,
            q_offset=first,
            kv_offset=start,
            per_document=self.per_document and document_ids is not None,
            alibi=self.alibi,
            dropout_p=self.dropout if self.training else 0.0,
            backend=self.backend,
        )
        if cache is None:
            return self._joined(
                attend(k, v, self.pattern, key_mask=key_mask, document_ids=document_ids, bias=bias)
            )

        new = {"k": k, "v": v}
        if key_mask is not None:
            new["key_mask"] = arguments.key_mask(key_mask, k)[:, None, :, None]
        if document_ids is not None:
            new["document_ids"] = arguments.document_ids(document_ids, k)[:, None, :, None]
        slots, documents, starts = cache._extended(new), cache._documents, None
        if cache._reach is not None and self.per_document and document_ids is not None:
            documents, starts = cache._with_documents(document_ids, start)
        if slots.has_dropped() and isinstance(bias, Tensor) and bias.shape[-1:] not in ((), (1,)):
            if bias.shape[-1] != slots.length:
                raise ValueError(
                    f"bias has shape {tuple(bias.shape)}; it must cover all {slots.length} tokens so far"
                )
            bias = bias.index_select(-1, slots.tokens(bias.device))
        means = None
        if isinstance(self.pattern, TopKBlocks) and not torch.compiler.is_compiling():
            means = cache._means
        pattern = PatternWith(self.pattern, slots.held() if slots.has_dropped() else (), starts, means)
        per_key = {name: slots.view(name)[:, 0, :, 0] for name in slots.stores if name not in ("k", "v")}
        heads = attend(slots.view("k"), slots.view("v"), pattern, bias=bias, **per_key)
        # The cache changes last, but not in a checkpoint's rerun, which torch may end inside the projection.
        result = self._joined(heads) if backward_pass() is None else None
        cache._owner, cache._slots, cache._offset, cache._documents = id(self), slots, start, documents
        if cache._reach is not None:
            # What stays is worked out in Rust, which a compiler cannot trace.
            (torch.compiler.disable(cache._evict) if torch.compiler.is_compiling() else cache._evict)(
                x.shape[1]
            )
        return self._joined(heads) if result is None else result

    def _joined(self, heads: Tensor) -> Tensor:
        result: Tensor = self.out_proj(heads.transpose(1, 2).flatten(2))
        return result

    def _check(self, x: Tensor, cache: AttentionCache | None, offset: object) -> None:
        if isinstance(x, Tensor) and x.dim() != 3:
            raise ValueError(
                f"BlockSparseAttention takes x of shape (batch, length, {self.dim}), got {tuple(x.shape)}"
            )
        # An adapter or a quantised layer may have taken the projection's place.
        if type(self.q_proj) is nn.Linear:
            check_input("BlockSparseAttention", x, self.dim, self.q_proj.weight)
        if cache is None:
            return
        if not isinstance(cache, AttentionCache) or (cache._owner is not None and cache._owner != id(self)):
            raise ValueError(
                f"cache={cache!r} is not this layer's; give each layer its own, from layer.new_cache()"
            )
        if cache._reach is not None and cache._reach != (self.pattern, self.window):
            raise ValueError(
                f"cache={cache!r} evicts for the pattern and window that the layer had when it was made; "
                "make a new one"
            )
        counts_documents = self.per_document and "document_ids" in cache._slots.stores and len(x) > 0
        if cache._reach is not None and cache.length and counts_documents != bool(cache._documents):
            raise ValueError(
                f"cache={cache!r} evicts for the per_document that the layer had when it was filled; make a new one"
            )
        if cache.length and offset is not None:
            raise ValueError(
                f"offset={offset} comes too late; give it with the first call, and the cache keeps it"
            )

    def extra_repr(self) -> str:
        options = {"dim": self.dim, "heads": self.heads, "pattern": self.pattern, "causal": self.causal}
        defaults = {"kv_heads": self.heads, "normalize": "softmax", "window": None, "dropout": 0.0}
        defaults |= {"softcap": None, "rotary": None, "per_document": False}
        options |= {
            name: getattr(self, name) for name, usual in defaults.items() if getattr(self, name) != usual
        }
        return ", ".join(f"{name}={value!r}" for name, value in options.items())


def _start(offset: int | Tensor | None, q: Tensor) -> int | Tensor:
    """A copy that the cache can keep, and wide enough to add its length to."""
    if offset is None:
        return 0
    for_all, _ = arguments.offset("offset", offset, q)
    return offset.to(torch.int64, copy=True) if isinstance(offset, Tensor) else for_all


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} must be True or False")
    return value


def _base(rotary: object, head_dim: int) -> float:
    base = arguments.number("rotary", rotary)
    if not 0 < base < math.inf:
        raise ValueError(f"rotary={rotary} must be a positive base, such as 10000.0, or None")
    if head_dim % 2:
        raise ValueError(f"rotary={rotary} turns pairs of features, so head_dim={head_dim} must be even")
    return base


def _slopes(alibi: Tensor | Sequence[float] | None, heads: int) -> Tensor | tuple[float, ...] | None:
    """A `Parameter` trains. Fixed slopes are kept as numbers, which `.half()` cannot round."""
    if alibi is None:
        return None
    if tuple(getattr(alibi, "shape", None) or [len(alibi)]) != (heads,):
        raise ValueError(f"alibi={alibi} must have one slope for each of the {heads} heads")
    return alibi if isinstance(alibi, nn.Parameter) else tuple(float(slope) for slope in alibi)
