"""Quicker ways to the very numbers of torch's generator on the CPU, which makes them one at a time on one thread.

Each works on a copy of the state, and returns whether it has done the job. If not, the generator is as it was.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Generator, Tensor

from ..._native import runtime
from ..._native.scan import fill_with_noise, skip_words, words_between
from ..._runtime import as_array

# The name of a fill and its arguments.
Fill = tuple[str, tuple[Any, ...]]
# Has torch make the draws of some steps, from this generator if one is given.
Filler = Callable[[slice, Generator | None], None]

# The fills that Rust has, each with the default of its first argument.
_DEFAULTS = {"uniform_": 0, "bernoulli_": 0.5, "exponential_": 1}
_TRIED_ARGUMENTS = {"uniform_": (), "bernoulli_": (0.3,), "exponential_": (1.7,)}
# Enough to show a logarithm that rounds in another way.
_TRIED_NUMBERS = 1000
_MOST_WORDS_FOR_A_NUMBER = 8


def _move(generator: Generator, start: Tensor, end: Tensor) -> bool:
    """Another thread may have drawn meanwhile, and its numbers must not come again."""
    if is_unmoved := torch.equal(generator.get_state(), start):
        generator.set_state(end)
    return is_unmoved


def fill_natively(generator: Generator, fills: Sequence[Fill], rows: Sequence[Tensor]) -> bool:
    """Each of `rows` has one for each step. Every fill must be one that `is_native` accepts."""
    start = generator.get_state()
    end = start.clone()
    draws = [
        (name, (*args, _DEFAULTS[name])[0], as_array(each))
        for (name, args), each in zip(fills, rows, strict=True)
    ]
    try:
        fill_with_noise(as_array(end), draws, len(rows[0]))
    except ValueError:
        return False
    return _move(generator, start, end)


@cache
def _equals_torchs(name: str, dtype: torch.dtype) -> bool:
    """Some builds of torch hand a distribution to another library."""
    ours, theirs = torch.empty(2, 1, _TRIED_NUMBERS, dtype=dtype, device="cpu")
    args, generators = _TRIED_ARGUMENTS[name], (Generator("cpu"), Generator("cpu"))
    getattr(theirs, name)(*args, generator=generators[1])
    return (
        fill_natively(generators[0], [(name, args)], [ours])
        and torch.equal(ours, theirs)
        and torch.equal(*map(Generator.get_state, generators))
    )


def is_native(fill: Fill, dtype: torch.dtype) -> bool:
    name, args = fill
    if name == "uniform_" and args != (0, 1)[: len(args)]:
        return False
    return name in _DEFAULTS and dtype in (torch.float32, torch.float64) and _equals_torchs(name, dtype)


def fill_on_threads(generator: Generator, fill: Filler, steps: int, numbers: int, threads: int) -> bool:
    """For steps that draw so many `numbers` each.

    The first step shows how far each moves the generator, and every thread starts that far ahead. That holds if each
    thread ends where the next began.
    """
    start, first = generator.get_state(), Generator("cpu")
    fill(slice(0, 1), first.set_state(start))
    bounds = [1 + (steps - 1) * at // threads for at in range(threads + 1)]
    shares, states, words = [slice(*pair) for pair in pairwise(bounds)], [first.get_state()], None
    with suppress(ValueError):
        words = words_between(as_array(start), as_array(states[0]), _MOST_WORDS_FOR_A_NUMBER * numbers)
    if words is None:
        return False
    for share in shares[:-1]:
        states.append(states[-1].clone())
        skip_words(as_array(states[-1]), words * (share.stop - share.start))
    own = [Generator("cpu").set_state(state) for state in states]
    # Inference mode belongs to a thread, and only in it can its tensors be written.
    mode = torch.is_inference_mode_enabled()
    runtime.on_threads(threads, lambda at: torch.inference_mode(mode)(fill)(shares[at], own[at]))
    ends = list(map(Generator.get_state, own))
    return all(map(torch.equal, ends, states[1:])) and _move(generator, start, ends[-1])
