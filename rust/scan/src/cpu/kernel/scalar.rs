//! The three kinds of number, one element at a time.

use std::f64::consts::PI;

use bytemuck::Pod;

use super::lane::{Lane, Primitive};
use super::maths::evaluate;
use crate::error::{Error, Result};
use crate::ir::{Elementwise, Reduction};

pub const BAD_INDEX: Error = Error::Fault("an index is out of range");

pub trait Element: Pod {
    fn from_literal(bits: u64) -> Self;

    /// `out[i] = map(a[i], b[i], c[i])`.
    fn map(map: Elementwise, out: &mut [Self], arguments: [&[Self]; 3]) -> Result<()>;

    fn fold(fold: Reduction, value: Self, total: Self) -> Self;
}

/// Runs `$body` with `$element` naming the Rust type of `$kind`.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            $crate::ir::DType::F32 => with_element!(@as f32, $element, $body),
            $crate::ir::DType::F64 => with_element!(@as f64, $element, $body),
            $crate::ir::DType::I64 => with_element!(@as i64, $element, $body),
        }
    };
    (@as $type:ty, $element:ident, $body:expr) => {{
        type $element = $type;
        $body
    }};
}
pub(super) use with_element;

/// The asymptotic series, reached by the recurrence, and by reflection for negative `x`.
fn digamma(mut x: f64) -> f64 {
    const SERIES: [f64; 7] =
        [1. / 12., -1. / 120., 1. / 252., -1. / 240., 1. / 132., -691. / 32760., 1. / 12.];
    if x < 0.0 {
        return if x == x.trunc() { f64::NAN } else { digamma(1.0 - x) - PI / (PI * x.fract()).tan() };
    }
    let mut sum = 0.0;
    while x < 10.0 {
        sum -= 1.0 / x;
        x += 1.0;
    }
    sum + x.ln() - 0.5 / x - SERIES.iter().rev().fold(0.0, |tail, term| (tail + term) / (x * x))
}

/// The functions that have no vector form, and the hard cases of those that have.
pub fn exact(map: Elementwise, a: f64, b: f64) -> f64 {
    use Elementwise::*;
    match map {
        Fmod => a % b,
        Pow => a.powf(b),
        Sin => a.sin(),
        Cos => a.cos(),
        Erf => libm::erf(a),
        Erfc => libm::erfc(a),
        Atan2 => a.atan2(b),
        Sinh => a.sinh(),
        Cosh => a.cosh(),
        Asinh => libm::asinh(a),
        Acosh => libm::acosh(a),
        Lgamma => libm::lgamma_r(a).0,
        Digamma => digamma(a),
        Copy | Neg | Abs | Add | Sub | Mul | Div | Max | Min | Eq | Ne | Lt | Le | Select | Sqrt | Floor
        | Ceil | Trunc | Round | Copysign | Exp | Expm1 | Log | Log1p | Tanh | Atan | Asin | Acos
        | RoundHalf | RoundBfloat | And | Or | Xor | Shl | Shr | Index => {
            unreachable!("no formula patches these")
        }
    }
}

/// One loop for each listed map, so that the compiler can fold the choice away and vectorise what is left.
macro_rules! specialise {
    ($map:ident, $out:ident, $arguments:ident, $function:expr, $($listed:ident)*) => {{
        let [a, b, c] = $arguments;
        let points = $out.iter_mut().zip(a).zip(b).zip(c);
        match $map {
            $(Elementwise::$listed => points.for_each(|(((out, &a), &b), &c)| *out = $function(Elementwise::$listed, a, b, c)),)*
            _ => points.for_each(|(((out, &a), &b), &c)| *out = $function($map, a, b, c)),
        }
    }};
}

macro_rules! float_element {
    ($float:ty, $bits:ty) => {
        impl Lane for $float {
            #[inline(always)]
            fn is_double(self) -> bool {
                size_of::<Self>() == 8
            }

            #[inline(always)]
            fn is_fused(self) -> bool {
                cfg!(target_arch = "aarch64")
            }

            #[inline(always)]
            fn bits(self, bits: u64) -> Self {
                Self::from_literal(bits)
            }

            #[inline(always)]
            fn apply(self, primitive: Primitive, b: Self, c: Self) -> Self {
                let (a, a_bits, b_bits) = (self, self.to_bits(), b.to_bits());
                let mask = |holds: bool| Self::from_bits(if holds { <$bits>::MAX } else { 0 });
                let pick = |holds: bool, yes: Self, no: Self| if holds { yes } else { no };
                match primitive {
                    Primitive::Add => a + b,
                    Primitive::Sub => a - b,
                    Primitive::Mul => a * b,
                    Primitive::Div => a / b,
                    Primitive::MulAdd if self.is_fused() => a.mul_add(b, c),
                    Primitive::MulAdd => a * b + c,
                    Primitive::Sqrt => a.sqrt(),
                    Primitive::Floor => a.floor(),
                    Primitive::Ceil => a.ceil(),
                    Primitive::Trunc => a.trunc(),
                    Primitive::Round => a.round_ties_even(),
                    Primitive::Min => pick(a < b || a.is_nan(), a, b),
                    Primitive::Max => pick(a > b || a.is_nan(), a, b),
                    Primitive::AtMost => pick(a < b, a, b),
                    Primitive::AtLeast => pick(a > b, a, b),
                    Primitive::Eq => mask(a == b),
                    Primitive::Ne => mask(a != b),
                    Primitive::Lt => mask(a < b),
                    Primitive::Le => mask(a <= b),
                    Primitive::Blend => pick(a_bits != 0, b, c),
                    Primitive::And => Self::from_bits(a_bits & b_bits),
                    Primitive::Or => Self::from_bits(a_bits | b_bits),
                    Primitive::Xor => Self::from_bits(a_bits ^ b_bits),
                    Primitive::AddBits => Self::from_bits(a_bits.wrapping_add(b_bits)),
                    Primitive::SubBits => Self::from_bits(a_bits.wrapping_sub(b_bits)),
                    Primitive::ShiftLeft(count) => Self::from_bits(a_bits << count),
                    Primitive::ShiftRight(count) => Self::from_bits(a_bits >> count),
                    Primitive::Scale | Primitive::ShiftLeftBy | Primitive::ShiftRightBy | Primitive::MulHalves | Primitive::EqBits | Primitive::LtBits => {
                        unreachable!("only compiled code uses these")
                    }
                }
            }

            #[inline(always)]
            fn patch(self, mask: Self, map: Elementwise, a: Self, b: Self) -> Self {
                if mask.to_bits() == 0 { self } else { exact(map, a.into(), b.into()) as Self }
            }
        }

        impl Element for $float {
            #[inline(always)]
            fn from_literal(bits: u64) -> Self {
                Self::from_bits(bits as $bits)
            }

            fn map(map: Elementwise, out: &mut [Self], arguments: [&[Self]; 3]) -> Result<()> {
                specialise!(map, out, arguments, evaluate::<Self>,
                    Neg Abs Add Sub Mul Div Max Min Eq Ne Lt Le Select Sqrt Floor Ceil Trunc Round Copysign
                    Exp Expm1 Log Log1p Tanh Sin Cos Atan Erf RoundHalf RoundBfloat);
                Ok(())
            }

            #[inline(always)]
            fn fold(fold: Reduction, value: Self, total: Self) -> Self {
                match fold {
                    Reduction::Sum => value + total,
                    Reduction::Prod => value * total,
                    Reduction::Max => evaluate(Elementwise::Max, value, total, total),
                    Reduction::Min => evaluate(Elementwise::Min, value, total, total),
                }
            }
        }
    };
}
float_element!(f32, u32);
float_element!(f64, u64);

/// As torch defines it: a negative exponent gives 0, unless the base is 1 or −1.
fn integer_power(base: i64, exponent: i64) -> i64 {
    match (base, exponent) {
        (1 | -1, _) => base.pow((exponent & 1) as u32),
        (_, ..0) => 0,
        _ => (0..64 - exponent.leading_zeros()).rev().fold(1i64, |power, bit| {
            power.wrapping_mul(power).wrapping_mul(if exponent >> bit & 1 == 1 { base } else { 1 })
        }),
    }
}

/// A pattern, for use where the variants of [`Elementwise`] are in scope. A wildcard would take in a new one too.
#[rustfmt::skip]
macro_rules! only_for_floats {
    () => {
        Sqrt | Floor | Ceil | Trunc | Round | Copysign | Exp | Expm1 | Log | Log1p | Tanh | Sin | Cos | Atan | Erf
            | Erfc | Asin | Acos | Atan2 | Sinh | Cosh | Asinh | Acosh | Lgamma | Digamma | RoundHalf | RoundBfloat
    };
}
pub(in crate::cpu) use only_for_floats;

#[inline(always)]
fn integer(map: Elementwise, a: i64, b: i64, c: i64) -> i64 {
    use Elementwise::*;
    match map {
        Neg => a.wrapping_neg(),
        Abs => a.wrapping_abs(),
        Add => a.wrapping_add(b),
        Sub => a.wrapping_sub(b),
        Mul => a.wrapping_mul(b),
        Div => a.wrapping_div(b),
        Fmod => a.wrapping_rem(b),
        Pow => integer_power(a, b),
        Max => a.max(b),
        Min => a.min(b),
        Eq => (a == b).into(),
        Ne => (a != b).into(),
        Lt => (a < b).into(),
        Le => (a <= b).into(),
        Select => [b, c][usize::from(a == 0)],
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        Shl if (0..64).contains(&b) => a << b,
        Shl => 0,
        Shr => a >> b.cast_unsigned().min(63),
        Copy | Index => a,
        only_for_floats!() => unreachable!("programs are checked"),
    }
}

/// `map(a, b)`, or the fault that it is.
pub fn exact_integer(map: Elementwise, a: i64, b: i64) -> Result<i64> {
    let mut result = [0];
    i64::map(map, &mut result, [&[a], &[b], &[b]]).map(|()| result[0])
}

impl Element for i64 {
    fn from_literal(bits: u64) -> Self {
        bits.cast_signed()
    }

    fn map(map: Elementwise, out: &mut [Self], arguments: [&[Self]; 3]) -> Result<()> {
        let mut pairs = arguments[0].iter().zip(arguments[1]);
        match map {
            Elementwise::Div | Elementwise::Fmod if arguments[1].contains(&0) => {
                return Err(Error::Fault("an integer is divided by zero"));
            }
            Elementwise::Index if !pairs.all(|(index, &end)| (0..end).contains(index)) => {
                return Err(BAD_INDEX);
            }
            _ => {
                specialise!(map, out, arguments, integer, Add Sub Mul Max Min Eq Ne Lt Le Select And Or Xor Shl Shr Index)
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn fold(fold: Reduction, value: Self, total: Self) -> Self {
        integer(fold.map(), value, total, 0)
    }
}
