//! The machine operations that formulas are written in. Their meaning is stated here, and every instruction set is
//! held to it.

use std::ops::{Add, Div, Mul, Sub};

use crate::ir::Elementwise;

/// One machine operation on up to three values `a`, `b` and `c`, lane by lane.
///
/// Floats follow IEEE 754, round to nearest and keep subnormals. Which NaN comes out is left open. Comparisons give a
/// mask: all bits set, or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Primitive {
    Add,
    Sub,
    Mul,
    Div,
    /// `a · b + c`, with one rounding if the lane [is fused](Lane::is_fused), and otherwise two.
    MulAdd,
    /// `a · 2ᵇ` for a whole `b`, with one rounding. Only for a lane that [can scale](Lane::can_scale).
    Scale,
    Sqrt,
    Floor,
    Ceil,
    Trunc,
    /// Ties go to the even number.
    Round,
    /// NaN if either is. Of two zeros, either.
    Min,
    Max,
    /// `Min` and `Max` for an `a` that is not NaN, which is quicker on x86.
    AtMost,
    AtLeast,
    Eq,
    /// The only comparison that holds for NaN.
    Ne,
    Lt,
    Le,
    /// `b` under the mask `a`, else `c`.
    Blend,
    And,
    Or,
    Xor,
    /// From here on the bits are taken as integers, which wrap.
    AddBits,
    SubBits,
    /// The whole product of the low halves of two 64-bit lanes, without sign.
    MulHalves,
    EqBits,
    /// With sign.
    LtBits,
    /// By at least 1 bit and less than the lane has. Zeros come in.
    ShiftLeft(u8),
    ShiftRight(u8),
    /// By `b` bits, from none to all of them.
    ShiftLeftBy,
    ShiftRightBy,
}

/// A number, or a vector of them.
pub trait Lane:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn is_double(self) -> bool;

    /// Every instruction set is. Only the interpreter may have to do without.
    #[inline(always)]
    fn is_fused(self) -> bool {
        true
    }

    #[inline(always)]
    fn can_scale(self) -> bool {
        false
    }

    /// A constant like `self`, from the low bits of `bits`.
    fn bits(self, bits: u64) -> Self;

    fn apply(self, primitive: Primitive, b: Self, c: Self) -> Self;

    /// `self`, but under `mask` the value that scalar code gives for `map(a, b)`. That is slow.
    fn patch(self, mask: Self, map: Elementwise, a: Self, b: Self) -> Self;

    /// `self`, which equals `quick` wherever the mask `is_needed` is clear. Code that would sit waiting for `self`
    /// branches on the mask instead, and the processor runs ahead on its guess.
    #[inline(always)]
    fn shortcut(self, _quick: Self, _is_needed: Self) -> Self {
        self
    }

    /// The bits of the nearest float like `self`.
    #[inline(always)]
    fn bits_of(self, value: f64) -> u64 {
        if self.is_double() { value.to_bits() } else { (value as f32).to_bits().into() }
    }

    #[inline(always)]
    fn constant(self, value: f64) -> Self {
        self.bits(self.bits_of(value))
    }

    #[inline(always)]
    fn unary(self, primitive: Primitive) -> Self {
        self.apply(primitive, self, self)
    }

    #[inline(always)]
    fn binary(self, primitive: Primitive, other: Self) -> Self {
        self.apply(primitive, other, other)
    }

    #[inline(always)]
    fn times_plus(self, factor: Self, addend: Self) -> Self {
        self.apply(Primitive::MulAdd, factor, addend)
    }

    #[inline(always)]
    fn blend(self, masked: Self, otherwise: Self) -> Self {
        self.apply(Primitive::Blend, masked, otherwise)
    }
}

/// Gives a [`Lane`] its four operators, by way of its primitives.
macro_rules! arithmetic {
    ($lane:ty) => { arithmetic!($lane: Add add, Sub sub, Mul mul, Div div); };
    ($lane:ty: $($operator:ident $method:ident),*) => {$(
        impl std::ops::$operator for $lane {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(Primitive::$operator, other)
            }
        }
    )*};
}
pub(crate) use arithmetic;
