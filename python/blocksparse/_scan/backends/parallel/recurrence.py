"""Takes linear carries through many steps at once, and holds the result to the step itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .evaluate import Evaluator, Held, Linear, Values
from .nodes import Node
from .prefix import states_before

MOST_COUPLED = 32
"""The side of the largest matrix."""

# How far a state may lie from what the step makes of the one before it, in roundings of its largest value so far.
_TOLERATED_ROUNDINGS = 256
# In units of the least normal number.
_NEARLY_UNDERFLOWED = 1024


class Recurrence:
    """The carries of one direction of a program. The elements that depend on one another make a group."""

    def __init__(
        self, nodes: list[Node], carries: list[list[int]], linear: list[Any] | None, groups: list[int]
    ) -> None:
        self.nodes, self.carries, self.nexts = (
            nodes,
            [each[0] for each in carries],
            [each[1] for each in carries],
        )
        self.operands: dict[int, list[list[int]]] = dict(linear or ())
        self.sizes = [nodes[index].size for index in self.carries]
        self.is_linear = linear is not None
        self.coupled = int(np.bincount(groups).max()) if groups else 1
        reads = {each for index in self.operands for each in nodes[index].operands()} | set(self.nexts)
        self.coefficients = sorted(reads - self.operands.keys()) if self.is_linear else []
        if self.coupled > 1:
            group = np.array(groups)
            order = np.argsort(group, kind="stable")
            # Each element's place in its group, and the elements at each place. A missing one is the extra zero.
            self.places = np.empty_like(group)
            self.places[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
            self.members = np.full((self.coupled, group.max() + 1), len(group))
            self.members[self.places, group] = np.arange(len(group))
            self.packed_at = self.places * self.members.shape[1] + group

    @property
    def is_parallel(self) -> bool:
        return self.is_linear and self.coupled <= MOST_COUPLED

    @property
    def state_bytes(self) -> int:
        itemsize = max((self.nodes[index].dtype.itemsize for index in self.carries), default=0)
        return itemsize * (self.members.size if self.coupled > 1 else sum(self.sizes))


class Follower:
    """One recurrence in one run."""

    def __init__(self, recurrence: Recurrence, evaluator: Evaluator, reverse: bool, most_bytes: int) -> None:
        self.recurrence, self.evaluator, self.reverse, self.most_bytes = (
            recurrence,
            evaluator,
            reverse,
            most_bytes,
        )
        self.dtypes = [recurrence.nodes[index].dtype for index in recurrence.carries]
        self.units: list[Sequence[Held]] = [[1] * len(self.dtypes)]
        if recurrence.is_parallel and recurrence.coupled > 1:
            tables = recurrence.members, recurrence.packed_at, recurrence.places
            self.members, self.packed_at, places = (
                torch.from_numpy(each).to(evaluator.device) for each in tables
            )
            self.units = [self._split((places == place)[None]) for place in range(recurrence.coupled)]

    def follow(self, values: Values, start: Sequence[Tensor], steps: int) -> list[Tensor]:
        """Adds the carries at each of the steps to `values`. The carries that it takes and returns have one step."""
        recurrence, evaluate = self.recurrence, self.evaluator.evaluate
        if not recurrence.carries:
            return []
        values |= evaluate(values, recurrence.coefficients, steps)
        parts, done, count = [], 0, steps
        while done < steps:
            count = min(count, steps - done) if recurrence.is_parallel and recurrence.state_bytes else 1
            given = {index: self._steps_of(value, done, count) for index, value in values.items()}
            packed = self._solve(given, start, count) if count > 1 else None
            states = dict(
                zip(recurrence.carries, start if packed is None else self._unpack(packed), strict=True)
            )
            nexts = evaluate(given | states, recurrence.nexts, count)
            after = [self.evaluator.tensor(index, nexts[index], count) for index in recurrence.nexts]
            right = 1 if packed is None else self._steps_that_hold(packed, self._pack(after))
            parts.append([self._steps_of(state, 0, right) for state in states.values()])
            start = [self._steps_of(each, right - 1, 1) for each in after]
            done, count = done + right, 2 * right
        if len(parts) == 1:
            values |= states | nexts
        else:
            pieces = zip(*(parts[::-1] if self.reverse else parts), strict=True)
            values |= {index: torch.cat(each) for index, each in zip(recurrence.carries, pieces, strict=True)}
        return list(start)

    def _steps_of(self, value: Any, done: int, count: int) -> Any:
        if not isinstance(value, Tensor) or len(value) in (1, count):
            return value
        first = len(value) - done - count if self.reverse else done
        return value[first : first + count]

    def _solve(self, given: Values, start: Sequence[Tensor], steps: int) -> Tensor:
        recurrence = self.recurrence

        def stepped(carries: Sequence[Held], is_homogeneous: bool) -> list[Held]:
            known = given | dict(zip(recurrence.carries, carries, strict=True))
            linear = Linear(recurrence.operands, is_homogeneous)
            found = self.evaluator.evaluate(known, recurrence.nexts, steps, linear)
            return [
                0 if is_homogeneous and index not in recurrence.operands else found[index]
                for index in recurrence.nexts
            ]

        columns = [self._pack(stepped(unit, True)) for unit in self.units]
        b = self._pack(stepped([0] * len(start), False))
        if len(b) != steps:
            b = b.expand(steps, *b.shape[1:])
        if len(set(map(len, columns))) > 1:
            columns = [column.expand_as(b) for column in columns]
        return states_before(columns, b, self._pack(start), self.reverse, self.most_bytes)

    def _pack(self, carries: Sequence[Held]) -> Tensor:
        recurrence = self.recurrence
        steps = max(len(each) if isinstance(each, Tensor) else 1 for each in carries)
        parts = [
            self.evaluator.tensor(*pair, steps) for pair in zip(recurrence.carries, carries, strict=True)
        ]
        if recurrence.coupled == 1 and len(parts) == 1:
            return parts[0]
        parts = [part.reshape(steps, size) for part, size in zip(parts, recurrence.sizes, strict=True)]
        if recurrence.coupled == 1:
            return torch.cat(parts, dim=1)
        return torch.cat([*parts, parts[0].new_zeros(steps, 1)], dim=1)[:, self.members]

    def _unpack(self, packed: Tensor) -> Sequence[Tensor]:
        if self.recurrence.coupled > 1:
            return self._split(packed.flatten(1)[:, self.packed_at])
        return [packed] if len(self.dtypes) == 1 else self._split(packed)

    def _split(self, flat: Tensor) -> list[Tensor]:
        parts = zip(
            self.recurrence.carries, flat.split(self.recurrence.sizes, dim=1), self.dtypes, strict=True
        )
        return [self.evaluator.tensor(index, part.to(dtype)) for index, part, dtype in parts]

    def _steps_that_hold(self, states: Tensor, nexts: Tensor) -> int:
        """How many of the first steps start from what the step before them gave.

        All do, unless a product of many steps' coefficients has overflowed or underflowed, or has magnified rounding
        errors, or has carried a NaN past a step that forgets it.
        """
        steps = len(states)
        if self.reverse:
            states, nexts = states.flip(0), nexts.flip(0)
        made, taken = nexts[:-1], states[1:]
        tolerance = _TOLERATED_ROUNDINGS * max(torch.finfo(dtype).eps for dtype in self.dtypes)
        least = _NEARLY_UNDERFLOWED * max(torch.finfo(dtype).tiny for dtype in self.dtypes)

        def excess(sizes: Tensor) -> Tensor:
            # Rounding follows the values so far. Later ones could be the very errors that are sought, magnified.
            sizes = sizes.amax(1, keepdim=True) if self.recurrence.coupled > 1 else sizes
            largest, errors = sizes.cummax(0).values[1:], (made - taken).abs_()
            # An error that small beside them is no rounding, but a coefficient that has underflowed.
            return errors.sub_(torch.where(errors > least * largest, largest, sizes[1:]), alpha=tolerance)

        if float(excess(states.abs()).max()) <= least:
            return steps
        holds = excess(states.abs().nan_to_num_(0, 0)) <= least
        holds |= (made == taken) | (made.isnan() & taken.isnan())
        return 1 + [*holds.reshape(steps - 1, -1).all(1).tolist(), False].index(False)
