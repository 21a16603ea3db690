"""A run of a compiled step as one node of the autograd graph."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from ..errors import Declined
from ..trees import Leaves
from .passes import Inputs, Kept, Passes
from .planes import Gradients
from .verify import is_verified, verify_backward

# Gives the gradients by way of plain torch. The last argument is why an engine cannot, if that is news to the user.
InTorch = Callable[[Passes, Inputs, Sequence[Tensor | None], Declined | None], Gradients]


@cache
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def _watcher(tensor: Tensor) -> Tensor:
    """Something that counts the changes to a tensor and does not keep its memory alive."""
    watcher = tensor.detach()
    watcher.data = _nothing(tensor.dtype, tensor.device)
    return watcher


def backward_in_engine(
    passes: Passes, inputs: Inputs, kept: Kept, cotangents: Sequence[Tensor | None]
) -> Gradients:
    phases = passes.phases(cotangents)
    for phase in phases:
        if not is_verified(passes, phase.program):
            verify_backward(passes, phase, inputs)
    return passes.backward(phases, inputs, kept, cotangents)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passes: Passes, in_torch: InTorch, ran: list[int], *flat: Tensor
    ) -> tuple[Tensor, ...]:
        step = passes.step
        outputs, kept, steps = passes.forward(passes.inputs(list(flat)))
        ran.append(steps)
        ctx.passes, ctx.in_torch, ctx.steps = passes, in_torch, steps
        # The caller may change `ys` in place, as they may a stack. `.data` hides that from autograd's check.
        ys, ctx.watchers = [], []
        for leaf in map(kept.ys.__getitem__, step.kept_ys):
            ys.append(leaf.data)
            ctx.watchers.append(_watcher(leaf))
        ctx.versions, ctx.counts = private.versions(ctx.watchers), (len(flat), len(kept.residuals))
        ctx.save_for_backward(*flat, *kept.residuals, *ys, *kept.snapshots)
        ctx.set_materialize_grads(False)
        if not all(step.is_differentiable):
            pairs = zip(outputs, step.trace.seeds, strict=True)
            ctx.mark_non_differentiable(*(each for each, seed in pairs if seed is None))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        flat, residuals = list(islice(saved, ctx.counts[0])), list(islice(saved, ctx.counts[1]))
        passes: Passes = ctx.passes.with_length(ctx.steps)
        inputs, unused = passes.inputs(flat), ctx.passes.length - ctx.steps
        if unused:
            inputs = inputs._replace(
                xs=[x[:-unused] for x in inputs.xs], noise=[x[:-unused] for x in inputs.noise]
            )
        are_plain = all(private.is_plain(each) for each in cotangents if each is not None)
        if torch.is_grad_enabled() or not are_plain or private.in_dual_level() or private.is_building_graph():
            gradients = ctx.in_torch(passes, inputs, cotangents, None)
        else:
            kept = Kept(dict(zip(passes.step.kept_ys, saved, strict=False)), residuals, list(saved))
            if private.versions(ctx.watchers) != ctx.versions:
                kept = passes.forward(inputs)[1]
            try:
                gradients = backward_in_engine(passes, inputs, kept, cotangents)
            except Declined as refusal:
                gradients = ctx.in_torch(passes, inputs, cotangents, refusal)
        for at in range(len(inputs.carries), len(inputs.carries) + len(inputs.xs)) if unused else ():
            if (each := gradients[at]) is not None:
                gradients[at] = torch.cat([each, each.new_zeros(unused, *each.shape[1:])])
        return None, None, None, *gradients, *[None] * len(inputs.noise)


def apply(
    passes: Passes, inputs: Inputs, in_torch: Callable[[Leaves], InTorch], states: Leaves
) -> tuple[Leaves, int]:
    """The final carries followed by the stacks, and the number of steps that ran. `in_torch` takes `states`."""
    if not passes.step.trace.seeds:
        outputs, _, steps = passes.forward(inputs)
        return outputs, steps
    flat = []
    for at, leaf in enumerate(inputs.carries + inputs.xs + inputs.captured):
        # Copies of the carries, so that the caller may overwrite `init` with the final carry before the backward.
        own = leaf.clone() if at < len(inputs.carries) or leaf.is_inference() else leaf
        # Autograd would walk on behind an input even without a gradient, perhaps into a graph that has been freed.
        flat.append(own if at in passes.step.reached or not own.requires_grad else own.detach())
    ran: list[int] = []
    return list(_Scan.apply(passes, in_torch(states), ran, *flat, *inputs.noise)), ran[0]
