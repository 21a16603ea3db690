"""Nodes that are put together from pieces: concatenation, padding, scatters and writes to views."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .graph import Access, Node, Op, Shape, Write, dense_strides
from .value import COPY, Value, broadcast_shape

# Picks out a region of a new node, given the view of all of it.
Region = Callable[[Value], Value]

ADD_PRODUCT = Op.dot(onto=True)
_ADD = Op.map("add")
_SCATTER, _SCATTER_ADD = Op.scatter(onto=False), Op.scatter(onto=True)
# The most gradients of slices that are laid side by side in one node. Each new one is compared with them all.
_MOST_PIECES = 64
_MOST_OVERLAP_WORK = 10_000


def elements(shape: Sequence[int], access: Access) -> NDArray[Any]:
    """The index of every element that an access touches."""
    indices = np.array([access.offset])
    for extent, stride in zip(shape, access.strides, strict=True):
        indices = np.add.outer(indices, np.arange(extent) * stride).ravel()
    return indices


@lru_cache(maxsize=1024)
def _footprint(shape: Shape, access: Access) -> NDArray[Any]:
    """An array with a byte at the index of each element. It has no memory, and must never be read."""
    layout = {"data": (access.offset + 1, True), "shape": shape, "strides": access.strides, "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def may_overlap(first: tuple[Shape, Access], second: tuple[Shape, Access]) -> bool:
    """Whether two accesses share an element. It is exact unless that is hard to tell, whatever their size."""
    return np.may_share_memory(_footprint(*first), _footprint(*second), _MOST_OVERLAP_WORK)  # type: ignore[arg-type]


def whole(like: Value, shape: Sequence[int]) -> Value:
    """The view of all of a node that is yet to be made, from which its regions are taken."""
    return Value(like.graph, like.node, tuple(shape), dense_strides(shape))


def write(op: Op, region: Value, *operands: Value) -> Write:
    """`op` over the domain that `region` and the operands broadcast to."""
    domain = broadcast_shape(region.shape, *(operand.shape for operand in operands))
    reads = tuple((operand.node, operand.expand(domain).access) for operand in operands)
    return Write(op, domain, reads, region.expand(domain).access)


def overlay(background: Value, writes: Sequence[Write], *, disjoint: bool = False) -> Value:
    """`background` with `writes` applied in order. `disjoint` spares the test of whether they are."""
    writes = [each for each in writes if math.prod(each.domain)]
    if not writes:
        return background
    graph, shape = background.graph, background.shape
    fills_it = sum(math.prod(each.domain) for each in writes) == background.size
    if (
        fills_it
        and all(each.op == COPY for each in writes)
        and (disjoint or _are_disjoint(writes, background.size))
    ):
        return Value.of(graph, graph.add(Node(background.kind, shape, tuple(writes), disjoint=True)))
    fill = write(COPY, whole(background, shape), background)
    return Value.of(graph, graph.add(Node(background.kind, shape, (fill, *writes))))


def _are_disjoint(writes: Sequence[Write], size: int) -> bool:
    covered = np.zeros(size, dtype=bool)
    for each in writes:
        covered[elements(each.domain, each.place)] = True
    return int(covered.sum()) == sum(math.prod(each.domain) for each in writes)


def insert(background: Value, region: Region, piece: Value) -> Value:
    return overlay(
        background, [write(COPY, region(whole(background, background.shape)), piece.to(background.kind))]
    )


def concatenate(pieces: Sequence[Value], axis: int) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    target, start, writes = whole(pieces[0], shape), 0, []
    for piece in pieces:
        writes.append(write(COPY, target.narrow(axis, start, piece.shape[axis]), piece.to(pieces[0].kind)))
        start += piece.shape[axis]
    return overlay(pieces[0].constant(0, shape), writes, disjoint=True)


def _writes_onto_zeros(value: Value) -> tuple[Write, ...]:
    """The other writes of its node, if the first fills that with zeros."""
    nodes = value.graph.nodes
    writes = nodes[value.node].writes
    is_filled = writes and not nodes[value.node].disjoint and writes[0].op == COPY
    return writes[1:] if is_filled and nodes[writes[0].reads[0][0]].literal == 0 else ()


def _pieces_among_zeros(value: Value) -> tuple[Write, ...]:
    pieces = _writes_onto_zeros(value)
    return pieces if all(each.op == COPY for each in pieces) and value.is_whole_node() else ()


def _side_by_side(first: Value, second: Value) -> Value | None:
    ours, theirs = _pieces_among_zeros(first), _pieces_among_zeros(second)
    if not ours or not theirs or len(ours) + len(theirs) > _MOST_PIECES or first.shape != second.shape:
        return None
    if any(may_overlap((a.domain, a.place), (b.domain, b.place)) for a in ours for b in theirs):
        return None
    return overlay(first.constant(0, first.shape), ours + theirs)


def _memory_order(value: Value) -> list[int]:
    """The axes from the outermost to the innermost. One that has no stride keeps its place."""
    moving = [axis for axis, stride in enumerate(value.access.strides) if stride]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(value.strides[axis])))
    return [next(by_stride) if axis in moving else axis for axis in range(value.ndim)]


def _is_all_of_node(value: Value) -> bool:
    """Whether it has each element of its node once, in any shape and order of axes."""
    stored = value.permute(_memory_order(value))
    return value.size == value.graph.nodes[value.node].size and stored.access == (
        0,
        dense_strides(stored.shape),
    )


def _scattered_onto(first: Value, second: Value) -> Value | None:
    """Their sum, if `second` only scatters onto zeros, and `first` is an input or ends in a scatter as well.

    Any other `first` is better added apart: summed over steps, each part can then add to its own total.
    """
    graph, scatters = first.graph, _writes_onto_zeros(second)
    ours = graph.nodes[first.node]
    if not (
        0 < len(scatters) < _MOST_PIECES - len(ours.writes)
        and all(each.op == _SCATTER_ADD for each in scatters)
        and (ours.writes[-1].op in (_SCATTER, _SCATTER_ADD) if ours.writes else ours.literal is None)
        and (ours.kind, first.shape, first.access) == (second.kind, second.shape, second.access)
        and _is_all_of_node(first)
        and _is_all_of_node(second)
    ):
        return None
    given = Value.of(graph, first.node)
    writes = *(ours.writes or [write(COPY, given, given)]), *scatters
    return Value(graph, graph.add(Node(ours.kind, ours.shape, writes)), first.shape, first.strides)


def add_gradients(first: Value, second: Value) -> Value:
    """Their sum. The gradients of slices and look-ups are written into one node, not each padded and added."""
    for join, onto, added in (
        (_side_by_side, first, second),
        (_scattered_onto, first, second),
        (_scattered_onto, second, first),
    ):
        if (joined := join(onto, added)) is not None:
            return joined
    node = first.graph.nodes[first.node]
    if node.only_op() == _ADD and first.is_whole_node():
        earlier, latest = (
            Value(first.graph, read, first.shape, strides, offset)
            for read, (offset, strides) in node.writes[0].reads
        )
        joined = _side_by_side(latest, second)
        if joined is not None:
            return earlier + joined
    return first + second


def _with_core_axis(value: Value, axis: int, shape: Shape) -> Value:
    """`value` over `shape`, but with its own `axis` as an extra, last one."""
    moved = value.movedim(axis, -1).unsqueeze(axis)
    for at, extent in enumerate(shape):
        moved = moved if moved.shape[at] == 1 else moved.narrow(at, 0, extent)
    return moved.expand((*shape, value.shape[axis]))


def along(index: Value, like: Value, dim: int) -> Value:
    """The elements of `index` in a row along `dim`, repeated over the other axes of `like`."""
    shape, strides = list(like.shape), [0] * like.ndim
    flat = index.reshape([index.size])
    shape[dim], strides[dim] = flat.size, flat.strides[0]
    return flat.strided(shape, strides)


def take(source: Value, axis: int, index: Value) -> Value:
    """`torch.gather`."""
    if index.size == 0:
        return source.constant(0, index.shape)
    table = _with_core_axis(source, axis % source.ndim, index.shape)
    reads = [table, index.to("i64").unsqueeze(-1).expand(table.shape)]
    return source.compute(Op.gather(), table.shape, reads, index.shape, (*dense_strides(index.shape), 0))


def put(background: Value, axis: int, index: Value, source: Value, *, add: bool) -> Value:
    """`torch.scatter`, or `scatter_add`, for a `source` that broadcasts to `index`."""
    if index.size == 0:
        return background
    # The result lies as the background does, so that a carry can be updated in place whatever view it is written by.
    order = _memory_order(background)
    back = [order.index(at) for at in range(background.ndim)]
    stored = background.permute(order)
    target = whole(stored, stored.shape)
    region = _with_core_axis(target.permute(back), axis % background.ndim, index.shape)
    operands = [
        each.unsqueeze(-1) for each in (source.to(background.kind).expand(index.shape), index.to("i64"))
    ]
    writes = write(COPY, target, stored), write(Op.scatter(onto=add), region, *operands)
    shape = stored.graph.nodes[stored.node].shape if _is_all_of_node(stored) else stored.shape
    node = stored.graph.add(Node(stored.kind, shape, writes))
    return Value(stored.graph, node, target.shape, target.strides).permute(back)
