"""Computes the nodes of a program with torch, for many steps at once."""

import contextlib
import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import Fault
from ..products import contract
from .functions import ELEMENTWISE, FOLD_NAMES, fold, matrix_operation, running
from .nodes import Access, Node, Statement, schedule

# A node's elements in row-major order behind an axis for the steps, which has size 1 if they do not vary; or the number
# that all of them are.
Held = Tensor | float
Values = dict[int, Held]
CallOut = Callable[[int, list[Tensor]], Tensor] | None


class Linear(NamedTuple):
    """For each node of a recurrence, the operands in which each of its statements is linear."""

    operands: Mapping[int, list[list[int]]]
    # Whether the terms without a carry are left out, which leaves the carries' coefficients.
    is_homogeneous: bool


class Evaluator:
    """For one run. It keeps what does not vary, which are the nodes below `first_inside`."""

    def __init__(
        self,
        nodes: list[Node],
        first_inside: int,
        totals: Container[int],
        device: torch.device,
        call_out: CallOut,
    ) -> None:
        self.nodes, self.first_inside, self.totals = nodes, first_inside, totals
        self.device, self.call_out = device, call_out
        self.fixed: Values = {
            index: node.literal for index, node in enumerate(nodes) if node.literal is not None
        }
        # Each cause, with whether it has happened. Reading one would wait for the device.
        self.faults: list[tuple[str, Tensor]] = []

    def evaluate(
        self, known: Values, wanted: Iterable[int], steps: int, linear: Linear | None = None
    ) -> Values:
        values, wanted = self.fixed | known, list(wanted)
        for index, finished in schedule(self.nodes, wanted, values):
            values[index] = self._node(index, values, steps, linear)
            if index < self.first_inside:
                self.fixed[index] = values[index]
            for each in finished:
                del values[each]
        return {index: values[index] for index in wanted}

    def tensor(self, index: int, value: Held, steps: int | None = None) -> Tensor:
        """In the node's shape and on the run's device, with `steps` steps if that is given."""
        node = self.nodes[index]
        if not isinstance(value, Tensor):
            return torch.full((), value, dtype=node.dtype, device=self.device).expand(steps or 1, *node.shape)
        if list(value.shape[1:]) != node.shape:
            value = value.reshape(len(value), *node.shape)
        value = value if value.device == self.device else value.to(self.device)
        return value if steps in (None, len(value)) else value.expand(steps, *node.shape)

    def _node(self, index: int, values: Values, steps: int, linear: Linear | None) -> Held:
        node, is_total = self.nodes[index], index in self.totals
        operands = [value for each in node.operands() if isinstance(value := values[each], Tensor)]
        # Python numbers come as float64 on the CPU, and stay there until they are narrowed: MPS has no float64.
        device = self.device if any(not each.is_cpu for each in operands) else torch.device("cpu")
        steps = steps if is_total else max(map(len, operands), default=1)
        if node.size == 0:
            return torch.empty(1, *node.shape, dtype=node.dtype, device=self.device)
        if node.statements[0].op == "call_out":
            return self._call_out(node.statements[0], values, steps)

        buffer = None
        for position, statement in enumerate(node.statements):
            held = [values[each] for each, _ in statement.reads]
            if linear is not None and index in linear.operands:
                statement, held = _simplified(statement, held, linear, linear.operands[index][position])
            if len(node.statements) == 1 and statement.function == "copy" and not isinstance(held[0], Tensor):
                return held[0]
            views = [
                self._view(each, value, access, statement.domain, steps, device)
                for (each, access), value in zip(statement.reads, held, strict=True)
            ]
            result = self._result(statement, views, is_total)
            result = result if result.dtype == node.dtype else result.to(node.dtype)
            extents = list(result.shape[1:])
            is_whole = statement.place.is_dense(extents) and math.prod(extents) == node.size
            if len(node.statements) == 1 and statement.op != "scatter" and is_whole:
                return result
            if buffer is None:
                buffer = result.new_zeros(1 if is_total else steps, node.size)
            self._write(buffer, statement, result, views)
        assert buffer is not None
        return buffer

    def _view(
        self, index: int, value: Held, access: Access, domain: list[int], steps: int, device: torch.device
    ) -> Tensor:
        node = self.nodes[index]
        if not isinstance(value, Tensor):
            return torch.full((), value, dtype=node.dtype, device=device).expand(steps, *domain)
        value = value if value.device == device else value.to(device)
        if list(value.shape) == [steps, *domain] and access.is_dense(domain):
            return value
        if not value.is_contiguous() and not _has_dense_steps(value):
            value = value.contiguous()
        backwards = [axis for axis, stride in enumerate(access.strides) if stride < 0]
        lowest = access.offset + sum(access.strides[axis] * (domain[axis] - 1) for axis in backwards)
        strides = [value.stride(0) if len(value) > 1 else 0, *map(abs, access.strides)]
        view = value.as_strided([steps, *domain], strides, int(value.storage_offset()) + lowest)
        return view.flip([axis + 1 for axis in backwards]) if backwards else view

    def _result(self, statement: Statement, views: list[Tensor], is_total: bool) -> Tensor:
        """Over the domain, where the axes that it folds or selects along have size 1."""
        op, function, first = statement.op, statement.function, views[0]
        shared = [axis + 1 for axis, stride in enumerate(statement.place.strides) if stride == 0]
        folded = [0, *shared] if is_total else shared
        if op == "map":
            if function == "index":
                return self._checked(first, views[1])
            if function in ("div", "fmod") and not first.is_floating_point():
                self.faults.append(("an integer is divided by zero", (is_zero := views[1] == 0).any()))
                views = [first, views[1] + is_zero]
            return ELEMENTWISE[function](*views)
        if op == "fold":
            return fold(function, first, folded)
        if op == "dot":
            return contract(first, views[1], folded)
        if op == "running":
            return running(statement, first)
        if op == "gather":
            return first.gather(-1, self._checked(views[1][..., :1], statement.domain[-1]))
        if op in ("cast", "scatter"):
            return first if op == "cast" else first[..., :1]
        return matrix_operation(statement, *views)

    def _checked(self, index: Tensor, end: Tensor | int) -> Tensor:
        is_bad = (index < 0) | (index >= end)
        self.faults.append(("an index is out of range", is_bad.any()))
        return index.masked_fill(is_bad, 0)

    def _write(self, buffer: Tensor, statement: Statement, result: Tensor, views: list[Tensor]) -> None:
        place, extents, onto = statement.place, list(result.shape[1:]), statement.options.get("onto", False)
        if statement.op != "scatter" and place.is_view(extents) and (not onto or statement.function == "sum"):
            strides = [buffer.shape[1], *(max(stride, 0) for stride in place.strides)]
            target = buffer.as_strided(result.shape, strides, place.offset)
            target.add_(result) if onto else target.copy_(result)
            return
        at = torch.full((1,), place.offset, device=buffer.device)
        for extent, stride in zip(extents, place.strides, strict=True):
            at = at[..., None] + stride * torch.arange(extent, device=buffer.device)
        if statement.op == "scatter":
            at = at + place.strides[-1] * self._checked(views[1][..., :1], statement.domain[-1])
        at, result = (each.reshape(len(buffer), -1) for each in (at.expand_as(result), result))
        if onto or statement.op in ("fold", "dot"):
            buffer.scatter_reduce_(1, at, result, FOLD_NAMES[statement.function], include_self=onto)
        else:
            buffer.scatter_(1, at, result)

    def _call_out(self, statement: Statement, values: Values, steps: int) -> Tensor:
        operands = [self.tensor(each, values[each]) for each, _ in statement.reads]

        def call(*arguments: Tensor) -> Tensor:
            assert self.call_out is not None
            return self.call_out(statement.options["index"], list(arguments))

        if steps > 1:
            axes = tuple(0 if len(each) > 1 else None for each in operands)
            # Not every operator can be mapped. One that fails on its data does so again below.
            with contextlib.suppress(Fault, RuntimeError):
                batched: Tensor = torch.vmap(call, axes)(
                    *(each if len(each) > 1 else each[0] for each in operands)
                )
                return batched
        return torch.stack([call(*(each[step % len(each)] for each in operands)) for step in range(steps)])


def _has_dense_steps(value: Tensor) -> bool:
    return Access(0, list(value.stride()[1:])).is_dense(list(value.shape[1:]))


def _simplified(
    statement: Statement, held: list[Held], linear: Linear, positions: list[int]
) -> tuple[Statement, list[Held]]:
    """A statement of a recurrence whose carries are 0 or 1 is often a mere copy of its other operand."""
    if linear.is_homogeneous:
        is_dropped = [
            at in positions and node not in linear.operands for at, (node, _) in enumerate(statement.reads)
        ]
        held = [0 if drop else value for drop, value in zip(is_dropped, held, strict=True)]
    numbers = [None if isinstance(value, Tensor) else value for value in held]
    if statement.op != "map":
        return statement, held
    neutral = {"add": (0, 0), "sub": (None, 0), "mul": (1, 1)}.get(statement.function, ())
    kept = [at for at in positions[:1] if all(numbers[each] == 0 for each in positions)]
    kept += [1 - at for at, number in enumerate(neutral) if number is not None and numbers[at] == number]
    if not kept:
        return statement, held
    return statement._replace(function="copy", reads=[statement.reads[kept[0]]]), [held[kept[0]]]
