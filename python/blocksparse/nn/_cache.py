"""The cache of a `BlockSparseAttention` layer."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .._attention import BlockMeans, arguments
from ._reach import Reach, Span, merged
from ._slots import Slots

# So many of a call's last tokens can always be taken back, as speculative decoding needs.
_REVOCABLE = 16

# For each batch row, each document's first token and the end of its last one.
Documents = list[dict[int, Span]]


def backward_pass() -> int | None:
    """The number of the one that is running."""
    number = -1 if torch.compiler.is_compiling() else torch._C._current_graph_task_id()
    return None if number == -1 else number


class AttentionCache:
    """What one `BlockSparseAttention` layer remembers of earlier tokens. Make it with `layer.new_cache()`."""

    def __init__(self, owner: int | None, reach: Reach | None = None) -> None:
        self._owner = owner  # The `id` of a layer, or None for the first that uses it.
        self._reach = reach  # None if nothing is evicted.
        self._offset: int | Tensor = 0
        # By argument of `attention`; masks and ids have one head, one wide.
        self._slots = Slots({})
        self._means = BlockMeans()
        # Only where tiles count from a document's first token, and that token may be evicted.
        self._documents: Documents = []
        # The backward pass in which it was made, copied or truncated, if any.
        self._set_in = backward_pass()

    @property
    def length(self) -> int:
        """The number of tokens so far, evicted ones included."""
        return self._slots.length

    @property
    def nbytes(self) -> int:
        """The memory that the cache's tensors take, with their room to grow."""
        return self._slots.nbytes + self._means.nbytes

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens. It is an error if the next ones need an evicted key."""
        length = arguments.integer("length", length)
        if not 0 <= length <= self.length:
            raise ValueError(f"length={length} is out of range; the cache holds {self.length} tokens")
        if self._reach is not None and not self._slots.holds(self._reach.needed(self._spans(), length)):
            raise ValueError(
                f"length={length} needs keys that this cache of {self.length} tokens has evicted; start again "
                "from truncate(0), or use new_cache(evict=False)"
            )
        self._slots = self._slots.truncated(length)
        self._means.truncate(length)
        self._set_in = backward_pass()
        self._documents = [
            {name: (start, min(stop, length)) for name, (start, stop) in row.items() if start < length}
            for row in (self._documents if length else [])
        ]

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Keep these batch rows, in this order and with repeats, as beam search needs."""
        rows = rows if isinstance(rows, Tensor) else torch.tensor(rows, device="cpu")
        if rows.dtype not in (torch.int64, torch.int32) or rows.dim() > 1:
            raise TypeError(f"rows={rows} must list the numbers of batch rows, in int64 or int32")
        rows = rows.reshape(-1)
        slots = self._slots.reordered(rows)
        if isinstance(self._offset, Tensor) and self._offset.dim():
            self._offset = self._offset.index_select(0, rows.to(self._offset.device))
        if self._documents:
            self._documents = [self._documents[row] for row in rows.tolist()]
        self._slots = slots
        self._means.reorder(rows)

    def __copy__(self) -> Self:
        twin = type(self)(self._owner)
        vars(twin).update(self.__getstate__(), _slots=self._slots.cloned(), _means=copy.copy(self._means))
        return twin

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        # A cache that is copied along with its layer belongs to the layer's copy.
        twin = type(self)(None)
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        if self._owner in memo:
            twin._owner = id(memo[self._owner])
        return twin

    # The means are left out, since they can be made again from the keys.
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_means", "_set_in")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_stores" in state:  # Release 0.1.
            state["_slots"] = Slots(state.pop("_stores"), state.pop("_length"))
        # An unpickled layer has another `id`.
        vars(self).update(vars(AttentionCache(None)) | state, _owner=None)

    def __repr__(self) -> str:
        return f"AttentionCache(length={self.length})"

    def _extended(self, new: dict[str, Tensor]) -> Slots:
        """The slots with `new` after the tokens held. The cache itself does not change."""
        if backward_pass() not in (None, self._set_in):
            raise RuntimeError(
                "the layer runs again in the backward pass, as under activation checkpointing, and would add its "
                "tokens to the cache twice; make the cache inside the checkpointed function, or copy one there that "
                "stays as it is until the backward"
            )
        if not self.length:
            return self._slots.extended(new)
        old, k = dict(self._slots.stores), new["k"]
        if (old["k"].shape[0], old["k"].dtype, old["k"].device) != (k.shape[0], k.dtype, k.device):
            raise ValueError(
                f"cache holds {old['k'].shape[0]} rows of {old['k'].dtype} on {old['k'].device}, but x gives "
                f"{k.shape[0]} rows of {k.dtype} on {k.device}; use cache.reorder(rows), or a new cache"
            )
        if old["k"].shape[1::2] != k.shape[1::2]:
            raise ValueError(
                f"cache holds {old['k'].shape[1]} heads of width {old['k'].shape[3]}, but this layer has "
                f"{k.shape[1]} of width {k.shape[3]}; give it to the layer that filled it"
            )
        if ("document_ids" in old) != ("document_ids" in new):
            raise ValueError("document_ids must be given with every call that uses one cache, or with none")
        if "key_mask" in old or "key_mask" in new:
            for stores in (old, new):
                if "key_mask" not in stores:
                    stores["key_mask"] = torch.ones_like(stores["k"][:, :1, :, :1], dtype=torch.bool)
        return self._slots._replace(stores=old).extended(new)

    def _with_documents(self, ids: Tensor, offset: int | Tensor) -> tuple[Documents, Tensor]:
        """The documents after tokens with these ids, and the position at which each token's document starts."""
        rows, starts = [], []
        offsets = torch.as_tensor(offset).expand(len(ids)).tolist()
        for known, names, shift in zip(
            self._documents or [{}] * len(ids), ids.tolist(), offsets, strict=True
        ):
            row = dict(known)
            # Padding, which has negative positions, starts no document.
            for token, name in enumerate(names, self.length):
                if token + shift >= 0:
                    row[name] = row[name][0] if name in row else token, token + 1
            rows.append(row)
            starts.append([row[name][0] + shift if name in row else 0 for name in names])
        return rows, torch.tensor(starts, dtype=torch.int64, device=ids.device).view(ids.shape)

    def _spans(self) -> set[Span]:
        if self._documents:
            return {span for row in self._documents for span in row.values()}
        offsets = self._offset.reshape(-1).tolist() if isinstance(self._offset, Tensor) else [self._offset]
        return {(-offset, self.length) for offset in offsets}

    def _evict(self, added: int) -> None:
        if self._reach is not None and self._slots.is_due():
            horizon = self.length - min(added, _REVOCABLE)
            needed = self._reach.needed(self._spans(), horizon)
            self._slots = self._slots.keeping(merged([*needed, (horizon, self.length)]))
