"""Rotary positions."""

import torch
from torch import Tensor


def rotated(q: Tensor, k: Tensor, base: float, first: int | Tensor) -> tuple[Tensor, Tensor]:
    """q and k, `[batch, heads, length, width]`, with the two halves of each head turned by its position.

    `first` is the position of the first token, for all batch rows or for each.
    """
    length, width = q.shape[2:]
    # In float32 an angle is off by a hundredth at position 100,000. MPS has no float64.
    exact = torch.float32 if q.device.type == "mps" else torch.float64
    if isinstance(first, Tensor):
        positions = first.to(q.device).view(-1, 1, 1) + torch.arange(length, dtype=exact, device=q.device)
    else:
        positions = torch.arange(first, first + length, device=q.device)
    frequencies = torch.logspace(0, 2 / width - 1, width // 2, base, dtype=exact, device=q.device)
    # With the first half's angles negated, a turn is `x * cos + (x with its halves swapped) * sin`.
    angles = positions.unsqueeze(-1) * torch.cat([-frequencies, frequencies])
    wide = torch.promote_types(q.dtype, torch.float32)
    cos, sin = angles.cos().to(wide), angles.sin().to(wide)
    q, k = (torch.addcmul(x * cos, x.roll(width // 2, 3), sin).to(x.dtype) for x in (q, k))
    return q, k
