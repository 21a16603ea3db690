"""The nodes of a program, as the engine's outline gives them."""

import math
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch


class Access(NamedTuple):
    offset: int
    strides: list[int]

    def is_dense(self, domain: list[int]) -> bool:
        axes = (axis for axis, extent in enumerate(domain) if extent > 1)
        return self.offset == 0 and all(self.strides[axis] == math.prod(domain[axis + 1 :]) for axis in axes)

    def is_view(self, domain: list[int]) -> bool:
        """Whether torch can write through it: no stride is negative, and no two points share an element."""
        reach = 0
        for stride, extent in sorted(zip(self.strides, domain, strict=True)):
            if extent > 1 and stride <= reach:
                return False
            reach += stride * (extent - 1)
        return True


class Statement(NamedTuple):
    op: str
    function: str  # Of an elementwise operation or a fold.
    options: dict[str, Any]
    domain: list[int]
    reads: list[tuple[int, Access]]
    place: Access

    @classmethod
    def parse(cls, op: Any, domain: list[int], reads: list[Any], place: Any) -> "Statement":
        detail: Any
        ((name, detail),) = op.items() if isinstance(op, dict) else [(op, {})]
        options = detail if isinstance(detail, dict) else {"index": detail}
        function = detail if isinstance(detail, str) else options.get("fold", "sum")
        return cls(
            name, function, options, domain, [(node, Access(*each)) for node, each in reads], Access(*place)
        )


class Node(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    literal: float | None
    statements: list[Statement]

    @classmethod
    def parse(cls, dtype: str, shape: list[int], literal: int | None, statements: list[Any]) -> "Node":
        bits = f"u{np.dtype(dtype).itemsize}"
        number = None if literal is None else np.array(literal, bits).view(dtype).item()
        return cls(getattr(torch, dtype), shape, number, [Statement.parse(**each) for each in statements])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def operands(self) -> set[int]:
        return {node for statement in self.statements for node, _ in statement.reads}


def schedule(nodes: list[Node], wanted: Iterable[int], known: Container[int]) -> list[tuple[int, list[int]]]:
    """The nodes to compute in order, each with those among them that nothing needs after it."""
    needed = {index for index in wanted if index not in known}
    order = []
    for index in reversed(range(len(nodes))):
        if index in needed:
            last_read = [each for each in nodes[index].operands() if each not in needed and each not in known]
            needed.update(last_read)
            order.append((index, last_read))
    return order[::-1]
