"""Checks what users pass for sizes and indices, and converts it for Rust."""

import contextlib
import itertools
import math
import numbers
import operator
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray

from .._native.patterns import MAX_ENTRIES
from .errors import PatternError


def whole(name: str, value: SupportsIndex, bits: int = 64) -> int:
    """A Python, NumPy or torch integer from 0 to `2**bits - 1`, as an int."""
    number = value if type(value) is int else _integer(name, value)
    if number < 0:
        raise ValueError(f"{name}={_brief(number)} is negative; use 0 or more")
    if number >> bits:
        raise ValueError(f"{name}={_brief(number)} is too large; use less than 2**{bits}")
    return number


def length(name: str, value: SupportsIndex) -> int:
    """The size of a tensor's axis, which torch holds in an int64."""
    return whole(name, value, bits=63)


def index_list(name: str, values: Iterable[SupportsIndex]) -> NDArray[np.uint64]:
    array = _integer_array(name, values, ())
    if array is None:
        items = items_of(name, values)
        array = _plain_ints(items)
    if array is None:
        array = np.array([whole(f"{name}[{at}]", item) for at, item in enumerate(items)], np.uint64)
    return array


def pair_list(name: str, values: Iterable[Iterable[SupportsIndex]]) -> NDArray[np.uint64]:
    """Row, column, row, column, and so on."""
    array = _integer_array(name, values, (2,))
    if array is None:
        pairs = items_of(name, values)
        if set(map(type, pairs)) <= {tuple, list} and set(map(len, pairs)) <= {2}:
            array = _plain_ints(list(itertools.chain.from_iterable(pairs)))
    if array is None:
        array = np.array([_pair(f"{name}[{at}]", pair) for at, pair in enumerate(pairs)], np.uint64)
    return array.reshape(-1)


def to_numpy(values: Any) -> NDArray[Any]:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    values = values.detach().cpu().to_dense()
    # NumPy has no bfloat16, and `Tensor.numpy()` would leave the caller's storage unresizable.
    return np.from_dlpack((values.double() if values.is_floating_point() else values).resolve_neg())


def share_of(total: int, density: float) -> int:
    """`density` of `total`, rounded up, but not by the error of a float: 0.07 of 100 is 7."""
    number = density.detach().cpu().numpy()[()] if isinstance(density, torch.Tensor) else density
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"density={_brief(density)} must be a number from 0 to 1")
    if not 0 <= float(number) <= 1:
        raise ValueError(f"density={density} must be from 0 to 1")
    # The shortest digits of a float32 are the ones that were typed.
    typed = float(str(number) if isinstance(number, np.floating) else number)
    return math.ceil(typed * total * (1 - 2**-48))


def items_of(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | bytearray) or not _is_iterable(values):
        raise TypeError(f"{name}={_brief(values)} must be a list or another iterable of integers")
    try:
        check_count(name, operator.length_hint(values))
    except OverflowError:
        check_count(name, MAX_ENTRIES + 1)
    items = list(itertools.islice(values, MAX_ENTRIES + 1))
    check_count(name, len(items))
    return items


def check_count(name: str, count: int) -> None:
    if count > MAX_ENTRIES:
        raise PatternError(f"{name} lists more than the limit of {MAX_ENTRIES} blocks; use larger blocks")


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or getattr(value, "dtype", None) in (torch.bool, np.bool):
        raise TypeError(
            f"{name}={_brief(value)} is a boolean, not an integer; for a mask, pass the positions of its "
            "true entries"
        )
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}={_brief(value)} must be an integer, not {type(value).__name__}") from None


def _pair(name: str, pair: Any) -> list[int]:
    if isinstance(pair, str | bytes | Set | Mapping) or not _is_iterable(pair):
        raise TypeError(f"{name}={_brief(pair)} must be a pair (row, col)")
    items = list(itertools.islice(pair, 3))
    if len(items) != 2:
        raise ValueError(f"{name}={_brief(pair)} must have two items, (row, col)")
    return [whole(f"{name}[{at}]", item) for at, item in enumerate(items)]


def _is_iterable(values: Any) -> bool:
    sequence = isinstance(values, Iterable) or hasattr(values, "__getitem__")
    return sequence and getattr(values, "ndim", 1) > 0


# The two fast paths give None for anything amiss, and leave it to the slow path to name the item.


def _integer_array(name: str, values: Any, item_shape: tuple[int, ...]) -> NDArray[np.uint64] | None:
    if not isinstance(values, np.ndarray | torch.Tensor) or values.ndim == 0:
        return None
    check_count(name, len(values))
    array = to_numpy(values)
    if array.shape[1:] != item_shape or array.dtype.kind not in "iu" or (array < 0).any():
        return None
    return array.astype(np.uint64, order="C")


def _plain_ints(items: list[Any]) -> NDArray[np.uint64] | None:
    if set(map(type, items)) <= {int}:
        with contextlib.suppress(OverflowError):
            return np.array(items, np.uint64)
    return None


def _brief(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:
        return f"<an integer of {value.bit_length()} bits>"
    return reprlib.repr(value)
