"""Block-sparse attention, sparse layers and a fast scan for PyTorch."""

from . import deepspeed, hf, nn
from ._attention import BlockIndices, attention
from ._backend import FallbackWarning, UnsupportedError
from ._buffers import BufferDict, BufferList
from ._linear_attention import linear_attention
from ._loop import Loop, PrevTensorRef
from ._patterns import BlockPattern1d, BlockPattern2d, BlockSparseConfig, PatternError, TopKBlocks
from ._scan import ScanError, explain, scan, while_loop
from ._selection import Mask, combine, m, param_groups, partition

__version__ = "0.2.0"

__all__ = [
    "BlockIndices",
    "BlockPattern1d",
    "BlockPattern2d",
    "BlockSparseConfig",
    "BufferDict",
    "BufferList",
    "FallbackWarning",
    "Loop",
    "Mask",
    "PatternError",
    "PrevTensorRef",
    "ScanError",
    "TopKBlocks",
    "UnsupportedError",
    "attention",
    "combine",
    "deepspeed",
    "explain",
    "hf",
    "linear_attention",
    "m",
    "nn",
    "param_groups",
    "partition",
    "scan",
    "while_loop",
]
