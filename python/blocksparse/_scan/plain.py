"""The plain loop: the definition of scan, its fallback, and its path on a GPU."""

from collections.abc import Iterator

import torch

from .problem import Done, Problem
from .step import Leaves


def private_copies(leaves: Leaves) -> Leaves:
    """Contiguous copies for a step to work on.

    Each is a new object even where one tensor fills two places, and it counts changes in place even under
    `inference_mode`, so a step that modifies its arguments is caught before it harms the caller's tensors.
    """
    if torch.compiler.is_dynamo_compiling() or not torch.is_inference_mode_enabled():
        return [leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves]
    with torch.inference_mode(False), torch.no_grad():
        return private_copies(leaves)


class PlainLoop:
    """A scan in progress. The engine records the first steps through it, and it goes on if that declines."""

    def __init__(self, problem: Problem, done: Done | None = None) -> None:
        self.problem = problem
        self.carry = problem.init
        self.ys: list[Leaves] = []
        self._done = done
        self.is_finished = False

    def slice(self, step: int) -> Leaves:
        return [leaf[self.problem.time_of(step)] for leaf in self.problem.xs]

    def accept(self, carry: Leaves, y: Leaves) -> None:
        """Take the result of the next step."""
        if not self.ys:
            for index, leaf in enumerate(y):
                self.problem.stack_axis(index, leaf)
        self.carry = carry
        self.ys.append(y)
        self.is_finished = len(self.ys) == self.problem.length or bool(self._done and self._done(carry))

    def remaining_slices(self) -> Iterator[Leaves]:
        # One unbind a leaf: the backward of indexing would fill a whole sequence with zeros at every step.
        unbound = [leaf.unbind(0) for leaf in self.problem.xs]
        for step in range(len(self.ys), self.problem.length):
            if self.is_finished:
                return
            yield [slices[self.problem.time_of(step)] for slices in unbound]

    def advance(self, x: Leaves) -> None:
        carry = self.carry
        if not self.ys:
            carry, x = private_copies(carry), private_copies(x)
        self.accept(*self.problem.step(carry, x))

    def finish(self) -> tuple[Leaves, Leaves]:
        for x in () if self.is_finished else self.remaining_slices():
            self.advance(x)
        leaves = zip(*(self.ys[::-1] if self.problem.reverse else self.ys), strict=True)
        return self.carry, [torch.stack(steps, self.problem.out_dim) for steps in leaves]


def without_steps(problem: Problem) -> tuple[Leaves, Leaves]:
    """The result when no step runs: the step is probed once, only to learn the shapes of `y`."""
    # Ones are safe to divide by and zeros are safe to index with.
    x = [leaf.new_full(leaf.shape[1:], leaf.is_floating_point()) for leaf in problem.xs]
    _, y = problem.step(private_copies(problem.init), private_copies(x))
    ys = []
    for index, leaf in enumerate(y):
        axis = problem.stack_axis(index, leaf)
        ys.append(leaf.new_zeros((*leaf.shape[:axis], problem.length, *leaf.shape[axis:])))
        if leaf.requires_grad:
            # The probe's own graph could hold NaN, so a loss on these zeros is tied to `init` alone.
            ties = [part.flatten()[:0].sum() for part in problem.init + problem.xs if part.requires_grad]
            ys[-1] = ys[-1] + sum(ties).to(leaf) if ties else ys[-1].requires_grad_()  # type: ignore[union-attr]
    return [leaf.clone() for leaf in problem.init], ys
