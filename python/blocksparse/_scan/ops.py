"""A compiled step as the operators `blocksparse::scan` and `blocksparse::scan_backward`, with their autograd.

All tensors are planes. The forward returns the final carries and the stacks, and then what the backward needs: the
residuals, the snapshots and the noise.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._operators import define
from . import torch_private as private
from .backends.engines import engine_for
from .capture.trace import Constants
from .compiled import CompiledStep, Port
from .errors import Declined, ScanError
from .prepare import cache
from .run.function import backward_in_engine
from .run.noise import draw_noise
from .run.passes import Inputs, Kept, Passes
from .run.planes import split
from .trees import Leaves

_SCHEMA = (
    "Tensor[] inputs, Tensor[] fresh, Tensor identity, str step, float[] numbers, SymInt length, bool reverse, "
    "int[] axes"
)


class _Arguments(NamedTuple):
    # The carries, the slices and the captured tensors.
    inputs: Leaves
    fresh: Leaves
    # A new tensor for each call, so that a compiler does not merge two calls that draw random numbers.
    identity: Tensor
    step: str
    numbers: list[float]
    length: int
    reverse: bool
    axes: list[int]

    def passes(self) -> Passes:
        step = cache.get(self.step)
        if not isinstance(step, CompiledStep):
            step = CompiledStep.from_json(self.step)
            cache.put(self.step, step)
        device = step.trace.device
        constants = Constants(self.numbers, self.fresh, [private.default_generator(device)])
        engine = engine_for("auto", device)
        return Passes(step, engine, constants, self.length, self.reverse, tuple(self.axes), are_planes=True)

    def split(self, passes: Passes, noise: Sequence[Tensor]) -> Inputs:
        return passes.inputs([*self.inputs, *noise])


def _forward(*arguments: Any) -> Leaves:
    given = _Arguments(*arguments)
    passes = given.passes()
    step = passes.step
    noise = split(
        draw_noise(step.lowered.draws, passes.constants, given.length, given.reverse, step.trace.device)
    )
    try:
        results, kept, _ = passes.forward(given.split(passes, noise))
    except Declined as refusal:
        call = "" if refusal.position is None else f" ({step.trace.calls[refusal.position].operator})"
        raise ScanError(
            f"{refusal}{call}. A compiled graph cannot fall back; call the layer outside it."
        ) from None
    copies = [each.clone(memory_format=torch.contiguous_format) for each in noise]
    return [*results, *kept.residuals, *kept.snapshots, *copies]


def _fake_forward(*arguments: Any) -> Leaves:
    given = _Arguments(*arguments)
    step, length = given.passes().step, given.length
    program, every, count = step.forward, step.memory.replay_steps, len(step.lowered.carries)

    def new(port: Port, steps: Sequence[int] = (), axis: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        shape = (*port.shape[:axis], *steps, *port.shape[axis:])
        return torch.empty(shape, dtype=dtype or port.dtype, device=step.trace.device)

    ys = zip(program.stacks, given.axes, step.dtypes[count:], strict=False)
    noise = [draw.type for draw in step.lowered.draws for _ in range(1 + draw.type.dtype.is_complex)]
    return [
        *(new(port, dtype=dtype) for port, dtype in zip(program.carries[:count], step.dtypes, strict=False)),
        *(new(port, [length], axis, dtype) for port, axis, dtype in ys),
        *(new(port, [length]) for port in program.stacks[len(given.axes) :]),
        *(
            new(port, [(length + every - 1) // every])
            for port in program.carries[:count]
            if every is not None
        ),
        *(
            torch.empty((length, *like.shape), dtype=like.dtype.to_real(), device=step.trace.device)
            for like in noise
        ),
    ]


def _backward(
    outputs: Leaves, cotangents: list[Tensor | None], wanted: list[bool], *arguments: Any
) -> Leaves:
    given = _Arguments(*arguments)
    passes = given.passes()
    step, rest = passes.step, iter(outputs[len(passes.step.lowered.carries) :])
    sizes = (
        len(given.axes),
        len(step.memory.residuals),
        len(step.lowered.carries) * bool(step.memory.replay_steps),
    )
    ys, residuals, snapshots = ([next(rest) for _ in range(size)] for size in sizes)
    kept = Kept(dict(enumerate(ys)), residuals, snapshots)
    try:
        gradients = backward_in_engine(passes, given.split(passes, list(rest)), kept, cotangents)
    except Declined as refusal:
        raise ScanError(f"{refusal}. A compiled graph cannot fall back; call the layer outside it.") from None
    return [
        leaf.new_zeros(leaf.shape) if gradient is None else gradient.to(leaf.dtype)
        for leaf, gradient, is_wanted in zip(given.inputs, gradients, wanted, strict=True)
        if is_wanted
    ]


def _fake_backward(outputs: Leaves, cotangents: Any, wanted: list[bool], inputs: Leaves, *_: Any) -> Leaves:
    return [leaf.new_empty(leaf.shape) for leaf, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Leaves) -> None:
    given = _Arguments(*inputs)
    flags = given.passes().step.is_differentiable
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(
        *(each for at, each in enumerate(output) if at >= len(flags) or not flags[at])
    )
    ctx.save_for_backward(*given.inputs, *given.fresh, given.identity, *output)
    ctx.wanted, ctx.fresh_count = [leaf.requires_grad for leaf in given.inputs], len(given.fresh)
    ctx.options = given[3:]


def _differentiate(ctx: Any, cotangents: list[Tensor | None]) -> tuple[Any, ...]:
    wanted, saved = ctx.wanted, iter(ctx.saved_tensors)
    inputs, fresh = ([next(saved) for _ in range(count)] for count in (len(wanted), ctx.fresh_count))
    given = _Arguments(inputs, fresh, next(saved), *ctx.options)
    passes = given.passes()
    own = [
        each if flag else None for each, flag in zip(cotangents, passes.step.is_differentiable, strict=False)
    ]
    # An optimizer skips a weight that has no gradient, and decays one that has zeros.
    reached = frozenset().union(*(phase.differentiated for phase in passes.phases(own)))
    wanted = [is_wanted and at in reached for at, is_wanted in enumerate(wanted)]
    found = iter(torch.ops.blocksparse.scan_backward(list(saved), own, wanted, *given))
    others = [[None] * len(each) if each == [] else None for each in given[2:]]
    return [next(found) if is_wanted else None for is_wanted in wanted], [None] * len(fresh), *others


_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
define(
    f"scan({_SCHEMA}) -> Tensor[]",
    _forward,
    _fake_forward,
    tags=(*_TAGS, torch.Tag.nondeterministic_seeded),
    save=_save,
    backward=_differentiate,
)
define(
    f"scan_backward(Tensor[] outputs, Tensor?[] cotangents, bool[] wanted, {_SCHEMA}) -> Tensor[]",
    _backward,
    _fake_backward,
    tags=_TAGS,
)
