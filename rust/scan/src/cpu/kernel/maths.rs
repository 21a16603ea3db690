//! Every floating-point [`Elementwise`], written once in terms of a few machine operations.
//!
//! The interpreter runs these on plain numbers. The compiler runs them on values that record what is done to them.
//! Additions and multiplications of the step are never contracted, so arithmetic equals torch's bit for bit.
//!
//! The polynomials are Chebyshev fits on the stated intervals, lowest power first. Each function is within 4 units in
//! the last place of the true value, but for `pow` (see there), and for `sin` and `cos` near their zeros, where that
//! bounds the absolute error. `tests/maths.rs` holds them to it.

use std::f64::consts::{FRAC_1_PI, FRAC_1_SQRT_2, FRAC_PI_2, FRAC_PI_4, LOG2_E, SQRT_2};

use super::lane::{Lane, Primitive as P};
use crate::ir::Elementwise;

#[inline(always)]
fn by_width<L: Lane, T>(x: L, single: T, double: T) -> T {
    if x.is_double() { double } else { single }
}

/// The bits of the fraction, and the bias of the exponent.
#[inline(always)]
fn format<L: Lane>(x: L) -> (u8, f64) {
    by_width(x, (23, 127.0), (52, 1023.0))
}

#[inline(always)]
fn sign<L: Lane>(x: L) -> L {
    x.binary(P::And, x.constant(-0.0))
}

#[inline(always)]
fn abs<L: Lane>(x: L) -> L {
    x.binary(P::And, x.bits(x.bits_of(-0.0) - 1))
}

/// NaN passes through.
#[inline(always)]
fn clamp<L: Lane>(x: L, low: f64, high: f64) -> L {
    x.constant(low).binary(P::AtLeast, x.constant(high).binary(P::AtMost, x))
}

#[inline(always)]
fn is_positive_and_finite<L: Lane>(x: L) -> L {
    x.constant(0.0).binary(P::Lt, x).binary(P::And, x.binary(P::Lt, x.constant(f64::INFINITY)))
}

#[inline(always)]
fn polynomial<L: Lane>(x: L, single: &[f64], double: &[f64]) -> L {
    let coefficients = by_width(x, single, double);
    let mut sum = x.constant(coefficients[coefficients.len() - 1]);
    for &coefficient in coefficients.iter().rev().skip(1) {
        sum = sum.times_plus(x, x.constant(coefficient));
    }
    sum
}

/// A polynomial by Horner's rule in `x²`, over pairs of coefficients. That is as many instructions where `x²` is at
/// hand, in a chain half as long.
#[inline(always)]
fn in_pairs<L: Lane>(x: L, coefficients: &[f64]) -> L {
    let pair = |at: usize| match coefficients.get(at + 1) {
        Some(&odd) => x.times_plus(x.constant(odd), x.constant(coefficients[at])),
        None => x.constant(coefficients[at]),
    };
    let last = (coefficients.len() - 1) / 2;
    let mut sum = pair(2 * last);
    for at in (0..last).rev() {
        sum = sum.times_plus(x * x, pair(2 * at));
    }
    sum
}

/// Adding this pushes the fraction out of a float, and leaves the nearest integer in its low bits.
#[inline(always)]
fn rounder<L: Lane>(x: L) -> f64 {
    1.5 * (1u64 << format(x).0) as f64
}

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
fn exp<L: Lane>(x: L) -> L {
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
fn expm1<L: Lane>(x: L) -> L {
    let half = half_expm1(clamp(x, -40.0, by_width(x, 88.8, 709.9)));
    (half + half).binary(P::Or, sign(x))
}

#[inline(always)]
fn tanh<L: Lane>(x: L) -> L {
    let size = x.constant(20.0).binary(P::AtMost, abs(x));
    let half = half_expm1(size + size);
    (half / (half + x.constant(1.0))).binary(P::Or, sign(x))
}

#[inline(always)]
fn log<L: Lane>(x: L) -> L {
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
fn log1p<L: Lane>(x: L) -> L {
    let sum = x + x.constant(1.0);
    let lost = (x - (sum - x.constant(1.0))) / sum;
    (log(sum) + lost.binary(P::And, is_positive_and_finite(sum))).binary(P::Or, sign(x))
}

/// Writes `x` as `n·π + r`, with `n` whole for the sine and half-whole for the cosine, and takes `±sin r`.
#[inline(always)]
fn sine_or_cosine<L: Lane>(x: L, map: Elementwise) -> L {
    // (sin(r) / r − 1) / r² in r², on |r| <= π / 2.
    const SINGLE: [f64; 5] = [-0.166666667, 0.00833333276, -0.000198410844, 2.75362983e-6, -2.40763731e-8];
    const DOUBLE: [f64; 8] = [
        -0.16666666666666666,
        0.008333333333333316,
        -0.00019841269841254614,
        2.7557319219066355e-6,
        -2.505210760468342e-8,
        1.6058976515758235e-10,
        -7.643944910988918e-13,
        2.7311288666722243e-15,
    ];
    // π in three parts, the first two short enough that their products with n are exact below the limit.
    // All are positive, which keeps the sign of a zero.
    let (pi, limit) = by_width(
        x,
        ([3.140625, 0.0009675025939941406, 1.5099579909783765e-7], 8192.0),
        ([3.141592651605606, 1.9841871479187034e-9, 1.1442377452219664e-17], 4194304.0),
    );
    let (shift, half) = (x.constant(rounder(x)), x.constant(0.5));
    let shifted = match map {
        Elementwise::Sin => x.times_plus(x.constant(FRAC_1_PI), shift),
        _ => x.times_plus(x.constant(FRAC_1_PI), half) + shift,
    };
    let n = if map == Elementwise::Sin { shifted - shift } else { shifted - shift - half };
    let r = pi.into_iter().fold(x, |r, part| n.times_plus(x.constant(-part), r));
    let odd = shifted.unary(P::ShiftLeft(by_width(x, 31, 63)));
    let is_beyond = |bound: f64, value: L| x.constant(bound).binary(P::Lt, abs(value));
    let r = r.binary(P::Xor, odd);
    // Well inside π / 2, n is 0.
    let r = if map == Elementwise::Sin { r.shortcut(x, is_beyond(1.57, x)) } else { r };
    let (square, coefficients) = (r * r, by_width(x, &SINGLE[..], &DOUBLE[..]));
    let (cube, (low, high)) = (r * square, coefficients.split_at(2));
    let head = in_pairs(square, low).times_plus(cube, r);
    let value = in_pairs(square, high).times_plus(cube * (square * square), head);
    // The sum has lost the sign of a zero.
    let value = clamp(value, -1.0, 1.0).shortcut(value, is_beyond(1.0, value)).binary(P::Or, sign(r));
    value.patch(is_beyond(limit, x), map, x, x)
}

#[inline(always)]
fn atan<L: Lane>(x: L) -> L {
    // (atan(r) / r − 1) / r² in r², on |r| <= tan(π / 8).
    const SINGLE: [f64; 5] = [-0.333333318, 0.199995388, -0.142638971, 0.107430997, -0.0644983522];
    const DOUBLE: [f64; 11] = [
        -0.3333333333333333,
        0.1999999999999548,
        -0.14285714284657894,
        0.11111111014561013,
        -0.09090904549884611,
        0.07692182535116648,
        -0.06664502215671447,
        0.058580687568615106,
        -0.05085030492810941,
        0.03921955253255129,
        -0.019162068915902577,
    ];
    let (size, one) = (abs(x), x.constant(1.0));
    let is_steep = x.constant(SQRT_2 + 1.0).binary(P::Lt, size);
    let is_diagonal = x.constant(SQRT_2 - 1.0).binary(P::Lt, size);
    let turned = is_diagonal.binary(P::And, one);
    let r = is_steep.blend(x.constant(-1.0), size - turned)
        / is_steep.blend(size, is_diagonal.blend(size + one, one));
    let start = is_steep.blend(x.constant(FRAC_PI_2), turned * x.constant(FRAC_PI_4));
    (start + polynomial(r * r, &SINGLE, &DOUBLE).times_plus(r * r * r, r)).binary(P::Or, sign(x))
}

#[inline(always)]
fn erf_single<L: Lane>(x: L) -> L {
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
fn pow<L: Lane>(x: L, y: L) -> L {
    let exponent = y * log(x);
    let is_served =
        abs(exponent).binary(P::Le, x.constant(8.0)).binary(P::And, y.binary(P::Ne, y.unary(P::Round)));
    exp(exponent).patch(is_served.binary(P::Xor, x.bits(u64::MAX)), Elementwise::Pow, x, y)
}

#[inline(always)]
fn round_to_half<L: Lane>(x: L) -> L {
    // Adding a number 2^(fraction − 10) times the leading bit rounds to 10 bits; subnormals share the least exponent.
    let leading = clamp(x.binary(P::And, x.constant(f64::INFINITY)), 1.0 / 16384.0, 65536.0);
    let shift = leading * x.constant((1u64 << (format(x).0 - 10)) as f64);
    let rounded = abs(x) + shift - shift;
    x.constant(65504.0)
        .binary(P::Lt, rounded)
        .blend(x.constant(f64::INFINITY), rounded)
        .binary(P::Or, sign(x))
}

#[inline(always)]
fn round_to_bfloat<L: Lane>(x: L) -> L {
    let dropped = format(x).0 - 7;
    let is_odd = x.unary(P::ShiftRight(dropped)).binary(P::And, x.bits(1));
    let carried = x.binary(P::AddBits, is_odd).binary(P::AddBits, x.bits((1 << (dropped - 1)) - 1));
    carried.binary(P::And, x.bits(u64::MAX << dropped)).binary(P::Or, x.binary(P::Ne, x))
}

/// `map(a, b, c)`, for any `map` that suits floats.
#[inline(always)]
pub fn evaluate<L: Lane>(map: Elementwise, a: L, b: L, c: L) -> L {
    use Elementwise::*;
    let truth = |primitive: P| a.binary(primitive, b).binary(P::And, a.constant(1.0));
    match map {
        Copy => a,
        Neg => a.binary(P::Xor, a.constant(-0.0)),
        Abs => abs(a),
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Pow => pow(a, b),
        Max => a.binary(P::Max, b),
        Min => a.binary(P::Min, b),
        Eq => truth(P::Eq),
        Ne => truth(P::Ne),
        Lt => truth(P::Lt),
        Le => truth(P::Le),
        Select => a.binary(P::Ne, a.constant(0.0)).blend(b, c),
        Sqrt => a.unary(P::Sqrt),
        Floor => a.unary(P::Floor),
        Ceil => a.unary(P::Ceil),
        Trunc => a.unary(P::Trunc),
        Round => a.unary(P::Round),
        Copysign => abs(a).binary(P::Or, sign(b)),
        Exp => exp(a),
        Expm1 => expm1(a),
        Log => log(a),
        Log1p => log1p(a),
        Tanh => tanh(a),
        Sin | Cos => sine_or_cosine(a, map),
        Atan => atan(a),
        Erf if !a.is_double() => erf_single(a),
        RoundHalf => round_to_half(a),
        RoundBfloat => round_to_bfloat(a),
        Fmod | Erf | Erfc | Asin | Acos | Atan2 | Sinh | Cosh | Asinh | Acosh | Lgamma | Digamma => {
            a.patch(a.bits(u64::MAX), map, a, b)
        }
        And | Or | Xor | Shl | Shr | Index => unreachable!("programs are checked"),
    }
}
