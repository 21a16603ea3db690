"""The tensor in which a mask travels from transformers' mask function to the attention layers."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._backend import UnsupportedError
from ._masks import Mask

_PROPERTIES = (
    "shape",
    "ndim",
    "dtype",
    "device",
    "layout",
    "requires_grad",
    "is_cuda",
    "is_cpu",
    "is_nested",
)
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__hash__, Tensor.get_device),
    *(Tensor.is_floating_point, torch.is_floating_point),
}


class LazyMask(Tensor):
    """The mask that eager attention would get, made only if something asks for its values.

    Our attention function reads `description` instead, so as a rule nothing of size length x length is made.
    A model that computes with its mask gets the true one.
    """

    description: Mask
    made: Tensor | None
    _make: Callable[[], Tensor]

    def __new__(
        cls,
        description: Mask,
        make: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        mask: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.description, mask._make, mask.made = description, make, None
        return mask

    def plain(self) -> Tensor:
        if self.made is None:
            self.made = self._make().to(self.device)
        return self.made

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in (Tensor.logical_not, torch.logical_not):
            # Eager's mask is 0 where a key is visible, so such a model would attend to just the hidden keys.
            raise UnsupportedError(
                "this model reads its attention mask as booleans, which only SDPA's is; "
                'go back with model.set_attn_implementation("sdpa")'
            )
        if args and isinstance(mask := args[0], cls) and mask.made is None:
            # What checkpointing, generation and the hooks of a model on several devices do to every input.
            if func in (Tensor.detach, Tensor.contiguous):
                return mask
            if func is Tensor.to and not any(isinstance(each, cls) for each in args[1:]):
                target = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if target.dtype == mask.dtype and target.device == mask.device and not kwargs.get("copy"):
                    return mask
                if target.dtype == mask.dtype and mask.description.function is None:
                    return cls(mask.description, mask._make, mask.shape, mask.dtype, target.device)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        return func(*args, **kwargs)
