"""The engine's program as it is being built: flat buffers, each filled by strided writes.

`rust/scan/src/program` defines what the nodes and operations mean.
"""

import json
import math
import struct
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]
# The name of a variant of Rust's `Op`, and its contents.
Op = tuple[str, Any]


class Access(NamedTuple):
    offset: int
    strides: Shape


class Write(NamedTuple):
    op: Op
    domain: Shape
    reads: tuple[tuple[int, Access], ...]
    place: Access


class Node(NamedTuple):
    kind: str
    shape: Shape
    writes: tuple[Write, ...] = ()
    disjoint: bool = False
    # The bits of a literal.
    literal: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def operands(self) -> list[int]:
        return [node for write in self.writes for node, _ in write.reads]

    def only_op(self) -> Op | None:
        return self.writes[0].op if len(self.writes) == 1 else None


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(0 if extent == 1 else math.prod(shape[axis + 1 :]) for axis, extent in enumerate(shape))


def literal_bits(kind: str, number: float) -> int:
    if kind == "i64":
        return int(number) % 2**64
    try:
        return int.from_bytes(struct.pack("<f" if kind == "f32" else "<d", number), "little")
    except OverflowError:
        return literal_bits(kind, math.inf if number > 0 else -math.inf)


def literal_number(kind: str, bits: int) -> float:
    code = {"f32": "<f", "f64": "<d", "i64": "<q"}[kind]
    number: float = struct.unpack(code, bits.to_bytes(struct.calcsize(code), "little"))[0]
    return number


def _op_json(op: Op) -> Any:
    name, contents = op
    return name if contents is None else {name: dict(contents) if isinstance(contents, tuple) else contents}


class Graph:
    """Nodes read only earlier nodes, and equal nodes are made once."""

    def __init__(self, truth_kind: str) -> None:
        self.nodes: list[Node] = []
        # What booleans are stored as when nothing else decides it.
        self.truth_kind = truth_kind
        # Nodes that are not all zero where torch would have raised an error.
        self.failures: list[int] = []
        self._known: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        if node not in self._known:
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
        return self._known[node]

    def add_input(self, kind: str, shape: Sequence[int]) -> int:
        self.nodes.append(Node(kind, tuple(shape)))
        return len(self.nodes) - 1

    def ancestors(self, roots: Iterable[int], given: Collection[int] = ()) -> set[int]:
        """`roots` and all that they are computed from, stopping at the nodes that are `given`."""
        found = set(roots)
        for index in reversed(range(len(self.nodes))):
            if index in found and index not in given:
                found.update(self.nodes[index].operands())
        return found

    def descendants(self, sources: Iterable[int]) -> set[int]:
        found = set(sources)
        for index, node in enumerate(self.nodes):
            if not found.isdisjoint(node.operands()):
                found.add(index)
        return found

    def to_json(
        self,
        *,
        carries: Sequence[tuple[int, int, bool]],
        slices: Sequence[int],
        constants: Sequence[int],
        stacks: Sequence[int],
        sums: Sequence[int],
    ) -> str:
        """The program with these ports. A slice may be a computed node, which is then taken as given."""
        carried = [end for node, following, _ in carries for end in (node, following)]
        given = set(slices)
        order = sorted(self.ancestors([*carried, *slices, *constants, *stacks, *sums], given))
        number = {index: position for position, index in enumerate(order)}

        def write_json(write: Write) -> dict[str, Any]:
            reads = [{"node": number[node], "access": access._asdict()} for node, access in write.reads]
            return {
                "op": _op_json(write.op),
                "domain": write.domain,
                "reads": reads,
                "place": write.place._asdict(),
            }

        def node_json(index: int) -> dict[str, Any]:
            node = self.nodes[index]
            return node._asdict() | {"writes": [] if index in given else list(map(write_json, node.writes))}

        ports = {"slices": slices, "constants": constants, "stacks": stacks, "sums": sums}
        return json.dumps(
            {
                "nodes": list(map(node_json, order)),
                "carries": [
                    {"node": number[a], "next": number[b], "replayed": flag} for a, b, flag in carries
                ],
                **{name: [number[index] for index in indices] for name, indices in ports.items()},
            }
        )
