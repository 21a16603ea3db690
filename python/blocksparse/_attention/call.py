"""One checked call of attention, in the form that the kernels and the torch operators take."""

from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    """The fields are the operators' arguments, in order: tensors first, the differentiable ones leading."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None  # Four axes, each whole or of size 1, in `dtype`.
    alibi: Tensor | None  # In `dtype`.
    key_mask: Tensor | None
    document_ids: Tensor | None
    seeds: Tensor | None  # Two numbers below 2**32, when there is dropout.
    q_offsets: Tensor | None  # For each batch row, in place of `q_offset`.
    kv_offsets: Tensor | None
    q_offset: int
    kv_offset: int
    patterns: list[str]  # JSON: one for all heads, or one for each.
    least_distance: int  # A query's position less that of a key it sees lies between these two.
    most_distance: int
    scale: float | None
    normalize: str
    dropout_p: float
    backend: str  # "torch" off the CPU.

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.q.dtype)

    @property
    def factor(self) -> float:
        """`scale`, or its default."""
        return float(max(self.q.shape[3], 1) ** -0.5) if self.scale is None else self.scale

    def output_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the result, and of its statistics: each query's softmax shift, then its total."""
        batch, heads, queries, _ = self.q.shape
        return (batch, heads, queries, self.v.shape[3]), (2, batch, heads, queries)


DIFFERENTIABLE = Call._fields.index("alibi") + 1
TENSORS = Call._fields.index("kv_offsets") + 1

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? alibi, Tensor? key_mask, Tensor? document_ids, "
    "Tensor? seeds, Tensor? q_offsets, Tensor? kv_offsets, SymInt q_offset, SymInt kv_offset, "
    "str[] patterns, SymInt least_distance, SymInt most_distance, float? scale, str normalize, "
    "float dropout_p, str backend"
)

MAX_OFFSET = 2**60
FAR = 2**62  # Beyond every distance.


class Saved(NamedTuple):
    """What backward needs beside the call: the outputs and their gradients."""

    out: Tensor
    statistics: Tensor
    grad_out: Tensor
    grad_total: Tensor | None


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
