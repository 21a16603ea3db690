"""Layers that compute only what a pattern leaves on."""

from ._latent import LatentLinear, LatentMask, LatentMLP
from ._linear import BlockSparseLinear

__all__ = ["BlockSparseLinear", "LatentLinear", "LatentMLP", "LatentMask"]
