from collections.abc import Sequence
from typing import Any, Self, final

from numpy.typing import NDArray

__all__ = ["Plan"]

@final
class Plan:
    def __new__(cls, program: str) -> Self: ...
    def describe(self, segment: int) -> str: ...
    def run(
        self,
        *,
        length: int,
        steps: tuple[int, int],
        reverse: bool,
        segments: tuple[int, int] | None,
        carries: Sequence[NDArray[Any]],
        slices: Sequence[Sequence[NDArray[Any]]],
        constants: Sequence[NDArray[Any]],
        finals: Sequence[NDArray[Any]],
        snapshots: Sequence[NDArray[Any]],
        stacks: Sequence[NDArray[Any]],
        stack_axes: Sequence[int],
        sums: Sequence[NDArray[Any]],
    ) -> None: ...
