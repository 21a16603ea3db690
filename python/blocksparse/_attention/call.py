"""One checked call of attention, in the form that the kernels and the torch operators take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_OFFSET = 2**60
FAR = 2**62  # Beyond every distance.


class Call(NamedTuple):
    """Tensors come first, the differentiable ones leading.

    A query sees the blocks of its head's entry in `patterns` and those in `indices`, less what `mask` and the
    token rules hide. Every kind of pattern is expressed in these.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # Four axes, each whole or of size 1, in `dtype`.
    alibi: Tensor | None = None  # In `dtype`.
    key_mask: Tensor | None = None
    document_ids: Tensor | None = None
    seeds: Tensor | None = None  # Two numbers below 2**32, when there is dropout.
    q_offsets: Tensor | None = None  # For each batch row, in place of `q_offset`.
    kv_offsets: Tensor | None = None
    indices: Tensor | None = None  # In int64. Beside a pattern they are for each query, and outside it.
    mask: Tensor | None = None  # Like `bias` in shape, or [patches, 1, queries, keys] with a `mask_grid`.
    mask_grid: Tensor | None = None  # See `patches`.
    document_starts: Tensor | None = None  # See `PatternWith`, also for `held`.
    q_offset: int = 0
    kv_offset: int = 0
    patterns: Sequence[str] = ()  # JSON: one for all heads, one for each, or none.
    least_distance: int = -FAR  # A query's position less that of a key it sees lies between these two.
    most_distance: int = FAR
    scale: float | None = None
    normalize: str = "softmax"
    dropout_p: float = 0.0
    backend: str = "auto"  # A kernel gets "torch" off the CPU.
    block_size: int = 1  # Both are those of `indices`.
    query_block_size: int = 1
    softcap: float | None = None
    per_document: bool = False
    held: Sequence[int] = ()  # The start and then the stop of each run.

    def is_extended(self) -> bool:
        """Whether it needs a field that `BASIC` lacks."""
        return (
            self.indices is not None
            or self.mask is not None
            or self.softcap is not None
            or self.per_document
            or len(self.held) > 0
        )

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
TENSORS = Call._fields.index("document_starts") + 1

_TYPES = {
    **dict.fromkeys(Call._fields[:TENSORS], "Tensor?"),
    **dict.fromkeys(("q", "k", "v"), "Tensor"),
    **dict.fromkeys(("q_offset", "kv_offset", "least_distance", "most_distance"), "SymInt"),
    **dict.fromkeys(("block_size", "query_block_size"), "SymInt"),
    **dict.fromkeys(("scale", "softcap"), "float?"),
    **dict.fromkeys(("normalize", "backend"), "str"),
    "patterns": "str[]",
    "dropout_p": "float",
    "per_document": "bool",
    "held": "SymInt[]",
}


class Signature:
    """The fields of a `Call` that an operator takes as its first arguments.

    Exported programs hold them, so a released signature never changes: a new field needs a new operator.
    """

    def __init__(self, names: str) -> None:
        self.names = tuple(names.split())
        self.places = tuple(map(Call._fields.index, self.names))
        self.schema = ", ".join(f"{_TYPES[name]} {name}" for name in self.names)

    def arguments(self, call: Call) -> list[Any]:
        return [call[place] for place in self.places]

    def call(self, arguments: Sequence[Any]) -> Call:
        fields = dict(zip(self.names, arguments, strict=False))
        return Call(**{"v": fields["k"], **fields})


_BASIC_NAMES = (
    "q k v bias alibi key_mask document_ids seeds q_offsets kv_offsets q_offset kv_offset patterns "
    "least_distance most_distance scale normalize dropout_p backend"
)
BASIC = Signature(_BASIC_NAMES)
EXTENDED = Signature(
    f"{_BASIC_NAMES} indices mask mask_grid document_starts block_size query_block_size softcap "
    "per_document held"
)


class Saved(NamedTuple):
    """What backward needs beside the call: the outputs and their gradients."""

    out: Tensor
    statistics: Tensor
    grad_out: Tensor
    grad_total: Tensor | None


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
