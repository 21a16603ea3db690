//! 64-bit Arm with NEON: 32 registers of 16 bytes.

#![allow(clippy::useless_conversion, reason = "dynasm converts the number of each register")]

use dynasmrt::{DynasmApi, SimpleAssembler, dynasm};

use super::{Address, Isa, Jump, Resources, Source, Vectors, Word};
use crate::cpu::kernel::lane::Primitive;
use crate::ir::DType;

/// `x16` and `x17` are kept for the assembler's own use. `x18` belongs to the system on macOS and Windows.
const WORDS: [u8; 26] =
    [19, 20, 21, 22, 23, 24, 25, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 26, 27, 28];
const SCRATCH: u8 = 16;
/// The two vector registers that hold no value.
const SPARE: u8 = 30;
const OTHER_SPARE: u8 = 31;

macro_rules! arm {
    ($neon:expr $(; $($instruction:tt)*)?) => { dynasm!($neon.out; .arch aarch64 $(; $($instruction)*)?) };
}

/// One instruction, on lanes of 4 or of 8 bytes as the vectors in use have.
macro_rules! lanewise {
    ($neon:expr, $name:ident $($register:expr),+ $(; $immediate:expr)?) => {
        if $neon.element == 4 {
            arm!($neon; $name $(V($register).s4),+ $(, $immediate)?)
        } else {
            arm!($neon; $name $(V($register).d2),+ $(, $immediate)?)
        }
    };
}

pub struct Neon {
    out: SimpleAssembler,
    /// The bytes of one lane.
    element: usize,
}

impl Neon {
    pub fn new() -> Self {
        Self { out: SimpleAssembler::new(), element: DType::F32.bytes() }
    }

    fn set_register(&mut self, to: u8, value: isize) {
        let [first, second, third, fourth] = [0, 16, 32, 48].map(|shift| u32::from((value >> shift) as u16));
        arm!(self; movz X(to), first);
        if second != 0 {
            arm!(self; movk X(to), second, lsl 16);
        }
        if third != 0 || fourth != 0 {
            arm!(self; movk X(to), third, lsl 32; movk X(to), fourth, lsl 48);
        }
    }

    /// `to = from + distance`. An immediate has 12 bits, which may be shifted by 12.
    fn add(&mut self, to: u8, mut from: u8, distance: isize) {
        let size = distance.unsigned_abs();
        if size >= 1 << 24 {
            self.set_register(17, distance);
            return arm!(self; add X(to), X(from), x17);
        }
        let (high, low) = ((size >> 12) as u32, (size & 0xfff) as u32);
        if high != 0 {
            match distance < 0 {
                true => arm!(self; sub XSP(to), XSP(from), high, lsl 12),
                false => arm!(self; add XSP(to), XSP(from), high, lsl 12),
            }
            from = to;
        }
        match distance < 0 {
            _ if low == 0 && from == to => {}
            true => arm!(self; sub XSP(to), XSP(from), low),
            false => arm!(self; add XSP(to), XSP(from), low),
        }
    }

    /// A register and an offset that a move of `bytes` can encode. It may be the scratch register.
    fn memory(&mut self, Address(base, distance): Address, bytes: usize) -> (u8, u32) {
        match usize::try_from(distance) {
            Ok(near) if near.is_multiple_of(bytes) && near / bytes < 1 << 12 => (WORDS[base.0], near as u32),
            _ => (self.exactly(Address(base, distance)), 0),
        }
    }

    fn exactly(&mut self, Address(base, distance): Address) -> u8 {
        if distance == 0 {
            return WORDS[base.0];
        }
        self.add(SCRATCH, WORDS[base.0], distance);
        SCRATCH
    }

    /// How many bytes one plain move can take from the start of a vector.
    fn leading_bytes(&self, stride: isize, lanes: usize) -> usize {
        if stride == 1 { 1 << (lanes * self.element).ilog2() } else { self.element }
    }

    fn copy_register(&mut self, to: u8, from: u8) {
        if to != from {
            arm!(self; mov V(to).b16, V(from).b16);
        }
    }

    /// An unconditional branch, which reaches 128 MiB where a conditional one reaches 1.
    fn jump(&mut self) -> Jump {
        arm!(self; b 0);
        Jump(self.out.ops.len())
    }

    fn multiply_add(&mut self, to: u8, [a, b, c]: [u8; 3]) {
        let total = if to != c && (to == a || to == b) { SPARE } else { to };
        self.copy_register(total, c);
        lanewise!(self, fmla total, a, b);
        self.copy_register(to, total);
    }

    /// The three forms differ in which argument they overwrite.
    fn blend(&mut self, to: u8, [mask, masked, otherwise]: [u8; 3]) {
        if to == otherwise {
            arm!(self; bit V(to).b16, V(masked).b16, V(mask).b16);
        } else if to == masked {
            arm!(self; bif V(to).b16, V(otherwise).b16, V(mask).b16);
        } else {
            self.copy_register(to, mask);
            arm!(self; bsl V(to).b16, V(masked).b16, V(otherwise).b16);
        }
    }
}

impl Isa for Neon {
    fn resources(&self) -> Resources {
        Resources {
            vector_registers: SPARE.into(),
            words: WORDS.len(),
            reach: 0..1 << 13,
            reads_memory: false,
            can_scale: false,
        }
    }

    fn code(&self) -> &[u8] {
        &self.out.ops
    }

    fn enter(&mut self) {
        arm!(self; stp x29, x30, [sp, -16]!; mov x29, sp);
        (19..29u8).step_by(2).for_each(|first| arm!(self; stp X(first), X(first + 1), [sp, -16]!));
        (8..16u8).step_by(2).for_each(|first| arm!(self; stp D(first), D(first + 1), [sp, -16]!));
        arm!(self; mov X(WORDS[Word::FRAME.0]), x0);
    }

    fn leave(&mut self) {
        (8..16u8).step_by(2).rev().for_each(|first| arm!(self; ldp D(first), D(first + 1), [sp], 16));
        (19..29u8).step_by(2).rev().for_each(|first| arm!(self; ldp X(first), X(first + 1), [sp], 16));
        arm!(self; ldp x29, x30, [sp], 16; ret);
    }

    fn set(&mut self, to: Word, value: isize) {
        self.set_register(WORDS[to.0], value);
    }

    fn point(&mut self, to: Word, Address(base, distance): Address) {
        self.add(WORDS[to.0], WORDS[base.0], distance);
    }

    fn add_multiple(&mut self, to: Word, of: Word, factor: isize) {
        self.set_register(SCRATCH, factor);
        arm!(self; madd X(WORDS[to.0]), X(WORDS[of.0]), X(SCRATCH), X(WORDS[to.0]));
    }

    fn load_word(&mut self, to: Word, from: Address) {
        let (base, offset) = self.memory(from, 8);
        arm!(self; ldr X(WORDS[to.0]), [XSP(base), offset]);
    }

    fn store_word(&mut self, to: Address, from: Word) {
        let (base, offset) = self.memory(to, 8);
        arm!(self; str X(WORDS[from.0]), [XSP(base), offset]);
    }

    fn count_down(&mut self, counter: Word) -> Jump {
        let counter = WORDS[counter.0];
        arm!(self; sub XSP(counter), XSP(counter), 1; cbz X(counter), 8);
        self.jump()
    }

    fn jump_if_clear(&mut self, mask: usize, lanes: usize) -> Jump {
        // Half of each lane fits an integer register, from which the lanes that do not count are shifted out.
        let unwanted = (64 - 4 * self.element * lanes) as u32;
        arm!(self; xtn V(SPARE).h4, V(mask as u8).s4; fmov x16, D(SPARE); lsl x16, x16, unwanted; cbnz x16, 8);
        self.jump()
    }

    fn call_routine(&mut self) -> Jump {
        arm!(self; bl 0);
        Jump(self.out.ops.len())
    }

    fn call_rust(&mut self, address: usize) {
        self.set_register(SCRATCH, address.cast_signed());
        arm!(self; stp x29, x30, [sp, -16]!; mov x0, X(WORDS[Word::FRAME.0]); blr x16; ldp x29, x30, [sp], 16);
    }

    fn end_routine(&mut self) {
        arm!(self; ret);
    }

    fn link(&mut self, Jump(end): Jump, target: usize) {
        // The low 26 bits of `b` and `bl` count instructions from the branch itself.
        let distance = (target as isize - (end - 4) as isize) / 4;
        assert!(distance.unsigned_abs() < 1 << 25, "a function is short");
        let field = (distance as u32 & ((1 << 26) - 1)).to_le_bytes();
        self.out.ops[end - 4..end].iter_mut().zip(field).for_each(|(byte, bits)| *byte |= bits);
    }

    fn use_vectors(&mut self, vectors: Vectors) {
        self.element = vectors.dtype.bytes();
    }

    fn load(&mut self, to: usize, from: Address, stride: isize, lanes: usize) {
        let (to, leading) = (to as u8, self.leading_bytes(stride, lanes));
        if stride == 0 {
            let base = self.exactly(from);
            return match self.element {
                4 => arm!(self; ld1r {V(to).s4 * 1}, [XSP(base)]),
                _ => arm!(self; ld1r {V(to).d2 * 1}, [XSP(base)]),
            };
        }
        let (base, offset) = self.memory(from, leading);
        match leading {
            4 => arm!(self; ldr S(to), [XSP(base), offset]),
            8 => arm!(self; ldr D(to), [XSP(base), offset]),
            _ => arm!(self; ldr Q(to), [XSP(base), offset]),
        }
        for lane in leading / self.element..lanes {
            let (base, lane) =
                (self.exactly(from.plus(stride * (lane * self.element) as isize)), lane as u32);
            match self.element {
                4 => arm!(self; ld1 {V(to).s * 1}[lane], [XSP(base)]),
                _ => arm!(self; ld1 {V(to).d * 1}[lane], [XSP(base)]),
            }
        }
    }

    fn store(&mut self, to: Address, from: usize, stride: isize, lanes: usize) {
        let (from, leading) = (from as u8, self.leading_bytes(stride, lanes));
        let (base, offset) = self.memory(to, leading);
        match leading {
            4 => arm!(self; str S(from), [XSP(base), offset]),
            8 => arm!(self; str D(from), [XSP(base), offset]),
            _ => arm!(self; str Q(from), [XSP(base), offset]),
        }
        for lane in leading / self.element..lanes {
            let (base, lane) = (self.exactly(to.plus(stride * (lane * self.element) as isize)), lane as u32);
            match self.element {
                4 => arm!(self; st1 {V(from).s * 1}[lane], [XSP(base)]),
                _ => arm!(self; st1 {V(from).d * 1}[lane], [XSP(base)]),
            }
        }
    }

    fn copy(&mut self, to: usize, from: Source) {
        match from {
            Source::Register(from) => self.copy_register(to as u8, from as u8),
            Source::Memory(from) => self.load(to, from, 1, 16 / self.element),
        }
    }

    fn apply(&mut self, primitive: Primitive, to: usize, arguments: [Source; 3]) {
        use Primitive as P;
        let registers @ [a, b, _] = arguments.map(|source| match source {
            Source::Register(index) => index as u8,
            Source::Memory(_) => unreachable!("NEON's arithmetic does not read memory"),
        });
        let to = to as u8;
        match primitive {
            P::Add => lanewise!(self, fadd to, a, b),
            P::Sub => lanewise!(self, fsub to, a, b),
            P::Mul => lanewise!(self, fmul to, a, b),
            P::Div => lanewise!(self, fdiv to, a, b),
            P::MulAdd => self.multiply_add(to, registers),
            P::Scale => unreachable!("NEON does not offer it"),
            P::Sqrt => lanewise!(self, fsqrt to, a),
            P::Round => lanewise!(self, frintn to, a),
            P::Floor => lanewise!(self, frintm to, a),
            P::Ceil => lanewise!(self, frintp to, a),
            P::Trunc => lanewise!(self, frintz to, a),
            P::AtMost | P::Min => lanewise!(self, fmin to, a, b),
            P::AtLeast | P::Max => lanewise!(self, fmax to, a, b),
            P::Eq => lanewise!(self, fcmeq to, a, b),
            P::Ne => {
                lanewise!(self, fcmeq to, a, b);
                arm!(self; mvn V(to).b16, V(to).b16);
            }
            P::Lt => lanewise!(self, fcmgt to, b, a),
            P::Le => lanewise!(self, fcmge to, b, a),
            P::Blend => self.blend(to, registers),
            P::And => arm!(self; and V(to).b16, V(a).b16, V(b).b16),
            P::Or => arm!(self; orr V(to).b16, V(a).b16, V(b).b16),
            P::Xor => arm!(self; eor V(to).b16, V(a).b16, V(b).b16),
            P::AddBits => lanewise!(self, add to, a, b),
            P::SubBits => lanewise!(self, sub to, a, b),
            P::MulHalves => arm!(self
                ; xtn V(SPARE).s2, V(a).d2
                ; xtn V(OTHER_SPARE).s2, V(b).d2
                ; umull V(to).d2, V(SPARE).s2, V(OTHER_SPARE).s2
            ),
            P::EqBits => lanewise!(self, cmeq to, a, b),
            P::LtBits => lanewise!(self, cmgt to, b, a),
            P::ShiftLeft(by) => lanewise!(self, shl to, a; u32::from(by)),
            P::ShiftRight(by) => lanewise!(self, ushr to, a; u32::from(by)),
            P::ShiftLeftBy => lanewise!(self, ushl to, a, b),
            P::ShiftRightBy => {
                lanewise!(self, neg SPARE, b);
                lanewise!(self, ushl to, a, SPARE);
            }
        }
    }

    fn mix(&mut self, to: usize, a: usize, b: usize, from_b: u16) {
        let (kept, other, from_other) = if to == b { (b, a, !from_b) } else { (a, b, from_b) };
        let (to, other) = (to as u8, other as u8);
        self.copy_register(to, kept as u8);
        for lane in (0..16 / self.element as u32).filter(|lane| from_other >> lane & 1 == 1) {
            match self.element {
                4 => arm!(self; ins V(to).s[lane], V(other).s[lane]),
                _ => arm!(self; ins V(to).d[lane], V(other).d[lane]),
            }
        }
    }

    fn swap(&mut self, to: usize, from: usize, bytes: usize) {
        let (to, from) = (to as u8, from as u8);
        match bytes {
            4 => arm!(self; rev64 V(to).s4, V(from).s4),
            _ => arm!(self; ext V(to).b16, V(from).b16, V(from).b16, 8),
        }
    }
}
