from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

__all__ = ["sweep"]

def sweep(
    inputs: tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any] | None],
    scale: float,
    strict: bool,
    mode: str,
    outputs: Sequence[NDArray[Any]],
) -> None: ...
