"""Patterns: immutable values that say which blocks are on."""

import torch
from torch.utils import _pytree

from .config import BlockSparseConfig
from .errors import PatternError
from .pattern1d import BlockPattern1d
from .pattern2d import BlockPattern2d
from .top_k import TopKBlocks

__all__ = ["BlockPattern1d", "BlockPattern2d", "BlockSparseConfig", "PatternError", "TopKBlocks"]

for _class in (BlockPattern1d, BlockPattern2d, BlockSparseConfig, TopKBlocks):
    # Unpickling only parses JSON, so a checkpoint may hold a pattern under `weights_only=True`.
    torch.serialization.add_safe_globals([_class])
    # `torch.export` takes no other kind of object as an argument.
    _pytree.register_constant(_class)
