"""Self-attention with its projections, and its cache for generation."""

from collections.abc import Sequence
from typing import Literal, Self

import torch
from torch import Tensor, nn

from .._attention import arguments, attention
from .._backend import check_backend
from .._patterns import BlockPattern2d
from ._checks import check_input


class AttentionCache:
    """What one `BlockSparseAttention` layer remembers of earlier tokens. Make it with `layer.new_cache()`."""

    def __init__(self, owner: int) -> None:
        self._owner = owner
        self._length = 0
        self._offset: int | Tensor = 0
        # By argument of `attention`, as [batch, heads, capacity, width]; masks and ids have 1 head, 1 wide.
        self._stores: dict[str, Tensor] = {}

    @property
    def length(self) -> int:
        """The number of tokens held."""
        return self._length

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        length = arguments.integer("length", length)
        if not 0 <= length <= self._length:
            raise ValueError(f"length={length} is out of range; the cache holds {self._length} tokens")
        self._length = length
        self._stores = self._stores if length else {}

    def reorder(self, rows: Tensor) -> None:
        """Keep these batch rows, in this order and with repeats, as beam search needs."""
        stores = {name: store.index_select(0, rows.to(store.device)) for name, store in self._stores.items()}
        if isinstance(self._offset, Tensor) and self._offset.dim():
            self._offset = self._offset.index_select(0, rows.to(self._offset.device))
        self._stores = stores

    def __copy__(self) -> Self:
        twin = type(self)(self._owner)
        twin._length, twin._offset = self._length, self._offset
        twin._stores = {name: store.clone() for name, store in self._stores.items()}
        return twin

    def __repr__(self) -> str:
        return f"AttentionCache(length={self._length})"

    def _extended(self, new: dict[str, Tensor], *, in_place: bool) -> dict[str, Tensor]:
        """The stores with `new` after the tokens held. Those stay, so a failure changes nothing."""
        if not self._length:
            return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in new.items()}
        old, k = dict(self._stores), new["k"]
        if (old["k"].shape[0], old["k"].dtype, old["k"].device) != (k.shape[0], k.dtype, k.device):
            raise ValueError(
                f"cache holds {old['k'].shape[0]} rows of {old['k'].dtype} on {old['k'].device}, but x gives "
                f"{k.shape[0]} rows of {k.dtype} on {k.device}; use cache.reorder(rows), or a new cache"
            )
        if ("document_ids" in old) != ("document_ids" in new):
            raise ValueError("document_ids must be given with every call that uses one cache, or with none")
        if "key_mask" in old or "key_mask" in new:
            for stores in (old, new):
                if "key_mask" not in stores:
                    stores["key_mask"] = torch.ones_like(stores["k"][:, :1, :, :1], dtype=torch.bool)
        return {name: self._append(old[name], tensor, in_place) for name, tensor in new.items()}

    def _append(self, store: Tensor, new: Tensor, in_place: bool) -> Tensor:
        start, end = self._length, self._length + new.shape[2]
        if not in_place:
            return torch.cat([store[:, :, :start], new], dim=2)
        is_frozen = store.requires_grad or (store.is_inference() and not torch.is_inference_mode_enabled())
        if end > store.shape[2] or is_frozen:
            # Doubling keeps the copying constant for each token.
            larger = store.new_empty(*store.shape[:2], 2 * end, store.shape[3])
            larger[:, :, :start] = store[:, :, :start]
            store = larger
        store[:, :, start:end] = new
        return store


class BlockSparseAttention(nn.Module):
    """Multi-head self-attention over the tiles of `pattern`: `[batch, length, dim]` to the same shape.

    `kv_heads` (a divisor of `heads`) groups the keys and values, `head_dim` is `dim // heads` by default,
    `bias` is that of the four projections, and `dropout` acts in training only. The other options are those
    of `blocksparse.attention`. The `state_dict` holds `q_proj`, `k_proj`, `v_proj` and `out_proj`.
    """

    __module__ = "blocksparse.nn"

    def __init__(
        self,
        dim: int,
        heads: int,
        pattern: BlockPattern2d | Sequence[BlockPattern2d],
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
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.heads = _positive("dim", dim), _positive("heads", heads)
        self.kv_heads = self.heads if kv_heads is None else _positive("kv_heads", kv_heads)
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads={kv_heads} must divide heads={heads}")
        if head_dim is None and self.dim % self.heads:
            raise ValueError(f"heads={heads} must divide dim={dim}, unless head_dim is given")
        self.head_dim = self.dim // self.heads if head_dim is None else _positive("head_dim", head_dim)
        arguments.patterns(pattern, self.heads)
        arguments.distances(causal, window)
        arguments.normalization(normalize)
        check_backend(backend)
        self.pattern = pattern if isinstance(pattern, BlockPattern2d) else tuple(pattern)
        self.causal, self.normalize, self.window, self.backend = causal, normalize, window, backend
        self.scale = None if scale is None else arguments.number("scale", scale)
        self.dropout = arguments.probability("dropout", dropout)
        self.alibi = _slopes(alibi, self.heads)

        inner, shared = self.heads * self.head_dim, self.kv_heads * self.head_dim
        self.q_proj = nn.Linear(self.dim, inner, bias, device, dtype)
        self.k_proj = nn.Linear(self.dim, shared, bias, device, dtype)
        self.v_proj = nn.Linear(self.dim, shared, bias, device, dtype)
        self.out_proj = nn.Linear(inner, self.dim, bias, device, dtype)

    def new_cache(self) -> AttentionCache:
        """An empty cache. Passing it with each piece of a sequence equals passing the whole."""
        if not self.causal:
            raise ValueError("a cache needs causal=True or 'strict'; causal=False sees later tokens")
        return AttentionCache(id(self))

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
        held, start = 0, 0 if offset is None else offset
        if cache is not None:
            held = cache._length
            start = cache._offset if held else start.clone() if isinstance(start, Tensor) else start
            new = {"k": k, "v": v}
            if key_mask is not None:
                new["key_mask"] = arguments.key_mask(key_mask, k)[:, None, :, None]
            if document_ids is not None:
                new["document_ids"] = arguments.document_ids(document_ids, k)[:, None, :, None]
            # Autograd needs the keys of earlier calls unchanged.
            stores = cache._extended(
                new, in_place=not (torch.is_grad_enabled() or torch.compiler.is_compiling())
            )
            whole = {name: store[:, :, : held + x.shape[1]] for name, store in stores.items()}
            k, v = whole["k"], whole["v"]
            key_mask, document_ids = (
                whole[name][:, 0, :, 0] if name in whole else None for name in ("key_mask", "document_ids")
            )
        out = attention(
            q,
            k,
            v,
            self.pattern,
            causal=self.causal,
            scale=self.scale,
            normalize=self.normalize,
            window=self.window,
            q_offset=start + held if held else start,
            kv_offset=start,
            key_mask=key_mask,
            document_ids=document_ids,
            alibi=self.alibi,
            bias=bias,
            dropout_p=self.dropout if self.training else 0.0,
            backend=self.backend,
        )
        result: Tensor = self.out_proj(out.transpose(1, 2).flatten(2))
        if cache is not None:
            cache._stores, cache._length, cache._offset = stores, held + x.shape[1], start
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
        if not isinstance(cache, AttentionCache) or cache._owner != id(self):
            raise ValueError(
                f"cache={cache!r} is not this layer's; give each layer its own, from layer.new_cache()"
            )
        if cache._length and offset is not None:
            raise ValueError(
                f"offset={offset} comes too late; give it with the first call, and the cache keeps it"
            )

    def extra_repr(self) -> str:
        options = {"dim": self.dim, "heads": self.heads, "pattern": self.pattern, "causal": self.causal}
        defaults = {"kv_heads": self.heads, "normalize": "softmax", "window": None, "dropout": 0.0}
        options |= {
            name: getattr(self, name) for name, usual in defaults.items() if getattr(self, name) != usual
        }
        return ", ".join(f"{name}={value!r}" for name, value in options.items())


def _positive(name: str, value: object) -> int:
    checked = arguments.integer(name, value)
    if checked < 1:
        raise ValueError(f"{name}={value} must be 1 or more")
    return checked


def _slopes(alibi: Tensor | Sequence[float] | None, heads: int) -> Tensor | tuple[float, ...] | None:
    """A `Parameter` trains. Fixed slopes are kept as numbers, which `.half()` cannot round."""
    if alibi is None:
        return None
    if tuple(getattr(alibi, "shape", None) or [len(alibi)]) != (heads,):
        raise ValueError(f"alibi={alibi} must have one slope for each of the {heads} heads")
    return alibi if isinstance(alibi, nn.Parameter) else tuple(float(slope) for slope in alibi)
