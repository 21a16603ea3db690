"""Records the operators that reach torch's dispatcher."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from types import NoneType, SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from ..._backend import user_frame
from ..._native.scan import Tape, Vocabulary
from .. import torch_private as private
from ..errors import Declined, Line, describe_line
from ..torch_private import DispatchMode, Operator
from .indexed import Indexed
from .operators import FACTS, Facts, Rules, aten, default_rules, facts_of, written_slots
from .trace import (
    Constants,
    Literal,
    OperatorCall,
    Slot,
    TensorType,
    number_at,
    slot_at,
    stream_at,
)

_DETACH, _LIFT_FRESH, _ITEM = aten.detach.default, aten.lift_fresh.default, aten._local_scalar_dense.default
_AS_STRIDED = aten.as_strided.default
_PLAIN = frozenset((int, bool, str, NoneType, torch.dtype, torch.device, torch.layout, torch.memory_format))

# `x[i]` with a 0-d tensor reads it into Python. These put it back, in the forward operator and in its derivatives.
_WITH_INDEX: dict[Operator, Callable[[Any, Slot], tuple[Operator, tuple[Any, ...]]]] = {
    aten.select.int: lambda args, index: (aten.select.int, (*args[:2], index)),
    aten.select_backward.default: lambda args, index: (aten.select_backward.default, (*args[:3], index)),
    aten.slice.Tensor: lambda args, index: (aten.narrow.Tensor, (*args[:2], index, args[3] - args[2])),
    # The length is the gradient's.
    aten.slice_backward.default: lambda args, index: (
        aten.slice_backward.default,
        (*args[:3], index, None, 1),
    ),
}


@private.never_compiled
def user_line() -> Line:
    frame, _ = user_frame()
    return frame.f_code.co_filename, frame.f_lineno


_VOCABULARY = Vocabulary(
    SimpleNamespace(
        tensor=Tensor,
        plain_types=_PLAIN,
        slot_at=slot_at,
        number_at=number_at,
        operator_call=partial(tuple.__new__, OperatorCall),
        is_grad_enabled=torch.is_grad_enabled,
        without_torch_functions=private.without_torch_functions,
        user_line=user_line,
    )
)


@cache
def _ordinary_under(rules: Callable[[Operator], Rules]) -> dict[int, tuple[Any, bool, bool]]:
    """The operators that were found to need no more than to be noted."""
    return {}


class Recorder(Tape, DispatchMode):
    """Lists operators with their tensors. What runs is not disturbed: what is wrong with it is only noted.

    Once `is_strict` is set it is stopped instead. The `on_` methods object to all but pure arithmetic.
    `rules` is kept for good, so it must not be a new function each time.
    """

    def __new__(cls, inputs: Any = (), rules: Callable[[Operator], Rules] = default_rules, *_: Any) -> Self:
        return Tape.__new__(cls, _VOCABULARY, _ordinary_under(rules))

    def __init__(self, inputs: list[Tensor], rules: Callable[[Operator], Rules] = default_rules) -> None:
        DispatchMode.__init__(self)
        # Tensors that the step did not make and was not given.
        self.captured: list[Slot] = []
        self.fresh: list[Slot] = []
        # The first value of each of `fresh`.
        self.fresh_values: list[Tensor] = []
        self.generators: list[torch.Generator] = []
        self.obstacle: str | None = None
        self.is_strict = False
        # Why the step, as it was recorded, is not what the loop would have run.
        self.why_astray: str | None = None
        self.may_have_unseen_effects = False
        # Whether a checkpoint inside the step would find other saved tensors when it reruns its part unrecorded.
        self.reruns_differently = False
        # Set while a function runs whose reads of values are understood; see `reading_values`.
        self.values_read: list[Slot] | None = None
        self.indexed = Indexed()
        # The index of the autograd node or the `narrow` that is running, if a tensor gave it.
        self.pending_index: Slot | None = None
        # Tensors whose memory outlives the step. Most steps write to nothing, so the memory is looked up late.
        self.outsiders: list[Slot] = []
        self._owners: dict[int, list[Slot]] = {}
        self._looked_up = 0
        # Whether the step calls a function that gives a view or a copy as the strides fall, and writes to any tensor.
        self.reshapes = self._writes = False
        self._rules = rules
        self._detached: dict[int, tuple[Tensor, Tensor]] = {}
        for tensor in inputs:
            self.add(tensor)

    @property
    def constants(self) -> Constants:
        return Constants(self.numbers, self.fresh_values, self.generators)

    @property
    def follows_layouts(self) -> bool:
        """Whether other strides might make a write reach other tensors."""
        return self.reshapes and self._writes

    def object_to(self, cause: str) -> None:
        if self.obstacle is None:
            self.obstacle = f"{cause} ({describe_line(user_line())})"
        if self.is_strict:
            raise Declined(self.obstacle)

    def go_astray(self, cause: str) -> None:
        self.why_astray = self.why_astray or f"{cause} ({describe_line(user_line())})"
        self.object_to(cause)

    @private.never_compiled
    def on_hidden_read(self, name: str) -> None:
        """A value reaches Python in a way that the trace does not show."""
        self.object_to(f"{name} reads a tensor's value into Python")

    def on_read(self, operator: Operator) -> None:
        self.on_hidden_read("item()" if operator is _ITEM else str(operator))

    def on_draw(self, call: OperatorCall, run: Callable[[], Any]) -> Any:
        self.object_to(f"{call.operator} draws random numbers")
        return run()

    def on_custom(self, operator: Operator, run: Callable[[], Any]) -> Any:
        """Such an operator may draw random numbers without saying so."""
        generator = private.default_generator(self.tensors[0].device if self.tensors else torch.device("cpu"))
        before, returned = generator.get_state(), run()
        if not torch.equal(generator.get_state(), before):
            self.object_to(f"{operator} draws random numbers, and lacks the tag nondeterministic_seeded")
        return returned

    @private.never_compiled
    def on_error(self, operator: Any, args: Any, kwargs: Any, error: BaseException) -> None:
        """An operator has raised an error, which the step may catch. The trace does not show that it ran."""

    def on_failure(self, name: str) -> None:
        """A function has raised an error that other values may not raise."""

    def on_graph_edit(self, name: str, tensor: Tensor, settings: tuple[Any, ...]) -> None:
        """A tensor is about to be cut from the autograd graph, or joined to it, which no operator shows."""

    def on_outside_write(self, operator: Operator, owners: list[Slot]) -> None:
        self.object_to(f"{operator} changes a tensor that outlives the step")

    def reading_values(
        self, func: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, list[Slot]]:
        """Its result, and the tensors that it read into Python and that no operator took as an index."""
        self.values_read = []
        try:
            return func(*args, **kwargs), self.values_read
        except Exception:
            self.on_failure(func.__name__)
            raise
        finally:
            self.values_read = None
            self.indexed.find_nodes(len(self.calls))

    def index(self, tensor: Tensor, index: Any) -> Tensor:
        item, unexplained = self.reading_values(Tensor.__getitem__, tensor, index)
        if unexplained:
            self.on_hidden_read("indexing")
        return item

    def tensor(self, slot: Slot) -> Tensor:
        return self.tensors[slot.index]

    def types(self) -> tuple[TensorType, ...]:
        memories: dict[Hashable, int] = {}
        return tuple(
            TensorType(
                tuple(each.shape),
                each.stride(),
                int(each.storage_offset()),
                each.dtype,
                memories.setdefault(private.storage_id(each), len(memories)),
                each.is_conj(),
                each.is_neg(),
            )
            for each in self.tensors
        )

    def add_fresh(self, tensor: Tensor) -> Slot:
        self.fresh.append(self.add(tensor))
        self.fresh_values.append(tensor.clone())
        return self.fresh[-1]

    def forget_tensors(self) -> None:
        self.tensors.clear()
        self.slots.clear()
        self._detached.clear()
        self.indexed = Indexed()

    def known_slot(self, tensor: Tensor) -> Slot | None:
        return self.slots.get(id(tensor))

    def slot(self, tensor: Tensor) -> Slot:
        """Tensors are told apart by object: `w` and `w.detach()` share their memory, but not their gradient."""
        slot = self.slots.get(id(tensor))
        if slot is not None:
            return slot
        if id(tensor) not in self._detached:
            slot = self.add(tensor)
            self.captured.append(slot)
            self.outsiders.append(slot)
            return slot
        source = self.slot(self._detached[id(tensor)][1])
        slot = self.add(tensor)
        self.calls.append(OperatorCall(_DETACH, (source,), (), (slot,), False, None))
        return slot

    def protect_all(self) -> None:
        """From now on, only tensors that are yet to be made count as the step's own."""
        self.outsiders, self._looked_up = list(map(slot_at, range(len(self.tensors)))), 0

    def owners(self, tensor: Tensor) -> list[Slot]:
        """The tensors from outside the step that share their memory with this one."""
        for slot in self.outsiders[self._looked_up :]:
            if private.is_plain(self.tensor(slot)):
                self._owners.setdefault(private.storage_id(self.tensor(slot)), []).append(slot)
        self._looked_up = len(self.outsiders)
        return self._owners.get(private.storage_id(tensor), [])

    @private.never_compiled
    def encode_other(self, argument: Any) -> Any:
        """An argument that is not plain, a list, a number or a tensor with a slot."""
        if isinstance(argument, Tensor):
            return self.slot(argument)
        if isinstance(argument, (float, complex)):
            return Literal(repr(float(argument) if isinstance(argument, float) else argument))
        if isinstance(argument, torch.Generator):
            return self.stream(argument)
        self.object_to(f"an operator takes a {type(argument).__name__}")
        return argument

    def stream(self, generator: torch.Generator) -> Any:
        known = [private.generator_id(each) for each in self.generators]
        if private.generator_id(generator) in known:
            return stream_at(known.index(private.generator_id(generator)))
        self.generators.append(generator)
        return stream_at(len(known))

    @private.never_compiled
    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        """For any operator that is not known to be ordinary."""
        facts = FACTS.get(id(func))
        if facts is None and not isinstance(func, Operator):
            self.object_to(f"{func} is a higher-order operator")
            return func(*args, **(kwargs or {}))
        if facts is None and func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        facts = facts or facts_of(func)
        if facts.is_composite:
            # These arrive whole under `inference_mode`.
            with self:
                return private.call_composite(func, args, kwargs or {})
        with private.without_torch_functions():
            if func is _DETACH:
                # Autograd detaches what it saves. Recording that only when it is used keeps steps alike with and
                # without gradients.
                result = facts.call(*args)
                self._detached[id(result)] = (result, args[0])
                return result
            if func is _LIFT_FRESH:
                return self._lift_fresh(facts.call(*args))
            if func is _ITEM and self.values_read is not None:
                self.values_read.append(self.slot(args[0]))
                return facts.call(*args)
            return self._record(facts, args, kwargs or {})

    def _lift_fresh(self, tensor: Tensor) -> Tensor:
        slot = self.add_fresh(tensor)
        # A tensor made from a NumPy array shares its memory, which it cannot resize.
        if not tensor.untyped_storage().resizable():
            self.outsiders.append(slot)
        return tensor

    def _checked_targets(self, call: OperatorCall) -> list[Tensor]:
        self._writes = True
        targets = [self.tensors[slot.index] for slot in written_slots(call)]
        for target in targets:
            if not private.is_plain(target):
                self.object_to(f"{call.operator} changes a tensor that is not a plain dense one")
            elif owners := self.owners(target):
                self.on_outside_write(call.operator, owners)
            elif not target.numel() and call.kwargs:
                # An empty out= argument is resized, and so is a new tensor from here on.
                self._retire(target)
        return targets

    def _retire(self, tensor: Tensor) -> None:
        self.tensors[self.slots.pop(id(tensor)).index] = tensor.detach()

    def _copy_of(self, slot: Slot) -> Slot:
        copy = self.add(tensor := self.tensor(slot).clone())
        self.calls.append(OperatorCall(aten.clone.default, (slot,), (), (copy,), False, tensor.dtype))
        return copy

    def _index_for(self, operator: Operator) -> Slot | None:
        """The tensor whose value the operator was given as a number. The step may change it later, so it is a copy."""
        if operator is aten.select.int and self.values_read:
            return self._copy_of(self.values_read.pop())
        return self.pending_index if operator in _WITH_INDEX else None

    def _record(self, facts: Facts, args: Any, kwargs: Any) -> Any:
        operator = facts.operator
        rules = self._rules(operator)
        writes, draws = (
            facts.written or facts.updates_statistics,
            facts.is_random and not rules.is_deterministic,
        )
        has_detail = facts.is_read or rules.static_argument is not None or operator is _AS_STRIDED
        if not (writes or draws or has_detail or facts.reshapes_in_place or facts.is_custom):
            self.ordinary[id(operator)] = facts.call, rules.takes_numbers, rules.may_decline
        encoded, named = (
            self.encode(args, rules.takes_numbers),
            self.encode_named(kwargs, rules.takes_numbers),
        )
        index = self._index_for(operator) if self.values_read or self.pending_index else None
        if index is not None:
            operator, encoded = _WITH_INDEX[operator](encoded, index)
        targets = (
            self._checked_targets(OperatorCall(operator, encoded, named, (), False, None)) if writes else []
        )
        if facts.reshapes_in_place:
            if encoded[0] in self.captured:
                self.object_to(f"{operator} reshapes or detaches a tensor that outlives the step")
            self._retire(args[0])
        shapes = [(each, each.shape) for each in targets if each.numel()]

        if draws:
            draw = OperatorCall(operator, encoded, named, (), False, None)
            returned = self.on_draw(draw, lambda: facts.call(*args, **kwargs))
        elif facts.is_custom:
            returned = self.on_custom(operator, lambda: facts.call(*args, **kwargs))
        else:
            returned = facts.call(*args, **kwargs)
        if any(each.shape != shape for each, shape in shapes):
            self.object_to(f"{operator} resizes a tensor that holds values")
        if targets and private.operator_name(operator).startswith("_foreach_"):
            # Their versions move only inside the kernel, which does not count under a mode.
            torch.autograd.graph.increment_version([each for each in targets if not each.is_inference()])
        detail: Any
        if facts.is_read:
            self.on_read(operator)
            results: tuple[Slot | None, ...] = ()
            (detail,) = self.encode([returned], True)
        else:
            results, detail = self.results(operator, returned)
        if index is not None:
            self.indexed.add(returned, index)
        if rules.static_argument is not None:
            detail = self._contents(encoded[rules.static_argument])
        elif operator is _AS_STRIDED:
            detail = args[0].storage_offset()
        self.append(operator, encoded, named, results, detail, rules.may_decline)
        return returned

    def _contents(self, slot: Slot) -> tuple[Any, ...]:
        if slot not in self.captured:
            self.object_to("a sparse layout is computed inside the step")
        return tuple(self.tensor(slot).flatten().tolist())
