"""The memory of a cache: a slot for each token that is held, in order, with room to grow."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ._reach import Runs, common, count

# Evicting copies what stays, so it waits for this many new tokens, or for an eighth of those held.
_LEAST_WAIT = 16


class Slots(NamedTuple):
    """A change gives a new value and leaves this one's tokens alone, so a call that fails changes nothing."""

    stores: dict[str, Tensor]  # Each is [batch, heads, capacity, width].
    length: int = 0  # Of the sequence, dropped tokens included.
    # The tokens before `swept` that are held, and their number. All from `swept` on are held.
    kept: Runs = ()
    kept_count: int = 0
    swept: int = 0

    # Not properties, which dynamo cannot read from a named tuple in torch 2.10.
    def used(self) -> int:
        return self.kept_count + self.length - self.swept

    def has_dropped(self) -> bool:
        return self.kept_count < self.swept

    def held(self) -> Runs:
        if self.kept and self.kept[-1][1] == self.swept:
            return (*self.kept[:-1], (self.kept[-1][0], self.length))
        return (*self.kept, (self.swept, self.length)) if self.swept < self.length else self.kept

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self.stores.values())

    def view(self, name: str) -> Tensor:
        return self.stores[name][:, :, : self.used()]

    def tokens(self, device: torch.device) -> Tensor:
        """The number of the token in each slot."""
        return _listed(self.held()).to(device)

    def holds(self, runs: Runs) -> bool:
        return common(runs, self.held()) == runs

    def extended(self, new: dict[str, Tensor]) -> Self:
        if self.length:
            stores = {name: self._appended(self.stores[name], tensor) for name, tensor in new.items()}
        else:
            stores = {name: x.clone(memory_format=torch.contiguous_format) for name, x in new.items()}
        return self._replace(stores=stores, length=self.length + new["k"].shape[2])

    def _appended(self, store: Tensor, new: Tensor) -> Tensor:
        start, end = self.used(), self.used() + new.shape[2]
        # Autograd needs the keys of earlier calls unchanged.
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return torch.cat([store[:, :, :start], new], dim=2)
        is_frozen = store.requires_grad or (store.is_inference() and not torch.is_inference_mode_enabled())
        if end > store.shape[2] or is_frozen:
            # Growing by a share keeps the copying constant for each token. A large cache cannot afford to double.
            store = _with_capacity(store[:, :, :start], end + max(min(end, 1024), end // 4))
        store[:, :, start:end] = new
        return store

    def is_due(self) -> bool:
        """Whether enough has been added since the last eviction to pay for another."""
        return self.length - self.swept >= max(_LEAST_WAIT, self.kept_count // 8)

    def keeping(self, runs: Runs) -> Self:
        """Without the tokens outside `runs`."""
        held = self.held()
        kept, stores = common(held, runs), self.stores
        size = count(kept)
        if size < self.used():
            slots = torch.searchsorted(_listed(held), _listed(kept)).to(stores["k"].device)
            # A steady stream keeps its capacity, and a long prompt gives it back.
            capacity = stores["k"].shape[2]
            if capacity > 4 * (size + _LEAST_WAIT):
                capacity = 2 * (size + _LEAST_WAIT)
            stores = {name: _with_capacity(x.index_select(2, slots), capacity) for name, x in stores.items()}
        return type(self)(stores, self.length, kept, size, self.length)

    def truncated(self, length: int) -> Self:
        if not length:
            return type(self)({})
        kept = common(self.kept, ((0, length),))
        return type(self)(self.stores, length, kept, count(kept), min(self.swept, length))

    def reordered(self, rows: Tensor) -> Self:
        return self._replace(
            stores={name: x.index_select(0, rows.to(x.device)) for name, x in self.stores.items()}
        )

    def cloned(self) -> Self:
        return self._replace(stores={name: store.clone() for name, store in self.stores.items()})


def _with_capacity(tokens: Tensor, capacity: int) -> Tensor:
    store = tokens.new_empty(*tokens.shape[:2], capacity, tokens.shape[3])
    store[:, :, : tokens.shape[2]] = tokens
    return store


def _listed(runs: Runs) -> Tensor:
    starts, stops = torch.tensor(runs, dtype=torch.int64, device="cpu").view(-1, 2).unbind(1)
    sizes = stops - starts
    return torch.arange(count(runs), device="cpu") + (stops - sizes.cumsum(0)).repeat_interleave(sizes)
