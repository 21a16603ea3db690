"""Notices what a step does behind the dispatcher's back, which a replay of its operators would miss."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private as private
from .assignment import assign_at_tensor, assigns_at_tensor
from .recorder import Recorder, being_watched
from .trace import Slot

_READS = (
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__complex__",
    "__repr__",
    "__format__",
)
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

_READING: dict[Any, str] = {getattr(Tensor, name): name.strip("_") + "()" for name in _READS}
_CAUSES: dict[Any, str] = {
    **{getattr(Tensor, name): f"{name.strip('_')}() reads a tensor's memory" for name in _EXPOSES},
    **{getattr(Tensor, name): f"{name}() adds a hook" for name in _HOOKS},
    **dict.fromkeys(
        [Tensor.apply_, Tensor.map_, Tensor.map2_], "a Python function is applied to each element"
    ),
    **dict.fromkeys(
        [Tensor.backward, torch.autograd.backward, torch.autograd.grad], "the step runs autograd"
    ),
    Tensor.data.__set__: "an assignment to .data replaces a tensor's value",  # type: ignore[attr-defined]
    Tensor.grad_fn.__get__: "the step reaches into the autograd graph",  # type: ignore[union-attr]
}
_FROM_LISTS = {
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
    Tensor.new_tensor,
    Tensor.new,
    Tensor.__setitem__,
}
_SPLITS = {torch.tensor_split, Tensor.tensor_split}
_WATCHED = {*_READING, *_CAUSES, *_FROM_LISTS, *_SPLITS, Tensor.__getitem__, torch.nn.functional.one_hot}


def _lists_tensor(argument: Any) -> bool:
    return isinstance(argument, (list, tuple)) and any(
        isinstance(item, Tensor) or _lists_tensor(item) for item in argument
    )


class FunctionGuard(TorchFunctionMode):
    """Sees the calls that read a tensor, or hook into it, without any operator being dispatched."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @private.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        # Under `torch.func.grad`, differentiating is just more operators.
        if func not in _WATCHED or (func is torch.autograd.grad and private.in_functorch_transform()):
            pass
        elif func in _READING:
            recorder.object_to_reading(_READING[func])
        elif func in _CAUSES:
            recorder.object_to(_CAUSES[func])
        elif func is Tensor.__getitem__:
            return self._index(func, args)
        elif func is Tensor.__setitem__ and assigns_at_tensor(*args):
            return assign_at_tensor(*args)
        elif func in _FROM_LISTS:
            is_tuple_index = func is Tensor.__setitem__ and isinstance(args[1], tuple)
            if any(map(_lists_tensor, [*args[1], args[2]] if is_tuple_index else [*args, *kwargs.values()])):
                recorder.object_to_reading("a tensor made from a list of tensors")
        elif func in _SPLITS and any(isinstance(each, Tensor) for each in [*args[1:], *kwargs.values()]):
            recorder.object_to_reading("tensor_split")
        elif func is torch.nn.functional.one_hot and [*args, *kwargs.values(), -1][1] != -1:
            # It reads the least and the greatest index only to check them, as its scatter does again.
            with self._reading_values():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    @contextmanager
    def _reading_values(self) -> Iterator[list[Slot]]:
        read: list[Slot] = []
        self._recorder.values_read = read
        try:
            yield read
        finally:
            self._recorder.values_read = None

    def _index(self, func: Any, args: Any) -> Any:
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        if any(map(_lists_tensor, parts)):
            self._recorder.object_to_reading("an index made from a list of tensors")
        ends = [
            end for part in parts if isinstance(part, slice) for end in (part.start, part.stop, part.step)
        ]
        if not any(isinstance(part, Tensor) for part in parts) or any(
            isinstance(end, Tensor) for end in ends
        ):
            return func(*args)
        with self._reading_values() as unexplained:
            result = func(*args)
        if unexplained:
            self._recorder.object_to_reading("indexing")
        return result


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), private.version(tensor)


_watching = threading.local()


@private.never_compiled
def _notice_hooks(module: torch.nn.Module, _: Any) -> None:
    recorder = getattr(_watching, "recorder", None)
    if recorder is not None and private.has_hooks(module):
        recorder.object_to(f"a {type(module).__name__} has hooks")


def has_global_module_hooks() -> bool:
    return any(hook is not _notice_hooks for hook in private.global_module_hooks())


@contextmanager
def guarded(
    recorder: Recorder, random_state: Callable[[], list[Any]], operators: bool = True
) -> Iterator[None]:
    """Record what runs inside, with every guard up. Without `operators`, only hooks and generators are watched."""
    before = random_state()
    with ExitStack() as stack:
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(_notice_hooks))
        stack.callback(setattr, _watching, "recorder", None)
        _watching.recorder = recorder
        if private.has_saved_tensor_hooks():
            # Activation checkpointing would rerun the whole model when the step's backward is recorded.
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(_pack, lambda packed: private.unchanged(*packed))
            )
        stack.enter_context(being_watched())
        if operators:
            stack.enter_context(recorder)
            stack.enter_context(FunctionGuard(recorder))
        yield
    if random_state() != before:
        recorder.object_to("the step draws random numbers from Python or NumPy")
