"""The plain loop: the definition of scan."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat

import torch
from torch import Tensor

from .first_step import may_change
from .problem import Problem
from .sequences import peeled
from .step import private_copies
from .trees import Leaves


class PlainLoop:
    """A scan in progress. Its first steps may be recorded, and it goes on from there if no engine takes over."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.carry = problem.init
        self.ys: list[Leaves] = []
        self.is_finished = False
        # What is left of `xs` before each of the first steps.
        self.xs_from = [problem.xs]

    def peel_slice(self) -> Leaves:
        """For the first steps, which are taken one by one. It adds what is left to `xs_from`."""
        taken = len(self.ys)
        pairs = [peeled(leaf, self.problem.reverse) for leaf in self.xs_from[taken]]
        self.xs_from[taken + 1 :] = [[others for _, others in pairs]]
        return [first for first, _ in pairs]

    def remaining_slices(self) -> Iterator[Sequence[Tensor]]:
        problem = self.problem
        if not problem.xs:
            return repeat((), problem.length - len(self.ys))
        # One unbind a leaf: the backward of indexing would fill a whole sequence with zeros at every step.
        unbound = [leaf.unbind()[:: -1 if problem.reverse else 1][len(self.ys) :] for leaf in problem.xs]
        return zip(*unbound, strict=True)

    def accept(self, carry: Leaves, y: Leaves) -> None:
        """Take the result of the next step."""
        problem = self.problem
        if problem.out_dim and not self.ys:
            for index, leaf in enumerate(y):
                problem.stack_axis(index, leaf.shape)
        self.carry = carry
        self.ys.append(y)
        self.is_finished = len(self.ys) == problem.length or (problem.stops and not carry[-1].any())

    def advance(self, slices: Iterator[Sequence[Tensor]]) -> None:
        """Take a step for each of `slices`, as long as there are steps to take."""
        problem = self.problem
        if self.is_finished:
            return
        if not self.ys:
            copies, count = private_copies([*self.carry, *next(slices)]), len(self.carry)
            self.carry, slices = copies[:count], chain([copies[count:]], slices)
        while problem.step is not problem.user_step or problem.stops or (problem.out_dim and not self.ys):
            if self.is_finished or (x := next(slices, None)) is None:
                return
            self.accept(*problem.step(self.carry, x, problem.args))
        self.carry = problem.user_step.repeat(self.carry, slices, problem.args, self.ys)
        self.is_finished = len(self.ys) == problem.length

    def stacked(self, steps: int | None = None) -> Leaves:
        """The outputs of the first so many steps."""
        ys = self.ys[:steps]
        leaves = zip(*(ys[::-1] if self.problem.reverse else ys), strict=True)
        return [torch.stack(each, self.problem.out_dim) for each in leaves]

    def finish(self) -> tuple[Leaves, Leaves]:
        self.advance(self.remaining_slices())
        return self.carry, self.stacked()


def without_steps(problem: Problem) -> tuple[Leaves, Leaves]:
    """The result when no step runs: the step is probed once, only to learn the shapes of `y`."""
    # Ones are safe to divide by and zeros are safe to index with.
    x = [leaf.new_full(leaf.shape[1:], leaf.is_floating_point()) for leaf in problem.xs]
    step, inputs = problem.user_step, (private_copies(problem.init), private_copies(x), problem.args)
    y = step.flatten_y(step.call_on_leaves(*inputs)[1]) if may_change(step.carry) else step(*inputs)[1]
    ys = []
    for index, leaf in enumerate(y):
        axis = problem.stack_axis(index, leaf.shape)
        ys.append(leaf.new_zeros((*leaf.shape[:axis], problem.length, *leaf.shape[axis:])))
        if leaf.requires_grad:
            # The probe's own graph could hold NaN, so a loss on these zeros is tied to `init` alone.
            ties = [part.flatten()[:0].sum() for part in problem.init + problem.xs if part.requires_grad]
            ys[-1] = ys[-1] + sum(ties).to(leaf) if ties else ys[-1].requires_grad_()  # type: ignore[union-attr]
    return [leaf.clone() for leaf in problem.init], ys
