"""The engine's program as it is being built: flat buffers, each filled by strided writes.

`rust/scan/src/ir` defines what the nodes and operations mean.
"""

import json
import math
import struct
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..._native.scan import Op as Op

Shape = tuple[int, ...]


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

    def may_fault(self) -> bool:
        return any(write.op.may_fault(self.kind) for write in self.writes)

    def only_op(self) -> Op | None:
        return self.writes[0].op if len(self.writes) == 1 else None


def dense_strides(shape: Sequence[int]) -> Shape:
    return _dense_strides(tuple(shape))


@lru_cache(maxsize=1024)
def _dense_strides(shape: Shape) -> Shape:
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


@lru_cache(maxsize=1024)
def _op_json(op: Op) -> Any:
    return json.loads(op.json)


def _access_json(access: Access) -> dict[str, Any]:
    return {"offset": access.offset, "strides": access.strides}


def _node_json(node: Node, number: Callable[[int], int]) -> dict[str, Any]:
    def write_json(write: Write) -> dict[str, Any]:
        reads = [{"node": number(node), "access": _access_json(access)} for node, access in write.reads]
        return {
            "op": _op_json(write.op),
            "domain": write.domain,
            "reads": reads,
            "place": _access_json(write.place),
        }

    return node._asdict() | {"writes": list(map(write_json, node.writes))}


def _node_from_json(fields: dict[str, Any]) -> Node:
    def access(fields: dict[str, Any]) -> Access:
        return Access(fields["offset"], tuple(fields["strides"]))

    def write(fields: dict[str, Any]) -> Write:
        reads = tuple((read["node"], access(read["access"])) for read in fields["reads"])
        return Write(Op(json.dumps(fields["op"])), tuple(fields["domain"]), reads, access(fields["place"]))

    writes = tuple(map(write, fields["writes"]))
    return Node(fields["kind"], tuple(fields["shape"]), writes, fields["disjoint"], fields["literal"])


class Graph:
    """Nodes read only earlier nodes, and equal nodes are made once."""

    def __init__(self, truth_kind: str) -> None:
        self.nodes: list[Node] = []
        # What booleans are stored as when nothing else decides it.
        self.truth_kind = truth_kind
        # Nodes that are not all zero where torch would have raised an error.
        self.failures: list[int] = []
        # Nodes that take far more work than their statements show, which the backward is not to take again.
        self.costly: set[int] = set()
        self._known: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        for write in node.writes:
            if write.op.arity not in (None, len(write.reads)):
                raise ValueError(f"{write.op} takes {write.op.arity} operands, not {len(write.reads)}")
        index = self._known.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def add_input(self, kind: str, shape: Sequence[int]) -> int:
        self.nodes.append(Node(kind, tuple(shape)))
        return len(self.nodes) - 1

    def ancestors(self, roots: Iterable[int], given: Collection[int] = ()) -> set[int]:
        """`roots` and all that they are computed from, stopping at the nodes that are `given`."""
        found = set(roots)
        waiting = list(found)
        while waiting:
            index = waiting.pop()
            if index not in given:
                new = set(self.nodes[index].operands()) - found
                found |= new
                waiting += new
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
        goes_on: int | None = None,
    ) -> str:
        """The program with these ports. A slice may be a computed node, which is then taken as given."""
        carried = [end for node, following, _ in carries for end in (node, following)]
        given = set(slices)
        stops = [] if goes_on is None else [goes_on]
        order = sorted(self.ancestors([*carried, *slices, *constants, *stacks, *sums, *stops], given))
        number = {index: position for position, index in enumerate(order)}

        nodes = [
            self.nodes[index]._replace(writes=()) if index in given else self.nodes[index] for index in order
        ]
        ports = {"slices": slices, "constants": constants, "stacks": stacks, "sums": sums}
        return json.dumps(
            {
                "nodes": [_node_json(node, number.__getitem__) for node in nodes],
                "goes_on": None if goes_on is None else number[goes_on],
                "carries": [
                    {"node": number[a], "next": number[b], "replayed": flag} for a, b, flag in carries
                ],
                **{name: [number[index] for index in indices] for name, indices in ports.items()},
            }
        )

    def dumps(self) -> str:
        """The whole graph as JSON text, with every node at its index."""
        nodes = [_node_json(node, int) for node in self.nodes]
        return json.dumps({"truth_kind": self.truth_kind, "failures": self.failures, "nodes": nodes})

    @staticmethod
    def loads(text: str) -> "Graph":
        fields = json.loads(text)
        graph = Graph(fields["truth_kind"])
        graph.nodes, graph.failures = list(map(_node_from_json, fields["nodes"])), fields["failures"]
        graph._known = {
            node: index for index, node in enumerate(graph.nodes) if node.writes or node.literal is not None
        }
        return graph
