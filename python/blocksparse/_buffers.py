"""Containers of buffers, the counterparts of `nn.ParameterList` and `nn.ParameterDict`."""

import numbers
import operator
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self, SupportsIndex, TypeAlias, overload

import torch
from torch import Tensor, nn

_Entries: TypeAlias = "Mapping[str, Tensor] | BufferDict | Iterable[tuple[str, Tensor]]"


class _BufferContainer(nn.Module):
    """What both containers share: persistence, in-place scaling and the printed form."""

    def __init__(self, persistent: bool) -> None:
        super().__init__()
        self._persistent = persistent

    def _entries(self) -> dict[Any, Tensor]:
        """The buffers by index or key. Looked up afresh, since `.to()` replaces them."""
        raise NotImplementedError

    def _check_tensor(self, key: object, value: object) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{type(self).__name__} entry {key!r} must be a tensor, got {type(value).__name__} "
                f"{value!r:.60}; convert it with torch.as_tensor"
            )

    def __imul__(self, other: complex | Tensor) -> Self:
        return self._scale("*=", Tensor.mul_, other)

    def __itruediv__(self, other: complex | Tensor) -> Self:
        return self._scale("/=", Tensor.div_, other)

    def _scale(self, symbol: str, in_place: Callable[[Tensor, Any], Tensor], operand: object) -> Self:
        """Work on copies and then write them back.

        A failure then changes nothing, and shared memory, the operand's too, is read before it is written.
        """
        name = type(self).__name__
        if not isinstance(operand, numbers.Complex | Tensor):
            raise TypeError(f"{name} {symbol} takes a number or a tensor, got {type(operand).__name__}")
        if isinstance(operand, Tensor):
            operand = operand.clone()  # Backward needs the value from before the writes.
        updates: dict[int, tuple[Tensor, Tensor]] = {}
        for key, tensor in self._entries().items():
            if id(tensor) in updates:
                continue
            try:
                _check_writable(tensor)
                updates[id(tensor)] = tensor, in_place(tensor.clone(), operand)
            except RuntimeError as error:
                raise RuntimeError(
                    f"{name} {symbol} cannot update entry {key!r} ({_describe(tensor)}) in place, so nothing "
                    f"was changed: {error}. Assign a new tensor to that entry instead."
                ) from error
        # Autograd refuses a few more writes than can be told beforehand, so its tensors go first.
        for tensor, result in sorted(updates.values(), key=lambda update: not update[0].requires_grad):
            tensor.copy_(result)
        return self

    def extra_repr(self) -> str:
        lines = [f"({key}): {_describe(tensor)}" for key, tensor in self._entries().items()]
        return "\n".join(lines if self._persistent else [*lines, "persistent=False"])


class BufferList(_BufferContainer):
    """A list of tensors held, uncopied, as the buffers `b0`, `b1`, ... of a module.

    With `persistent=False` they follow `.to()` but stay out of the `state_dict`.
    """

    __module__ = "blocksparse"

    def __init__(self, buffer_tensors: Iterable[Tensor], persistent: bool = True) -> None:
        super().__init__(persistent)
        self._length = 0
        self.extend(buffer_tensors)

    @property
    def n_buffers(self) -> int:
        return self._length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self[:])

    @overload
    def __getitem__(self, index: SupportsIndex) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Tensor | list[Tensor]:
        if isinstance(index, slice):
            return [self[position] for position in range(self._length)[index]]
        tensor: Tensor = getattr(self, self._name(index))
        return tensor

    def __setitem__(self, index: SupportsIndex, tensor: Tensor) -> None:
        name = self._name(index)
        self._check_tensor(index, tensor)
        self.register_buffer(name, tensor, self._persistent)

    def append(self, tensor: Tensor) -> Self:
        return self.extend([tensor])

    def extend(self, tensors: Iterable[Tensor]) -> Self:
        added = list(enumerate(tensors, self._length))
        for index, tensor in added:
            self._check_tensor(index, tensor)
        for index, tensor in added:
            self.register_buffer(f"b{index}", tensor, self._persistent)
        self._length += len(added)
        return self

    def _name(self, index: SupportsIndex) -> str:
        try:
            position = operator.index(index)
        except TypeError:
            raise TypeError(f"BufferList index must be an integer, got {index!r}") from None
        if not -self._length <= position < self._length:
            raise IndexError(f"index {position} is out of range for a BufferList of length {self._length}")
        return f"b{position % self._length}"

    def _entries(self) -> dict[int, Tensor]:
        return dict(enumerate(self))


class BufferDict(_BufferContainer):
    """Tensors held, uncopied and in insertion order, as buffers named by their string keys.

    With `persistent=False` they follow `.to()` but stay out of the `state_dict`.
    """

    __module__ = "blocksparse"

    def __init__(self, buffers: "_Entries | None" = None, persistent: bool = True) -> None:
        super().__init__(persistent)
        if buffers is not None:
            self.update(buffers)

    def __len__(self) -> int:
        return len(self._buffers)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._buffers))

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self._buffers))

    def __contains__(self, key: object) -> bool:
        return key in self._buffers

    def __getitem__(self, key: str) -> Tensor:
        self._check_present(key)
        tensor: Tensor = getattr(self, key)
        return tensor

    def __setitem__(self, key: str, tensor: Tensor) -> None:
        self.update([(key, tensor)])

    def __delitem__(self, key: str) -> None:
        self._check_present(key)
        delattr(self, key)

    def __or__(self, other: _Entries) -> "BufferDict":
        return self.copy().__ior__(other)

    def __ror__(self, other: _Entries) -> "BufferDict":
        return BufferDict(other, self._persistent).__ior__(self)

    def __ior__(self, other: _Entries) -> Self:
        self.update(other)
        return self

    def keys(self) -> KeysView[str]:
        return self._entries().keys()

    def values(self) -> ValuesView[Tensor]:
        return self._entries().values()

    def items(self) -> ItemsView[str, Tensor]:
        return self._entries().items()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Tensor) -> Tensor:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, buffers: _Entries) -> None:
        """Add or replace entries from a mapping or an iterable of pairs: all or, on an error, none."""
        added = dict(buffers.items() if isinstance(buffers, BufferDict) else buffers)
        for key, tensor in added.items():
            self._check_key(key)
            self._check_tensor(key, tensor)
        for key, tensor in added.items():
            self.register_buffer(key, tensor, self._persistent)

    def pop(self, key: str, *default: Any) -> Any:
        if default and key not in self:
            return default[0]
        tensor = self[key]
        del self[key]
        return tensor

    def popitem(self) -> tuple[str, Tensor]:
        """Remove and return the newest entry."""
        if not self._buffers:
            raise KeyError("popitem() needs an entry, and this BufferDict is empty")
        key = next(reversed(self))
        return key, self.pop(key)

    def clear(self) -> None:
        for key in self:
            del self[key]

    def copy(self) -> "BufferDict":
        """A new container of the same tensors."""
        return BufferDict(self, self._persistent)

    def _check_present(self, key: str) -> None:
        if key not in self._buffers:
            raise KeyError(f"{key!r} is not in this BufferDict, whose keys are {list(self._buffers)}")

    def _check_key(self, key: object) -> None:
        if not isinstance(key, str):
            raise TypeError(f"BufferDict keys must be strings, got {key!r}; use str(key), or a BufferList")
        if not key or "." in key:
            raise KeyError(f"BufferDict key {key!r} is empty or holds a dot; choose another")
        if key not in self._buffers and hasattr(self, key):
            raise KeyError(f"BufferDict key {key!r} is already an attribute of the module; choose another")

    def _entries(self) -> dict[str, Tensor]:
        return {key: self[key] for key in self}


def _describe(tensor: Tensor) -> str:
    device = "" if tensor.is_cpu else f" on {tensor.device}"
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}{device}"


def _check_writable(tensor: Tensor) -> None:
    """Raise for the reasons that stop a write to `tensor` but not to a clone of it."""
    base = tensor if tensor._base is None else tensor._base
    if torch.is_grad_enabled() and tensor.requires_grad and (tensor.is_leaf or base.is_leaf):
        raise RuntimeError("it is, or views, a leaf that requires grad, which needs torch.no_grad()")
    if tensor.layout == torch.strided and any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise RuntimeError("it is expanded, so its elements share memory")
    if not torch.compiler.is_compiling() and tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("it was made under torch.inference_mode()")
