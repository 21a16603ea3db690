from typing import Any

import numpy as np
from numpy.typing import NDArray

__all__ = ["check_layout", "grad_weight", "multiply"]

def check_layout(layout: NDArray[np.int64], block: int, shape: tuple[int, int]) -> None: ...
def multiply(
    x: NDArray[Any],
    weight: NDArray[Any],
    bias: NDArray[Any] | None,
    layout: NDArray[np.int64],
    transposed: bool,
    out: NDArray[Any],
) -> None: ...
def grad_weight(
    grad: NDArray[Any], x: NDArray[Any], layout: NDArray[np.int64], out: NDArray[Any]
) -> None: ...
