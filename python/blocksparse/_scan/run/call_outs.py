"""Runs the operators that are left to torch, for an engine. `lower/call_outs.py` has the other side."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from ..capture.trace import Constants, Slot, TensorType, as_results
from ..compiled import CompiledStep
from ..errors import Fault
from ..lower.dtypes import STORED_AS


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


def _caller(step: CompiledStep, constants: Constants, position: int) -> Callable[[list[Any]], Tensor]:
    trace, described = step.trace, step.lowered.call_outs[position]
    call, dtype = trace.calls[position], STORED_AS[described.kind]
    operator, unpackers = (
        private.direct_call(call.operator),
        [_unpacker(trace.type(s), trace.device) for s in described.operands],
    )
    shapes = [trace.type(slot).shape for slot in described.results]
    tensors: dict[Slot | None, Any] = {}
    resolve = constants.resolver(tensors.__getitem__)

    def run(arrays: list[Any]) -> Tensor:
        for slot, unpack, array in zip(described.operands, unpackers, arrays, strict=False):
            tensors[slot] = unpack(array)
        args, kwargs = call.decoded(resolve)
        try:
            # Some operators keep what their backward needs only in grad mode. No operand needs a gradient.
            with torch.set_grad_enabled(call.grad_enabled):
                returned = operator(*args, **kwargs)
        except MemoryError:
            raise
        except Exception as error:
            raise Fault(f"{call.operator} fails: {error}", position) from error
        tensors.update(zip(call.results, as_results(returned), strict=False))
        parts = []
        for slot, shape in zip(described.results, shapes, strict=True):
            result = tensors[slot]
            if result is None or result.shape != shape:
                raise Fault(f"the shape of the result of {call.operator} depends on values", position)
            result = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
            parts.append((result if result.dtype == dtype else result.to(dtype)).reshape(-1))
        packed = parts[0] if len(parts) == 1 else torch.cat(parts)
        return packed if packed.numel() else packed.new_zeros(1)

    return run


def call_out_function(step: CompiledStep, constants: Constants) -> Callable[[int, list[Any]], Tensor]:
    callers: dict[int, Callable[[list[Any]], Tensor]] = {}

    def call_out(position: int, arrays: list[Any]) -> Tensor:
        if position not in callers:
            callers[position] = _caller(step, constants, position)
        with private.without_autocast():
            return callers[position](arrays)

    return call_out
