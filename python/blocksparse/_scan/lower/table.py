"""The table of operators that the engine runs. The entries are in `ops/`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from ..capture.operators import Rules
from ..capture.trace import TensorType
from .dtypes import convert, kind_of
from .graph import Graph, Shape
from .value import Value

Lower = TypeVar("Lower", bound=Callable[..., Any])


@dataclass(eq=False, repr=False)
class Context:
    """What an entry may need to know besides its arguments."""

    graph: Graph
    # The types of what torch returned when the step was recorded.
    results: list[Any]
    # For each positional argument, its type if it is a tensor.
    operands: list[TensorType | None]
    # Calls the operator again on other arguments.
    operator: Callable[..., Any]
    make_examples: Callable[[], list[Any]]
    # See `OperatorCall.detail`.
    detail: Any

    @cached_property
    def examples(self) -> list[Any]:
        """The arguments, with tensors of the recorded types."""
        return self.make_examples()

    @property
    def result(self) -> TensorType:
        return next(result for result in self.results if result is not None)  # type: ignore[no-any-return]

    @property
    def shape(self) -> Shape:
        return tuple(self.result.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.result.dtype

    def typed(self, operand: Value | float) -> Value:
        """A tensor or a number as a value of the result's dtype."""
        return as_value(self.graph, operand, self.dtype)


def as_value(graph: Graph, operand: Value | float, dtype: torch.dtype) -> Value:
    if isinstance(operand, Value):
        return convert(operand, dtype)
    return convert(Value.literal(graph, kind_of(graph, dtype), operand), dtype)


class Entry(NamedTuple):
    # Takes a `Context` and the operator's arguments, with a `Value` for each tensor and, under `rules`, each float.
    lower: Callable[..., Any]
    group: str
    rules: Rules
    # Whether its results are exact in their dtype, and need no rounding.
    is_exact: bool


# By name. An entry serves every overload of its operator, and the in-place form too.
TABLE: dict[str, Entry] = {}
# For calls with a complex operand or result. They follow the rules of the real entry of the same name.
COMPLEX_TABLE: dict[str, Callable[..., Any]] = {}


class Group:
    """Adds entries under one heading of the documentation."""

    def __init__(self, title: str, *, exact: bool = False) -> None:
        self._title, self._exact = title, exact

    def __call__(self, *names: str, literal_floats: bool = False, **rules: Any) -> Callable[[Lower], Lower]:
        """`literal_floats` is for an entry that looks at its floats. A new value then costs a new plan."""

        def register(lower: Lower) -> Lower:
            entry = Entry(lower, self._title, Rules(takes_numbers=not literal_floats, **rules), self._exact)
            TABLE.update(dict.fromkeys(names, entry))
            return lower

        return register
