//! The sine, the cosine, and the inverse functions.

use std::f64::consts::{FRAC_1_PI, FRAC_PI_2, FRAC_PI_4, PI, SQRT_2};

use super::{Elementwise, Lane, P, abs, by_width, clamp, in_pairs, is_beyond, polynomial, rounder, sign};

/// Writes `x` as `n·π + r`, with `n` whole for the sine and half-whole for the cosine, and takes `±sin r`.
#[inline(always)]
pub fn sine_or_cosine<L: Lane>(x: L, map: Elementwise) -> L {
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
    let r = r.binary(P::Xor, odd);
    // Well inside π / 2, n is 0.
    let r = if map == Elementwise::Sin { r.shortcut(x, is_beyond(1.57, x)) } else { r };
    let (square, coefficients) = (r * r, by_width(x, &SINGLE[..], &DOUBLE[..]));
    // Adding 0 makes the cube of a zero positive. Both sums then add −0, which keeps the sign of `r`.
    let (cube, (low, high)) = (r.times_plus(square, x.constant(0.0)), coefficients.split_at(2));
    let head = in_pairs(square, low).times_plus(cube, r);
    let value = in_pairs(square, high).times_plus(cube * (square * square), head);
    let value = clamp(value, -1.0, 1.0).shortcut(value, is_beyond(1.0, value));
    value.patch(is_beyond(limit, x), map, x, x)
}

#[inline(always)]
pub fn atan<L: Lane>(x: L) -> L {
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
pub fn asin<L: Lane>(x: L) -> L {
    let one = x.constant(1.0);
    atan(x / ((one - x) * (one + x)).unary(P::Sqrt))
}

#[inline(always)]
pub fn acos<L: Lane>(x: L) -> L {
    let one = x.constant(1.0);
    let half = atan(((one - x) / (one + x)).unary(P::Sqrt));
    half + half
}

#[inline(always)]
pub fn atan2<L: Lane>(y: L, x: L) -> L {
    let slope = abs(y) / abs(x);
    let acute = atan(slope);
    let size = x.binary(P::Lt, x.constant(0.0)).blend(x.constant(PI) - acute, acute);
    size.binary(P::Or, sign(y)).patch(slope.binary(P::Ne, slope), Elementwise::Atan2, y, x)
}
