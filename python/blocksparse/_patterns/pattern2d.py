"""Patterns over a matrix of tiles."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, Self, SupportsIndex

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from .._native import patterns as native
from .arguments import check_count, index_list, length, pair_list, to_numpy, whole
from .tensors import Device, painted
from .value import Pattern

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class BlockPattern2d(Pattern[native.Pattern2d]):
    """Selects (row, column) tiles: the row is the query block, and the column is the key block.

    Immutable and hashable. A rule holds for every length. Combine patterns with `|`, `&`, `-` and `~`.
    """

    __module__ = "blocksparse"
    __slots__ = ()

    @classmethod
    def dense(cls, block_size: SupportsIndex) -> Self:
        """The lower triangle with its diagonal, `col <= row`. For the whole matrix, use `full`."""
        return cls._wrap(native.Pattern2d.dense(whole("block_size", block_size)))

    @classmethod
    def from_pairs(cls, block_size: SupportsIndex, pairs: Iterable[Iterable[SupportsIndex]]) -> Self:
        """Exactly these (row, col) tiles: the diagonal is not implied, and pairs above it are kept."""
        return cls._wrap(
            native.Pattern2d.from_pairs(whole("block_size", block_size), pair_list("pairs", pairs))
        )

    @classmethod
    def from_grid(cls, block_size: SupportsIndex, grid: torch.Tensor | ArrayLike) -> Self:
        """The tiles that are true in a 2-D boolean array or tensor, which has one entry for each tile."""
        tiles = to_numpy(grid)
        if tiles.dtype != np.bool and tiles.size:
            kind = getattr(grid, "dtype", tiles.dtype)
            raise TypeError(f"grid must be boolean, not {kind}; pass grid != 0, or use from_pairs for pairs")
        if tiles.ndim != 2:
            raise ValueError(f"grid has shape {tiles.shape}; pass a 2-D array of [rows, cols] blocks")
        check_count("grid", int(np.count_nonzero(tiles)))
        return cls.from_pairs(block_size, np.argwhere(tiles))

    @classmethod
    def full(cls, block_size: SupportsIndex) -> Self:
        """Every tile."""
        return cls._wrap(native.Pattern2d.full(whole("block_size", block_size)))

    @classmethod
    def window(cls, block_size: SupportsIndex, before: SupportsIndex, after: SupportsIndex = 0) -> Self:
        """The band `row - before <= col <= row + after`, counted in blocks."""
        size = whole("block_size", block_size)
        return cls._wrap(native.Pattern2d.window(size, whole("before", before), whole("after", after)))

    @classmethod
    def columns(cls, block_size: SupportsIndex, indices: Iterable[SupportsIndex]) -> Self:
        """The listed columns of blocks: keys that every query sees."""
        size = whole("block_size", block_size)
        return cls._wrap(native.Pattern2d.columns(size, index_list("indices", indices)))

    @classmethod
    def rows(cls, block_size: SupportsIndex, indices: Iterable[SupportsIndex]) -> Self:
        """The listed rows of blocks: queries that see every key."""
        size = whole("block_size", block_size)
        return cls._wrap(native.Pattern2d.rows(size, index_list("indices", indices)))

    @classmethod
    def strided(cls, block_size: SupportsIndex, stride: SupportsIndex, offset: SupportsIndex = 0) -> Self:
        """The columns with `col % stride == offset`."""
        size = whole("block_size", block_size)
        return cls._wrap(native.Pattern2d.strided(size, whole("stride", stride), whole("offset", offset)))

    @classmethod
    def segments(cls, block_size: SupportsIndex, size: SupportsIndex) -> Self:
        """Squares of `size` blocks along the diagonal: `row // size == col // size`."""
        return cls._wrap(native.Pattern2d.segments(whole("block_size", block_size), whole("size", size)))

    @classmethod
    def random(cls, block_size: SupportsIndex, per_row: SupportsIndex, seed: SupportsIndex) -> Self:
        """`min(per_row, row + 1)` distinct columns `<= row`, fixed for good by the seed and the row."""
        size = whole("block_size", block_size)
        return cls._wrap(native.Pattern2d.random(size, whole("per_row", per_row), whole("seed", seed)))

    @classmethod
    def neighborhood(
        cls, block_size: SupportsIndex, shape: Iterable[SupportsIndex], window: Iterable[SupportsIndex]
    ) -> Self:
        """The blocks are the cells of a row-major grid of `shape`, and each sees the box `window` around it.

        The sizes of `window` are odd. At an edge the box moves inward. Blocks past the grid are off.
        """
        size = whole("block_size", block_size)
        return cls._wrap(
            native.Pattern2d.neighborhood(size, index_list("shape", shape), index_list("window", window))
        )

    def __invert__(self) -> Self:
        return self._wrap(self._core.complement())

    def is_active(self, row: SupportsIndex, col: SupportsIndex) -> bool:
        """Whether that tile is on."""
        return self._core.contains(whole("row", row), whole("col", col))

    def iter_cols(self, row: SupportsIndex, total_blocks: SupportsIndex) -> list[int]:
        """The active columns of a row that are below `total_blocks`, ascending."""
        columns: list[int] = self._core.row(whole("row", row), whole("total_blocks", total_blocks)).tolist()
        return columns

    def grid(
        self, rows: SupportsIndex, cols: SupportsIndex | None = None, device: Device = None
    ) -> torch.Tensor:
        """A boolean `[rows, cols]` tensor with one entry for each tile; square by default."""
        return painted(
            self, {"rows": rows, "cols": rows if cols is None else cols}, False, device, torch.bool
        )

    def mask(
        self,
        q_len: SupportsIndex,
        kv_len: SupportsIndex | None = None,
        device: Device = None,
        *,
        dtype: torch.dtype = torch.bool,
    ) -> torch.Tensor:
        """A `[1, 1, q_len, kv_len]` tensor of the tiles enlarged to tokens, with no causality inside a tile.

        It is boolean by default because torch's attention adds a float mask to the scores.
        """
        sizes = {"q_len": q_len, "kv_len": q_len if kv_len is None else kv_len}
        return painted(self, sizes, True, device, dtype)[None, None]

    def density(self, total_blocks: SupportsIndex) -> float:
        """The share of tiles that are on in a square of that many blocks a side; 0 for an empty one."""
        side = whole("total_blocks", total_blocks)
        return self._core.count(side) / side**2 if side else 0.0

    def materialize(self, total_blocks: SupportsIndex) -> Self:
        """The same tiles as an explicit list of pairs, inside a square of that many blocks a side."""
        return self._wrap(self._core.materialize(whole("total_blocks", total_blocks)))

    def to_block_mask(
        self,
        q_len: SupportsIndex,
        kv_len: SupportsIndex | None = None,
        *,
        causal: bool | Literal["strict"],
        device: Device = None,
    ) -> "BlockMask":
        """A `BlockMask` for flex attention, eager or compiled.

        `causal=True` also hides the keys after a query, and `"strict"` hides its own position as well.
        """
        from .flex import block_mask  # Importing flex attention takes about a second.

        queries, keys = length("q_len", q_len), length("kv_len", q_len if kv_len is None else kv_len)
        return block_mask(self._core, queries, keys, causal, device)

    def _runs(self, rows: int, cols: int, first_row: int = 0) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """`rows` block rows from `first_row` on, as `[rows + 1]` offsets into `[n, 2]` runs of columns.

        A row's runs are half-open, ascending, merged and clipped to `cols`.
        """
        first_row = length("first_row", first_row)
        offsets, runs = self._core.layout(first_row, first_row + length("rows", rows), length("cols", cols))
        return offsets.view(np.int64), runs.view(np.int64)

    def _read(self, text: str) -> None:
        self._hold(native.Pattern2d.from_json(text))
