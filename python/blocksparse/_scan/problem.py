"""The arguments of one scan call, checked and brought to one form: flat leaves with time on axis 0."""

import gc
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import Tensor

from .errors import ScanError
from .rows import any_row_runs, check_rows, holding_finished_rows
from .step import CARRIED, FlatStep, Step
from .trees import Leaves, Nesting

_DEEPEST_CLOSURE = 2


def integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, (bool, Tensor)) or not hasattr(value, "__index__"):
        raise ScanError(f"{name} must be an int, got {value!r}")
    if least is not None and value < least:
        raise ScanError(f"{name} must be at least {least}, got {value}")
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # type: ignore[return-value]


def carry_nesting(init: Any) -> Nesting:
    nesting = Nesting("init", init, CARRIED)
    if not nesting.count:
        raise ScanError(f"init must hold at least one tensor, number or None, got {init!r}")
    nesting.name = "carry"
    return nesting


def _time_first(nesting: Nesting, dim: int) -> Leaves:
    leaves = nesting.tensors
    if nesting.is_bare and dim == 0 and leaves[0].ndim:
        return leaves
    axis = dim + leaves[0].ndim if dim < 0 and leaves else dim
    for index, leaf in enumerate(leaves):
        if not 0 <= axis < leaf.ndim:
            raise IndexError(
                f"dim={dim} is out of range for {nesting.tensor_name(index)}, of shape {tuple(leaf.shape)}"
            )
        if index and leaf.shape[axis] != leaves[0].shape[axis]:
            raise ScanError(
                f"the leaves of xs must have one length along dim={dim}, but {nesting.tensor_name(0)} has "
                f"{leaves[0].shape[axis]} and {nesting.tensor_name(index)} has {leaf.shape[axis]}"
            )
    return [leaf.movedim(axis, 0) for leaf in leaves] if axis else leaves


def _source_of(thing: Any, depth: int) -> Hashable:
    kind: Any = type(thing)
    if kind is FunctionType:
        cells = gc.get_referents(*thing.__closure__ or ()) if depth else ()
        return thing.__code__, *[_source_of(each, depth - 1) for each in cells]
    if kind is MethodType or kind is partial:
        return _source_of(thing.__func__ if kind is MethodType else thing.func, depth)
    source: Hashable = thing.__qualname__ if kind is BuiltinFunctionType else thing if kind is str else kind
    return source


class Problem:
    """What a back end runs: `carry, y = step(carry, x, args)` over `length` slices of `xs`, from `init`.

    With `stops`, the last leaf of the carry says which rows go on, and the scan ends once none does.
    """

    def __init__(
        self,
        function: Any,
        init: Any,
        xs: Any,
        args: Sequence[Any] = (),
        *,
        dim: int = 0,
        reverse: bool = False,
        out_dim: int = 0,
        steps: int | None = None,
        lengths: Tensor | None = None,
        checkpoint: int | None = None,
        stops: bool = False,
        roots: dict[str, Any] | None = None,
        made_of: Callable[[], Any] | None = None,
        is_settled: bool = False,
        is_rest: bool = False,
        ending_rows: int | None = None,
    ) -> None:
        if not callable(function):
            raise ScanError(f"combine_fn must be callable, got {function!r}")
        if not isinstance(reverse, bool):
            raise ScanError(f"reverse must be a bool, got {reverse!r}")
        if xs is None and steps is None:
            raise ScanError("xs is None, so the length is unknown; pass xs, or steps=n")
        self.reverse, self.stops, self.lengths = reverse, stops, lengths
        # Whether the first step is held to the same rules as the others, and whether the true first has been taken.
        self.is_settled, self.is_rest = is_settled or is_rest, is_rest
        if type(dim) is not int or type(out_dim) is not int:
            out_dim, dim = integer("out_dim", out_dim), integer("dim", dim)
        self.out_dim = out_dim
        self.checkpoint = None if checkpoint is None else integer("checkpoint", checkpoint, least=1)
        # The user's own objects that the step is made of, by name. The search for Python state starts there.
        self.roots = roots or {"step": function}
        # For a function of this package's: gives all that decides what it does, to take its place in a fingerprint.
        self.made_of = made_of
        carry, x = carry_nesting(init), Nesting("xs", xs, (NoneType,))
        # A list or a dictionary among the arguments is passed on as it is, since the step may change it.
        more = Nesting("args", tuple(args), (object,), only_tuples=True) if args else None
        self.init, self.xs = carry.tensors, _time_first(x, dim)
        self.args = [] if more is None else more.tensors
        self.has_nothing_to_scan = steps is None and not self.xs
        self.length = self.xs[0].shape[0] if self.xs else 0
        if steps is not None:
            steps = integer("steps", steps, least=0)
            if self.xs and steps != self.length:
                raise ScanError(
                    f"steps={steps} but xs has length {self.length}; leave steps out, or slice xs"
                )
            self.length = steps
        self.user_step = Step(function, carry, x, more)
        self.step: FlatStep = self.user_step
        # From an earlier call, for one that does not run the step.
        self.known_y: Nesting | None = None
        # False where the answer is `init` and zeros, and there is no valid input to run the step on.
        self.takes_steps = self.length != 0
        # How many rows there are, if they end one by one.
        self.ending_rows = ending_rows
        if lengths is not None:
            self.takes_steps = any_row_runs(lengths, self.length)
            self.ending_rows = lengths.shape[0]
            self.user_step.number_shape = (lengths.shape[0],)
            check_rows(carry, self.init, lengths.shape[0], may_be_unmade=True)
            check_rows(x, self.xs, lengths.shape[0], axis=1)

    @property
    def identity(self) -> Hashable:
        """Roughly which step this is. It is the same for a new lambda of the same source."""
        return tuple([_source_of(root, _DEEPEST_CLOSURE) for root in self.roots.values()])

    @property
    def y(self) -> Nesting:
        nesting = self.user_step.y or self.known_y
        assert nesting is not None, "the step has not run"
        return nesting

    @property
    def leaves(self) -> Leaves:
        return self.init + self.xs + self.args

    def hold_finished_rows(self) -> None:
        """Make `lengths` a part of the step, so that no back end need know of it."""
        if self.lengths is not None:
            self.step, running, idle = holding_finished_rows(
                self.user_step, self.init, self.xs, self.lengths, self.length, self.reverse
            )
            self.xs, self.args, self.lengths = [*self.xs, running], self.args + idle, None

    def time_of(self, step: int) -> int:
        """The index into `xs` and `ys` of the step that runs `step`-th."""
        return self.length - 1 - step if self.reverse else step

    def stack_axis(self, index: int, shape: Sequence[int]) -> int:
        """The axis that the steps of output leaf `index`, each of `shape`, are stacked on."""
        if not -len(shape) - 1 <= self.out_dim <= len(shape):
            name = self.y.tensor_name(index)
            raise IndexError(f"out_dim={self.out_dim} is out of range for {name}, of shape {tuple(shape)}")
        return self.out_dim % (len(shape) + 1)

    def nest(self, carry: Leaves, ys: Leaves) -> tuple[Any, Any]:
        return self.user_step.carry.unflatten(carry), self.y.unflatten(ys)
