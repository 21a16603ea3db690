"""Makes flex attention's `BlockMask` from a pattern's tiles, without looking at a single token."""

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention.flex_attention import BlockMask

from .._native import patterns as native
from .tensors import Device, check_fits

# Flex attention computes positions in int32.
_LARGEST_BLOCK = 2**31 - 1


def block_mask(
    pattern: native.Pattern2d, q_len: int, kv_len: int, causal: bool | Literal["strict"], device: Device
) -> BlockMask:
    if not isinstance(causal, bool) and causal != "strict":
        raise ValueError(f'causal={causal!r} must be True, False or "strict"')
    if max(q_len, kv_len) > _LARGEST_BLOCK:
        raise ValueError(f"q_len={q_len} and kv_len={kv_len} must be below 2**31 for flex attention")
    size = min(pattern.block_size(), _LARGEST_BLOCK)
    rows, cols = -(-q_len // size), -(-kv_len // size)
    check_fits({"query blocks": rows, "key blocks": cols}, 4 * torch.int32.itemsize)  # The four tables.
    tiles = np.zeros((rows, cols), np.bool)
    pattern.paint(tiles, 1)

    # Compiled flex attention skips `mask_mod` in full tiles. A tile cut by the edge counts as partial.
    if causal:
        tiles = np.tril(tiles)
    full = np.tril(tiles, -1) if causal else tiles.copy()
    full[q_len // size :] = full[:, kv_len // size :] = False
    partial = tiles & ~full

    grid = torch.as_tensor(tiles, device=device)
    least_distance = 1 if causal == "strict" else 0

    def in_tiles(batch: torch.Tensor, head: torch.Tensor, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
        return grid[q // size, kv // size]

    def in_past(batch: torch.Tensor, head: torch.Tensor, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
        return grid[q // size, kv // size] & (q - kv >= least_distance)

    tables: dict[str, Any] = {}
    for name, chosen in {"kv": partial, "full_kv": full, "q": partial.T, "full_q": full.T}.items():
        tables[f"{name}_num_blocks"], tables[f"{name}_indices"] = _block_lists(chosen, device)
    return BlockMask(
        seq_lengths=(q_len, kv_len),
        BLOCK_SIZE=(size, size),
        mask_mod=in_past if causal else in_tiles,
        **tables,
    )


def _block_lists(tiles: NDArray[np.bool], device: Device) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's number of tiles, and its columns with the active ones first."""
    counts = tiles.sum(axis=1, dtype=np.int32)
    columns = np.argsort(~tiles, axis=1, kind="stable").astype(np.int32, order="C")
    return torch.as_tensor(counts, device=device)[None, None], torch.as_tensor(columns, device=device)[
        None, None
    ]
