"""Layers over a feature axis of which a `BlockPattern1d` leaves some blocks on.

They gather the active weights and leave the smaller, dense products to torch. That is the same code for every
`backend` and device, and it stays native inside a `scan` step.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._backend import check_backend
from .._patterns import BlockPattern1d
from .._patterns.arguments import length
from ._checks import check_input, check_pattern
from ._features import ActiveFeatures

# Activations that look across features, and so would change if they saw only the active ones.
_MIXING_MODULES = (
    nn.Softmax,
    nn.LogSoftmax,
    nn.Softmin,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.GroupNorm,
    nn.LocalResponseNorm,
    nn.modules.batchnorm._NormBase,
)


class _LatentLayer(nn.Module):
    def __init__(self, pattern: BlockPattern1d, backend: str) -> None:
        super().__init__()
        check_pattern(pattern, BlockPattern1d)
        check_backend(backend)
        self.pattern = pattern
        self.backend = backend

    def extra_repr(self) -> str:
        return f"pattern={self.pattern!r}"


class LatentMask(_LatentLayer):
    """Zeroes the inactive features of the last axis, whatever its size."""

    __module__ = "blocksparse.nn"

    def __init__(self, pattern: BlockPattern1d, *, backend: str = "auto") -> None:
        super().__init__(pattern, backend)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 0:
            raise ValueError("LatentMask takes x of shape (..., features), got ()")
        return ActiveFeatures(self.pattern, x.shape[-1], x).clear_others(x)


class LatentLinear(_LatentLayer):
    """`nn.Linear` times the pattern's mask, computing only the active outputs.

    It has `nn.Linear`'s parameters, initial values and `state_dict` keys.
    """

    __module__ = "blocksparse.nn"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        pattern: BlockPattern1d,
        bias: bool = True,
        *,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(pattern, backend)
        self.in_features = length("in_features", in_features)
        self.out_features = length("out_features", out_features)
        # Not a subclass: tools that replace every nn.Linear would drop the pattern.
        dense = nn.Linear(self.in_features, self.out_features, bias, device, dtype)
        self.weight = dense.weight
        self.bias: nn.Parameter | None
        self.register_parameter("bias", dense.bias)

    def reset_parameters(self) -> None:
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, x: Tensor, compact: bool = False) -> Tensor:
        """With `compact`, return only the active outputs, in the order of `pattern.indices(out_features)`."""
        check_input("LatentLinear", x, self.in_features, self.weight)
        active = ActiveFeatures(self.pattern, self.out_features, x)
        y = _active_outputs(x, self.weight, self.bias, active)
        return y if compact else active.spread(y)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, {super().extra_repr()}"  # type: ignore[arg-type]


class LatentMLP(_LatentLayer):
    """`down(activation(up(x)) * mask)`, computing only the active hidden features.

    `up` and `down` are full-size `nn.Linear` layers. `activation` must treat each feature alike and alone.
    """

    __module__ = "blocksparse.nn"

    def __init__(
        self,
        dim: int,
        hidden: int,
        pattern: BlockPattern1d,
        activation: Callable[[Tensor], Tensor] = functional.relu,
        *,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(pattern, backend)
        if not callable(activation) or isinstance(activation, type):
            raise TypeError(f"activation must be a function or module, such as nn.GELU(), got {activation!r}")
        self.dim, self.hidden = length("dim", dim), length("hidden", hidden)
        self.up = nn.Linear(self.dim, self.hidden, device=device, dtype=dtype)
        self.down = nn.Linear(self.hidden, self.dim, device=device, dtype=dtype)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        up, down = self.up, self.down
        if not (_is_plain_linear(up) and _is_plain_linear(down)) or _needs_all_features(self.activation):
            hidden = self.activation(up(x))
            y: Tensor = down(ActiveFeatures(self.pattern, self.hidden, x).clear_others(hidden))
            return y
        check_input("LatentMLP", x, self.dim, up.weight)
        active = ActiveFeatures(self.pattern, self.hidden, x)
        hidden = self.activation(_active_outputs(x, up.weight, up.bias, active))
        return functional.linear(hidden, active.take(down.weight, 1), down.bias)


def _active_outputs(x: Tensor, weight: Tensor, bias: Tensor | None, active: ActiveFeatures) -> Tensor:
    return functional.linear(x, active.take(weight, 0), None if bias is None else active.take(bias, 0))


def _is_plain_linear(layer: nn.Module) -> bool:
    """Whether reading `weight` and `bias` is all that calling the layer does: no adapter and no hook."""
    is_replaced = type(layer).forward is not nn.Linear.forward or "forward" in layer.__dict__
    return not is_replaced and not (
        layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    )


def _needs_all_features(activation: Callable[[Tensor], Tensor]) -> bool:
    return isinstance(activation, nn.Module) and any(
        isinstance(part, _MIXING_MODULES) or any(weight.numel() > 1 for weight in part.parameters(False))
        for part in activation.modules()
    )
