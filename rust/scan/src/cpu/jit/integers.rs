//! The [`Elementwise`] operations on vectors of 64-bit integers.

use crate::cpu::kernel::lane::{Lane, Primitive as P};
use crate::cpu::kernel::only_for_floats;
use crate::ir::Elementwise;

/// Few processors multiply whole 64-bit lanes. The product of the two high halves overflows, and so is left out.
fn multiply<L: Lane>(a: L, b: L) -> L {
    let high_by_low = |a: L, b: L| a.unary(P::ShiftRight(32)).binary(P::MulHalves, b);
    let crossed = high_by_low(a, b).binary(P::AddBits, high_by_low(b, a));
    a.binary(P::MulHalves, b).binary(P::AddBits, crossed.unary(P::ShiftLeft(32)))
}

/// By way of doubles, which is exact while neither is negative or has more than 51 bits.
fn divide<L: Lane>(map: Elementwise, a: L, b: L) -> L {
    // The fraction of this double holds an integer as it is.
    let (unit, zero) = (a.constant((1u64 << 52) as f64), a.bits(0));
    let [x, y] = [a, b].map(|whole| whole.binary(P::Or, unit) - unit);
    let quotient = (x / y).unary(P::Trunc);
    let result = if map == Elementwise::Div { quotient } else { x - quotient * y };
    // Taking 1 from a divisor of 0 sets its high bits.
    let high = a.binary(P::Or, b.binary(P::SubBits, a.bits(1))).unary(P::ShiftRight(51));
    (result + unit).binary(P::Xor, unit).patch(zero.binary(P::LtBits, high), map, a, b)
}

/// A count that is negative or too large shifts every bit out.
fn shift_count<L: Lane>(count: L) -> L {
    count.unary(P::ShiftRight(6)).binary(P::EqBits, count.bits(0)).blend(count, count.bits(64))
}

pub fn evaluate<L: Lane>(map: Elementwise, a: L, b: L, c: L) -> L {
    use Elementwise::*;
    let (zero, one, all) = (a.bits(0), a.bits(1), a.bits(u64::MAX));
    let less = |a: L, b: L| a.binary(P::LtBits, b);
    match map {
        Copy => a,
        Neg => zero.binary(P::SubBits, a),
        Abs => less(a, zero).blend(zero.binary(P::SubBits, a), a),
        Add => a.binary(P::AddBits, b),
        Sub => a.binary(P::SubBits, b),
        Mul => multiply(a, b),
        Max => less(a, b).blend(b, a),
        Min => less(a, b).blend(a, b),
        Eq => a.binary(P::EqBits, b).binary(P::And, one),
        // A mask is −1 or 0.
        Ne => a.binary(P::EqBits, b).binary(P::AddBits, one),
        Lt => less(a, b).binary(P::And, one),
        Le => less(b, a).binary(P::AddBits, one),
        Select => a.binary(P::EqBits, zero).blend(c, b),
        And => a.binary(P::And, b),
        Or => a.binary(P::Or, b),
        Xor => a.binary(P::Xor, b),
        Index => a.patch(less(a, zero).binary(P::Or, less(a, b).binary(P::Xor, all)), map, a, b),
        Div | Fmod => divide(map, a, b),
        Shl => a.binary(P::ShiftLeftBy, shift_count(b)),
        // The complement of a negative number has zeros to bring in.
        Shr => a
            .binary(P::Xor, less(a, zero))
            .binary(P::ShiftRightBy, shift_count(b))
            .binary(P::Xor, less(a, zero)),
        Pow => a.patch(all, map, a, b),
        only_for_floats!() => unreachable!("programs are checked"),
    }
}
