"""Records the operators that reach torch's dispatcher while a step runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._backend import user_frame
from .. import torch_private as private
from ..errors import Declined
from ..torch_private import DispatchMode, Operator
from .trace import Call, Literal, Slot, Trace, as_results, number_at, slot_at

aten = torch.ops.aten

_RESHAPES_IN_PLACE = {"squeeze_", "unsqueeze_", "transpose_", "t_", "as_strided_", "detach_"}
_active = threading.local()


class Rules(NamedTuple):
    """What the consumer of a trace wants to know of an operator."""

    # Whether its floats can be inputs of the program.
    takes_numbers: bool = False
    # The position of a tensor argument whose contents are part of the program.
    static_argument: int | None = None
    # Whether it draws no random numbers in spite of its tag.
    is_deterministic: bool = False


class Facts(NamedTuple):
    # The position and name of each argument that it writes to.
    written: tuple[tuple[int, str], ...]
    reshapes_in_place: bool
    is_random: bool
    is_composite: bool
    handler: str


@cache
def facts_of(operator: Operator) -> Facts:
    arguments = enumerate(private.schema(operator).arguments)
    written = tuple((at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write)
    reshapes = private.operator_name(operator) in _RESHAPES_IN_PLACE
    handlers = {
        aten.detach.default: "_detach",
        aten.lift_fresh.default: "_lift_fresh",
        aten._local_scalar_dense.default: "_read_value",
    }
    return Facts(
        written=() if reshapes else written,
        reshapes_in_place=reshapes,
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_composite=not reshapes and private.is_only_composite(operator),
        handler=handlers.get(operator, "_record"),
    )


def is_recording() -> bool:
    return bool(getattr(_active, "depth", 0))


def describe_line(line: tuple[str, int]) -> str:
    import linecache

    source = linecache.getline(*line).strip()
    return f"{line[0]}:{line[1]}" + (f": `{source}`" if source else "")


class Recorder(DispatchMode):
    """Builds a trace. A step that really counts is never disturbed: what is wrong with it is only noted.

    Once `is_probing` is set, the step does not count, and is stopped before it has any effect.
    """

    def __init__(self, inputs: list[Tensor], rules: Callable[[Operator], Rules] = lambda _: Rules()) -> None:
        super().__init__()
        self.trace = Trace()
        self.obstacle: str | None = None
        self.is_probing = False
        self.is_busy = False
        # Set while a function runs whose reads of values are understood; see `guards.py`.
        self.values_read: list[Slot] | None = None
        # By autograd node: the tensor that was the index of its `select`.
        self.index_of_node: dict[int, Slot] = {}
        self.pending_index: Slot | None = None
        # Slots below this may no longer be written to.
        self.first_writable = 0
        self._rules = rules
        self._slots: dict[int, Slot] = {}
        self._detached: dict[int, tuple[Tensor, Tensor]] = {}
        for tensor in inputs:
            self.add(tensor)

    @contextmanager
    def recording(self) -> Iterator[None]:
        _active.depth = getattr(_active, "depth", 0) + 1
        try:
            with self:
                yield
        finally:
            _active.depth -= 1

    def object_to(self, cause: str) -> None:
        if self.obstacle is None:
            frame, _ = user_frame()
            self.obstacle = f"{cause} ({describe_line((frame.f_code.co_filename, frame.f_lineno))})"
        if self.is_probing:
            raise Declined(self.obstacle)

    def object_to_randomness(self, operator: Operator) -> None:
        self.object_to(f"{operator} draws random numbers")

    def object_to_reading(self, name: str) -> None:
        self.object_to(f"{name} reads a tensor's value into Python")

    def add(self, tensor: Tensor) -> Slot:
        slot = self._slots[id(tensor)] = slot_at(len(self.trace.tensors))
        self.trace.tensors.append(tensor)
        return slot

    def forget_tensors(self) -> None:
        self.trace.tensors.clear()
        self._slots.clear()
        self._detached.clear()

    def known_slot(self, tensor: Tensor) -> Slot | None:
        return self._slots.get(id(tensor))

    def slot(self, tensor: Tensor) -> Slot:
        """Tensors are told apart by object: `w` and `w.detach()` share their memory, but not their gradient."""
        slot = self._slots.get(id(tensor))
        if slot is not None:
            return slot
        if id(tensor) not in self._detached:
            self.trace.captured.append(self.add(tensor))
            return self.trace.captured[-1]
        source = self.slot(self._detached[id(tensor)][1])
        slot = self.add(tensor)
        self.trace.calls.append(Call(aten.detach.default, (source,), (), (slot,), False, None))
        self.trace.lines.append(("", 0))
        return slot

    def _encode(self, argument: Any, takes_numbers: bool) -> Any:
        if isinstance(argument, Tensor):
            return self._slots.get(id(argument)) or self.slot(argument)
        if isinstance(argument, (list, tuple)):
            return tuple([self._encode(item, takes_numbers) for item in argument])
        if not isinstance(argument, float):
            return argument
        if not takes_numbers:
            return Literal(repr(float(argument)))
        self.trace.numbers.append(argument)
        return number_at(len(self.trace.numbers) - 1)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts = facts_of(func)
        if facts.is_composite:
            # These arrive whole under `inference_mode`.
            with self:
                return func.decompose(*args, **(kwargs or {}))
        self.is_busy = True
        try:
            with private.without_torch_functions():
                return getattr(self, facts.handler)(func, facts, args, kwargs or {})
        finally:
            self.is_busy = False

    def _detach(self, operator: Operator, facts: Facts, args: Any, kwargs: Any) -> Any:
        # Autograd detaches what it saves. Recording that only when it is used keeps steps alike with and without it.
        result = operator(*args)
        self._detached[id(result)] = (result, args[0])
        return result

    def _lift_fresh(self, operator: Operator, facts: Facts, args: Any, kwargs: Any) -> Any:
        tensor = operator(*args)
        self.trace.fresh.append((self.add(tensor), tensor.clone()))
        return tensor

    def _read_value(self, operator: Operator, facts: Facts, args: Any, kwargs: Any) -> Any:
        if self.values_read is None:
            self.object_to_reading("item()")
        else:
            self.values_read.append(self.slot(args[0]))
        return operator(*args)

    def _check_writes(self, operator: Operator, facts: Facts, args: Any, kwargs: Any) -> None:
        trace = self.trace
        # A tensor made from a NumPy array shares its memory, which it cannot resize.
        borrowed = [slot for slot, _ in trace.fresh if not trace.tensor(slot).untyped_storage().resizable()]
        kept = trace.tensors[: self.first_writable] + [
            trace.tensor(slot) for slot in trace.captured + borrowed
        ]
        storages = {private.storage_id(tensor) for tensor in kept if private.is_plain(tensor)}
        for position, name in facts.written or ((0, "self"),):
            for target in as_results(args[position] if position < len(args) else kwargs.get(name)):
                if target is not None and (
                    not private.is_plain(target) or private.storage_id(target) in storages
                ):
                    self.object_to(f"{operator} changes a tensor that outlives the step")

    def _with_tensor_index(self, operator: Operator, encoded: tuple[Any, ...]) -> tuple[Any, ...]:
        """`x[i]` with a 0-d tensor reads it into Python. Put the tensor back, here and in the backward."""
        if operator is aten.select.int and self.values_read:
            index = self.values_read.pop()
            if torch.is_grad_enabled() and self.trace.tensor(encoded[0]).requires_grad:
                self.index_of_node[private.next_node_number() - 1] = index
            return (*encoded[:2], index)
        if operator is aten.select_backward.default and self.pending_index is not None:
            return (*encoded[:3], self.pending_index)
        return encoded

    def _record(self, operator: Operator, facts: Facts, args: Any, kwargs: Any) -> Any:
        trace, rules = self.trace, self._rules(operator)
        encoded = self._encode(args, rules.takes_numbers)
        named = tuple((name, self._encode(value, rules.takes_numbers)) for name, value in kwargs.items())
        if self.values_read or self.pending_index:
            encoded = self._with_tensor_index(operator, encoded)
        if facts.is_random and not rules.is_deterministic:
            self.object_to_randomness(operator)
        if facts.written or (facts.reshapes_in_place and encoded[0] in trace.captured):
            self._check_writes(operator, facts, args, kwargs)
        if facts.reshapes_in_place:
            trace.tensors[encoded[0].index] = args[0].detach()
            del self._slots[id(args[0])]

        returned = operator(*args, **kwargs)
        results: list[Slot | None] = []
        detail = None
        for result in (returned,) if isinstance(returned, Tensor) else as_results(returned):
            if isinstance(result, Tensor):
                results.append(self._slots.get(id(result)) or self.add(result))
                detail = result.dtype
                continue
            results.append(None)
            if result is not None:
                self.object_to_reading(str(operator))
        if rules.static_argument is not None:
            detail = self._contents(encoded[rules.static_argument])
        elif operator is aten.as_strided.default:
            detail = args[0].storage_offset()
        frame, _ = user_frame()
        trace.lines.append((frame.f_code.co_filename, frame.f_lineno))
        trace.calls.append(Call(operator, encoded, named, tuple(results), torch.is_grad_enabled(), detail))
        return returned

    def _contents(self, slot: Slot) -> tuple[Any, ...]:
        if slot not in self.trace.captured:
            self.object_to("a sparse layout is computed inside the step")
        return tuple(self.trace.tensor(slot).flatten().tolist())
