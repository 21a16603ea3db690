"""The entries of the table, one module for each family of operators."""

from functools import cache
from importlib import import_module

from ..table import TABLE, Entry
from . import comparisons, indexing, pointwise, products, reductions, structure

__all__ = ["comparisons", "indexing", "pointwise", "products", "reductions", "structure"]

_COMMON_NAMES = frozenset(TABLE)
# Most steps use none of these, and their first call is quicker without them.
_RARE_FAMILIES = "block_sparse", "complex_numbers", "convolution", "fourier", "linear_algebra", "pooling"


@cache
def load_all() -> None:
    for family in _RARE_FAMILIES:
        import_module(f".{family}", __name__)


def entry_named(name: str) -> Entry | None:
    if name not in _COMMON_NAMES:
        load_all()
    return TABLE.get(name)
