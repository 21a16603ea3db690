from collections.abc import Sequence
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray

__all__ = ["Layout", "Pattern", "backward", "forward"]

@final
class Pattern:
    def __new__(cls, text: str) -> Self: ...

@final
class Layout:
    def __new__(
        cls,
        patterns: Sequence[Pattern],
        offsets: Sequence[tuple[int, int]],
        lengths: tuple[int, int],
        distances: tuple[int, int],
        of_batch: Sequence[int],
        of_head: Sequence[int],
    ) -> Self: ...
    def size(self) -> int: ...
    def tables(self, plan: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...

def forward(inputs: tuple[object, ...], out: NDArray[Any], statistics: NDArray[Any]) -> None: ...
def backward(
    inputs: tuple[object, ...],
    saved: tuple[NDArray[Any] | None, ...],
    gradients: Sequence[NDArray[Any] | None],
) -> None: ...
