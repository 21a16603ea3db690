"""A step as a list of torch operators. It holds no tensor and none of the user's code."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_private import Operator


class Reference:
    """Stands for an input or a result. There is one object for each index, so traces compare and hash quickly."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Slot(Reference):
    """A tensor."""

    __slots__ = ()


class Number(Reference):
    """A Python float that is an input of the program, so that a new value needs no new program."""

    __slots__ = ()


class Stream(Reference):
    """A `torch.Generator`."""

    __slots__ = ()


slot_at, number_at, stream_at = cache(Slot), cache(Number), cache(Stream)


class Literal(NamedTuple):
    """A float or a complex number that is part of the program. As text, NaN equals itself and the zeros differ."""

    text: str

    @property
    def value(self) -> float | complex:
        return complex(self.text) if "j" in self.text else float(self.text)


class OperatorCall(NamedTuple):
    operator: Operator
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[Slot | None, ...]
    grad_enabled: bool
    # Whatever else decides the result: its dtype, the contents of an argument that fixes a layout, or the value that
    # was read into Python.
    detail: Any

    def all_operands(self) -> Iterator[Slot]:
        """Each as often as it is passed."""
        return _slots((self.args, self.kwargs))

    def operands(self) -> list[Slot]:
        return list(dict.fromkeys(self.all_operands()))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else dict(self.kwargs).get(name, default)

    def decoded(self, resolve: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with what `resolve` gives for each reference."""
        return decode(self.args, resolve), {name: decode(value, resolve) for name, value in self.kwargs}


def _slots(argument: Any) -> Iterator[Slot]:
    if isinstance(argument, Slot):
        yield argument
    elif type(argument) is tuple:
        for item in argument:
            yield from _slots(item)


def decode(argument: Any, resolve: Callable[[Any], Any]) -> Any:
    if isinstance(argument, Reference):
        return resolve(argument)
    if isinstance(argument, Literal):
        return argument.value
    return [decode(item, resolve) for item in argument] if type(argument) is tuple else argument


class NodeCall(NamedTuple):
    """The backward of one autograd node. A gradient goes to a slot: an input, or a later node's placeholder."""

    placeholders: tuple[Slot, ...]
    # Its part of the trace.
    calls: range
    # Each result, and where it goes.
    gradients: tuple[tuple[Slot, Slot], ...]


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may be one in memory, as after `expand` or `unfold`."""
    span = 1
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent > 1 and stride < span:
            return 0 not in shape
        span += (extent - 1) * stride
    return False


class TensorType(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    # Equal for tensors that share their memory.
    memory: int
    is_conj: bool = False
    is_neg: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        reach = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return reach + 1 if self.numel() else 0

    def memory_order(self) -> list[int]:
        """Its axes, outermost in memory first."""
        strides = [stride for extent, stride in zip(self.shape, self.strides, strict=True) if extent != 1]
        if strides == sorted(strides, reverse=True):
            return list(range(self.ndim))
        return sorted(range(self.ndim), key=lambda axis: -self.strides[axis])

    def example(self) -> Tensor:
        """A tensor of this type. Ones are safe to divide by, and zeros are safe to index with."""
        fill = self.dtype.is_floating_point or self.dtype.is_complex
        memory = torch.full((self.offset + self.span,), fill, dtype=self.dtype, device="cpu")
        return memory.as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class Trace:
    """The carries are those of the scan, and then the tensors that the step changes or replaces outside itself."""

    calls: tuple[OperatorCall, ...]
    # The rest of the calls are the backward.
    forward_calls: int
    # By slot.
    types: tuple[TensorType, ...]
    carries: tuple[Slot, ...]
    xs: tuple[Slot, ...]
    # Tensors that the step did not make, and that are the same at every step.
    captured: tuple[Slot, ...]
    # Tensors made from Python data.
    fresh: tuple[Slot, ...]
    number_count: int
    # The next carries, then the leaves of `y`.
    outputs: tuple[Slot, ...]
    # For each output, where its gradient goes. Empty if there is no backward.
    seeds: tuple[Slot | None, ...]
    node_calls: tuple[NodeCall, ...]
    device: torch.device
    # Whether autograd, given the forward calls alone, would find other derivatives than the step has.
    has_own_derivatives: bool

    def type(self, slot: Slot) -> TensorType:
        return self.types[slot.index]


class Constants(NamedTuple):
    """What one call gives a trace besides its carries, slices and captured tensors."""

    numbers: Sequence[float]
    fresh: Sequence[Tensor]
    generators: Sequence[torch.Generator]

    def resolver(self, tensor_at: Callable[[Slot], Any]) -> Callable[[Any], Any]:
        def resolve(reference: Any) -> Any:
            if type(reference) is Slot:
                return tensor_at(reference)
            return (self.numbers if type(reference) is Number else self.generators)[reference.index]

        return resolve


def as_results(returned: Any) -> list[Any]:
    """What an operator returned, as a flat list."""
    if isinstance(returned, (tuple, list)):
        return [result for item in returned for result in as_results(item)]
    return [returned]
