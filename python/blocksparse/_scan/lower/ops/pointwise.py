"""Arithmetic, elementary functions and activations. Each formula follows torch's own, also at NaN and infinity."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...errors import Declined
from ..assemble import concatenate
from ..dtypes import kind_of, narrowed
from ..table import Context, Group
from ..value import Value, where

_GROUP = Group("Elementwise")


def _unrounded(context: Context, operand: Value | float) -> Value:
    if not context.dtype.is_floating_point:
        return context.typed(operand)
    kind = kind_of(context.graph, context.dtype)
    return operand.to(kind) if isinstance(operand, Value) else Value.literal(context.graph, kind, operand)


def pointwise(
    name: str, formula: Callable[..., Value], *, rounds_numbers: bool = False, **options: Any
) -> None:
    """An entry whose tensors and numbers are all first brought to the dtype of its result.

    In 16-bit floats torch keeps a Python number at full precision, unless the operator `rounds_numbers`.
    """

    def lower(context: Context, *args: Any, **kwargs: Any) -> Value:
        def promote(argument: Any) -> Any:
            if isinstance(argument, (bool, str)) or argument is None:
                return argument
            is_number = not isinstance(argument, Value) or argument.dtype is None
            return (
                _unrounded(context, argument) if is_number and not rounds_numbers else context.typed(argument)
            )

        first = context.typed(args[0]) if isinstance(args[0], bool) else promote(args[0])
        return formula(
            first, *map(promote, args[1:]), **{key: promote(value) for key, value in kwargs.items()}
        )

    _GROUP(name, may_decline=False, **options)(lower)


def _same(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.map(name, *others)


def _unless_integer(name: str) -> Callable[[Value], Value]:
    return lambda x: x if x.kind == "i64" else x.map(name)


def exp(x: Value) -> Value:
    return x.map("exp")


def log(x: Value) -> Value:
    return x.map("log")


def sqrt(x: Value) -> Value:
    return x.map("sqrt")


def sign(x: Value) -> Value:
    return (x > 0) - (x < 0)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def clamp(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    x = x if min is None else x.map("max", min)
    return x if max is None else x.map("min", max)


def remainder(a: Value, b: Value) -> Value:
    rest = a.map("fmod", b)
    return where(rest.ne(0) * (rest < 0).ne(b < 0), rest + b, rest)


def _floored_quotient(a: Value, b: Value, held: Callable[[Value], Value]) -> Value:
    rest = a.map("fmod", b)
    quotient = held(held(held(a - rest) / b) - rest.ne(0) * (rest < 0).ne(b < 0))
    if a.kind == "i64":
        return quotient
    below = quotient.map("floor")
    nearest = where(quotient - below > 0.5, below + 1, below)
    return where(b.eq(0), a / b, where(quotient.eq(0), a.constant(0).map("copysign", a / b), nearest))


def _narrowed_like(value: Value, like: Value) -> Value:
    return value if like.dtype is None else narrowed(value, like.dtype)


def _scales(context: Context) -> bool:
    """Whether a second operand is one number for all. In 16 bits, torch then rounds nothing but the result."""
    second = context.operands[1]
    return second is None or second.numel() == 1 or (second.span == 1 and second.dtype == context.dtype)


def _second(context: Context, operand: Value | float) -> Value:
    return _unrounded(context, operand) if _scales(context) else context.typed(operand)


@_GROUP("mul", may_decline=False)
def multiply(context: Context, a: Value | float, b: Value | float) -> Value:
    return context.typed(a) * _second(context, b)


@_GROUP("div", may_decline=False)
def divide(context: Context, a: Value | float, b: Value | float, rounding_mode: str | None = None) -> Value:
    def held(value: Value) -> Value:
        return value if value.kind == "i64" or _scales(context) else narrowed(value, context.dtype)

    a, b = context.typed(a), _second(context, b)
    if rounding_mode == "floor":
        return _floored_quotient(a, b, held)
    return a / b if rounding_mode is None or a.kind == "i64" else held(a / b).map("trunc")


@_GROUP("floor_divide", may_decline=False)
def floor_divide(context: Context, a: Value | float, b: Value | float) -> Value:
    return divide(context, a, b, "floor")


def power(x: Value, exponent: Value | float) -> Value:
    number = exponent.number if isinstance(exponent, Value) else exponent
    if (
        number is None
        or not abs(number) <= 8
        or number * 2 != round(number * 2)
        or (x.kind == "i64" and number < 0)
    ):
        return x.map("pow", exponent)
    if number < 0:
        return 1 / power(x, -number)
    if number in (0, 1):
        return x if number else x.constant(1, x.shape)
    if number == 0.5:
        return sqrt(x)
    if number != round(number):
        # Only the square root itself gives NaN for minus infinity.
        return where(x.eq(-math.inf), math.inf, power(x, number - 0.5) * sqrt(x))
    half = power(x, number // 2)
    return half * half * power(x, number % 2)


def lerp(start: Value, end: Value, weight: Value) -> Value:
    is_near_start = abs(weight) < 0.5
    return where(is_near_start, start, end) + where(is_near_start, weight, weight - 1) * (end - start)


def logaddexp(a: Value, b: Value) -> Value:
    return where(abs(a).eq(math.inf) * a.eq(b), a, a.map("max", b) + exp(-abs(a - b)).map("log1p"))


def hypot(a: Value, b: Value) -> Value:
    large, small = abs(a).map("max", abs(b)), abs(a).map("min", abs(b))
    ratio = where(large.eq(0), 0, small / large)
    return where(abs(a).eq(math.inf) + abs(b).eq(math.inf), math.inf, large * sqrt(1 + ratio * ratio))


def rounded(x: Value, decimals: Value | None = None) -> Value:
    digits = 0 if decimals is None else decimals.number
    if digits is None or abs(digits) > 300:
        raise Declined("only up to 300 decimals are rounded to")
    if x.kind == "i64":
        return x
    return (
        (x * 10**digits).map("round") / 10**digits
        if digits >= 0
        else (x / 10**-digits).map("round") * 10**-digits
    )


def nan_to_num(
    x: Value, nan: Value | None = None, posinf: Value | None = None, neginf: Value | None = None
) -> Value:
    if x.dtype is None or x.kind == "i64" or x.dtype == torch.bool:
        return x
    largest = torch.finfo(x.dtype).max
    finite = where(
        x.eq(math.inf),
        largest if posinf is None else posinf,
        where(x.eq(-math.inf), -largest if neginf is None else neginf, x),
    )
    return where(x.ne(x), 0 if nan is None else nan, finite)


def logit(x: Value, eps: Value | None = None) -> Value:
    held = x if eps is None else where(x < eps, eps, x.map("min", _narrowed_like(1 - eps, x)))
    return log(_narrowed_like(held / _narrowed_like(1 - held, x), x))


def logit_backward(grad: Value, x: Value, eps: Value | None = None) -> Value:
    slope = grad / (x * (1 - x))
    unclamped = where((x < 0) + (x > 1), math.nan, slope)
    if eps is None:
        return unclamped
    return where(eps < 0, unclamped, where((x < eps) + (x > _narrowed_like(1 - eps, x)), 0, slope))


def softplus(x: Value, beta: Value | float = 1, threshold: Value | float = 20) -> Value:
    return where(x * beta > threshold, x, exp(x * beta).map("log1p") / beta)


def softplus_backward(grad: Value, x: Value, beta: Value, threshold: Value) -> Value:
    return where(x * beta > threshold, grad, grad * exp(x * beta) / (exp(x * beta) + 1))


def _gelu_gate(x: Value) -> Value:
    return (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).map("tanh")


def gelu(x: Value, approximate: str = "none") -> Value:
    return 0.5 * x * (1 + (_gelu_gate(x) if approximate == "tanh" else (x * math.sqrt(0.5)).map("erf")))


def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        gate, slope = _gelu_gate(x), math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * (x * x))
        return grad * (0.5 * (1 + gate) + 0.5 * x * (1 - gate * gate) * slope)
    return grad * (
        0.5 * (1 + (x * math.sqrt(0.5)).map("erf")) + x * (exp(x * x * -0.5) / math.sqrt(2 * math.pi))
    )


def elu(
    x: Value, alpha: Value | float = 1, scale: Value | float = 1, input_scale: Value | float = 1
) -> Value:
    return where(x <= 0, (x * input_scale).map("expm1") * (alpha * scale), x * scale)


def elu_backward(
    grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: bool, x: Value
) -> Value:
    slope = x + alpha * scale if is_result else alpha * scale * exp(x * input_scale)
    return where(x > 0, grad * scale, grad * input_scale * slope)


def mish_backward(grad: Value, x: Value) -> Value:
    gate = exp(x).map("log1p").map("tanh")
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


# The engine has these under the same names.
_BUILT_IN = (
    "neg abs sqrt copysign exp expm1 log log1p tanh sin cos atan erf erfc asin acos atan2 sinh cosh asinh "
    "acosh lgamma digamma"
)
for _name in _BUILT_IN.split():
    pointwise(_name, _same(_name))
for _name in ("floor", "ceil", "trunc"):
    pointwise(_name, _unless_integer(_name))

pointwise("add", lambda a, b, alpha=1: a + b * alpha, rounds_numbers=True)
pointwise("sub", lambda a, b, alpha=1: a - b * alpha, rounds_numbers=True)
pointwise("rsub", lambda a, b, alpha=1: b - a * alpha, rounds_numbers=True)
pointwise("fmod", _same("fmod"), rounds_numbers=True)
pointwise("remainder", remainder, rounds_numbers=True)
pointwise("pow", power, rounds_numbers=True, literal_floats=True)
pointwise("reciprocal", lambda x: 1 / x)
pointwise("rsqrt", lambda x: 1 / sqrt(x))
pointwise("addcmul", lambda x, a, b, value=1: x + a * value * b)
pointwise("addcdiv", lambda x, a, b, value=1: x + a * value / b)
pointwise("lerp", lerp)
pointwise("maximum", _same("max"))
pointwise("minimum", _same("min"))
pointwise("fmax", lambda a, b: where(a.ne(a) + (b > a), b, a))
pointwise("fmin", lambda a, b: where(a.ne(a) + (b < a), b, a))
pointwise("clamp", clamp)
pointwise("clamp_min", _same("max"))
pointwise("clamp_max", _same("min"))
pointwise("sign", sign)
pointwise("sgn", sign)
pointwise("round", rounded)
pointwise("frac", lambda x: x - x.map("trunc"))
pointwise("heaviside", lambda x, at_zero: where(x.eq(0), at_zero, x > 0))
pointwise("nan_to_num", nan_to_num)
pointwise("exp2", lambda x: x.constant(2).map("pow", x))
pointwise("log2", lambda x: log(x.to("f64")) / math.log(2))
pointwise("log10", lambda x: log(x.to("f64")) / math.log(10))
pointwise("tan", lambda x: x.map("sin") / x.map("cos"))
pointwise("atanh", lambda x: (0.5 * (2 * abs(x) / (1 - abs(x))).map("log1p")).map("copysign", x))
pointwise("hypot", hypot)
pointwise("logaddexp", logaddexp)
pointwise("xlogy", lambda x, y: where(x.eq(0) * y.eq(y), 0, x * log(y)), rounds_numbers=True)
pointwise("logit", logit, rounds_numbers=True)
pointwise("logit_backward", logit_backward, rounds_numbers=True)

pointwise("relu", lambda x: x.map("max", 0))
pointwise("threshold", lambda x, threshold, value: where(x <= threshold, value, x))
pointwise("threshold_backward", lambda grad, x, threshold: where(x <= threshold, 0, grad))
pointwise("sigmoid", sigmoid)
pointwise("sigmoid_backward", lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward", lambda grad, y: grad * (1 - y * y))
pointwise("hardtanh", lambda x, low=-1, high=1: clamp(x, low, high))
pointwise("hardtanh_backward", lambda grad, x, low, high: where((x > low) * (x < high), grad, 0))
pointwise("hardsigmoid", lambda x: clamp(x + 3, 0, 6) / 6)
pointwise("hardswish", lambda x: x * clamp(x + 3, 0, 6) / 6)
pointwise("hardswish_backward", lambda grad, x: where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5))))
# torch uses a sixth in single precision, whatever the dtype.
pointwise("hardsigmoid_backward", lambda grad, x: where(abs(x) < 3, grad * 0.1666666716337204, 0))
for _name in ("softshrink_backward", "hardshrink_backward"):
    pointwise(_name, lambda grad, x, width: where(abs(x) <= width, 0, grad), rounds_numbers=True)
pointwise("leaky_relu", lambda x, slope=0.01: where(x > 0, x, x * slope))
pointwise("leaky_relu_backward", lambda grad, x, slope, _: where(x > 0, grad, grad * slope))
pointwise("elu", elu)
pointwise("elu_backward", elu_backward)
pointwise("softplus", softplus)
pointwise("softplus_backward", softplus_backward)
pointwise("silu", lambda x: x / (1 + exp(-x)))
pointwise("silu_backward", lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))))
pointwise("gelu", gelu)
pointwise("gelu_backward", gelu_backward)
pointwise("mish", lambda x: x * exp(x).map("log1p").map("tanh"))
pointwise("mish_backward", mish_backward)


@_GROUP("glu_backward")
def glu_backward(context: Context, grad: Value, x: Value, dim: int) -> Value:
    """Unlike torch's definition, its kernel rounds the gate, so a saturated one passes nothing back."""
    half = grad.shape[dim]
    gate = narrowed(sigmoid(x.narrow(dim, half, half)), context.dtype)
    return concatenate([gate * grad, (1 - gate) * gate * x.narrow(dim, 0, half) * grad], dim)


@_GROUP("log_sigmoid_forward")
def log_sigmoid(context: Context, x: Value) -> tuple[Value, Value]:
    return x.map("min", 0) - exp(-abs(x)).map("log1p"), exp(-abs(x))


@_GROUP("log_sigmoid_backward")
def log_sigmoid_backward(context: Context, grad: Value, x: Value, small: Value) -> Value:
    return where(x < 0, 1 - small / (1 + small), small / (1 + small)) * grad
