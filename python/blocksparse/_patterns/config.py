"""The pair of patterns that configures a model."""

from typing import Self, SupportsIndex

from .._native import patterns as native
from . import pictures
from .arguments import whole
from .pattern1d import BlockPattern1d
from .pattern2d import BlockPattern2d
from .top_k import TopKBlocks, wrap_time
from .value import Value


class BlockSparseConfig(Value):
    """A `latent` pattern over features and a `time` pattern over attention tiles. Immutable and hashable."""

    __module__ = "blocksparse"
    __slots__ = ("_latent", "_time")
    _latent: BlockPattern1d
    _time: BlockPattern2d | TopKBlocks

    def __init__(self, latent: BlockPattern1d, time: BlockPattern2d | TopKBlocks) -> None:
        if not isinstance(latent, BlockPattern1d):
            raise TypeError(f"latent={latent!r} must be a BlockPattern1d, not {type(latent).__name__}")
        if not isinstance(time, BlockPattern2d | TopKBlocks):
            raise TypeError(
                f"time={time!r} must be a BlockPattern2d or a TopKBlocks, not {type(time).__name__}"
            )
        self._hold(latent, time)

    @classmethod
    def dense(cls, latent_block: SupportsIndex, time_block: SupportsIndex) -> Self:
        """Every latent block, and the lower triangle of time tiles."""
        return cls(
            BlockPattern1d.dense(whole("latent_block", latent_block)),
            BlockPattern2d.dense(whole("time_block", time_block)),
        )

    @property
    def latent(self) -> BlockPattern1d:
        """The active blocks of the feature axis."""
        return self._latent

    @property
    def time(self) -> BlockPattern2d | TopKBlocks:
        """The active tiles of attention."""
        return self._time

    def replace(
        self, *, latent: BlockPattern1d | None = None, time: BlockPattern2d | TopKBlocks | None = None
    ) -> Self:
        """A new config with the given patterns in place of this one's."""
        return type(self)(self._latent if latent is None else latent, self._time if time is None else time)

    def __str__(self) -> str:
        return f"BlockSparseConfig {{\n  latent: {self._latent}\n  time: {self._time}\n}}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}(latent={self._latent!r}, time={self._time!r})"

    def _repr_svg_(self) -> str:
        label, tiles = self._time._picture() if isinstance(self._time, TopKBlocks) else ("", self._time._core)
        return pictures.as_svg([("latent: ", self._latent._core), (f"time: {label}", tiles)])

    def _hold(self, latent: BlockPattern1d, time: BlockPattern2d | TopKBlocks) -> None:
        self._fill(_latent=latent, _time=time, _json=f'{{"latent":{latent._json},"time":{time._json}}}')

    def _read(self, text: str) -> None:
        latent, time = native.read_config(text)
        self._hold(BlockPattern1d._wrap(latent), wrap_time(time))
