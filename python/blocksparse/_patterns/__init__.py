"""Patterns: immutable values that say which blocks are on."""

from .config import BlockSparseConfig
from .errors import PatternError
from .pattern1d import BlockPattern1d
from .pattern2d import BlockPattern2d

__all__ = ["BlockPattern1d", "BlockPattern2d", "BlockSparseConfig", "PatternError"]
