"""A layer's weights as its next call would use them, which pruning or a parametrization may compute from others."""

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def is_source_of(name: str, key: str) -> bool:
    """Whether a parameter or a key of a `state_dict` is one from which torch computes `name`."""
    return key.startswith((f"{name}_", f"parametrizations.{name}."))


def current(layer: nn.Module, name: str) -> Tensor:
    """Where a hook computes it, the attribute is that of the last call, from before the optimizer's step."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            return hook.apply_mask(layer)  # type: ignore[no-any-return, no-untyped-call]
        if isinstance(hook, WeightNorm) and hook.name == name:
            return hook.compute_weight(layer)  # type: ignore[no-any-return]
        if isinstance(hook, SpectralNorm) and hook.name == name:
            return hook.compute_weight(layer, do_power_iteration=False)
    return getattr(layer, name)  # type: ignore[no-any-return]


def parameter_like(layer: nn.Module, name: str, values: Tensor) -> nn.Parameter:
    """It trains if the layer's `name` does."""
    parameters = dict(layer.named_parameters())
    sources = [each for key, each in parameters.items() if name not in parameters and is_source_of(name, key)]
    return nn.Parameter(values, any(each.requires_grad for each in sources or [getattr(layer, name)]))


def copy_of_bias(layer: nn.Module) -> nn.Parameter | None:
    return None if layer.bias is None else parameter_like(layer, "bias", current(layer, "bias").clone())
