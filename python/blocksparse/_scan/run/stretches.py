"""Runs a compiled step over a whole scan. Noise, or an end that is not known, cuts it into stretches of steps."""

from collections.abc import Callable, Iterator
from itertools import repeat

from ..capture.effects import set_states, states_of
from ..sequences import concatenated, parted
from ..trees import Leaves
from .function import InTorch, apply
from .noise import bytes_per_step, draw_noise
from .passes import Inputs, Passes
from .planes import split

_MOST_NOISE_BYTES = 32 << 20
# A scan that may stop runs so many steps, and then each time four times as many.
_FIRST_STRETCH = 128


def _sizes(passes: Passes) -> Iterator[int]:
    step, left = passes.step, passes.length
    most = (
        max(_MOST_NOISE_BYTES // max(bytes_per_step(step.lowered.draws), 1), 1)
        if step.lowered.draws
        else left
    )
    size = most if step.stop is None else _FIRST_STRETCH
    while left:
        yield (taken := min(size, most, left))
        left, size = left - taken, 4 * size


def run_stretches(
    passes: Passes, carries: Leaves, xs: Leaves, captured: Leaves, in_torch: Callable[[Leaves], InTorch]
) -> tuple[Leaves, Leaves]:
    """The final carries and the stacks. `in_torch` takes the generators' states before a stretch."""
    step, trace, generators = passes.step, passes.step.trace, passes.constants.generators
    draws, order, stacks = step.lowered.draws, -1 if passes.reverse else 1, []
    if not draws and step.stop is None:
        states = states_of(generators) if generators else []
        outputs, _ = apply(passes, Inputs(carries, xs, captured, []), in_torch, states)
        return outputs[: len(carries)], outputs[len(carries) :]
    pieces: Iterator[Leaves] = repeat(xs)
    if xs and len(known := list(_sizes(passes))) > 1:
        pieces = map(list, zip(*(parted(leaf, known[::order])[::order] for leaf in xs), strict=True))
    for size, piece in zip(_sizes(passes), pieces, strict=False):
        states = states_of(generators)
        noise = split(draw_noise(draws, passes.constants, size, passes.reverse, trace.device))
        outputs, ran = apply(
            passes.with_length(size), Inputs(carries, piece, captured, noise), in_torch, states
        )
        carries = outputs[: len(carries)]
        stacks.append(outputs[len(carries) :])
        if ran < size and draws:
            set_states(generators, states)
            draw_noise(draws, passes.constants, ran, False, trace.device)
        if step.stop is not None and not carries[step.stop].any():
            break
    ys = stacks[0]
    if len(stacks) > 1:
        by_leaf = zip(zip(*stacks[::order], strict=True), passes.stack_axes, strict=True)
        ys = [concatenated(parts, axis) for parts, axis in by_leaf]
    return carries, ys
