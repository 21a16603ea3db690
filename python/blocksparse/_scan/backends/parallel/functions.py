"""The engine's functions as torch's. An operand is a view over the domain, behind an axis for the steps."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from ...._runtime import as_array
from .nodes import Statement

_SAME_NAME = (
    "neg abs add sub mul fmod pow sqrt floor ceil trunc round copysign exp expm1 log log1p tanh sin cos atan erf erfc "
    "asin acos atan2 sinh cosh asinh acosh lgamma digamma eq ne lt le"
)
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "copy": lambda x: x,
    "div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "max": torch.maximum,
    "min": torch.minimum,
    "select": lambda condition, a, b: torch.where(condition != 0, a, b),
    "round_half": Tensor.half,
    "round_bfloat": Tensor.bfloat16,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
}
_RUNNING: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.cumsum(-1),
    "prod": lambda x: x.cumprod(-1),
    "max": lambda x: x.cummax(-1).values,
    "min": lambda x: x.cummin(-1).values,
}
FOLD_NAMES = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}


def running(statement: Statement, x: Tensor) -> Tensor:
    if statement.options["wide"]:
        return _RUNNING[statement.function](x)
    # Only a sum on the CPU is lowered so. NumPy rounds after each addition, and torch does not.
    return torch.from_numpy(as_array(x).cumsum(-1))


def fold(function: str, x: Tensor, axes: list[int]) -> Tensor:
    if function == "prod":
        for axis in axes:
            x = x.prod(axis, keepdim=True)
        return x
    return getattr(x, FOLD_NAMES[function])(axes, keepdim=True) if axes else x


def matrix_operation(statement: Statement, a: Tensor, *others: Tensor) -> Tensor:
    """The last axes of the domain are `i, j` and, for LU and the solves, a third."""
    if statement.op == "matrix_exp":
        return a.matrix_exp()
    if statement.op == "cholesky":
        lower, failed = torch.linalg.cholesky_ex(a)
        # The program finds the failure by its pivot.
        pivots = lower.diagonal(0, -2, -1)
        is_failure = torch.arange(1, a.shape[-1] + 1, device=a.device) == failed[..., None]
        pivots.copy_(pivots.clamp(max=0).where(is_failure, pivots))
        return cast("Tensor", lower)
    a = a[..., 0]
    if statement.op == "lu":
        factors, pivots, _ = torch.linalg.lu_factor_ex(a)
        return torch.stack([factors, pivots[..., None, :].to(a.dtype).expand_as(a)], dim=-1)
    b = others[-1][..., 0, :]
    if statement.op == "lower_solve":
        x = torch.linalg.solve_triangular(a, b, upper=False, unitriangular=statement.options["unit"])
    else:
        pivots = others[0][..., 0, 0].int().clamp(1, a.shape[-1]).contiguous()
        x = torch.linalg.lu_solve(a, pivots, b, adjoint=statement.options["transposed"])
    return x.unsqueeze(-2)  # type: ignore[no-any-return]
