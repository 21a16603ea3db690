"""Runs recorded operators again in torch: the step as it was, whatever has happened to its Python state since."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .trace import Slot, Trace, as_results


def replay(
    trace: Trace,
    calls: int,
    inputs: dict[Slot, Tensor],
    outcomes: Mapping[int, list[Tensor]] | None = None,
) -> dict[Slot, Tensor]:
    """Every tensor of the first `calls` calls. `outcomes` has the results of those that cannot be repeated."""
    tensors = {slot: value.clone() for slot, value in trace.fresh} | inputs
    for position, call in enumerate(trace.calls[:calls]):
        if outcomes is not None and position in outcomes:
            for slot, outcome in zip(filter(None, call.results), outcomes[position], strict=True):
                tensors[slot] = tensors[slot].copy_(outcome) if slot in tensors else outcome.clone()
            continue
        args, kwargs = trace.arguments(call, tensors.__getitem__)
        if call.operator is torch.ops.aten.select.int:
            args[2] = int(args[2])
        with torch.set_grad_enabled(call.grad_enabled):
            results = as_results(call.operator(*args, **kwargs))
        tensors.update((slot, result) for slot, result in zip(call.results, results, strict=True) if slot)
    return tensors
