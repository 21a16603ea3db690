"""Block-sparse attention.

`api` checks the `arguments` into a `call`, in which `forms` expresses every kind of pattern. `route` then picks
`flex` on CUDA where it fits, and otherwise one of two kernels, which `ops` ties to autograd and the compilers.
Both kernels, `native` (Rust) and `gathered` (plain torch), work from the same `layouts`.
"""

from .api import attention, select_blocks
from .forms import PatternWith
from .indices import BlockIndices
from .means import BlockMeans

__all__ = ["BlockIndices", "BlockMeans", "PatternWith", "attention", "select_blocks"]
