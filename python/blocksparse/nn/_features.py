"""The active features of an axis, and moving them between full and compact tensors.

A layer keeps no index as a buffer: that would be state, and `to_empty` would leave garbage in it.
"""

import functools
import math
import operator

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._patterns import BlockPattern1d


@functools.lru_cache(maxsize=256)
def _find_groups(pattern_json: str, features: int) -> tuple[int, tuple[int, ...]]:
    """The widest groups that both the blocks and the axis divide into, and which of them are active."""
    pattern = BlockPattern1d.from_json(pattern_json)
    width = math.gcd(pattern.block_size, features) if features else 1
    runs = pattern._core.element_runs(features).tolist()
    return width, tuple(group for start, end in runs for group in range(start // width, end // width))


def _groups(pattern_json: str, features: int) -> tuple[int, tuple[int, ...]]:
    return _find_groups(pattern_json, features)


# What `torch.compiler.assume_constant_result` does, without the second that importing dynamo takes.
_groups._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=256)
def _cached_index(pattern_json: str, features: int, device: torch.device) -> Tensor:
    # The tensor outlives this call, so no recorder, transform or inference mode may leave its mark on it.
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        return torch.tensor(_groups(pattern_json, features)[1], dtype=torch.int64, device=device)


class ActiveFeatures:
    """What `pattern` leaves on among `features`, in groups so that copies move whole runs of memory."""

    def __init__(self, pattern: BlockPattern1d, features: int, like: Tensor) -> None:
        self._features = operator.index(features)
        self._width, groups = _groups(pattern._json, self._features)
        self._count = len(groups) * self._width
        self.is_everything = self._count == self._features
        self._start = groups[0] * self._width if groups else 0
        self._is_one_run = not groups or groups[-1] - groups[0] + 1 == len(groups)
        if torch.compiler.is_compiling() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            self._index = torch.tensor(groups, dtype=torch.int64, device=like.device)
        else:
            self._index = _cached_index(pattern._json, self._features, like.device)

    def take(self, full: Tensor, axis: int) -> Tensor:
        """The active part of `full` along an axis, counted from 0."""
        if self._is_one_run:
            return full if self.is_everything else full.narrow(axis, self._start, self._count)
        groups = torch.unflatten(full, axis, (-1, self._width))
        return groups.index_select(axis, self._index).flatten(axis, axis + 1)

    def spread(self, compact: Tensor) -> Tensor:
        """Undo `take` on the last axis, with zeros for the inactive features."""
        if self.is_everything:
            return compact
        if self._is_one_run:
            return torch.nn.functional.pad(compact, (self._start, self._features - self._start - self._count))
        axis = compact.ndim - 1
        full = compact.new_zeros(*compact.shape[:-1], self._features // self._width, self._width)
        return full.index_add_(axis, self._index, compact.unflatten(axis, (-1, self._width))).flatten(axis)

    def clear_others(self, full: Tensor) -> Tensor:
        """A copy of `full` with zeros, even for NaN, at the inactive features of its last axis."""
        groups = torch.ones(self._features // self._width, 1, dtype=torch.bool, device=full.device)
        is_inactive = groups.index_fill(0, self._index, False).expand(-1, self._width).flatten()
        return full.masked_fill(is_inactive, 0)
