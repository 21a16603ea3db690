"""Operators on complex tensors, as arithmetic on their two planes. The context has the real dtype."""

from collections.abc import Callable
from typing import Any

from ...errors import Declined
from ..assemble import concatenate
from ..contents import Complex
from ..table import COMPLEX_TABLE, TABLE, Context, Lower
from ..value import Value, where
from .pointwise import exp, hypot, log

# An imaginary part of `None` is zero, and costs no arithmetic.
Pair = tuple[Value, Value | None]


def entry(*names: str) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        COMPLEX_TABLE.update(dict.fromkeys(names, lower))
        return lower

    return register


def _pair(context: Context, operand: Any) -> Pair:
    if isinstance(operand, (Complex, complex)):
        return context.typed(operand.real), context.typed(operand.imag)
    return context.typed(operand), None


def _whole(pair: Pair) -> Complex:
    real, imag = pair
    return Complex(real, real.constant(0, real.shape) if imag is None else imag)


def _sum(a: Pair, b: Pair) -> Pair:
    return a[0] + b[0], b[1] if a[1] is None else a[1] if b[1] is None else a[1] + b[1]


def _product(a: Pair, b: Pair, times: Callable[[Value, Value], Value] = Value.__mul__) -> Pair:
    if a[1] is None or b[1] is None:
        imag = times(a[1], b[0]) if a[1] is not None else None if b[1] is None else times(a[0], b[1])
        return times(a[0], b[0]), imag
    return times(a[0], b[0]) - times(a[1], b[1]), times(a[0], b[1]) + times(a[1], b[0])


def _quotient(a: Pair, b: Pair) -> Complex:
    """Smith's method, which does not overflow in the squares."""
    (p, q), (c, d) = _whole(a), b
    if d is None:
        return Complex(p / c, q / c)
    is_wide = abs(c) >= abs(d)
    large, small = where(is_wide, c, d), where(is_wide, d, c)
    ratio = where(large.eq(0), 0, small / large)
    scale = 1 / (large + small * ratio)
    return Complex(
        where(is_wide, p + q * ratio, p * ratio + q) * scale,
        where(is_wide, q - p * ratio, q * ratio - p) * scale,
    )


@entry("add")
def add(context: Context, a: Any, b: Any, alpha: Any = 1) -> Complex:
    return _whole(_sum(_pair(context, a), _product(_pair(context, b), _pair(context, alpha))))


@entry("sub")
def sub(context: Context, a: Any, b: Any, alpha: Any = 1) -> Complex:
    real, imag = _product(_pair(context, b), _pair(context, alpha))
    return _whole(_sum(_pair(context, a), (-real, None if imag is None else -imag)))


@entry("rsub")
def rsub(context: Context, a: Any, b: Any, alpha: Any = 1) -> Complex:
    return sub(context, b, a, alpha)


@entry("mul")
def mul(context: Context, a: Any, b: Any) -> Complex:
    return _whole(_product(_pair(context, a), _pair(context, b)))


@entry("div")
def div(context: Context, a: Any, b: Any, rounding_mode: None = None) -> Complex:
    return _quotient(_pair(context, a), _pair(context, b))


@entry("reciprocal")
def reciprocal(context: Context, x: Complex) -> Complex:
    return _quotient(_pair(context, 1), x)


@entry("pow")
def power(context: Context, x: Any, exponent: Any) -> Complex:
    if isinstance(exponent, (Value, Complex)) or exponent not in (1, 2, 3):
        raise Declined("only small whole powers of complex numbers are compiled")
    result = base = _pair(context, x)
    for _ in range(int(exponent.real) - 1):
        result = _product(result, base)
    return _whole(result)


@entry("mm", "bmm")
def mm(context: Context, a: Complex, b: Complex) -> Complex:
    return _whole(_product(a, b, Value.__matmul__))


@entry("mv", "dot")
def mv(context: Context, a: Complex, b: Complex) -> Complex:
    return _whole(_product(a, b, lambda x, y: TABLE["mv"].lower(context, x, y)))


@entry("addmm", "baddbmm")
def addmm(context: Context, x: Complex, a: Complex, b: Complex, beta: Any = 1, alpha: Any = 1) -> Complex:
    product = _product(_product(a, b, Value.__matmul__), _pair(context, alpha))
    return _whole(_sum(product, _product(x, _pair(context, beta))) if beta else product)


@entry("linalg_matrix_exp")
def matrix_exp(context: Context, a: Complex) -> Complex:
    """Real matrices of the form `[[real, -imag], [imag, real]]` multiply as the complex ones do."""
    rows = a.real.shape[-1]
    if rows == 1:
        return exponential(context, a)
    blocks = concatenate([concatenate([a.real, -a.imag], -1), concatenate([a.imag, a.real], -1)], -2)
    left = TABLE["linalg_matrix_exp"].lower(context, blocks).narrow(-1, 0, rows)
    return Complex(left.narrow(-2, 0, rows), left.narrow(-2, rows, rows))


@entry("complex")
def from_parts(context: Context, real: Value, imag: Value) -> Complex:
    return Complex(real, imag)


@entry("polar")
def polar(context: Context, size: Value, angle: Value) -> Complex:
    return Complex(size * angle.map("cos"), size * angle.map("sin"))


@entry("exp")
def exponential(context: Context, x: Complex) -> Complex:
    real, imag = polar(context, exp(x.real), x.imag)
    # An overflow times a sine of zero would be NaN.
    return Complex(real, where(x.imag.eq(0), x.imag, imag))


@entry("sigmoid")
def sigmoid(context: Context, x: Complex) -> Complex:
    """The exponential is taken on the side where it cannot overflow."""
    is_low = x.real < 0
    small = exponential(context, Complex(*(where(is_low, plane, -plane) for plane in x)))
    return _quotient(
        (where(is_low, small.real, 1), where(is_low, small.imag, 0)), (1 + small.real, small.imag)
    )


@entry("abs")
def modulus(context: Context, x: Complex) -> Value:
    return hypot(*x)


@entry("angle")
def angle(context: Context, x: Complex) -> Value:
    return x.imag.map("atan2", x.real)


@entry("log")
def logarithm(context: Context, x: Complex) -> Complex:
    return Complex(log(hypot(*x)), x.imag.map("atan2", x.real))


@entry("sgn")
def sign(context: Context, x: Complex) -> Complex:
    return Complex(*(where(hypot(*x).eq(0), 0, plane / hypot(*x)) for plane in x))


# Of a tensor, `_conj` is a view. Only that of a Python number comes here.
@entry("_conj", "_conj_physical", "conj_physical")
def conjugate(context: Context, x: Complex | complex) -> Complex:
    real, imag = _whole(_pair(context, x))
    return Complex(real, -imag)


@entry("eq")
def equal(context: Context, a: Any, b: Any) -> Value:
    if (
        not isinstance(a, Complex)
        or isinstance(b, Value)
        or (isinstance(b, Complex) and a[0].dtype != b[0].dtype)
    ):
        raise Declined("complex numbers are only compared within one dtype")
    return a.real.eq(b.real) * a.imag.eq(b.imag)


@entry("where")
def select(context: Context, condition: Value, then: Any, otherwise: Any) -> Complex:
    pairs = zip(_whole(_pair(context, then)), _whole(_pair(context, otherwise)), strict=True)
    return Complex(*(where(condition, *pair) for pair in pairs))


@entry("masked_fill")
def masked_fill(context: Context, x: Complex, mask: Value, value: Any) -> Complex:
    return select(context, mask, value, x)


@entry("scalar_tensor", "full", "full_like", "new_full", "fill")
def full(context: Context, *args: Any, **options: Any) -> Complex:
    return _whole(_pair(context, args[-1]))


@entry("ones", "ones_like", "new_ones")
def ones(context: Context, *args: Any, **options: Any) -> Complex:
    return _whole(_pair(context, 1))


@entry("copy")
def copy_into(context: Context, _: Any, source: Any, non_blocking: bool = False) -> Complex:
    return copy_of(context, source)


@entry("clone", "_to_copy")
def copy_of(context: Context, x: Any, **options: Any) -> Complex:
    if not context.dtype.is_floating_point:
        raise Declined("complex numbers are only converted to floats")
    return _whole(_pair(context, x))


def _plane_by_plane(name: str, takes_indices: bool) -> None:
    def plane(argument: Any, at: int) -> Any:
        if isinstance(argument, Complex):
            return argument[at]
        if isinstance(argument, list):
            return [plane(item, at) for item in argument]
        is_real_operand = isinstance(argument, Value) and not takes_indices
        return argument.constant(0, argument.shape) if is_real_operand and at else argument

    @entry(name)
    def lower(context: Context, *args: Any, **kwargs: Any) -> Complex:
        return Complex(*(TABLE[name].lower(context, *plane(list(args), at), **kwargs) for at in (0, 1)))


_LINEAR = (
    "neg sum mean cumsum trace cat stack flip roll repeat tril triu diag_embed diagonal_backward slice_scatter "
    "zero zeros zeros_like new_zeros _efficientzerotensor empty empty_like new_empty empty_strided "
    "new_empty_strided"
)
_INDEXING = (
    "gather scatter_add index index_select index_put _index_put_impl "
    "select_backward select_scatter slice_backward"
)
for _name in _LINEAR.split():
    _plane_by_plane(_name, takes_indices=False)
for _name in _INDEXING.split():
    _plane_by_plane(_name, takes_indices=True)
