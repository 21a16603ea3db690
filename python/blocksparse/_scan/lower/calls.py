"""Lowers the calls of a trace one by one: through the table, or else through torch's own decompositions."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from ..capture.operators import Rules, aten, facts_of, is_elementwise, written_slots
from ..capture.recorder import Recorder
from ..capture.trace import Number, OperatorCall, Slot, TensorType, as_results, decode, may_overlap_itself
from ..errors import Declined, bugs_as_defects
from ..torch_private import Operator
from . import ops
from .contents import Complex, Contents, from_planes, plane_count, planes_of
from .definitions import differs_from_kernel
from .dtypes import kind_of, narrowed
from .graph import Graph
from .overlap import check_overlap
from .table import Context, Entry
from .value import Value

_DEEPEST_DECOMPOSITION = 8
_IN_PLACE_SHIFTS = {"__ilshift__": "__lshift__", "__irshift__": "__rshift__"}
# Views whose place may be a tensor.
_PICKS = aten.select.int, aten.narrow.Tensor
# Their floats are read when the noise is drawn.
_DRAWS_WITH_NUMBERS = {"bernoulli", "normal", "uniform", "exponential"}

Results = dict[Slot, Value | Complex]


def _functional_name(operator: Operator) -> str:
    name = private.operator_name(operator)
    return _IN_PLACE_SHIFTS.get(name, name if name.endswith("__") else name.removesuffix("_"))


def _only_views(operator: Operator) -> bool:
    """`matmul` ends in a view whose schema hides that it is one."""
    return operator.is_view or operator is aten._unsafe_view.default


def _names_a_place(call: OperatorCall) -> bool:
    """Whether it addresses the memory of its operand from the start, and not from the operand's first element."""
    name = _functional_name(call.operator)
    return name.startswith("as_strided") and (
        name != "as_strided" or call.argument(3, "storage_offset") is not None
    )


def _entry(operator: Operator) -> Entry | None:
    return None if _only_views(operator) else ops.entry_named(_functional_name(operator))


@cache
def rules_for(operator: Operator) -> Rules:
    entry, takes_numbers = _entry(operator), _functional_name(operator) in _DRAWS_WITH_NUMBERS
    return Rules(takes_numbers, may_decline=not _only_views(operator)) if entry is None else entry.rules


def _rules_without_numbers(operator: Operator) -> Rules:
    return rules_for(operator)._replace(takes_numbers=False)


def draws(call: OperatorCall) -> bool:
    return facts_of(call.operator).is_random and not rules_for(call.operator).is_deterministic


def _truncates(recorder: Recorder) -> bool:
    casts = [call for call in recorder.calls if call.operator is aten._to_copy.default]
    return any(
        recorder.tensor(call.args[0]).is_floating_point()
        and call.detail != torch.bool
        and not call.detail.is_floating_point
        for call in casts
    )


def _promoted(types: Sequence[TensorType]) -> torch.dtype:
    """What an operator computes in before it writes to the first of these. Those with axes decide, if there are any."""
    return reduce(torch.promote_types, [each.dtype for each in types if each.ndim or not types[0].ndim])


def zeros(graph: Graph, like: TensorType) -> Value | Complex:
    zero = Value.literal(graph, kind_of(graph, like.dtype.to_real()), 0, like.shape)
    return from_planes([zero] * plane_count(like.dtype))


class Lowering:
    """Knows the value of each tensor, as far as the calls have been lowered."""

    def __init__(
        self,
        calls: Sequence[OperatorCall],
        types: Sequence[TensorType],
        graph: Graph,
        numbers: Value | None = None,
        depth: int = 0,
    ) -> None:
        self.calls, self.types, self.graph = calls, types, graph
        self.contents = Contents(types)
        self._numbers, self._depth = numbers, depth

    def lower(self, positions: Iterable[int]) -> None:
        for position in positions:
            call = self.calls[position]
            try:
                with bugs_as_defects():
                    self.lower_call(position, call)
            except Declined as refusal:
                raise type(refusal)(f"{call.operator}: {refusal}", position) from refusal

    def lower_call(self, position: int, call: OperatorCall) -> None:
        if _names_a_place(call) and any(map(self.contents.is_picked, call.operands())):
            raise Declined("it takes a fixed place for an item that was indexed by a tensor")
        if call.operator in _PICKS and isinstance(call.args[2], Slot) and call.results[0]:
            source, *others = decode(call.args, self.resolve)
            pick = ops.lowering_of(private.operator_name(call.operator))
            planes = [pick(self.context(call), plane, *others) for plane in planes_of(source)]
            self.contents.bind_picked(call.results[0], from_planes(planes))
        elif self._is_view(call):
            for slot in filter(None, call.results):
                self.contents.bind_view(slot, call.args[0])
        else:
            written = written_slots(call)
            targets = [self.types[slot.index] for slot in written]
            overlap = any(may_overlap_itself(each.shape, each.strides) for each in targets)
            if overlap and _functional_name(call.operator) not in ("fill", "zero"):
                raise Declined("it writes to a tensor whose elements may share their memory")
            if written:
                check_overlap(call, self.calls, self.types, self.contents)
            for slot, value in self.results_of(position, call).items():
                (self.contents.write if slot in written else self.contents.bind)(slot, value)

    def resolve(self, reference: Any) -> Any:
        if isinstance(reference, Number):
            assert self._numbers is not None
            return self._numbers.select(0, reference.index)
        return self.contents.read(reference) if isinstance(reference, Slot) else None

    def results_of(self, position: int, call: OperatorCall) -> Results:
        """The new value of every tensor that the call makes or writes to."""
        types = [self.types[slot.index] for slot in [*call.operands(), *filter(None, call.results)]]
        entry, name = _entry(call.operator), _functional_name(call.operator)
        if any(each.dtype.is_complex for each in types):
            lower, is_exact = ops.complex_lowering_of(name), False
        else:
            lower, is_exact = (None, False) if entry is None else (entry.lower, entry.is_exact)
        if lower is None:
            return self._decomposed(call)
        if any(call.results) and all(
            not self.types[slot.index].numel() for slot in filter(None, call.results)
        ):
            return {slot: zeros(self.graph, self.types[slot.index]) for slot in filter(None, call.results)}
        args, kwargs = call.decoded(self.resolve)
        outs = {name for _, name in facts_of(call.operator).written}
        kwargs = {name: value for name, value in kwargs.items() if name not in outs}
        if outs - {"self"} and len({each.dtype for each in types}) > 1:
            raise Declined("its out= argument has another dtype than its operands")
        context = self.context(call)
        if outs and is_elementwise(call.operator) and (wide := _promoted(types).to_real()) != context.dtype:
            context.results, is_exact = [context.result._replace(dtype=wide)], False
        values = lower(context, *args, **kwargs)
        values = values if type(values) in (list, tuple) else [values]
        pairs = zip(call.results, values, strict=True)
        return {slot: self.fitted(slot, value, is_exact) for slot, value in pairs if slot is not None}

    def context(self, call: OperatorCall) -> Context:
        types = [None if slot is None else self.types[slot.index] for slot in call.results]
        real = [each and each._replace(dtype=each.dtype.to_real()) for each in types]
        operands = [self.types[each.index] if isinstance(each, Slot) else None for each in call.args]
        return Context(
            self.graph, real, operands, call.operator, lambda: decode(call.args, self._example), call.detail
        )

    def fitted(self, slot: Slot, value: Value | Complex, is_exact: bool) -> Value | Complex:
        """A result in the kind, the precision and the shape of its tensor."""
        like = self.types[slot.index]
        dtype, planes = like.dtype.to_real(), []
        # Booleans, and integers that were found by comparing floats, stay floats until something needs otherwise.
        stays = dtype == torch.bool or (is_exact and dtype == torch.int32)
        for plane in planes_of(value)[: plane_count(like.dtype)]:
            plane = plane if stays else plane.to(kind_of(self.graph, dtype))
            while plane.ndim > like.ndim:
                plane = plane.reshape(plane.shape[1:])
            planes.append((plane if is_exact else narrowed(plane, dtype)).expand(like.shape))
        return from_planes(planes)

    def _is_view(self, call: OperatorCall) -> bool:
        if facts_of(call.operator).written or not call.args or not isinstance(call.args[0], Slot):
            return False
        base, results = (
            self.types[call.args[0].index],
            [self.types[s.index] for s in filter(None, call.results)],
        )
        shared = [each for each in results if each.memory == base.memory]
        if any(each.dtype.to_real() != base.dtype.to_real() for each in shared):
            raise Declined("it reinterprets memory")
        return bool(shared) and len(shared) == len(results)

    def _example(self, reference: Any) -> Any:
        if not isinstance(reference, Slot):
            raise Declined("it needs the value of a Python number")
        return self.types[reference.index].example()

    def _record_definition(self, call: OperatorCall, definition: Callable[..., Any]) -> tuple[Any, ...]:
        """Run torch's definition on examples: the recorder, and the slots that it gave the call's tensors."""
        examples = {slot: self._example(slot) for slot in call.operands()}
        args, kwargs = call.decoded(lambda each: examples[each] if each in examples else self._example(each))
        recorder = Recorder(list(examples.values()), _rules_without_numbers)
        recorder.is_strict = True
        try:
            with torch.no_grad(), private.without_autocast(), torch.device("cpu"), recorder:
                returned = as_results(definition(*args, **kwargs))
        except MemoryError:
            raise
        except Exception as error:
            raise Declined(f"torch's definition cannot be recorded: {error}") from error
        has_floats = any(isinstance(each, Tensor) and each.is_floating_point() for each in returned)
        if _truncates(recorder) and not has_floats:
            raise Declined("integers that come by way of floats need not be rounded as in torch's kernel")
        results = {slot: examples[slot] for slot in written_slots(call) if self.types[slot.index].numel()}
        results |= {
            slot: each for slot, each in zip(call.results, returned, strict=False) if slot is not None
        }
        if any(
            not isinstance(each, Tensor) or each.shape != self.types[slot.index].shape
            for slot, each in results.items()
        ):
            raise Declined("torch's definition has other results than its kernel")
        outputs = {slot: recorder.slot(each) for slot, each in results.items()}
        return recorder, {slot: recorder.slot(each) for slot, each in examples.items()}, outputs

    def _decomposed(self, call: OperatorCall) -> Results:
        operator = call.operator
        if facts_of(operator).written == ((0, "self"),):
            functional = getattr(aten, _functional_name(operator), None)
            operator = getattr(functional, private.schema(operator).overload_name or "default", operator)
        definition = private.decomposition(operator)
        if definition is None or self._depth == _DEEPEST_DECOMPOSITION:
            raise Declined("the engine lacks this operation")
        recorder, inputs, outputs = self._record_definition(call, definition)
        if recorder.captured or any(each.numel() != 1 or each.is_complex() for each in recorder.fresh_values):
            raise Declined("torch's definition uses constants of its own")
        if not self._depth and differs_from_kernel(definition, call, self.types):
            raise Declined("torch's definition gives other values than its kernel")
        inner = Lowering(recorder.calls, recorder.types(), self.graph, depth=self._depth + 1)
        for ours, theirs in inputs.items():
            inner.contents.bind(theirs, self.contents.read(ours))
        for slot, constant in zip(recorder.fresh, recorder.fresh_values, strict=True):
            kind = kind_of(self.graph, constant.dtype)
            inner.contents.bind(slot, Value.literal(self.graph, kind, constant.item(), constant.shape))
        inner.lower(range(len(recorder.calls)))
        return {
            ours: self.fitted(ours, inner.contents.read(theirs), False) for ours, theirs in outputs.items()
        }
