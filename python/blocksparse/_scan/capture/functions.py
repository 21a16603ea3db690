"""Notices what a step does behind the dispatcher's back, which a replay of its operators would miss."""

import threading
from collections.abc import Mapping
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._native.scan import Sieve
from .. import torch_private as private
from .constructors import CONSTRUCTORS, construct
from .eager_paths import CHOOSING, CHOSEN, without_hint
from .effects import StepRecorder
from .lstm import is_short_lstm, lstm_by_cells
from .picks import CHANGES, Picks, index_parts, is_pick, narrows_at_tensor, selects_at_tensor
from .recorder import Recorder

_EXPOSES = (
    "numpy",
    "__array__",
    "__dlpack__",
    "data_ptr",
    "untyped_storage",
    "storage",
    "__deepcopy__",
    "__reduce_ex__",
)
_HOOKS = ("register_hook", "retain_grad", "register_post_accumulate_grad_hook")

_CAUSES: dict[Any, str] = {
    **{getattr(Tensor, name): f"{name.strip('_')}() reads a tensor's memory" for name in _EXPOSES},
    **{getattr(Tensor, name): f"{name}() adds a hook" for name in _HOOKS},
    **dict.fromkeys(
        [Tensor.apply_, Tensor.map_, Tensor.map2_], "a Python function is applied to each element"
    ),
    **dict.fromkeys([Tensor.backward, torch.autograd.backward], "the step calls backward()"),
    Tensor.data.__set__: "an assignment to .data replaces a tensor's value",  # type: ignore[attr-defined]
    Tensor.grad.__set__: "the step assigns to .grad",  # type: ignore[union-attr]
    Tensor.grad_fn.__get__: "the step, or a backward hook, reaches into the autograd graph",  # type: ignore[union-attr]
}
_READS = {
    getattr(Tensor, name) for name in ("item", "__bool__", "__int__", "__float__", "__index__", "__complex__")
}
_COMPILED = frozenset((BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType))
_PRINTS = {Tensor.__repr__, Tensor.__format__}
_FROM_LISTS = {
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
    Tensor.new_tensor,
    Tensor.new,
    Tensor.__setitem__,
}
_NARROWS = {torch.narrow, Tensor.narrow}
_SELECTS = {torch.select, Tensor.select}
_SPLITS = {torch.tensor_split, Tensor.tensor_split}
_GRAPH_EDITS = {Tensor.detach_, torch.detach_, Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_RESHAPES = {
    *(getattr(Tensor, name) for name in ("reshape", "reshape_as", "flatten", "ravel", "contiguous")),
    *(torch.reshape, torch.flatten, torch.ravel),
}
# They read sizes straight from the memory of their second argument, if that is a tensor of integers.
_TAKE_SIZES = {
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    *(torch._pad_packed_sequence, torch._reshape_from_tensor),
}
_OTHERS = {
    *CHANGES,
    *CONSTRUCTORS,
    *_NARROWS,
    *CHOOSING,
    *CHOSEN,
    *_SELECTS,
    Tensor.__getitem__,
    Tensor.storage_offset,
    Tensor.tolist,
    torch.tensordot,
    torch.nn.functional.one_hot,
    torch.autograd.grad,
}
_WATCHED = frozenset(
    (*_CAUSES, *_READS, *_PRINTS, *_FROM_LISTS, *_SPLITS, *_GRAPH_EDITS, *_RESHAPES, *_TAKE_SIZES, *_OTHERS)
)


def _lists_tensor(argument: Any) -> bool:
    return isinstance(argument, (list, tuple)) and any(
        isinstance(item, Tensor) or _lists_tensor(item) for item in argument
    )


def _puts_at_tensor(target: Tensor, index: Any, value: Any) -> bool:
    is_plain = type(value) in (int, float, bool) or (isinstance(value, Tensor) and private.is_plain(value))
    return is_pick(target, index) and is_plain


class _Thread(threading.local):
    # Of the recordings that are under way, the innermost last.
    watchers: tuple["FunctionWatcher", ...] = ()


this_thread = _Thread()


class FunctionWatcher(Sieve, TorchFunctionMode):
    """Sees the calls that read a tensor, or hook into it, without any operator being dispatched.

    `originals` has, by the id of each copy that the step was given, the tensor that the loop would have given it.
    """

    def __new__(cls, *_: Any) -> Self:
        return Sieve.__new__(cls, _COMPILED, _WATCHED, Tensor.__getitem__)

    def __init__(self, recorder: Recorder, originals: Mapping[int, Tensor]) -> None:
        self._recorder, self._originals = recorder, originals
        self._picks = Picks(recorder)

    def __enter__(self) -> Self:
        TorchFunctionMode.__enter__(self)  # type: ignore[no-untyped-call]
        this_thread.watchers += (self,)
        self._outer_hooks = private.saved_tensor_hooks()
        return self

    def __exit__(self, *error: Any) -> None:
        this_thread.watchers = this_thread.watchers[:-1]
        TorchFunctionMode.__exit__(self, *error)  # type: ignore[no-untyped-call]
        if error[0] is None:
            self._picks.check_versions()

    @private.never_compiled
    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(func, private.HigherOrderOperator):
            self._recorder.object_to(f"{func} is a higher-order operator")
            return private.call_higher_order(func, args, kwargs or {})
        if func not in _WATCHED:
            return func(*args, **kwargs) if kwargs else func(*args)
        recorder, kwargs = self._recorder, kwargs or {}
        if func in _CAUSES:
            recorder.object_to(_CAUSES[func])
            recorder.may_have_unseen_effects = True
        elif func in _RESHAPES:
            recorder.reshapes = True
        elif func in _GRAPH_EDITS and args:
            recorder.on_graph_edit(func.__name__, args[0], (*args[1:], kwargs))
        elif func in _READS:
            return self._read(func, args)
        elif func in _PRINTS:
            recorder.on_hidden_read("printing")
        elif func is Tensor.__getitem__:
            return self._index(func, args)
        elif func is Tensor.storage_offset and recorder.indexed.share_memory_with(args[0]):
            recorder.object_to("storage_offset() is asked of memory that was indexed by a tensor")
        elif func is Tensor.tolist:
            self._read_contents(args[0])
        elif func in _TAKE_SIZES and getattr(args[1:] and args[1], "dtype", None) is torch.int64:
            self._read_contents(args[1])
        elif func is torch.tensordot and isinstance(kwargs.get("dims"), Tensor):
            # It calls `tolist` itself, while this mode is off.
            self._read_contents(kwargs["dims"])
        elif func is torch.autograd.grad:
            with self._picks.differentiating():
                return self._differentiate(args, kwargs)
        elif func is torch.lstm and is_short_lstm(args) and not self._may_be_rerun():
            return lstm_by_cells(*args)
        elif func is Tensor.__setitem__ and _puts_at_tensor(*args) and not self._may_be_rerun():
            return self._picks.assign(*args)
        elif func in CHANGES and not self._may_be_rerun():
            return self._picks.change(func, args, kwargs)
        elif func in _NARROWS and narrows_at_tensor(*args):
            return self._picks.narrow(*args)
        elif func in _SELECTS and selects_at_tensor(*args):
            return self._picks.select(*args)
        elif func in CONSTRUCTORS and (made := construct(func, args, kwargs)) is not None:
            return made
        elif func in _FROM_LISTS:
            is_tuple_index = func is Tensor.__setitem__ and isinstance(args[1], tuple)
            if any(map(_lists_tensor, [*args[1], args[2]] if is_tuple_index else [*args, *kwargs.values()])):
                recorder.on_hidden_read("a tensor made from a list of tensors")
        elif func in CHOOSING and (cause := self._why_unrecorded(func, args, kwargs)) is not None:
            recorder.object_to(cause)
            with private.outside_tracing():
                return func(*args, **kwargs)
        elif func in CHOSEN and (cause := CHOSEN[func](*args, **kwargs)) is not None:
            recorder.go_astray(cause)
            return func(*args, **without_hint(kwargs))
        elif func in _SPLITS and any(isinstance(each, Tensor) for each in [*args[1:], *kwargs.values()]):
            recorder.on_hidden_read("tensor_split")
        elif func is torch.nn.functional.one_hot and [*args, *kwargs.values(), -1][1] != -1:
            # It reads the least and the greatest index only to check them, as its scatter does again.
            return recorder.reading_values(func, *args, **kwargs)[0]
        return func(*args, **kwargs)

    def _may_be_rerun(self) -> bool:
        """A checkpoint inside the step reruns its part unrecorded, and expects the same tensors to be saved."""
        return private.is_saving_hooked() and private.saved_tensor_hooks() != self._outer_hooks

    def on_unrolled_scan(self) -> None:
        """For a scan inside the step, which an engine would run if it were not recorded."""
        self._recorder.reruns_differently |= self._may_be_rerun()

    def _why_unrecorded(self, func: Any, args: Any, kwargs: Any) -> str | None:
        if self._may_be_rerun():
            return (
                f"{func.__name__} saves other tensors while it is recorded, and the step has hooks for those"
            )
        return CHOOSING[func](*args, **kwargs)

    def _read(self, func: Any, args: Any) -> Any:
        """Some of torch's constructors read a number with the dispatch modes turned off."""
        recorder, known = self._recorder, len(self._recorder.calls)
        result = func(*args)
        if len(recorder.calls) == known and recorder.values_read is None:
            recorder.on_hidden_read(f"{func.__name__.strip('_')}()")
        return result

    def _read_contents(self, tensor: Tensor) -> None:
        """Puts a read of the whole tensor in the trace, as the finding that it equals a constant."""
        if not isinstance(self._recorder, StepRecorder) or not self._recorder.allows_effects:
            return self._recorder.on_hidden_read("tolist()")
        if not torch.equal(tensor, torch.tensor(tensor.tolist(), dtype=tensor.dtype, device=tensor.device)):
            self._recorder.on_hidden_read("tolist()")

    def _differentiate(self, args: Any, kwargs: Any) -> Any:
        recorder, (outputs, inputs, *rest) = self._recorder, args
        # Under `torch.func.grad`, differentiating is just more operators.
        if private.in_functorch_transform():
            return torch.autograd.grad(*args, **kwargs)
        if isinstance(recorder, StepRecorder) and recorder.allows_effects:
            recorder.runs_autograd = True
            if any(recorder.known_slot(each) in recorder.captured for each in inputs):
                recorder.object_to("autograd.grad differentiates by a tensor from outside the step")
        else:
            recorder.object_to("the step runs autograd")
        # One leaf of the carry may have been made from another, and that path counts.
        originals = [self._originals.get(id(each), each) for each in inputs]
        inputs = [old if old.requires_grad else new for old, new in zip(originals, inputs, strict=True)]
        return torch.autograd.grad(outputs, inputs, *rest, **kwargs)

    def _index(self, func: Any, args: Any) -> Any:
        if is_pick(*args):
            return self._picks.read(*args)
        parts = index_parts(args[1])
        if any(map(_lists_tensor, parts)):
            self._recorder.on_hidden_read("an index made from a list of tensors")
        ends = [
            end for part in parts if isinstance(part, slice) for end in (part.start, part.stop, part.step)
        ]
        # A tangent, or a gradient of `torch.func`, would be indexed by the number too. It then needs a guard.
        if (
            not any(isinstance(part, Tensor) for part in parts)
            or any(isinstance(end, Tensor) for end in ends)
            or private.in_dual_level()
            or not private.is_plain(private.unbatched(args[0]))
        ):
            return func(*args)
        return self._recorder.index(*args)


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), private.version(tensor)


class StepSetting:
    """Keeps what surrounds the scan from putting anything of its own into a recording."""

    def __enter__(self) -> None:
        self._hooks = None
        if private.saved_tensor_hooks() is not None:
            # Activation checkpointing would rerun the whole model when the step's backward is recorded.
            self._hooks = torch.autograd.graph.saved_tensors_hooks(
                _pack, lambda packed: private.unchanged(*packed)
            )
            self._hooks.__enter__()
        # A weight that autocast has cast before would pass for a constant.
        self._had_cache = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)

    def __exit__(self, *error: Any) -> None:
        torch.set_autocast_cache_enabled(self._had_cache)
        if self._hooks is not None:
            self._hooks.__exit__(*error)
