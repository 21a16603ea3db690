//! The exponential of a vector, for arguments that a softmax has shifted.

use std::f64::consts::{LN_2, LOG2_E};

use blocksparse_simd::prelude::*;
use blocksparse_simd::{Real, Vector, splat};

/// 2^f on [-1/2, 1/2], fitted for the least largest relative error with the constant held at 1, so that exp(0) = 1.
const SINGLE: [f64; 6] =
    [1.0, 6.931469776e-01, 2.402224208e-01, 5.550733744e-02, 9.671512768e-03, 1.326472727e-03];

/// Taylor's series of 2^f; the first term left out is below 2e-16.
const DOUBLE: [f64; 13] = {
    let mut terms = [1.0; 13];
    let mut power = 1;
    while power < terms.len() {
        terms[power] = terms[power - 1] * LN_2 / power as f64;
        power += 1;
    }
    terms
};

/// e^x for x up to 80, within (2 + |x|) units of `T::epsilon()`, relatively. NaN stays NaN.
///
/// Below -64 (-640 for `f64`) the result is exactly 0: a masked score must give no weight at all, and a weight near
/// the least normal number would make subnormal products, which are slow on many processors.
///
/// With n = round(x log2 e) and f the remainder, e^x = 2^n 2^f. Adding 1.5 * 2^(mantissa bits) does the rounding
/// and leaves n in the low bits; with the exponent's bias added too, a shift turns those bits into 2^n.
#[inline(always)]
pub fn exp<T: Real, S: Simd>(x: Vector<T, S>) -> Vector<T, S> {
    let simd = x.token();
    let (power, f, series) = parts::<T, S>(x);
    x.simd_lt(splat(simd, least::<T>()))
        .select(splat(simd, T::ZERO), series.mul_add(f, splat(simd, T::ONE)) * power)
}

/// e^x - 1 for x up to 0, with a small relative error even near 0.
#[inline(always)]
pub fn exp_minus_one<T: Real, S: Simd>(x: Vector<T, S>) -> Vector<T, S> {
    let simd = x.token();
    let (power, f, series) = parts::<T, S>(x);
    x.simd_lt(splat(simd, least::<T>()))
        .select(splat(simd, -T::ONE), (series * f).mul_add(power, power - T::ONE))
}

#[inline(always)]
fn least<T: Real>() -> T {
    T::from_f64(if size_of::<T>() == 4 { -64.0 } else { -640.0 })
}

/// 2^n, f, and (2^f - 1) / f.
#[inline(always)]
fn parts<T: Real, S: Simd>(x: Vector<T, S>) -> (Vector<T, S>, Vector<T, S>, Vector<T, S>) {
    let simd = x.token();
    let (terms, mantissa_bits, bias): (&[f64], u32, f64) =
        if size_of::<T>() == 4 { (&SINGLE, 23, 127.0) } else { (&DOUBLE, 52, 1023.0) };
    let rounder = splat(simd, T::from_f64(1.5 * (1u64 << mantissa_bits) as f64 + bias));
    let log2_e = splat(simd, T::from_f64(LOG2_E));
    let rounded = x.mul_add(log2_e, rounder);
    let f = x.mul_add(log2_e, rounder - rounded);
    let mut series = splat(simd, T::from_f64(terms[terms.len() - 1]));
    for &term in terms[1..].iter().rev().skip(1) {
        series = series.mul_add(f, splat(simd, T::from_f64(term)));
    }
    (Vector::<T, S>::from_bits(rounded.to_bits() << mantissa_bits), f, series)
}

#[cfg(test)]
mod tests {
    use blocksparse_simd::{InstructionSet, dispatch};

    use super::*;

    #[inline(always)]
    fn check<T: Real, S: Simd>(simd: S, least: f64) {
        let of = |x: f64| exp::<T, S>(splat(simd, T::from_f64(x)))[0].as_f64();
        for step in 0..=20_000 {
            let x = T::from_f64(least + (80.0 - least) * f64::from(step) / 20_000.0).as_f64();
            assert!((of(x) / x.exp() - 1.0).abs() <= (2.0 + x.abs()) * T::epsilon().as_f64(), "at {x}");
        }
        assert_eq!([0.0, least - 1.0, -1e30, f64::NEG_INFINITY].map(of), [1.0, 0.0, 0.0, 0.0]);
        assert!(of(f64::NAN).is_nan());
    }

    #[test]
    fn the_error_is_as_stated() {
        for set in InstructionSet::available() {
            dispatch!(set, simd => check::<f32, _>(simd, -64.0));
            dispatch!(set, simd => check::<f64, _>(simd, -640.0));
        }
    }
}
