"""Comparisons, logic and selection."""

import math
import operator
from collections.abc import Callable

import torch

from ..dtypes import common_dtype, convert, narrowed
from ..guards import require, require_fit
from ..table import Context, Group, as_value
from ..value import Value, where

entry = Group("Comparisons and logic", exact=True)


def _comparison(name: str, compare: Callable[[Value, Value], Value]) -> None:
    @entry(name)
    def lower(context: Context, a: Value, b: Value | float) -> Value:
        dtype = common_dtype(a, b)
        return compare(as_value(context.graph, a, dtype), as_value(context.graph, b, dtype))


def _truth(x: Value) -> Value:
    return convert(x, torch.bool)


def _bitwise(name: str, on_booleans: str) -> None:
    @entry(f"bitwise_{name}")
    def bitwise(context: Context, a: Value | int, b: Value | int) -> Value:
        return context.typed(a).map(on_booleans if context.dtype == torch.bool else name, context.typed(b))

    @entry(f"logical_{name}")
    def logical(context: Context, a: Value, b: Value) -> Value:
        return _truth(a).map(on_booleans, _truth(b))


def _shift(direction: str, *names: str) -> None:
    @entry(*names)
    def lower(context: Context, a: Value | int, b: Value | int) -> Value:
        return narrowed(context.typed(a).map(direction, context.typed(b)), context.dtype)


for _name in ("lt", "le", "gt", "ge"):
    _comparison(_name, getattr(operator, _name))
_comparison("eq", Value.eq)
_comparison("ne", Value.ne)
_bitwise("and", "mul")
_bitwise("or", "max")
_bitwise("xor", "ne")
_shift("shl", "bitwise_left_shift", "__lshift__")
_shift("shr", "bitwise_right_shift", "__rshift__")


@entry("bitwise_not")
def bitwise_not(context: Context, x: Value) -> Value:
    return x.eq(0) if context.dtype == torch.bool else narrowed(x.map("xor", -1), context.dtype)


@entry("logical_not")
def logical_not(context: Context, x: Value) -> Value:
    return x.eq(0)


@entry("isnan")
def isnan(context: Context, x: Value) -> Value:
    return x.ne(x)


@entry("isinf")
def isinf(context: Context, x: Value) -> Value:
    return x.ne(x) if x.kind == "i64" else abs(x).eq(math.inf)


@entry("signbit")
def signbit(context: Context, x: Value) -> Value:
    return (x if x.kind == "i64" else x.constant(1).map("copysign", x)) < 0


@entry("_assert_async")
def assert_true(context: Context, x: Value, *_: str) -> None:
    require(x)


@entry("where", may_decline=False)
def select(context: Context, condition: Value, then: Value, otherwise: Value) -> Value:
    return where(_truth(condition), context.typed(then), context.typed(otherwise))


@entry("masked_fill")
def masked_fill(context: Context, x: Value, mask: Value, value: Value | float) -> Value:
    require_fit(value, context.dtype)
    return where(mask, context.typed(value).to(x.kind), x)
