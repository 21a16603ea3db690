"""The user's step as a function of flat lists of leaves, held to the contract on every call."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled
from torch.compiler import is_dynamo_compiling

from .errors import ScanError
from .torch_private import version, version_reader, versions
from .trees import NUMBERS, Leaves, Nesting, filled, outline_of

# From the carry, the slices of `xs` and the tensors among the further arguments, to the next carry and `y`.
FlatStep = Callable[[Leaves, Sequence[Tensor], Leaves], tuple[Leaves, Leaves]]
Kind = tuple[torch.Size, torch.dtype, torch.device]

CARRIED = (NoneType, *NUMBERS)


def kinds_of(leaves: Sequence[Tensor]) -> list[Kind]:
    return [(leaf.shape, leaf.dtype, leaf.device) for leaf in leaves]


# What a recording depends on in a tensor, but for its strides.
signature = attrgetter("shape", "dtype", "device", "requires_grad")


def memory_orders(leaves: Sequence[Tensor]) -> list[list[int]]:
    """The strides that torch gives to what it makes from each. It draws random numbers in that order."""
    likes = [torch.empty_like(leaf, device="meta") for leaf in leaves]
    return [[s for s, extent in zip(like.stride(), like.shape, strict=True) if extent > 1] for like in likes]


def private_copies(leaves: Sequence[Tensor], layout: torch.memory_format = torch.preserve_format) -> Leaves:
    """Dense copies for a step to work on.

    Each is a new object even where one tensor fills two places, and it counts changes in place even under
    `inference_mode`, so a step that modifies its arguments is caught before it harms the caller's tensors.
    """
    if is_dynamo_compiling() or not is_inference_mode_enabled():
        return [leaf.clone(memory_format=layout) for leaf in leaves]
    with torch.inference_mode(False), torch.no_grad():
        return private_copies(leaves, layout)


def check_same_kind(name: str, old: Kind, new: Kind) -> None:
    for what, before, after in zip(("shape", "dtype", "device"), old, new, strict=True):
        if before != after:
            advice = "; give init the one that the step produces" if name.startswith("carry") else ""
            raise ScanError(
                f"the {what} of {name} must not change between steps, but went from {before} to {after}{advice}"
            )


def _refuse_kinds(nesting: Nesting, leaves: Leaves, expected: list[Kind]) -> None:
    for index, pair in enumerate(zip(expected, kinds_of(leaves), strict=True)):
        check_same_kind(nesting.tensor_name(index), *pair)


def _numbers_in(y: Any) -> dict[int, Any]:
    """Its Python numbers, by their place among the leaves that are not `None`."""
    leaves: list[Any] = []
    outline_of(y, leaves)
    present = [leaf for leaf in leaves if leaf is not None]
    return {place: leaf for place, leaf in enumerate(present) if isinstance(leaf, NUMBERS)}


def _with_tensors_for_numbers(y: Any, shape: tuple[int, ...], device: torch.device | None) -> Any:
    leaves: list[Any] = []
    outline = outline_of(y, leaves)
    tensors = [
        torch.full(shape, leaf, device=device) if isinstance(leaf, NUMBERS) else leaf for leaf in leaves
    ]
    return filled(outline, iter(tensors))


class Step:
    """Calls `function(carry, x, *args)` on leaves. The nesting of `y` is known after the first call."""

    def __init__(
        self, function: Callable[..., Any], carry: Nesting, x: Nesting, args: Nesting | None
    ) -> None:
        self.function, self.carry, self.x, self.args = function, carry, x, args
        self.y: Nesting | None = None
        self._carry_kinds = kinds_of(carry.tensors)
        self._y_kinds: list[Kind] = []
        # The Python numbers in the first `y`, and the shape of the tensor that stands for one.
        self.y_numbers: dict[int, Any] = {}
        self.number_shape: tuple[int, ...] = ()
        # The body of torch's own loop operators must not read the sizes kept here, which may be symbolic.
        self.is_checked = True

    def __call__(self, carry: Leaves, x: Sequence[Tensor], args: Leaves) -> tuple[Leaves, Leaves]:
        carry_tree, y_tree = self.call_on_leaves(carry, x, args)
        new_carry = self.carry.flatten(carry_tree)
        if self.is_checked and kinds_of(new_carry) != self._carry_kinds:
            _refuse_kinds(self.carry, new_carry, self._carry_kinds)
        return new_carry, self.flatten_y(y_tree)

    def repeat(
        self, carry: Leaves, slices: Iterable[Sequence[Tensor]], args: Leaves, ys: list[Leaves]
    ) -> Leaves:
        """Call it for each of `slices`. It adds to `ys`, and gives the last carry."""
        if not (self.carry.is_bare and self.x.is_bare):
            for x in slices:
                carry, y = self(carry, x, args)
                ys.append(y)
            return carry
        # For the commonest steps, the same checks in line: calling for them takes a fifth of a small step's time.
        function, more = self.function, () if self.args is None else self.args.unflatten(args)
        (state,), ((shape, dtype, device),) = carry, self._carry_kinds
        count, was_carry_the_y, is_cpu = version_reader(), False, state.is_cpu
        for (sample,) in slices:
            try:
                before, x_before = count(state), count(sample)
            except RuntimeError:
                count, before, x_before = version, version(state), version(sample)
            result = function(state, sample, *more) if more else function(state, sample)
            if (
                type(result) is not tuple
                or len(result) != 2
                or count(state) != before
                or count(sample) != x_before
            ):
                self._check_call([state], [sample], [before, x_before], result)
            state, output = result
            if (
                type(state) is not Tensor
                or state.shape != shape
                or state.dtype is not dtype
                or not (state.is_cpu if is_cpu else state.device == device)
            ):
                _refuse_kinds(self.carry, self.carry.flatten(state), self._carry_kinds)
            ys.append([output] if was_carry_the_y and output is state else self.flatten_y(output))
            was_carry_the_y = output is state
        return [state]

    def call_on_leaves(self, carry: Leaves, x: Sequence[Tensor], args: Leaves) -> Sequence[Any]:
        """The two trees that the function returns."""
        before = versions((*carry, *x))
        more = () if self.args is None else self.args.unflatten(args)
        result: Sequence[Any] = self.function(self.carry.unflatten(carry), self.x.unflatten(x), *more)
        self._check_call(carry, x, before, result)
        return result

    def _check_call(self, carry: Leaves, x: Sequence[Tensor], before: list[int], result: Any) -> None:
        if (after := versions((*carry, *x))) != before:
            index = next(index for index, count in enumerate(after) if count != before[index])
            nesting, index = (self.carry, index) if index < len(carry) else (self.x, index - len(carry))
            raise ScanError(
                f"the step modified its argument {nesting.tensor_name(index)} in place; write a = a + b for a += b"
            )
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            size = f" of {len(result)} items" if isinstance(result, (tuple, list)) else ""
            raise ScanError(f"the step must return a pair (carry, y), not a {type(result).__name__}{size}")

    def flatten_y(self, tree: Any) -> Leaves:
        if self.y is None and not isinstance(tree, Tensor):
            self.y_numbers = _numbers_in(tree)
        if self.y_numbers:
            device = self._carry_kinds[0][2] if self._carry_kinds else None
            tree = _with_tensors_for_numbers(tree, self.number_shape, device)
        if self.y is None:
            self.y = Nesting("y", tree, (NoneType,))
            y, self.y.tensors = self.y.tensors, []
            self._y_kinds = kinds_of(y)
            return y
        y = self.y.flatten(tree)
        if self.is_checked and kinds_of(y) != self._y_kinds:
            _refuse_kinds(self.y, y, self._y_kinds)
        return y
