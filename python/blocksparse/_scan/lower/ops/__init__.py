"""The entries of the table, one module for each family of operators. A family loads when a step may need it."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..table import COMPLEX_TABLE, TABLE, Entry

# Tools that bundle a program find its modules by their import statements.
if TYPE_CHECKING:
    from . import (  # noqa: F401
        block_sparse,
        comparisons,
        complex_numbers,
        convolution,
        fourier,
        indexing,
        linear_algebra,
        pointwise,
        pooling,
        products,
        reductions,
        structure,
    )

# The commonest come first.
_FAMILIES = (
    *("pointwise", "structure", "reductions", "products", "comparisons", "indexing"),
    *("block_sparse", "complex_numbers", "convolution", "fourier", "linear_algebra", "pooling"),
)
# By family: the table's names once it has loaded. The table itself also has those that another thread is still adding.
_names: dict[str, frozenset[str]] = {}


def _load(family: str) -> frozenset[str]:
    if family not in _names:
        import_module(f".{family}", __name__)
        _names.setdefault(family, frozenset(TABLE))
    return _names[family]


def load_all() -> None:
    for family in _FAMILIES:
        _load(family)


def entry_named(name: str) -> Entry | None:
    return TABLE[name] if any(name in _load(family) for family in _FAMILIES) else None


def lowering_of(name: str) -> Callable[..., Any]:
    entry = entry_named(name)
    assert entry is not None, name
    return entry.lower


def complex_lowering_of(name: str) -> Callable[..., Any] | None:
    """Complex entries call real ones of many families."""
    load_all()
    return COMPLEX_TABLE.get(name)
