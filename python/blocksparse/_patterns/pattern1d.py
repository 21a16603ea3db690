"""Patterns over a feature axis."""

from collections.abc import Iterable
from typing import Self, SupportsIndex

import numpy as np
import torch

from .._native import patterns as native
from .arguments import index_list, length, share_of, to_numpy, whole
from .tensors import Device, check_fits, painted
from .value import Pattern


class BlockPattern1d(Pattern[native.Pattern1d]):
    """Selects blocks of a feature ("latent") axis. Immutable and hashable; combine with `|`, `&` and `-`."""

    __module__ = "blocksparse"
    __slots__ = ()

    @classmethod
    def dense(cls, block_size: SupportsIndex) -> Self:
        """Every block."""
        return cls._wrap(native.Pattern1d.from_blocks(whole("block_size", block_size), None))

    @classmethod
    def from_blocks(cls, block_size: SupportsIndex, blocks: Iterable[SupportsIndex]) -> Self:
        """Only these blocks. Order and repeats do not matter, and an empty list turns nothing on."""
        size = whole("block_size", block_size)
        return cls._wrap(native.Pattern1d.from_blocks(size, index_list("blocks", blocks)))

    @classmethod
    def from_scores(cls, block_size: SupportsIndex, scores: torch.Tensor, density: float) -> Self:
        """The blocks whose per-element `scores` have the largest sum.

        It keeps `density` of the blocks, rounded up. Ties go to the lower index.
        """
        size = max(whole("block_size", block_size), 1)
        values = to_numpy(scores)
        if values.dtype.kind not in "biuf":
            raise TypeError(f"scores must hold real numbers, not {values.dtype}")
        if values.ndim != 1:
            raise ValueError(f"scores has shape {values.shape}; pass one score for each element, in 1-D")
        starts = np.arange(0, len(values), min(size, len(values) + 1))
        with np.errstate(invalid="ignore", over="ignore"):
            sums = np.add.reduceat(values, starts, dtype=np.float64)
        if np.isnan(sums).any():
            raise ValueError(f"scores sum to NaN in block {np.isnan(sums).argmax()}; use nan_to_num first")
        return cls.from_blocks(size, np.argsort(-sums, kind="stable")[: share_of(len(sums), density)])

    def is_block_active(self, block_idx: SupportsIndex) -> bool:
        """Whether that block is on."""
        return self._core.contains(whole("block_idx", block_idx))

    def mask(
        self, elements: SupportsIndex, device: Device = None, *, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """A fresh `[1, 1, 1, elements]` tensor of 1 and 0, of the default float dtype unless one is given."""
        dtype = torch.get_default_dtype() if dtype is None else dtype
        return painted(self, {"elements": elements}, True, device, dtype)[None, None, None]

    def indices(self, elements: SupportsIndex, device: Device = None) -> torch.Tensor:
        """The int64 positions of the active elements among the first `elements`, ascending."""
        starts, ends = self._core.element_runs(length("elements", elements)).view(np.int64).T
        sizes = ends - starts
        count = int(sizes.sum())
        check_fits({"active elements": count}, torch.int64.itemsize)
        positions = np.arange(count, dtype=np.int64)
        positions += np.repeat(ends - sizes.cumsum(), sizes)
        return torch.as_tensor(positions, device=device)

    def _read(self, text: str) -> None:
        self._hold(native.Pattern1d.from_json(text))
