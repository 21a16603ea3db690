"""Layers that compute only what a pattern leaves on, and `Scan`."""

from ._attention import BlockSparseAttention
from ._latent import LatentLinear, LatentMask, LatentMLP
from ._linear import BlockSparseLinear
from ._scan import Scan

__all__ = ["BlockSparseAttention", "BlockSparseLinear", "LatentLinear", "LatentMLP", "LatentMask", "Scan"]
