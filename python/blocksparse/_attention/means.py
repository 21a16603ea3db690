"""The mean keys of blocks, kept from one call to the next."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._native import attention as native

Fill = Callable[[Tensor, NDArray[np.bool_]], None]

_UNKNOWN = -2


class BlockMeans:
    """A cache passes this with each call under a `TopKBlocks`, so that only new blocks are read.

    A block is known by its first and last tokens. Earlier keys must not change, except through `truncate`.
    """

    def __init__(self) -> None:
        self._means: Tensor | None = None  # [batch, key heads, candidates, width]
        self._blocks: NDArray[np.int64] = np.empty((0, 0, 3), np.int64)  # Number, first token, last token.

    @property
    def nbytes(self) -> int:
        return self._blocks.nbytes + (0 if self._means is None else self._means.nbytes)

    def truncate(self, length: int) -> None:
        """Forget the blocks that reach past the first `length` tokens."""
        self._blocks[self._blocks[..., 2] >= length] = _UNKNOWN

    def reorder(self, rows: Tensor) -> None:
        if self._means is not None:
            with torch.inference_mode(False):
                means = self._means.index_select(0, rows.to(self._means.device))
            self._means, self._blocks = means, self._blocks[rows.tolist()]

    def __copy__(self) -> Self:
        twin = type(self)()
        with torch.inference_mode(False):
            twin._means = None if self._means is None else self._means.clone()
        twin._blocks = self._blocks.copy()
        return twin

    def updated(
        self, candidates: native.Candidates, first_new: int, k: Tensor, dtype: torch.dtype, fill: Fill
    ) -> tuple[Tensor, NDArray[np.int64]]:
        """The candidates' means, and their numbers. `fill` writes the means that it is told are missing.

        Tokens from `first_new` on are read in any case, since a call that failed may have seen others there.
        """
        batch, heads, _, width = k.shape
        means, blocks, shape = self._means, self._blocks, (batch, heads, candidates.count(), width)
        if means is None or means.shape != shape or means.dtype != dtype or means.device != k.device:
            means, blocks = self._resized(shape, dtype, k.device)
        is_missing = np.empty(blocks.shape[:2], dtype=bool)
        self._means = None
        candidates.update_blocks(blocks.__dlpack__(), is_missing.__dlpack__(), first_new)
        fill(means, is_missing)
        self._means, self._blocks = means, blocks
        return means, blocks[..., 0]

    def _resized(
        self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, NDArray[np.int64]]:
        (batch, heads, count, width), old = shape, self._means
        blocks = np.full((batch, count, 3), _UNKNOWN, np.int64)
        # An inference tensor could not be updated by a later call outside that mode.
        with torch.inference_mode(False):
            means = torch.zeros(shape, dtype=dtype, device=device)
            kind = batch, heads, width, dtype, device
            if old is not None and (*old.shape[:2], old.shape[3], old.dtype, old.device) == kind:
                shared = min(count, old.shape[2])
                means[:, :, :shared], blocks[:, :shared] = old[:, :, :shared], self._blocks[:, :shared]
        return means, blocks
