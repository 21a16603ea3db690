"""The last defence: a new program must give what torch gives, for one step, forward and backward.

It catches our own faults, and what no guard can see, such as a compiled extension that writes to a tensor's memory.
The tolerance follows the dtype. Where that is not met, torch's own result is taken again on inputs that differ in
their last bits, and in double precision: as far as it then moves, by cancellation, at a threshold or by the drift of a
long sum, ours may too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from .. import torch_private as private
from ..capture.effects import set_states, states_of
from ..capture.replay import replay_backward, replay_forward
from ..compiled import Phase, Program
from ..errors import Declined, Fault
from ..trees import Leaves
from .noise import draw_noise
from .passes import Inputs, Kept, Passes
from .planes import joined, joined_gradients, split, split_gradients

_MOST_RELATIVE_ERROR = 0.03
_SHAKES = 4
# Our rounding may be this many times worse than what the shaken inputs show. Sixteen-bit floats are rounded just
# where torch rounds them.
_SLACK, _SLACK_IN_16_BITS = 8, 1
# So few elements may lie on the other side of a threshold.
_MOST_WRONG_SHARE = 0.001

Results = Sequence[Tensor | None]


def _magnitude(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _distance(ours: Tensor | None, theirs: Tensor | None) -> Tensor:
    """NaN and infinity are values like others, and infinitely far from them. A missing gradient is zero."""
    a, b = (
        torch.zeros((), device="cpu") if each is None else each.detach().cpu().double()
        for each in (ours, theirs)
    )
    apart = (a - b).abs().nan_to_num(torch.inf, torch.inf)
    return apart.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _is_finite_and_within(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    """The usual case, which needs no copies in double precision."""
    if not (theirs.is_floating_point() and theirs.numel()):
        return False
    return float((ours - theirs).abs().max()) <= tolerance * float(theirs.abs().max()) < torch.inf


def _is_close(ours: Tensor | None, theirs: Tensor | None, precision: float, spread: float = 0) -> bool:
    tolerance = min(precision**0.5, _MOST_RELATIVE_ERROR)
    if ours is not None and theirs is not None and _is_finite_and_within(ours, theirs, tolerance):
        return True
    bound = (
        tolerance * _magnitude(theirs.detach()) if theirs is not None and theirs.is_floating_point() else 0
    )
    is_wrong = _distance(ours, theirs) > bound + spread * (
        _SLACK if tolerance < _MOST_RELATIVE_ERROR else _SLACK_IN_16_BITS
    )
    return bool(is_wrong.sum() <= _MOST_WRONG_SHARE * is_wrong.numel())


def _agree(
    passes: Passes,
    inputs: Inputs,
    ours: Results,
    theirs: Results,
    in_torch: Callable[[Inputs], Results],
    scale: float = 0,
) -> bool:
    """A result as small as a rounding of `scale` is what is left of terms that cancel, and may be anything as small."""
    floats = [
        each.dtype
        for each in passes.step.trace.types
        if each.dtype.is_floating_point or each.dtype.is_complex
    ]
    precision = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
    doubts = [at for at, pair in enumerate(zip(ours, theirs, strict=True)) if not _is_close(*pair, precision)]
    generator = torch.Generator("cpu")
    noise = precision * scale
    spreads = {at: noise if _magnitude(_distance(theirs[at], None)) <= noise else 0.0 for at in doubts}

    def shaken(leaf: Tensor) -> Tensor:
        if not leaf.is_floating_point():
            return leaf
        nudges = torch.randint(-2, 3, leaf.shape, generator=generator, device="cpu").to(leaf) * precision
        return torch.empty_like(leaf).copy_(leaf + leaf * nudges)

    def widened(leaf: Tensor) -> Tensor:
        return leaf.double() if leaf.dtype is torch.float32 else leaf

    if not doubts:
        return True
    baseline, again = in_torch(inputs), in_torch(inputs)
    # An operator with a generator of its own would pass its noise off as rounding.
    if not all(_is_close(again[at], baseline[at], precision, spreads[at]) for at in doubts):
        return False
    for change in [*[shaken] * _SHAKES, widened]:
        try:
            moved = in_torch(Inputs(*(list(map(change, group)) for group in inputs)))
        except (RuntimeError, IndexError, TypeError):
            continue
        spreads = {at: max(spreads[at], _magnitude(_distance(moved[at], baseline[at]))) for at in doubts}
    return all(_is_close(ours[at], theirs[at], precision, spreads[at]) for at in doubts)


@contextmanager
def _aside(passes: Passes) -> Iterator[None]:
    """What runs inside leaves no trace, in the generators or in autograd."""
    generators = passes.constants.generators
    states = states_of(generators)
    try:
        with torch.no_grad(), private.without_autocast():
            yield
    finally:
        set_states(generators, states)


class _OneStep:
    """The same step in the engine and in torch. Both draw from the generators as they are when this is made."""

    def __init__(self, passes: Passes) -> None:
        axes = (0,) * len(passes.step.lowered.ys)
        self.passes = replace(passes, length=1, reverse=False, stack_axes=axes, are_planes=True)
        self._states = states_of(passes.constants.generators)

    def in_engine(self, inputs: Inputs) -> tuple[Inputs, Leaves, Kept]:
        passes, step = self.passes, self.passes.step
        set_states(passes.constants.generators, self._states)
        noise = draw_noise(step.lowered.draws, passes.constants, 1, False, step.trace.device)
        inputs = Inputs(inputs.carries, [leaf[None] for leaf in inputs.xs], inputs.captured, split(noise))
        results, kept, _ = passes.forward(inputs)
        return inputs, results[: len(inputs.carries)], kept

    def in_torch(self, inputs: Inputs, cotangents: Results | None = None) -> Results:
        trace, constants = self.passes.step.trace, self.passes.constants
        set_states(constants.generators, self._states)
        slots = trace.carries, trace.xs, trace.captured
        carries, xs, captured = (joined(trace, *pair) for pair in zip(slots, inputs, strict=False))
        tensors = replay_forward(trace, carries, xs, captured, constants)
        if cotangents is None:
            return split([tensors[slot] for slot in trace.outputs])
        given = joined_gradients(trace, trace.outputs, cotangents)
        return split_gradients(trace, sum(slots, ()), replay_backward(trace, tensors, given, constants))


def is_verified(passes: Passes, program: Program) -> bool:
    return passes.engine.name in program.verified


def verify_forward(passes: Passes, inputs: Inputs, expected: Leaves, states: tuple[Leaves, Leaves]) -> None:
    """`expected` is what the step itself gave for one slice, as its generators went between these two `states`."""
    generators = passes.constants.generators
    with _aside(passes):
        set_states(generators, states[0])
        one = _OneStep(passes)
        _, finals, kept = one.in_engine(inputs)
        ours = [*finals, *(stack[0] for stack in kept.ys.values())]
        if not all(map(torch.equal, states_of(generators), states[1])):
            raise Declined("the step's random numbers cannot be drawn as torch draws them")
        if not _agree(passes, inputs, ours, expected, one.in_torch):
            raise Declined("replaying the step's operations does not give what torch gave")
    passes.step.forward.verified.add(passes.engine.name)


def verify_backward(passes: Passes, phase: Phase, inputs: Inputs) -> None:
    """It takes the scan's second step, since a first carry of zeros hides much."""
    step, generator = passes.step, torch.Generator("cpu")
    order = [-1, -2] if passes.reverse else [0, 1]
    with _aside(passes):
        one = _OneStep(passes)
        inputs = Inputs(*map(split, inputs))
        sample = inputs._replace(xs=[leaf[order[0]] for leaf in inputs.xs], noise=[])
        try:
            whole, finals, kept = one.in_engine(sample)
            if passes.length > 1:
                sample = sample._replace(carries=finals, xs=[leaf[order[1]] for leaf in inputs.xs])
                whole, finals, kept = one.in_engine(sample)
        except Fault:
            # This noise, which is not that of the forward pass, fails a check. The next call will try again.
            return
        shapes = [each.shape for each in finals] + [stack.shape[1:] for stack in kept.ys.values()]
        cotangents = [
            torch.randn(shape, generator=generator, device="cpu").to(step.trace.device, dtype)
            if at in phase.given and step.is_differentiable[at]
            else None
            for at, (shape, dtype) in enumerate(zip(shapes, step.dtypes, strict=True))
        ]
        stacked = [
            each if each is None or at < len(finals) else each[None] for at, each in enumerate(cotangents)
        ]
        ours = one.passes.backward([phase._replace(steps=None)], whole, kept, stacked)
        theirs = one.in_torch(sample, cotangents)
        if not _agree(passes, sample, ours, theirs, lambda each: one.in_torch(each, cotangents), scale=1):
            raise Declined("the backward of the step's operations does not give what torch gives")
    phase.program.verified.add(passes.engine.name)
