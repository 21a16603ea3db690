//! Every floating-point [`Elementwise`], written once in terms of a few machine operations.
//!
//! The interpreter runs these on plain numbers. The compiler runs them on values that record what is done to them.
//! Additions and multiplications of the step are never contracted, so arithmetic equals torch's bit for bit.
//!
//! The polynomials are Chebyshev fits on the stated intervals, lowest power first. Each function is within 4 units in
//! the last place of the true value, but for `pow` (see there), and for `sin` and `cos` near their zeros, where that
//! bounds the absolute error. `tests/maths.rs` holds them to it.

mod circular;
mod exponential;

use self::circular::{acos, asin, atan, atan2, sine_or_cosine};
use self::exponential::{acosh, asinh, cosh, erf_single, exp, expm1, log, log1p, pow, sinh, tanh};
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

/// A mask that is clear for NaN.
#[inline(always)]
fn is_beyond<L: Lane>(bound: f64, x: L) -> L {
    x.constant(bound).binary(P::Lt, abs(x))
}

#[inline(always)]
fn not<L: Lane>(mask: L) -> L {
    mask.binary(P::Xor, mask.bits(u64::MAX))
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

/// Exact: the quotient is right or one too large, and then one rounding of the remainder loses nothing.
#[inline(always)]
fn fmod<L: Lane>(a: L, b: L) -> L {
    let divisor = abs(b);
    let quotient = (abs(a) / divisor).unary(P::Trunc);
    let rest = quotient.times_plus(b.binary(P::Or, b.constant(-0.0)), abs(a));
    let rest = rest + rest.binary(P::Lt, a.constant(0.0)).binary(P::And, divisor);
    let is_served =
        quotient.binary(P::Lt, a.constant(rounder(a))).binary(P::And, is_positive_and_finite(divisor));
    rest.binary(P::Or, sign(a)).patch(not(is_served), Elementwise::Fmod, a, b)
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
        Asin => asin(a),
        Acos => acos(a),
        Atan2 => atan2(a, b),
        Sinh => sinh(a),
        Cosh => cosh(a),
        Asinh => asinh(a),
        Acosh => acosh(a),
        Fmod if a.is_fused() => fmod(a, b),
        Fmod | Erf | Erfc | Lgamma | Digamma => a.patch(a.bits(u64::MAX), map, a, b),
        And | Or | Xor | Shl | Shr | Index => unreachable!("programs are checked"),
    }
}
