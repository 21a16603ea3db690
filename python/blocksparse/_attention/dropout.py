"""Dropout's choices, from the hash in rust/attention/src/dropout.rs: both kernels drop the same weights."""

import torch
from torch import Tensor

_WORD = 2**32 - 1


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


def factors(seeds: Tensor, rows: Tensor, slots: Tensor, probability: float, dtype: torch.dtype) -> Tensor:
    """What dropout multiplies each weight by. `rows` count through `[batch, head, query]`."""
    of_rows, of_slots = (
        _mix(_mix(index & _WORD) ^ seed) for index, seed in zip((rows, slots), seeds, strict=True)
    )
    is_kept = _mix(of_rows ^ of_slots) >> 1 >= int(probability * 2**31)
    return is_kept.to(dtype) * (1 / (1 - probability) if probability < 1 else 0)
