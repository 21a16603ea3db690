"""Every state of `h = A @ h + b`, in a number of torch operations that grows with the logarithm of the steps.

A vector is `[steps, K, groups]`, and a matrix is the list of its K columns. With K = 1, a vector may have any shape
behind its steps. Columns with one step hold for all steps.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# What a fold joins into one step. It does as much work as a single round of doubling, in more operations.
_FOLDED_STEPS = 8


def states_before(
    columns: Sequence[Tensor], b: Tensor, start: Tensor, reverse: bool, most_bytes: int
) -> Tensor:
    """The state that each step starts from. Doubling may take `most_bytes`, and longer runs are folded first."""
    if len(columns[0]) == 1 and b.device.type in ("cpu", "cuda"):
        # Squaring doubles the error each time, so the powers of a fixed matrix are made in float64.
        columns = [column.double() for column in columns]
    needed = 3 * b.nbytes * (1 if len(columns[0]) == 1 else len(columns) + 1)
    if needed > most_bytes and len(b) > _FOLDED_STEPS:
        return _by_folding(columns, b, start, reverse, most_bytes)
    return _by_doubling(columns, b, start, reverse)


def _times(
    columns: Sequence[Tensor], x: Tensor, plus: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    first, *others = [x] if len(columns) == 1 else x.split(1, dim=-2)
    out = (
        torch.mul(columns[0], first, out=out)
        if plus is None
        else torch.addcmul(plus, columns[0], first, out=out)
    )
    for column, member in zip(columns[1:], others, strict=True):
        out.addcmul_(column, member)
    return out


def _squared(columns: Sequence[Tensor]) -> list[Tensor]:
    return [_times(columns, column) for column in columns]


def _by_doubling(columns: Sequence[Tensor], b: Tensor, start: Tensor, reverse: bool) -> Tensor:
    """After each round, a step stands for twice as many of those that lead up to it."""
    steps, rounds, is_fixed = len(b), (len(b) - 1).bit_length(), len(columns[0]) == 1
    planes = [b] if is_fixed else [*columns, b]
    # Before the first step lies one that forgets the past and gives `start`, and before that zeros.
    margin = 1 << max(rounds - 1, 0)
    first, back = (0, 1) if reverse else (margin, -1)
    both = b.new_zeros(2, len(planes), steps + margin, *b.shape[1:])

    def window(side: int, distance: int, plane: int = 0) -> Tensor:
        offset = side * both.stride(0) + plane * both.stride(1) + (first + back * distance) * both.stride(2)
        return both.as_strided((len(planes) - plane, *b.shape), both.stride()[1:], offset)

    offset = (len(planes) - 1) * both.stride(1) + (steps if reverse else margin - 1) * both.stride(2)
    both.as_strided((2, *b.shape[1:]), (both.stride(0), *both.stride()[3:]), offset).copy_(start)
    wholes = [torch.stack(planes, out=window(0, 0)), window(1, 0)]
    parts = [whole.unbind() for whole in wholes]
    for done in range(rounds):
        old, new, earlier = done % 2, 1 - done % 2, window(done % 2, 1 << done)
        if is_fixed:
            columns = _squared(columns) if done else columns
            _times([column.to(b.dtype) for column in columns], earlier, wholes[old], wholes[new])
        else:
            _times(parts[old][:-1], earlier, out=wholes[new])
            parts[new][-1].add_(parts[old][-1])
    return window(rounds % 2, 1, len(planes) - 1)[0]


def _by_folding(
    columns: Sequence[Tensor], b: Tensor, start: Tensor, reverse: bool, most_bytes: int
) -> Tensor:
    """Joins neighbouring steps, finds the state before each such run, and then fills in the rest."""
    steps, extra = len(b), -len(b) % _FOLDED_STEPS

    def interleaved(x: Tensor) -> Sequence[Tensor]:
        """The first step of every run, then the second, and so on."""
        if len(x) == 1:
            return [x.to(b.dtype)] * _FOLDED_STEPS
        if len(x) % _FOLDED_STEPS:
            filling = x.new_zeros(extra, *x.shape[1:])
            x = torch.cat([filling, x] if reverse else [x, filling])
        return torch.unbind(x.unflatten(0, (-1, _FOLDED_STEPS)), 1)[:: -1 if reverse else 1]

    matrices, terms = list(zip(*map(interleaved, columns), strict=True)), interleaved(b)
    joined_matrix: Sequence[Tensor] = matrices[0]
    joined_term = terms[0]
    for matrix, term in zip(matrices[1:], terms[1:], strict=True):
        joined_term = _times(matrix, joined_term, term)
        if len(columns[0]) > 1:
            joined_matrix = [_times(matrix, column) for column in joined_matrix]
    if len(columns[0]) == 1:
        joined_matrix = _squared(_squared(_squared(columns)))

    states = b.new_empty(steps + extra, *b.shape[1:])
    slots = interleaved(states)
    slots[0].copy_(states_before(joined_matrix, joined_term, start, reverse, most_bytes))
    for matrix, term, slot, following in zip(matrices, terms, slots, slots[1:], strict=False):
        _times(matrix, slot, term, following)
    return states if not extra else states[extra:] if reverse else states[:steps]
