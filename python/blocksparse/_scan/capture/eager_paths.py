"""Functions that take another way while a step is recorded than in the loop, and the data on which the two part.

Each check gives a cause or `None`. What it reads from a tensor is a guard, and so is checked at every step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private


def _ties(*args: Any, **kwargs: Any) -> str | None:
    """They decide where the gradient of a quantile goes."""
    given = args[0] if args else next(kwargs[name] for name in ("input", "x", "a") if name in kwargs)
    dim, values = args[2] if len(args) > 2 else kwargs.get("dim"), private.unbatched(given)
    if not (values.requires_grad and torch.is_grad_enabled() and values.ndim):
        return None
    lines = (
        values.detach().flatten() if dim is None or values is not given else values.detach().movedim(dim, -1)
    )
    has_ties = (lines.sort(stable=True).values.diff() == 0).any()
    return (
        "quantile meets equal values, among which a recording picks others than torch" if has_ties else None
    )


def _unfused_masks(*_: Any, **kwargs: Any) -> str | None:
    """In inference, torch's fused encoder zeroes the padding, and its fused layer reads any mask as booleans."""
    masks = [each for name in ("attn_mask", "key_padding_mask") if (each := kwargs.get(name)) is not None]
    for module, padding in private.kept_from_fusing() if masks else ():
        if isinstance(module, torch.nn.TransformerEncoder):
            differs = padding is not None
        else:
            differs = any(((each != 0) & (each != -torch.inf)).any() for each in masks)
        if differs:
            return f"{type(module).__name__} has a fused way for inference, which reads this mask differently"
    return None


CHECKS: dict[Any, Callable[..., str | None]] = {
    **dict.fromkeys((torch.quantile, torch.nanquantile, Tensor.quantile, Tensor.nanquantile), _ties),
    torch.nn.functional.multi_head_attention_forward: _unfused_masks,
}
