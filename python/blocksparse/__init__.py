"""Block-sparse attention, sparse layers and a fast scan for PyTorch."""

from ._backend import FallbackWarning, UnsupportedError

__all__ = ["FallbackWarning", "UnsupportedError"]
