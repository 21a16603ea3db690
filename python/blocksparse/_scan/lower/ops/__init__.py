"""The entries of the table, one module for each family of operators."""

from . import (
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

__all__ = [
    "block_sparse",
    "comparisons",
    "complex_numbers",
    "convolution",
    "fourier",
    "indexing",
    "linear_algebra",
    "pointwise",
    "pooling",
    "products",
    "reductions",
    "structure",
]
