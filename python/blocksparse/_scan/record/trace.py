"""What a recording holds."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from ..torch_private import Operator


class Slot:
    """Stands for a tensor of a trace. There is one object for each index, so traces compare and hash quickly."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Number:
    """Stands for a Python float that is an input of the program, so that a new value needs no new plan."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Literal(NamedTuple):
    """A Python float that is part of the program. As text, NaN equals itself and the two zeros differ."""

    text: str


slot_at = cache(Slot)
number_at = cache(Number)


class Call(NamedTuple):
    operator: Operator
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[Slot | None, ...]
    grad_enabled: bool
    # Whatever else decides the result: its dtype, or the contents of an argument that fixes a layout.
    detail: Any


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    # By the position of a call that may be declined: the file and line of the user's code that made it.
    lines: dict[int, tuple[str, int]] = field(default_factory=dict)
    # By slot. Only their geometry is sure to be as it was: later calls may have changed their values.
    tensors: list[Tensor] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)
    # Tensors that the step did not make and was not given.
    captured: list[Slot] = field(default_factory=list)
    # Tensors made from Python data, each with a copy of its first value.
    fresh: list[tuple[Slot, Tensor]] = field(default_factory=list)

    def decode(self, argument: Any, tensor_at: Any, number_at: Any = None) -> Any:
        """A recorded argument with what the two functions give for its slots and numbers."""
        if isinstance(argument, Slot):
            return tensor_at(argument)
        if isinstance(argument, Number):
            return self.numbers[argument.index] if number_at is None else number_at(argument)
        if isinstance(argument, Literal):
            return float(argument.text)
        if isinstance(argument, tuple):
            return [self.decode(item, tensor_at, number_at) for item in argument]
        return argument

    def arguments(
        self, call: Call, tensor_at: Any, number_at: Any = None
    ) -> tuple[list[Any], dict[str, Any]]:
        kwargs = {name: self.decode(value, tensor_at, number_at) for name, value in call.kwargs}
        return self.decode(call.args, tensor_at, number_at), kwargs

    def tensor(self, slot: Slot) -> Tensor:
        return self.tensors[slot.index]


def as_results(returned: Any) -> list[Any]:
    """What an operator returned, as a flat list."""
    if isinstance(returned, (tuple, list)):
        return [result for item in returned for result in as_results(item)]
    return [returned]
