"""Blocks that each query chooses by their content."""

from typing import TYPE_CHECKING, Literal, Self, SupportsIndex

from torch import Tensor

from .._native import patterns as native
from . import pictures
from .arguments import whole
from .pattern2d import BlockPattern2d
from .value import Value

if TYPE_CHECKING:
    from .._attention import BlockIndices


class TopKBlocks(Value):
    """Each query and head sees its own block, the blocks of `always`, and the `k` best of the others.

    The best have the largest `q · mean(keys of the block)`, among those in which the query may see some key.
    Ties go to the lower block, and no gradient passes through the choice. Immutable and hashable.
    """

    __module__ = "blocksparse"
    __slots__ = ("_always", "_block_size", "_fixed", "_k")
    _always: BlockPattern2d | None
    _block_size: int
    # The tiles that are on whatever the content: the diagonal and `always`.
    _fixed: BlockPattern2d
    _k: int

    def __init__(
        self, block_size: SupportsIndex, k: SupportsIndex, always: BlockPattern2d | None = None
    ) -> None:
        if always is not None and not isinstance(always, BlockPattern2d):
            raise TypeError(f"always={always!r} must be a BlockPattern2d or None")
        core = None if always is None else always._core
        self._hold(native.TopK(whole("block_size", block_size), whole("k", k), core))

    @property
    def block_size(self) -> int:
        """The number of keys in a block, at least 1."""
        return self._block_size

    @property
    def k(self) -> int:
        """The number of blocks that each query chooses."""
        return self._k

    @property
    def always(self) -> BlockPattern2d | None:
        """The tiles that are seen without being chosen."""
        return self._always

    def select(
        self,
        q: Tensor,
        k: Tensor,
        *,
        causal: bool | Literal["strict"],
        window: int | None = None,
        q_offset: int | Tensor = 0,
        kv_offset: int | Tensor = 0,
        key_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        per_document: bool = False,
        backend: str = "auto",
    ) -> "BlockIndices":
        """The blocks that each query and head sees in `attention` with these arguments, fixed and chosen."""
        from .._attention import select_blocks  # That package imports this one.

        return select_blocks(
            self,
            q,
            k,
            causal=causal,
            window=window,
            q_offset=q_offset,
            kv_offset=kv_offset,
            key_mask=key_mask,
            document_ids=document_ids,
            per_document=per_document,
            backend=backend,
        )

    def __str__(self) -> str:
        always = "" if self._always is None else f" always=({self._always})"
        return f"block_size={self._block_size} top_k={self._k}{always}"

    def __repr__(self) -> str:
        always = "" if self._always is None else f", always={self._always!r}"
        return f"{type(self).__name__}(block_size={self._block_size}, k={self._k}{always})"

    def _repr_svg_(self) -> str:
        return pictures.as_svg([self._picture()])

    def _picture(self) -> tuple[str, native.Pattern2d]:
        return f"{self._k} chosen blocks and ", self._fixed._core

    def _hold(self, core: native.TopK) -> None:
        given = core.always()
        always = None if given is None else BlockPattern2d._wrap(given)
        own = BlockPattern2d.window(core.block_size(), 0)
        self._fill(
            _json=core.to_json(),
            _block_size=core.block_size(),
            _k=core.k(),
            _always=always,
            _fixed=own if always is None else own | always,
        )

    @classmethod
    def _wrap(cls, core: native.TopK) -> Self:
        top = object.__new__(cls)
        top._hold(core)
        return top

    def _read(self, text: str) -> None:
        self._hold(native.TopK.from_json(text))


def wrap_time(core: native.Pattern2d | native.TopK) -> BlockPattern2d | TopKBlocks:
    return TopKBlocks._wrap(core) if isinstance(core, native.TopK) else BlockPattern2d._wrap(core)


def read_time(text: str) -> BlockPattern2d | TopKBlocks:
    """Whichever of the two the JSON holds."""
    return wrap_time(native.read_time(text))
