"""Hands the masks that Rust paints to torch, in eager and in traced code."""

import math
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray

from .._native import patterns as native
from .._operators import define
from .arguments import length
from .errors import PatternError
from .value import Pattern

Device = torch.device | str | int | None

MAX_TENSOR_BYTES = 4 << 30


def check_fits(sizes: dict[str, int], item_bytes: int) -> None:
    # An empty tensor counts by its other axis, whose rows or strides are still computed.
    if math.prod(max(size, 1) for size in sizes.values()) * item_bytes > MAX_TENSOR_BYTES:
        asked = " by ".join(f"{name}={size}" for name, size in sizes.items())
        raise PatternError(
            f"{asked} takes more than the limit of {MAX_TENSOR_BYTES >> 30} GiB; "
            "attention and the layers take the pattern itself and need no mask"
        )


def painted(
    pattern: Pattern[Any], sizes: dict[str, SupportsIndex], enlarge: bool, device: Device, dtype: torch.dtype
) -> torch.Tensor:
    """A fresh tensor with these named axes, and an entry for each element (`enlarge`) or for each block."""
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype={dtype!r} must be a torch.dtype, such as torch.float32")
    if torch.compiler.is_compiling():
        mask: torch.Tensor = torch.ops.blocksparse.pattern_mask(pattern._json, list(sizes.values()), enlarge)
        return mask.to(torch.empty(0, device=device).device, dtype)
    shape = {name: length(name, size) for name, size in sizes.items()}
    check_fits(shape, dtype.itemsize)
    return torch.as_tensor(_paint(pattern._core, [*shape.values()], enlarge), dtype=dtype, device=device)


def _paint(
    core: native.Pattern1d | native.Pattern2d, shape: Sequence[int], enlarge: bool
) -> NDArray[np.bool]:
    mask = np.zeros(shape, np.bool)
    core.paint(mask, core.block_size() if enlarge else 1)
    return mask


# A compiler cannot follow a call into Rust, so it gets the painting as an operator of the pattern's JSON.
def _pattern_mask(json: str, shape: Sequence[int], enlarge: bool) -> torch.Tensor:
    check_fits({f"shape[{axis}]": size for axis, size in enumerate(shape)}, 1)
    core = native.Pattern1d.from_json(json) if len(shape) == 1 else native.Pattern2d.from_json(json)
    return torch.tensor(_paint(core, shape, enlarge), device="cpu")


def _fake_pattern_mask(json: str, shape: Sequence[int], enlarge: bool) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bool, device="cpu")


define("pattern_mask(str json, SymInt[] shape, bool enlarge) -> Tensor", _pattern_mask, _fake_pattern_mask)
