"""Checks of the arguments that several layers take."""

import torch
from torch import Tensor


def check_pattern(pattern: object, kind: type) -> None:
    if not isinstance(pattern, kind):
        raise TypeError(
            f"pattern must be a {kind.__name__}, got {pattern!r:.80}; of a BlockSparseConfig, "
            "`latent` is the 1-D pattern and `time` the 2-D one"
        )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast would run a product of `x` in, if it would step in."""
    device = x.device.type
    if x.is_meta or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device) if x.is_floating_point() and x.dtype != torch.float64 else None


def check_input(layer: str, x: Tensor, features: int, weight: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{layer} takes a tensor x, got {type(x).__name__}")
    if x.ndim == 0 or x.shape[-1] != features:
        raise ValueError(f"{layer} takes x of shape (..., {features}), got {tuple(x.shape)}")
    if x.device != weight.device or (
        x.dtype != weight.dtype and not (autocast_dtype(x) and autocast_dtype(weight))
    ):
        raise ValueError(
            f"x of shape {tuple(x.shape)} is {x.dtype} on {x.device}, but the weight of {layer}, of shape "
            f"{tuple(weight.shape)}, is {weight.dtype} on {weight.device}; convert one of them with .to()"
        )
