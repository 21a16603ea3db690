//! The exponential, the logarithm, and the functions that are made from them.

use std::f64::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::{
    Elementwise, Lane, P, abs, by_width, clamp, format, in_pairs, is_beyond, is_positive_and_finite, not,
    polynomial, rounder, sign,
};

/// `ln 2` in two parts. The first is short, so that its product with an exponent is exact.
#[inline(always)]
fn ln_2<L: Lane>(x: L) -> [f64; 2] {
    by_width(x, [0.693115234375, 3.1946184945309415e-5], [0.6931471805582987, 1.6465949582897082e-12])
}

// (eʳ − 1 − r) / r², on |r| <= ln 2 / 2.
const EXP_SINGLE: [f64; 5] = [0.5, 0.166665767, 0.0416665542, 0.00836323288, 0.00139262508];
const EXP_DOUBLE: [f64; 11] = [
    0.5,
    0.1666666666666667,
    0.04166666666666667,
    0.008333333333326084,
    0.0013888888888883711,
    0.0001984126987500228,
    2.480158732567746e-5,
    2.755725517000089e-6,
    2.755727347871858e-7,
    2.5105312729622103e-8,
    2.09147553258932e-9,
];

/// Writes `x = n·ln 2 + r`. Returns a value with `n + bias` in its low bits, `n` and `r`.
#[inline(always)]
fn reduce_exponential<L: Lane>(x: L, bias: f64) -> (L, L, L) {
    let (shift, [high, low]) = (x.constant(rounder(x) + bias), ln_2(x));
    let shifted = x.times_plus(x.constant(LOG2_E), shift);
    let n = shifted - shift;
    let r = n.times_plus(x.constant(-low), n.times_plus(x.constant(-high), x));
    (shifted, n, r)
}

#[inline(always)]
pub fn exp<L: Lane>(x: L) -> L {
    let ((fraction, bias), one) = (format(x), x.constant(1.0));
    let (low, high) = by_width(x, (-104.0, 89.0), (-746.0, 710.0));
    let (exponent, n, r) = reduce_exponential(clamp(x, low, high), 2.0 * bias);
    let near_one = polynomial(r, &EXP_SINGLE, &EXP_DOUBLE).times_plus(r, one).times_plus(r, one);
    if x.can_scale() {
        return near_one.binary(P::Scale, n);
    }
    // 2ⁿ comes in two factors, so that the result can overflow or be subnormal.
    let half = exponent.unary(P::ShiftRight(1));
    let rest = exponent.binary(P::SubBits, half);
    near_one * half.unary(P::ShiftLeft(fraction)) * rest.unary(P::ShiftLeft(fraction))
}

/// `(eˣ − 1) / 2`, for `x` from −40 up to where `eˣ` overflows.
#[inline(always)]
fn half_expm1<L: Lane>(x: L) -> L {
    let (fraction, bias) = format(x);
    let (exponent, _, r) = reduce_exponential(x, bias - 1.0);
    let tail = in_pairs(r, by_width(x, &EXP_SINGLE[..], &EXP_DOUBLE[..]));
    let scale = exponent.unary(P::ShiftLeft(fraction));
    tail.times_plus(r * r, r).times_plus(scale, scale - x.constant(0.5))
}

#[inline(always)]
pub fn expm1<L: Lane>(x: L) -> L {
    let half = half_expm1(clamp(x, -40.0, by_width(x, 88.8, 709.9)));
    (half + half).binary(P::Or, sign(x))
}

#[inline(always)]
pub fn tanh<L: Lane>(x: L) -> L {
    let size = x.constant(20.0).binary(P::AtMost, abs(x));
    let half = half_expm1(size + size);
    (half / (half + x.constant(1.0))).binary(P::Or, sign(x))
}

#[inline(always)]
pub fn log<L: Lane>(x: L) -> L {
    // (2·atanh(s) / s − 2) / s² in s², on |s| <= 3 − 2√2.
    const SINGLE: [f64; 3] = [0.666666851, 0.399887577, 0.295809859];
    const DOUBLE: [f64; 7] = [
        0.666666666666667,
        0.3999999999989889,
        0.28571428626253836,
        0.22222211089379496,
        0.1818289243253687,
        0.15331611722055008,
        0.14617807153417325,
    ];
    let ((fraction, bias), [high, low], zero) = (format(x), ln_2(x), x.constant(0.0));
    let unit = (1u64 << fraction) as f64;
    let is_subnormal = x.binary(P::Lt, x.constant(by_width(x, f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE)));
    let normal = is_subnormal.blend(x * x.constant(unit), x);
    // x = 2ⁿ·m with m in [√½, √2): the addition carries into the exponent exactly at √2.
    let moved = normal.binary(P::AddBits, x.bits(x.bits_of(1.0) - x.bits_of(FRAC_1_SQRT_2)));
    let m = moved.binary(P::And, x.bits((1 << fraction) - 1)).binary(P::AddBits, x.constant(FRAC_1_SQRT_2));
    let n = moved.unary(P::ShiftRight(fraction)).binary(P::Or, x.constant(unit)) - x.constant(unit + bias);
    let n = n - is_subnormal.binary(P::And, x.constant(fraction.into()));
    let f = m - x.constant(1.0);
    let s = f / (f + x.constant(2.0));
    let log_m = s.times_plus(s * s * polynomial(s * s, &SINGLE, &DOUBLE) - f, f);
    let usual = n.times_plus(x.constant(high), n.times_plus(x.constant(low), log_m));
    let unusual =
        x.binary(P::Eq, zero).blend(x.constant(f64::NEG_INFINITY), x.binary(P::Or, x.binary(P::Lt, zero)));
    is_positive_and_finite(x).blend(usual, unusual)
}

#[inline(always)]
pub fn log1p<L: Lane>(x: L) -> L {
    let sum = x + x.constant(1.0);
    let lost = (x - (sum - x.constant(1.0))) / sum;
    (log(sum) + lost.binary(P::And, is_positive_and_finite(sum))).binary(P::Or, sign(x))
}

#[inline(always)]
pub fn erf_single<L: Lane>(x: L) -> L {
    // atanh(erf(x)) / x in x², fitted for the relative error of erf on |x| <= 4. Past that, erf rounds to 1.
    const SINGLE: [f64; 7] = [
        1.12837927,
        0.102769056,
        -0.000191830912,
        -0.000619784581,
        8.76373032e-5,
        -5.66847241e-6,
        1.41852076e-7,
    ];
    let x = clamp(x, -4.0, 4.0);
    tanh(x * polynomial(x * x, &SINGLE, &SINGLE))
}

/// `exp(y·log x)` is off by about `|y·log x|` units in the last place, so it serves only while that is small.
/// Whole exponents go to the C library too, since users expect `2³` to be 8.
#[inline(always)]
pub fn pow<L: Lane>(x: L, y: L) -> L {
    let exponent = y * log(x);
    let is_served =
        abs(exponent).binary(P::Le, x.constant(8.0)).binary(P::And, y.binary(P::Ne, y.unary(P::Round)));
    exp(exponent).patch(not(is_served), Elementwise::Pow, x, y)
}

/// Where `eˣ` is about to overflow.
#[inline(always)]
fn largest_exponent<L: Lane>(x: L) -> f64 {
    by_width(x, 88.0, 709.0)
}

#[inline(always)]
pub fn sinh<L: Lane>(x: L) -> L {
    let half = half_expm1(abs(x));
    let size = half + half / half.times_plus(x.constant(2.0), x.constant(1.0));
    size.binary(P::Or, sign(x)).patch(is_beyond(largest_exponent(x), x), Elementwise::Sinh, x, x)
}

#[inline(always)]
pub fn cosh<L: Lane>(x: L) -> L {
    let (large, half) = (exp(abs(x)), x.constant(0.5));
    large.times_plus(half, half / large).patch(is_beyond(largest_exponent(x), x), Elementwise::Cosh, x, x)
}

/// Squares below this do not overflow.
const LARGEST_ROOT: f64 = 1e18;

#[inline(always)]
pub fn asinh<L: Lane>(x: L) -> L {
    let (square, one) = (x * x, x.constant(1.0));
    let size = log1p(abs(x) + square / (one + (one + square).unary(P::Sqrt)));
    size.binary(P::Or, sign(x)).patch(is_beyond(LARGEST_ROOT, x), Elementwise::Asinh, x, x)
}

#[inline(always)]
pub fn acosh<L: Lane>(x: L) -> L {
    let excess = x - x.constant(1.0);
    let value = log1p(excess + (excess * (x + x.constant(1.0))).unary(P::Sqrt));
    // A mask of all ones is a NaN.
    let value = value.binary(P::Or, excess.binary(P::Lt, x.constant(0.0)));
    value.patch(x.constant(LARGEST_ROOT).binary(P::Lt, x), Elementwise::Acosh, x, x)
}
