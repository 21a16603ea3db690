"""The mean keys of blocks, kept from one call to the next."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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
        self,
        blocks: NDArray[np.int64],
        first_new: int,
        like: Tensor,
        dtype: torch.dtype,
        fill: Callable[[Tensor, NDArray[np.bool_]], None],
    ) -> Tensor:
        """The means of `blocks`, for keys `like` these. `fill` writes those that it is told are missing.

        Tokens from `first_new` on are read in any case, since a call that failed may have seen others there.
        """
        (batch, heads, _, width), count = like.shape, blocks.shape[1]
        means, known = self._means, self._blocks
        kind = batch, heads, width, dtype, like.device
        if means is None or (*means.shape[:2], means.shape[3], means.dtype, means.device) != kind:
            means, known = None, np.empty((batch, 0, 3), np.int64)
        shared = min(count, known.shape[1])
        if means is None or means.shape[2] != count:
            # An inference tensor could not be updated by a later call outside that mode.
            with torch.inference_mode(False):
                resized = torch.zeros((batch, heads, count, width), dtype=dtype, device=like.device)
                if means is not None:
                    resized[:, :, :shared] = means[:, :, :shared]
            means = resized
        is_missing = np.ones((batch, count), dtype=bool)
        differs = blocks[:, :shared] != known[:, :shared]
        is_missing[:, :shared] = differs[..., 1] | differs[..., 2] | (blocks[:, :shared, 2] >= first_new)
        self._means = None
        fill(means, is_missing)
        self._blocks, self._means = blocks, means
        return means
