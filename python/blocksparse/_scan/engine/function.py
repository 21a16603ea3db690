"""A native scan as one node of the autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from ..errors import Declined, ScanError
from ..step import Leaves
from .run import Inputs, Kept, Run

# Takes the inputs and the cotangents, and gives the gradients by way of plain torch operations.
InTorch = Callable[[Run, Inputs, Sequence[Tensor | None]], list[Tensor | None]]


def _watcher(tensor: Tensor) -> Tensor:
    """Something that counts the changes to a tensor and does not keep its memory alive."""
    watcher = tensor.detach()
    watcher.data = tensor.new_empty(0)
    return watcher


def in_own_dtypes(run: Run, finals: Leaves, kept: Kept) -> Leaves:
    examples = run.recording.new_carry + run.recording.y
    return [
        result if result.dtype == example.dtype else result.to(example.dtype)
        for result, example in zip([*finals, *kept.ys.values()], examples, strict=True)
    ]


class NativeScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, in_torch: InTorch, *inputs: Tensor) -> tuple[Tensor, ...]:
        finals, kept = run.forward(run.split(inputs))
        outputs = in_own_dtypes(run, finals, kept)
        memory = run.programs.memory
        ctx.run, ctx.in_torch = run, in_torch
        ctx.leaves = sorted({*memory.in_ys.values(), *memory.before_ys.values()})
        # The caller may change `ys` in place, as they may a stack. `.data` hides that from autograd's check.
        ctx.watchers = [(_watcher(kept.ys[leaf]), private.version(kept.ys[leaf])) for leaf in ctx.leaves]
        groups = [inputs, [kept.ys[leaf].data for leaf in ctx.leaves], kept.residuals, kept.snapshots]
        ctx.group_sizes = list(map(len, groups))
        ctx.save_for_backward(*(tensor for group in groups for tensor in group))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(each for each, seed in zip(outputs, run.recording.seeds, strict=True) if seed is None)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        run: Run = ctx.run
        saved = iter(ctx.saved_tensors)
        flat_inputs, ys, residuals, snapshots = (
            [next(saved) for _ in range(size)] for size in ctx.group_sizes
        )
        inputs = run.split(flat_inputs)
        are_plain = all(each is None or private.is_plain(each) for each in cotangents)
        if torch.is_grad_enabled() or not are_plain or private.in_dual_level() or private.is_building_graph():
            return None, None, *ctx.in_torch(run, inputs, cotangents)
        if any(private.version(watcher) != version for watcher, version in ctx.watchers):
            _, kept = run.forward(inputs)
        else:
            kept = Kept(dict(zip(ctx.leaves, ys, strict=True)), residuals, snapshots)
        try:
            return None, None, *run.backward(inputs, kept, cotangents)
        except Declined as fault:
            raise ScanError(f"the backward of the step failed: {fault}") from None
