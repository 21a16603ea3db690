"""Runs a scan natively, or says why not."""

from functools import cache, partial

import torch

from ..errors import Declined
from ..plain import PlainLoop
from ..problem import Done, Problem
from ..step import Leaves
from .function import NativeScan, in_own_dtypes
from .probe import Probe, check_setting
from .run import Run
from .second_order import backward_in_torch
from .shortcut import find_programs

# A scan that may stop early runs this many steps, and then each time as many as it has run so far.
_FIRST_STRETCH = 16


class NativeStep:
    """The step of `loop`, recorded and planned. Making one advances the loop by a step or two."""

    def __init__(self, loop: PlainLoop, *, can_fall_back: bool = False) -> None:
        self._problem = problem = loop.problem
        probe = Probe(loop, can_fall_back)
        self.recording, self.programs = find_programs(probe, problem)
        self._in_torch = partial(backward_in_torch, problem.step, probe.record)

    def run(self, init: Leaves, xs: Leaves, length: int) -> tuple[Leaves, Leaves]:
        problem, recording = self._problem, self.recording
        axes = [problem.stack_axis(index, leaf) for index, leaf in enumerate(recording.y)]
        run = Run(recording, self.programs, length, problem.reverse, axes)
        if recording.seeds:
            # A copy of `init`, so that the caller may overwrite it with the final carry before the backward.
            inputs = [leaf.clone() for leaf in init]
            inputs += [leaf.clone() if leaf.is_inference() else leaf for leaf in xs + recording.captured()]
            outputs = list(NativeScan.apply(run, self._in_torch, *inputs))
        else:
            outputs = in_own_dtypes(run, *run.forward(run.split(init + xs + recording.captured())))
        return outputs[: len(init)], outputs[len(init) :]

    def run_until(self, done: Done) -> tuple[Leaves, Leaves]:
        problem = self._problem
        stretches: list[Leaves] = []
        carry, start = problem.init, 0
        while start < problem.length and not (stretches and done(carry)):
            end = min(max(2 * start, _FIRST_STRETCH), problem.length)
            carry, ys = self.run(carry, [leaf[start:end] for leaf in problem.xs], end - start)
            stretches.append(ys)
            start = end
        return carry, [torch.cat(leaves) for leaves in zip(*stretches, strict=True)]


@cache
def _self_check() -> None:
    """The engine rests on parts of torch that may change. On a torch where they have, it must not be used."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            rate = torch.tensor(0.5, dtype=torch.float64, device="cpu", requires_grad=True)
            xs = torch.arange(1, 4, dtype=torch.float64, device="cpu")
            problem = Problem(lambda c, x: ((rate * c).add_(x),) * 2, xs.new_zeros(()), xs)
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
                _, (ys,) = NativeStep(PlainLoop(problem)).run(problem.init, problem.xs, 3)
            found = [*ys.tolist(), torch.autograd.grad(ys.sum(), rate)[0].item()]
        if found != [1, 2.5, 4.25, 4]:
            raise ArithmeticError(f"it gave {found}")
    except Exception as error:
        raise Declined(f"the engine's self-check fails on torch {torch.__version__}: {error!r}") from error


def native_step(loop: PlainLoop, *, can_fall_back: bool) -> NativeStep:
    check_setting(loop.problem.init + loop.problem.xs)
    _self_check()
    return NativeStep(loop, can_fall_back=can_fall_back)
