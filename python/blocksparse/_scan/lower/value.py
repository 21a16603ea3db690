"""A strided view of a node, with the arithmetic that operators are defined in."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import zip_longest

import torch

from .graph import Access, Graph, Node, Op, Shape, Write, dense_strides, literal_bits, literal_number

_map_op = cache(Op.map)
COPY = Op.map("copy")
_MUL = Op.map("mul")
_IDENTITIES = {"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf}


@lru_cache(maxsize=256)
def broadcast_shape(*shapes: Shape) -> Shape:
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((extent for extent in column if extent != 1), 1) for column in columns)[::-1]


@dataclass(eq=False, slots=True)
class Value:
    """Operands of arithmetic are brought to the kind of the first. Comparisons give 0 or 1 of that kind."""

    graph: Graph
    node: int
    shape: Shape
    strides: Shape
    offset: int = 0
    # Of the tensor that it stands for, if it is an argument of an operator. A Python float has none.
    dtype: torch.dtype | None = None

    @staticmethod
    def of(graph: Graph, node: int) -> Value:
        shape = graph.nodes[node].shape
        return Value(graph, node, shape, dense_strides(shape))

    @staticmethod
    def literal(graph: Graph, kind: str, number: float, shape: Sequence[int] = ()) -> Value:
        return Value.of(graph, graph.add(Node(kind, (), literal=literal_bits(kind, number)))).expand(shape)

    @property
    def kind(self) -> str:
        return self.graph.nodes[self.node].kind

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def number(self) -> float | None:
        """The value of every element, if it is a literal."""
        bits = self.graph.nodes[self.node].literal
        return None if bits is None else literal_number(self.kind, bits)

    @property
    def access(self) -> Access:
        if 1 not in self.shape:
            return Access(self.offset, self.strides)
        return Access(
            self.offset, tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        )

    def is_whole_node(self) -> bool:
        return self.shape == self.graph.nodes[self.node].shape and self.access == (
            0,
            dense_strides(self.shape),
        )

    def as_node(self) -> int:
        """A node that is exactly this value."""
        return self.node if self.is_whole_node() else self.compute(COPY, self.shape, [self], self.shape).node

    def constant(self, number: float, shape: Sequence[int] = ()) -> Value:
        return Value.literal(self.graph, self.kind, number, shape)

    def compute(
        self,
        op: Op,
        domain: Shape,
        reads: Sequence[Value],
        shape: Shape,
        place: Shape | None = None,
        kind: str = "",
    ) -> Value:
        """A node of `shape` with one write. `place` has its strides over `domain`, unless they are dense."""
        write = Write(
            op,
            domain,
            tuple((read.node, read.access) for read in reads),
            Access(0, place or dense_strides(shape)),
        )
        writes = (write,) if math.prod(domain) else ()
        return Value.of(self.graph, self.graph.add(Node(kind or self.kind, shape, writes)))

    def labelled(self, dtype: torch.dtype | None) -> Value:
        """The same numbers, standing for a tensor of `dtype`."""
        return Value(self.graph, self.node, self.shape, self.strides, self.offset, dtype)

    # Views.

    def strided(self, shape: Iterable[int], strides: Iterable[int], moved: int = 0) -> Value:
        return Value(self.graph, self.node, tuple(shape), tuple(strides), self.offset + moved, self.dtype)

    def expand(self, shape: Sequence[int]) -> Value:
        if shape == self.shape and (1 not in shape or self.strides == self.access.strides):
            return self
        strides = (0,) * (len(shape) - self.ndim) + self.access.strides
        assert broadcast_shape(self.shape, tuple(shape)) == tuple(shape), (
            f"{self.shape} does not expand to {shape}"
        )
        return self.strided(shape, strides)

    def permute(self, order: Sequence[int]) -> Value:
        return self.strided((self.shape[axis] for axis in order), (self.strides[axis] for axis in order))

    def movedim(self, source: int, target: int) -> Value:
        order = list(range(self.ndim))
        order.insert(target % self.ndim, order.pop(source))
        return self.permute(order)

    @property
    def transposed(self) -> Value:
        return self.movedim(-1, -2)

    def unsqueeze(self, axis: int) -> Value:
        return self.strided((*self.shape, 1), (*self.strides, 0)).movedim(-1, axis)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Value:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.strided(shape, strides, start * self.strides[axis])

    def select(self, axis: int, index: int) -> Value:
        last = self.narrow(axis, index % self.shape[axis], 1).movedim(axis, -1)
        return last.strided(last.shape[:-1], last.strides[:-1])

    def flip(self, axis: int) -> Value:
        return self.narrow(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def diagonal(self, offset: int = 0, first: int = -2, second: int = -1) -> Value:
        rest = [axis for axis in range(self.ndim) if axis not in (first % self.ndim, second % self.ndim)]
        last = self.permute([*rest, first, second])
        (rows, columns), (down, right) = last.shape[-2:], last.strides[-2:]
        row, column = max(-offset, 0), max(offset, 0)
        length = max(min(rows - row, columns - column), 0)
        return last.strided(
            (*last.shape[:-2], length), (*last.strides[:-2], down + right), row * down + column * right
        )

    def reshape(self, shape: Sequence[int]) -> Value:
        assert math.prod(shape) == self.size, f"{self.shape} does not reshape to {shape}"
        if self.size == 0:
            return self.constant(0, shape)
        # From the inside out, each new axis takes a factor of a run of old axes that are evenly spaced.
        old = [
            (extent, stride) for extent, stride in zip(self.shape, self.strides, strict=True) if extent > 1
        ]
        left, stride, strides = 1, 0, []
        for extent in reversed(shape):
            while left % extent:
                more, spacing = old.pop()
                if left > 1 and spacing != left * stride:
                    return Value.of(self.graph, self.as_node()).labelled(self.dtype).reshape(shape)
                left, stride = left * more, stride if left > 1 else spacing
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return self.strided(shape, reversed(strides))

    # Arithmetic.

    def _pointwise(self, op: Op, operands: Sequence[Value], kind: str) -> Value:
        shape = broadcast_shape(*(operand.shape for operand in operands))
        if 0 in shape:
            return Value.literal(self.graph, kind, 0, shape)
        operands = [operand.expand(shape) for operand in operands]
        if 0 not in operands[0].strides:
            return self.compute(op, shape, operands, shape, kind=kind)
        reads = _without_repeats(operands)
        return self.compute(op, reads[0].shape, reads, reads[0].shape, kind=kind).expand(shape)

    def to(self, kind: str) -> Value:
        if kind == self.kind:
            return self
        if self.number is not None and abs(self.number) < 2**63:
            return Value.literal(self.graph, kind, self.number, self.shape).labelled(self.dtype)
        return self._pointwise(Op.cast(), [self], kind).labelled(self.dtype)

    def _operand(self, other: Value | float) -> Value:
        return other.to(self.kind) if isinstance(other, Value) else self.constant(other)

    def map(self, name: str, *others: Value | float) -> Value:
        operands = [self, *map(self._operand, others)]
        # Adding 0 to a float is not nothing: it turns -0 into 0.
        neutral = {"add": 0 if self.kind == "i64" else None, "sub": 0, "mul": 1, "div": 1}.get(name)
        if neutral is not None:
            shape = broadcast_shape(self.shape, operands[1].shape)
            if operands[1].number == neutral:
                return self.expand(shape)
            if self.number == neutral and name in ("add", "mul"):
                return operands[1].expand(shape)
        return self._pointwise(_map_op(name), operands, self.kind)

    def fold(self, name: str, axes: Iterable[int], keepdim: bool = True) -> Value:
        folded = {axis % self.ndim for axis in axes} if self.ndim else set()
        shape = tuple(1 if axis in folded else extent for axis, extent in enumerate(self.shape))
        node = self.graph.nodes[self.node]
        if self.size == 0:
            result = self.constant(_IDENTITIES[name] if math.prod(shape) else 0, shape)
        elif shape == self.shape:
            result = self
        elif (distinct := _without_repeats([self], folded)[0]).shape != self.shape:
            result = distinct.fold(name, folded).expand(shape)
        elif name == "sum" and node.only_op() == _MUL and self.is_whole_node():
            factors = [
                Value(self.graph, at, self.shape, strides, offset)
                for at, (offset, strides) in node.writes[0].reads
            ]
            result = self.compute(Op.dot(), self.shape, factors, shape)
        else:
            result = self.compute(Op.fold(name), self.shape, [self], shape)
        return (
            result if keepdim else result.reshape([n for axis, n in enumerate(shape) if axis not in folded])
        )

    def __matmul__(self, other: Value) -> Value:
        return dot(self.unsqueeze(-1), other.unsqueeze(-3), [-2], keepdim=False)

    def __add__(self, other: Value | float) -> Value:
        return self.map("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.map("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self.map("mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.map("div", other)

    def __radd__(self, other: float) -> Value:
        return self + other

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __rsub__(self, other: float) -> Value:
        return self.constant(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.constant(other) / self

    def __neg__(self) -> Value:
        return self.map("neg")

    def __abs__(self) -> Value:
        return self.map("abs")

    def __lt__(self, other: Value | float) -> Value:
        return self.map("lt", other)

    def __le__(self, other: Value | float) -> Value:
        return self.map("le", other)

    def __gt__(self, other: Value | float) -> Value:
        return self._operand(other) < self

    def __ge__(self, other: Value | float) -> Value:
        return self._operand(other) <= self

    def eq(self, other: Value | float) -> Value:
        return self.map("eq", other)

    def ne(self, other: Value | float) -> Value:
        return self.map("ne", other)

    def __bool__(self) -> bool:
        raise TypeError("the value is not known until the program runs")


def _without_repeats(operands: Sequence[Value], folded: Collection[int] = ()) -> list[Value]:
    """Along an axis where every operand repeats, so does the result, unless that axis is folded."""
    domain = [
        extent if axis in folded or any(each.strides[axis] for each in operands) else 1
        for axis, extent in enumerate(operands[0].shape)
    ]
    return [each.strided(domain, each.strides) for each in operands]


def dot(a: Value, b: Value, axes: Sequence[int], keepdim: bool = True) -> Value:
    """The sum of `a * b` over `axes`, with no node for the product."""
    domain = broadcast_shape(a.shape, b.shape)
    folded = {axis % len(domain) for axis in axes}
    shape = tuple(1 if axis in folded else extent for axis, extent in enumerate(domain))
    if 0 in domain or shape == domain:
        return (a * b).fold("sum", axes, keepdim)
    reads = _without_repeats([a.expand(domain), b.to(a.kind).expand(domain)], folded)
    distinct = tuple(map(min, shape, reads[0].shape))
    result = a.compute(Op.dot(), reads[0].shape, reads, distinct).expand(shape)
    return result if keepdim else result.reshape([n for axis, n in enumerate(shape) if axis not in folded])


def where(condition: Value, then: Value | float, otherwise: Value | float) -> Value:
    kind = next(each.kind for each in (then, otherwise, condition) if isinstance(each, Value))
    return condition.to(kind).map("select", then, otherwise)


def iota(graph: Graph, length: int, kind: str = "i64") -> Value:
    return (running(Value.literal(graph, "i64", 1, (length,)), "sum", 0) - 1).to(kind)


def running(value: Value, name: str, axis: int, *, wide: bool = True) -> Value:
    """The fold of every prefix along `axis`. If `wide` it runs in double precision, as torch's `cumsum` does."""
    if value.ndim == 0 or value.size == 0:
        return value
    last = value.movedim(axis, -1)
    order = [at for at in range(value.ndim) if at != axis % value.ndim] + [axis]
    place = tuple(dense_strides(value.shape)[at] for at in order)
    return value.compute(Op.running(name, wide), last.shape, [last], value.shape, place)


def call_out(
    graph: Graph, index: int, operands: Sequence[Value], kind: str, shape: Sequence[int], linear: int = 0
) -> Value:
    """What the run's `call_out` function returns for `index` and the operands. It is linear in the first `linear`."""
    whole = Access(0, ())
    write = Write(
        Op.call_out(index, linear), (), tuple((operand.as_node(), whole) for operand in operands), whole
    )
    return Value.of(graph, graph.add(Node(kind, tuple(shape), (write,))))
