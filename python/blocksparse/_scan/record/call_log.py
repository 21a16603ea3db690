"""Logs the torch functions that a step calls. That takes a fraction of the time of recording their operators."""

from collections.abc import Hashable, Iterable
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private as private
from .trace import Trace

_COMPILED = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_PLAIN = {int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}


class CallLog(TorchFunctionMode):
    """While it `is_complete`, equal keys mean that two steps dispatch the same operators."""

    def __init__(self, inputs: list[Tensor], trace: Trace) -> None:
        super().__init__()
        self.entries: list[Hashable] = []
        self.captured: list[Tensor] = []
        self.is_complete = True
        # How many operators of the trace came from logged functions.
        self.operators_covered = 0
        self._trace = trace
        # Each tensor's code, and the tensor, so that its id is not used again.
        self._known = {id(tensor): ((Tensor, place), tensor) for place, tensor in enumerate(inputs)}

    def _encode(self, items: Iterable[Any], is_result: bool = False) -> tuple[Any, ...]:
        codes: list[Any] = []
        for item in items:
            kind = type(item)
            if kind in _PLAIN:
                codes.append(item)
            elif (known := self._known.get(id(item))) is not None:
                codes.append(known[0])
            elif kind is slice:
                ends = item.start, item.stop, item.step
                codes.append((kind, ends if _PLAIN.issuperset(map(type, ends)) else self._encode(ends)))
            elif kind is float or kind is bool:
                codes.append((kind, repr(item)))
            elif isinstance(item, (tuple, list)):
                codes.append((kind, self._encode(item, is_result)))
            elif isinstance(item, Tensor):
                codes.append((Tensor, len(self._known)))
                self._known[id(item)] = codes[-1], item
                if not is_result:
                    self.captured.append(item)
            else:
                self.is_complete = False
                codes.append(kind)
        return tuple(codes)

    @private.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = len(self._trace.calls)
        result = func(*args, **kwargs) if kwargs else func(*args)
        if type(func) is MethodWrapperType and not isinstance(result, Tensor) and result is not None:
            # Reading an attribute, such as the shape, does nothing by itself.
            return result
        self.operators_covered += len(self._trace.calls) - before
        if not isinstance(func, _COMPILED) and not (
            type(func) is FunctionType and func.__module__.startswith("torch.")
        ):
            self.is_complete = False
        arguments = self._encode((args, *kwargs.items()) if kwargs else args)
        self.entries.append((func, arguments, self._encode((result,), True)))
        return result

    def close(self, outputs: list[Tensor]) -> None:
        self.entries.append(self._encode(outputs))

    def key(self) -> Hashable:
        if not all(map(private.is_plain, self.captured)):
            return None
        kinds = [
            (t.shape, t.stride(), t.storage_offset(), t.dtype, t.is_cpu, t.requires_grad)
            for t in self.captured
        ]
        return tuple(self.entries), tuple(kinds)

    def shares_captures_with(self, other: "CallLog") -> list[bool]:
        return [ours is theirs for ours, theirs in zip(self.captured, other.captured, strict=True)]
