"""Block-sparse attention.

`api` checks the `arguments` into a `call` and picks a route: `flex` on CUDA where it fits, and otherwise
`ops`, which ties one of two kernels to autograd and the compilers. Both kernels, `native` (Rust) and
`gathered` (plain torch), work from the same cached `layouts`.
"""

from .api import attention

__all__ = ["attention"]
