"""The entries of the table, one module for each family of operators."""

from . import (
    comparisons,
    complex_numbers,
    convolution,
    indexing,
    linear_algebra,
    pointwise,
    pooling,
    products,
    reductions,
    structure,
)

__all__ = [
    "comparisons",
    "complex_numbers",
    "convolution",
    "indexing",
    "linear_algebra",
    "pointwise",
    "pooling",
    "products",
    "reductions",
    "structure",
]
