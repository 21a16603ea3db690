"""Records the operators that reach torch's dispatcher while a step runs."""

import linecache
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_impl_index"}
_active = threading.local()


class Rules(NamedTuple):
    """What the consumer of a trace wants to know of an operator."""

    # Whether its floats can be inputs of the program.
    takes_numbers: bool = False
    # The position of a tensor argument whose contents are part of the program.
    static_argument: int | None = None
    # Whether it draws no random numbers in spite of its tag.
    is_deterministic: bool = False
    # Whether to note the line that called it, which takes time.
    may_decline: bool = True


class Facts(NamedTuple):
    operator: Operator
    call: Callable[..., Any]
    # The position and name of each argument that it writes to.
    written: tuple[tuple[int, str], ...]
    reshapes_in_place: bool
    # Batch norm does so in training, though its schema does not say it.
    updates_statistics: bool
    is_random: bool
    is_composite: bool
    handler: str


# By id, since an operator is slow to hash. Each entry keeps its operator alive.
_FACTS: dict[int, Facts] = {}


def facts_of(operator: Operator) -> Facts:
    return _FACTS.get(id(operator)) or _FACTS.setdefault(id(operator), _find_facts(operator))


def _find_facts(operator: Operator) -> Facts:
    arguments = enumerate(private.schema(operator).arguments)
    written = tuple((at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write)
    reshapes = private.operator_name(operator) in _RESHAPES_IN_PLACE
    handlers = {
        aten.detach.default: "_detach",
        aten.lift_fresh.default: "_lift_fresh",
        aten._local_scalar_dense.default: "_read_value",
    }
    return Facts(
        operator=operator,
        call=private.direct_call(operator),
        written=() if reshapes else written,
        reshapes_in_place=reshapes,
        updates_statistics=private.operator_name(operator) in _BATCH_NORMS,
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_composite=not reshapes and private.is_only_composite(operator),
        handler=handlers.get(operator, "_record"),
    )


@contextmanager
def being_watched() -> Iterator[None]:
    _active.depth = getattr(_active, "depth", 0) + 1
    try:
        yield
    finally:
        _active.depth -= 1


def is_recording() -> bool:
    return bool(getattr(_active, "depth", 0))


def _user_line() -> tuple[str, int]:
    frame, _ = user_frame()
    return frame.f_code.co_filename, frame.f_lineno


def describe_line(line: tuple[str, int]) -> str:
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
        # Set while a function runs whose reads of values are understood; see `guards.py`.
        self.values_read: list[Slot] | None = None
        # By autograd node: the tensor that was the index of its `select`.
        self.index_of_node: dict[int, Slot] = {}
        self.pending_index: Slot | None = None
        # What must not be written to: tensors, and the memory of those that have been looked at.
        self._unwritable: list[Tensor] = []
        self._protected: set[int] = set()
        self._rules = rules
        self._slots: dict[int, Slot] = {}
        self._detached: dict[int, tuple[Tensor, Tensor]] = {}
        for tensor in inputs:
            self.add(tensor)

    def object_to(self, cause: str) -> None:
        if self.obstacle is None:
            self.obstacle = f"{cause} ({describe_line(_user_line())})"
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
        self._unwritable.clear()

    def known_slot(self, tensor: Tensor) -> Slot | None:
        return self._slots.get(id(tensor))

    def slot(self, tensor: Tensor) -> Slot:
        """Tensors are told apart by object: `w` and `w.detach()` share their memory, but not their gradient."""
        slot = self._slots.get(id(tensor))
        if slot is not None:
            return slot
        if id(tensor) not in self._detached:
            self.trace.captured.append(self.add(tensor))
            self._unwritable.append(tensor)
            return self.trace.captured[-1]
        source = self.slot(self._detached[id(tensor)][1])
        slot = self.add(tensor)
        self.trace.calls.append(Call(aten.detach.default, (source,), (), (slot,), False, None))
        return slot

    def _encode(self, arguments: Any, takes_numbers: bool) -> tuple[Any, ...]:
        encoded = []
        for argument in arguments:
            if (slot := self._slots.get(id(argument))) is not None:
                argument = slot
            elif type(argument) is int:
                pass
            elif isinstance(argument, float) and takes_numbers:
                self.trace.numbers.append(argument)
                argument = number_at(len(self.trace.numbers) - 1)
            elif isinstance(argument, float):
                argument = Literal(repr(float(argument)))
            elif isinstance(argument, (list, tuple)):
                argument = self._encode(argument, takes_numbers)
            elif isinstance(argument, Tensor):
                argument = self.slot(argument)
            encoded.append(argument)
        return tuple(encoded)

    @private.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts = _FACTS.get(id(func))
        if facts is None and not isinstance(func, Operator):
            self.object_to(f"{func} is a higher-order operator")
            return func(*args, **(kwargs or {}))
        facts = facts or facts_of(func)
        if facts.is_composite:
            # These arrive whole under `inference_mode`.
            with self:
                return func.decompose(*args, **(kwargs or {}))
        with private.without_torch_functions():
            return getattr(self, facts.handler)(func, facts, args, kwargs or {})

    def _detach(self, operator: Operator, facts: Facts, args: Any, kwargs: Any) -> Any:
        # Autograd detaches what it saves. Recording that only when it is used keeps steps alike with and without it.
        result = operator(*args)
        self._detached[id(result)] = (result, args[0])
        return result

    def _lift_fresh(self, operator: Operator, facts: Facts, args: Any, kwargs: Any) -> Any:
        tensor = operator(*args)
        self.trace.fresh.append((self.add(tensor), tensor.clone()))
        # A tensor made from a NumPy array shares its memory, which it cannot resize.
        if not tensor.untyped_storage().resizable():
            self._unwritable.append(tensor)
        return tensor

    def _read_value(self, operator: Operator, facts: Facts, args: Any, kwargs: Any) -> Any:
        if self.values_read is None:
            self.object_to_reading("item()")
        else:
            self.values_read.append(self.slot(args[0]))
        return operator(*args)

    def protect_all(self) -> None:
        """From now on, only tensors that are yet to be made may be written to."""
        self._unwritable += self.trace.tensors

    def _check_writes(self, operator: Operator, facts: Facts, args: Any, kwargs: Any) -> None:
        # Most steps write to nothing, so the memory is looked up only now.
        self._protected.update(
            private.storage_id(each) for each in self._unwritable if private.is_plain(each)
        )
        self._unwritable.clear()
        for position, name in facts.written or ((0, "self"),):
            for target in as_results(args[position] if position < len(args) else kwargs.get(name)):
                if target is not None and (
                    not private.is_plain(target) or private.storage_id(target) in self._protected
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
        named = (
            tuple(zip(kwargs, self._encode(kwargs.values(), rules.takes_numbers), strict=True))
            if kwargs
            else ()
        )
        if self.values_read or self.pending_index:
            encoded = self._with_tensor_index(operator, encoded)
        if facts.is_random and not rules.is_deterministic:
            self.object_to_randomness(operator)
        if facts.updates_statistics and args[5]:
            self._check_writes(
                operator, facts._replace(written=((3, "running_mean"), (4, "running_var"))), args, kwargs
            )
        if facts.written or (facts.reshapes_in_place and encoded[0] in trace.captured):
            self._check_writes(operator, facts, args, kwargs)
        if facts.reshapes_in_place:
            trace.tensors[encoded[0].index] = args[0].detach()
            del self._slots[id(args[0])]

        returned = facts.call(*args, **kwargs)
        results: list[Slot | None] = []
        detail: Any = None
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
        if rules.may_decline:
            trace.lines[len(trace.calls)] = _user_line()
        trace.calls.append(Call(operator, encoded, named, tuple(results), torch.is_grad_enabled(), detail))
        return returned

    def _contents(self, slot: Slot) -> tuple[Any, ...]:
        if slot not in self.trace.captured:
            self.object_to("a sparse layout is computed inside the step")
        return tuple(self.trace.tensor(slot).flatten().tolist())
