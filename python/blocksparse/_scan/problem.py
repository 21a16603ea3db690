"""The arguments of one scan call, checked and brought to one form: flat leaves with time on axis 0."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .errors import ScanError
from .lengths import hold_finished_rows
from .step import FlatStep, Leaves, Nesting, Step

Done = Callable[[Leaves], bool]


def _integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, (bool, Tensor)) or not hasattr(value, "__index__"):
        raise ScanError(f"{name} must be an int, got {value!r}")
    if least is not None and value < least:
        raise ScanError(f"{name} must be at least {least}, got {value}")
    return value if isinstance(value, int) else operator.index(value)


def _time_first(nesting: Nesting, leaves: Leaves, dim: int) -> Leaves:
    axis = dim + leaves[0].ndim if dim < 0 and leaves else dim
    for index, leaf in enumerate(leaves):
        if not 0 <= axis < leaf.ndim:
            raise IndexError(
                f"dim={dim} is out of range for {nesting.leaf_name(index)}, of shape {tuple(leaf.shape)}"
            )
        if leaf.shape[axis] != leaves[0].shape[axis]:
            raise ScanError(
                f"the leaves of xs must have one length along dim={dim}, but {nesting.leaf_name(0)} has "
                f"{leaves[0].shape[axis]} and {nesting.leaf_name(index)} has {leaf.shape[axis]}"
            )
    return [leaf.movedim(axis, 0) if axis else leaf for leaf in leaves]


class Problem:
    """What a back end runs: `carry, y = step(carry, x)` over `length` slices of `xs`, from `init`."""

    def __init__(
        self,
        combine_fn: Any,
        init: Any,
        xs: Any,
        *,
        dim: int = 0,
        reverse: bool = False,
        out_dim: int = 0,
        steps: int | None = None,
        lengths: Tensor | None = None,
        checkpoint: int | None = None,
    ) -> None:
        if not callable(combine_fn):
            raise ScanError(f"combine_fn must be callable, got {combine_fn!r}")
        if not isinstance(reverse, bool):
            raise ScanError(f"reverse must be a bool, got {reverse!r}")
        if xs is None and steps is None:
            raise ScanError("xs is None, so the length is unknown; pass xs, or steps=n")
        self.reverse = reverse
        self.out_dim = _integer("out_dim", out_dim)
        self.checkpoint = None if checkpoint is None else _integer("checkpoint", checkpoint, least=1)
        self.init = Nesting("init", init).flatten(init)
        if not self.init:
            raise ScanError(f"init must hold at least one tensor, got {init!r}")
        x_nesting = Nesting("xs", xs, none_allowed=xs is None)
        self.xs = _time_first(x_nesting, x_nesting.flatten(xs), _integer("dim", dim))
        self.has_nothing_to_scan = steps is None and not self.xs
        self.length = self.xs[0].shape[0] if self.xs else 0
        if steps is not None:
            steps = _integer("steps", steps, least=0)
            if self.xs and steps != self.length:
                raise ScanError(
                    f"steps={steps} but xs has length {self.length}; leave steps out, or slice xs"
                )
            self.length = steps
        self.user_step = Step(combine_fn, init, x_nesting)
        self.step: FlatStep = self.user_step
        # False where the answer is `init` and zeros, and there is no valid input to run the step on.
        self.takes_steps = self.length != 0
        if lengths is not None:
            self.step, self.xs, self.takes_steps = hold_finished_rows(
                self.user_step, self.init, self.xs, lengths, self.length, reverse
            )

    def time_of(self, step: int) -> int:
        """The index into `xs` and `ys` of the step that runs `step`-th."""
        return self.length - 1 - step if self.reverse else step

    def stack_axis(self, index: int, y: Tensor) -> int:
        """The axis that the steps of output leaf `index`, of which `y` is one, are stacked on."""
        if not -y.ndim - 1 <= self.out_dim <= y.ndim:
            assert self.user_step.y is not None
            name = self.user_step.y.leaf_name(index)
            raise IndexError(f"out_dim={self.out_dim} is out of range for {name}, of shape {tuple(y.shape)}")
        return self.out_dim % (y.ndim + 1)

    def nest(self, carry: Leaves, ys: Leaves) -> tuple[Any, Any]:
        assert self.user_step.y is not None
        return self.user_step.carry.unflatten(carry), self.user_step.y.unflatten(ys)
