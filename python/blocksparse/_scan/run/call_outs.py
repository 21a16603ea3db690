"""Runs the operators that are left to torch, for an engine. `lower/call_outs.py` has the other side."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from ..capture.replay import replay
from ..capture.trace import Constants, OperatorCall, Slot, TensorType, Trace, as_results
from ..compiled import CompiledStep
from ..errors import Fault
from ..lower.call_outs import CallOut
from ..lower.dtypes import STORED_AS
from ..lower.graph import Shape


def _unpacker(like: TensorType, device: torch.device) -> Callable[[Any], Tensor]:
    order = like.memory_order()
    shape = (*(like.shape[axis] for axis in order), *(2,) * like.dtype.is_complex)
    inverse, dtype = [order.index(axis) for axis in range(like.ndim)], like.dtype.to_real()
    is_permuted = order != sorted(order)

    def unpack(array: Any) -> Tensor:
        tensor = array.reshape(shape) if isinstance(array, Tensor) else torch.from_numpy(array.reshape(shape))
        tensor = tensor if tensor.dtype == dtype else tensor.to(dtype)
        tensor = torch.view_as_complex(tensor) if like.dtype.is_complex else tensor
        return tensor.permute(inverse) if is_permuted else tensor

    # An empty tensor may be an out= argument, which torch must be free to resize.
    return unpack if like.numel() else lambda _: torch.empty(like.shape, dtype=like.dtype, device=device)


class _Caller:
    """One call-out of one run. It takes NumPy arrays, which become its own, or tensors."""

    def __init__(self, step: CompiledStep, constants: Constants, position: int) -> None:
        trace, described = step.trace, step.lowered.call_outs[position]
        self._call, self._position, self._constants = trace.calls[position], position, constants
        self._operator, self._dtype = private.direct_call(self._call.operator), STORED_AS[described.kind]
        self._operands = {slot: trace.type(slot) for slot in described.operands}
        self._unpackers = [_unpacker(like, trace.device) for like in self._operands.values()]
        self._shapes = [(slot, trace.type(slot).shape) for slot in described.results]
        self._tensors: dict[Slot | None, Any] = {}
        # The arrays that the arguments are views of. Filling them again is several times quicker than unpacking.
        self._viewed: list[Any] | None = None

    def _take(self, arrays: list[Any]) -> None:
        for slot, unpack, array in zip(self._operands, self._unpackers, arrays, strict=False):
            self._tensors[slot] = unpack(array)
        self._args, self._kwargs = self._call.decoded(self._constants.resolver(self._tensors.__getitem__))
        if all(
            not isinstance(array, Tensor)
            and like.numel()
            and self._tensors[slot].data_ptr() == array.ctypes.data
            for (slot, like), array in zip(self._operands.items(), arrays, strict=False)
        ):
            self._viewed = arrays[: len(self._operands)]

    def __call__(self, arrays: list[Any]) -> Tensor:
        call, tensors = self._call, self._tensors
        if self._viewed is None:
            self._take(arrays)
        else:
            for viewed, array in zip(self._viewed, arrays, strict=False):
                viewed[...] = array
        was_enabled = torch.is_grad_enabled()
        try:
            # Some operators keep what their backward needs only in grad mode. No operand needs a gradient.
            private.set_grad_enabled(call.grad_enabled)
            returned = self._operator(*self._args, **self._kwargs)
        except MemoryError:
            raise
        except Exception as error:
            raise Fault(f"{call.operator} fails: {error}", self._position) from error
        finally:
            private.set_grad_enabled(was_enabled)
        if type(returned) is Tensor:
            tensors[call.results[0]] = returned
        else:
            tensors.update(zip(call.results, as_results(returned), strict=False))
        return _packed(tensors, self._shapes, self._dtype, call, self._position)


def _packed(
    tensors: Mapping[Any, Any],
    shapes: Sequence[tuple[Slot, Shape]],
    dtype: torch.dtype,
    call: OperatorCall,
    position: int,
) -> Tensor:
    parts = []
    for slot, shape in shapes:
        result = tensors[slot]
        if result is None or result.shape != shape:
            raise Fault(f"the shape of the result of {call.operator} depends on values", position)
        if result.dtype is not dtype:
            result = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
            result = result if result.dtype is dtype else result.to(dtype)
        parts.append(result.ravel())
    packed = parts[0] if len(parts) == 1 else torch.cat(parts)
    return packed if packed.numel() else packed.new_zeros(1)


def _run_backward(trace: Trace, constants: Constants, described: CallOut, arrays: list[Any]) -> Tensor:
    """The cotangents may be sums over many steps. They are scaled down, or `matrix_exp` would lose digits."""
    operands = zip(described.operands, arrays, strict=True)
    tensors = {slot: _unpacker(trace.type(slot), trace.device)(array) for slot, array in operands}
    cotangents = described.operands[: described.cotangents]
    largest = max(
        (float(tensors[slot].abs().max()) for slot in cotangents if tensors[slot].numel()), default=0
    )
    scale = 2.0 ** max(math.frexp(largest)[1] - 1, 0)
    tensors |= {slot: tensors[slot] / scale for slot in cotangents}
    try:
        replay(trace.calls, described.calls, tensors, constants)
    except MemoryError:
        raise
    except Exception as error:
        raise Fault(f"an operator of the backward fails: {error}", described.calls.start) from error
    shapes = [(slot, trace.type(slot).shape) for slot in described.results]
    return scale * _packed(
        tensors, shapes, STORED_AS[described.kind], trace.calls[described.calls[-1]], described.calls[-1]
    )


def call_out_function(step: CompiledStep, constants: Constants) -> Callable[[int, list[Any]], Tensor]:
    """The engine must have turned autocast off."""
    callers: dict[int, Callable[[list[Any]], Tensor]] = {}

    def call_out(number: int, arrays: list[Any]) -> Tensor:
        if number not in callers:
            whole = step.lowered.backward_call_outs.get(number)
            callers[number] = (
                _Caller(step, constants, number)
                if whole is None
                else partial(_run_backward, step.trace, constants, whole)
            )
        return callers[number](arrays)

    return call_out
