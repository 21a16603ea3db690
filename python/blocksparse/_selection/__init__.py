"""Selecting leaves of trees and tensors of modules.

`tree` walks a tree and learns each tensor's names and owners, `selector` tests one such leaf,
and `masks` applies a selector across a tree.
"""

from .masks import Mask, combine, param_groups, partition
from .selector import m

__all__ = ["Mask", "combine", "m", "param_groups", "partition"]
