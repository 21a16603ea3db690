"""Lowers the calls of a trace one by one, through the table or else through torch's own decompositions."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from ..errors import Declined
from ..record.recorder import Recorder, Rules, facts_of
from ..record.trace import Call, Number, Slot, Trace, as_results
from ..torch_private import Operator
from .dtypes import kind_of, narrowed
from .graph import Graph
from .ops.indexing import select_by_tensor
from .storage import Geometry, Storage
from .table import TABLE, Context, Entry
from .value import Value

_DEEPEST_DECOMPOSITION = 8
_LACKING = "the engine lacks this operation"
_IN_PLACE_SHIFTS = {"__ilshift__": "__lshift__", "__irshift__": "__rshift__"}


class CallDeclined(Declined):
    """The call at `position` of the trace cannot be lowered."""

    def __init__(self, cause: str, position: int) -> None:
        super().__init__(cause)
        self.position = position


def _functional_name(operator: Operator) -> str:
    name = private.operator_name(operator)
    return _IN_PLACE_SHIFTS.get(name, name if name.endswith("__") else name.removesuffix("_"))


@cache
def _entry(operator: Operator) -> Entry | None:
    return TABLE.get(_functional_name(operator))


@cache
def rules_for(operator: Operator) -> Rules:
    entry = _entry(operator)
    return Rules(may_decline=not operator.is_view) if entry is None else entry.rules


def _truncates(trace: Trace) -> bool:
    casts = [call for call in trace.calls if call.operator is torch.ops.aten._to_copy.default]
    return any(
        trace.tensor(call.args[0]).is_floating_point()
        and call.detail != torch.bool
        and not call.detail.is_floating_point
        for call in casts
    )


class Lowering:
    """Knows the value of each tensor of `trace`, as far as its calls have been lowered."""

    def __init__(
        self, trace: Trace, graph: Graph, number: Callable[[Number], Value] | None = None, depth: int = 0
    ) -> None:
        self.trace, self.graph = trace, graph
        self._number, self._depth = number, depth
        self._storages: dict[Slot, Storage] = {}

    def bind(self, slot: Slot, value: Value) -> None:
        self._storages[slot] = Storage(Geometry.of(self.trace.tensor(slot)), value)

    def value(self, slot: Slot) -> Value:
        if slot not in self._storages:
            raise Declined("the backward of one operation uses a tensor that another's made")
        tensor = self.trace.tensor(slot)
        return replace(self._storages[slot].read(Geometry.of(tensor)), dtype=tensor.dtype)

    def lower(self, positions: Iterable[int]) -> None:
        for position in positions:
            call = self.trace.calls[position]
            try:
                self._lower(call)
            except Exception as error:
                # Whatever an entry did not foresee is a reason to run the plain loop, and no reason to fail.
                cause = (
                    str(error) if isinstance(error, Declined) else f"this use is not supported ({error!r})"
                )
                raise CallDeclined(f"{call.operator}: {cause}", position) from error

    def _is_view(self, call: Call, results: list[Any]) -> bool:
        if facts_of(call.operator).written or not call.args or not isinstance(call.args[0], Slot):
            return False
        base = self.trace.tensor(call.args[0])
        shared = [
            private.storage_id(each) == private.storage_id(base) for each in results if each is not None
        ]
        if any(shared) and any(
            each.dtype != base.dtype or each.is_neg() != base.is_neg() for each in results
        ):
            raise Declined("it reinterprets memory")
        return bool(shared) and all(shared)

    def _lower(self, call: Call) -> None:
        results = [None if slot is None else self.trace.tensor(slot) for slot in call.results]
        for tensor in (each for each in results if each is not None):
            kind_of(self.graph, tensor.dtype)
            if not private.is_plain(tensor) or not tensor.is_cpu:
                raise Declined("its result is not a dense CPU tensor")
        if call.operator is torch.ops.aten.select.int and isinstance(call.args[2], Slot) and call.results[0]:
            self.bind(call.results[0], select_by_tensor(*self.trace.decode(call.args, self.value)))
            self._storages[call.results[0]].is_frozen = self._storages[call.args[0]].is_frozen = True
            return
        if self._is_view(call, results):
            self._storages.update(dict.fromkeys(filter(None, call.results), self._storages[call.args[0]]))
            return
        written = facts_of(call.operator).written
        if written and (written != ((0, "self"),) or call.results != call.args[:1]):
            raise Declined("out= arguments and hidden writes are not supported")
        for slot, result, value in zip(call.results, results, self._values(call, results), strict=False):
            if slot is None or result is None:
                continue
            if written:
                self._storages[slot].write(Geometry.of(result), value)
            else:
                self.bind(slot, value)

    def _values(self, call: Call, results: list[Any]) -> list[Any]:
        entry = _entry(call.operator)
        if (
            entry is not None
            and results != [None]
            and all(each is None or each.numel() == 0 for each in results)
        ):
            values = [Value.literal(self.graph, "i64", 0)] * len(results)
        elif entry is not None:
            context = Context(
                self.graph, results, call.operator, self.trace.decode(call.args, self._example), call.detail
            )
            args, kwargs = self.trace.arguments(call, self.value, self._number)
            values = as_results(entry.lower(context, *args, **kwargs))
        else:
            values = self._decomposed(call)
        is_exact = entry is not None and entry.is_exact
        return [
            result is not None and self._fitted(value, result, is_exact)
            for value, result in zip(values, results, strict=True)
        ]

    def _fitted(self, value: Value, result: Tensor, is_exact: bool) -> Value:
        # Booleans, and integers that were found by comparing floats, stay floats until something needs otherwise.
        stays = result.dtype == torch.bool or (is_exact and result.dtype == torch.int32)
        value = value if stays else value.to(kind_of(self.graph, result.dtype))
        while value.ndim > result.ndim:
            value = value.reshape(value.shape[1:])
        return (value if is_exact else narrowed(value, result.dtype)).expand(result.shape)

    def _example(self, slot: Slot) -> Tensor:
        return self.trace.tensor(slot).detach()

    def _decomposed(self, call: Call) -> list[Any]:
        operator = call.operator
        if facts_of(operator).written:
            functional = getattr(torch.ops.aten, _functional_name(operator), None)
            operator = getattr(functional, private.schema(operator).overload_name or "default", operator)
        definition = None if facts_of(operator).written else private.decomposition(operator)
        if definition is None or self._depth == _DEEPEST_DECOMPOSITION:
            raise Declined(_LACKING)
        sources: dict[int, Slot] = {}

        def example(slot: Slot) -> Tensor:
            tensor = self._example(slot)
            sources[id(tensor)] = slot
            return tensor

        args, kwargs = self.trace.arguments(call, example)
        recorder = Recorder([], lambda inner: rules_for(inner)._replace(takes_numbers=False))
        recorder.is_probing = True
        with torch.no_grad(), recorder:
            returned = as_results(definition(*args, **kwargs))
        if _truncates(recorder.trace) and not any(
            each is not None and each.is_floating_point() for each in returned
        ):
            # Integers that come by way of floats need not be rounded as in torch's kernel.
            raise Declined(_LACKING)
        slots = [None if tensor is None else recorder.slot(tensor) for tensor in returned]
        inner = Lowering(recorder.trace, self.graph, depth=self._depth + 1)
        for slot in recorder.trace.captured:
            inner.bind(slot, self.value(sources[id(recorder.trace.tensor(slot))]))
        for slot, constant in recorder.trace.fresh:
            inner.bind(
                slot,
                Value.literal(
                    self.graph, kind_of(self.graph, constant.dtype), constant.item(), constant.shape
                ),
            )
        try:
            inner.lower(range(len(recorder.trace.calls)))
        except Declined as refusal:
            raise Declined(_LACKING) from refusal
        return [slot and inner.value(slot) for slot in slots]
