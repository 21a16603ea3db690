"""Hands the masks that Rust paints to torch."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from .errors import PatternError

Device = torch.device | str | int | None

MAX_TENSOR_BYTES = 4 << 30


def check_fits(sizes: dict[str, int], dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype={dtype!r} must be a torch.dtype, such as torch.float32")
    if math.prod(sizes.values()) * dtype.itemsize > MAX_TENSOR_BYTES:
        asked = " by ".join(f"{name}={size}" for name, size in sizes.items())
        raise PatternError(
            f"{asked} of {dtype} is larger than the limit of {MAX_TENSOR_BYTES >> 30} GiB on one tensor; "
            "attention and the layers take the pattern itself and need no mask"
        )


def blank(sizes: dict[str, int], dtype: torch.dtype) -> NDArray[np.bool]:
    """A cleared mask with these named axes, if it is within the limit once it has become `dtype`."""
    check_fits(sizes, dtype)
    return np.zeros(tuple(sizes.values()), np.bool)
