"""Whether torch's definition of an operator in terms of others may stand for its kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from ..capture.trace import OperatorCall, Slot, TensorType, as_results

# These differ only on rare values: the first overflows sooner, and the second compares in another dtype.
_UNLIKE_THEIR_KERNELS = "ldexp", "ldexp_", "isin"
_TOLERANCE = 1e-4
# Their rounding would hide a difference.
_SHORT_FLOATS = torch.float16, torch.bfloat16


def _results(function: Callable[..., Any], call: OperatorCall, types: Sequence[TensorType]) -> list[Tensor]:
    """On the same made-up floats each time. Between 0 and 1, most functions are defined."""
    generator = torch.Generator("cpu")
    tensors: dict[Slot, Tensor] = {}
    for slot in call.operands():
        like = types[slot.index]
        tensor = tensors[slot] = (
            like._replace(dtype=torch.float32) if like.dtype in _SHORT_FLOATS else like
        ).example()
        if tensor.is_floating_point():
            tensor.as_strided([like.span], [1]).uniform_(0.25, 0.75, generator=generator)
    args, kwargs = call.decoded(tensors.__getitem__)
    return [each for each in as_results(function(*args, **kwargs)) if isinstance(each, Tensor)]


def _are_near(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape or theirs.dtype not in (torch.float32, torch.float64) or not theirs.numel():
        return True
    return not ((ours - theirs).abs() > _TOLERANCE * theirs.abs().max().clamp(min=1)).any()


def differs_from_kernel(
    definition: Callable[..., Any], call: OperatorCall, types: Sequence[TensorType]
) -> bool:
    """The step's own first values may be all zeros, and show nothing. Those of `interpolate` differ at some scales."""
    if private.operator_name(call.operator) in _UNLIKE_THEIR_KERNELS:
        return True
    try:
        with torch.no_grad(), private.without_autocast(), torch.device("cpu"):
            return not all(
                map(_are_near, *(_results(each, call, types) for each in (definition, call.operator)))
            )
    # The operator may have no kernel for the CPU, or refuse such values.
    except (RuntimeError, IndexError, ValueError):
        return False
