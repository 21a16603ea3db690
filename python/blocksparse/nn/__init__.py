"""Layers that compute only what a pattern leaves on."""

from ._attention import BlockSparseAttention
from ._latent import LatentLinear, LatentMask, LatentMLP
from ._linear import BlockSparseLinear

__all__ = ["BlockSparseAttention", "BlockSparseLinear", "LatentLinear", "LatentMLP", "LatentMask"]
