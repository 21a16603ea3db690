"""Runs recorded operators again in torch: the step as it was, whatever has happened to its Python state since."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..torch_private import Operator
from .operators import aten, facts_of
from .trace import Constants, OperatorCall, Slot, Trace, as_results


def _read_index(operator: Operator, args: list[Any]) -> None:
    """An index that was a tensor stays one in the trace, and these operators want numbers."""
    if operator is aten.select.int:
        args[2] = int(args[2])
    elif operator is aten.select_backward.default:
        args[3] = int(args[3])
    elif operator is aten.slice_backward.default and isinstance(args[3], Tensor):
        gradient, sizes, axis, start = *args[:3], int(args[3])
        start += sizes[axis] * (start < 0)
        args[3:5] = start, start + gradient.shape[axis]


def replay(
    calls: Sequence[OperatorCall],
    positions: Iterable[int],
    tensors: dict[Slot, Tensor],
    constants: Constants,
    outcomes: Mapping[int, list[Tensor]] | None = None,
) -> None:
    """Adds the results of some calls to `tensors`. `outcomes` has the results of those that must not be repeated."""
    resolve = constants.resolver(tensors.__getitem__)
    for position in positions:
        call = calls[position]
        if outcomes is not None and position in outcomes:
            for slot, outcome in zip(filter(None, call.results), outcomes[position], strict=True):
                tensors[slot] = tensors[slot].copy_(outcome) if slot in tensors else outcome.clone()
        elif call.operator is aten.detach.default:
            # It may have been `.data`, whose writes autograd does not count.
            tensors[cast("Slot", call.results[0])] = resolve(call.args[0]).data
        elif not facts_of(call.operator).is_read:
            args, kwargs = call.decoded(resolve)
            _read_index(call.operator, args)
            with torch.set_grad_enabled(call.grad_enabled):
                results = as_results(call.operator(*args, **kwargs))
            tensors.update((slot, result) for slot, result in zip(call.results, results, strict=True) if slot)


def _laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy with the recorded strides, on which the recorded views are valid."""
    if 0 in strides:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def replay_forward(
    trace: Trace,
    carries: Sequence[Tensor],
    x: Sequence[Tensor],
    captured: Sequence[Tensor],
    constants: Constants,
) -> dict[Slot, Tensor]:
    """Every tensor of one step. It draws from the generators, and changes none of its inputs."""
    given = zip(trace.carries + trace.xs, [*carries, *x], strict=True)
    tensors = {slot: _laid_out(tensor, trace.type(slot).strides) for slot, tensor in given}
    tensors |= zip(trace.captured, captured, strict=True)
    tensors |= {slot: value.clone() for slot, value in zip(trace.fresh, constants.fresh, strict=True)}
    replay(trace.calls, range(trace.forward_calls), tensors, constants)
    return tensors


def replay_backward(
    trace: Trace, tensors: dict[Slot, Tensor], cotangents: Sequence[Tensor | None], constants: Constants
) -> list[Tensor | None]:
    """The gradients of the carries, the slices and the captured tensors, given the tensors of the forward pass."""
    totals: dict[Slot, Tensor] = {}

    def add(slot: Slot, gradient: Tensor) -> None:
        like = trace.type(slot)
        gradient = gradient.real if gradient.is_complex() and not like.dtype.is_complex else gradient
        gradient = (gradient if gradient.shape == like.shape else gradient.sum_to_size(like.shape)).to(
            like.dtype
        )
        totals[slot] = totals[slot] + gradient if slot in totals else gradient

    for seed, cotangent in zip(trace.seeds, cotangents, strict=True):
        if seed is not None and cotangent is not None:
            add(seed, cotangent)
    for node in trace.node_calls:
        if not totals.keys().isdisjoint(node.placeholders):
            for slot in node.placeholders:
                like = trace.type(slot)
                zeros = torch.zeros(like.shape, dtype=like.dtype, device=trace.device)
                tensors[slot] = zeros.copy_(totals.pop(slot)) if slot in totals else zeros
            replay(trace.calls, node.calls, tensors, constants)
            for result, destination in node.gradients:
                add(destination, tensors[result])
    return [totals.get(slot) for slot in trace.carries + trace.xs + trace.captured]
