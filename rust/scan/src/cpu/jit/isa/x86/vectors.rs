//! Vector arithmetic, loads and stores.
//!
//! A partial vector moves in plain pieces, never under a mask: a load can then take its value straight from the store
//! of the step before.

use iced_x86::Mnemonic::{self, *};
use iced_x86::Register;

use super::encoder::Operand::{self, Byte};
use super::{Address, ByWidth, Extension, Isa, Primitive, Source, X86};

/// The predicates of `vcmpps`.
pub const EQUAL: u8 = 0;
const LESS: u8 = 1;
const LESS_OR_EQUAL: u8 = 2;
pub const UNORDERED: u8 = 3;
const NOT_EQUAL: u8 = 4;

fn sized(index: usize, bytes: usize) -> Operand {
    Operand::Register([Register::XMM0, Register::YMM0, Register::ZMM0][bytes / 32] + index as u32)
}

fn xmm(index: usize) -> Operand {
    sized(index, 16)
}

impl<E: Extension> X86<E> {
    pub(super) fn vector(&self, index: usize) -> Operand {
        sized(index, self.vectors.bytes)
    }

    pub(super) fn pick(&self, mnemonics: ByWidth) -> Mnemonic {
        mnemonics[self.element() / 8]
    }

    fn element(&self) -> usize {
        self.vectors.dtype.bytes()
    }

    pub(super) fn operand(&mut self, source: Source) -> Operand {
        match source {
            Source::Register(index) => self.vector(index),
            Source::Memory(address) => self.memory(address),
        }
    }

    /// By way of the spare register, if it is in memory.
    pub(super) fn in_register(&mut self, source: Source) -> Operand {
        if let Source::Memory(_) = source {
            self.copy(E::SPARE, source);
            return self.vector(E::SPARE);
        }
        self.operand(source)
    }

    /// Only the second of two operands may be in memory.
    fn pair(&mut self, a: Source, b: Source, commutes: bool) -> [Operand; 2] {
        let (a, b) = if commutes && matches!(a, Source::Memory(_)) { (b, a) } else { (a, b) };
        [self.in_register(a), self.operand(b)]
    }

    /// The three forms differ in which argument they overwrite, and in which may be in memory.
    fn multiply_add(&mut self, to: usize, [mut a, mut b, c]: [Source; 3]) {
        let result = Source::Register(to);
        if c == result {
            let [a, b] = self.pair(a, b, true);
            return self.emit(self.pick([Vfmadd231ps, Vfmadd231pd]), &[self.vector(to), a, b]);
        }
        if a != result && (b == result || matches!(b, Source::Memory(_))) {
            (a, b) = (b, a);
        }
        self.copy(to, a);
        let (mnemonics, [first, second]) = match b {
            Source::Memory(_) => ([Vfmadd132ps, Vfmadd132pd], self.pair(c, b, false)),
            Source::Register(_) => ([Vfmadd213ps, Vfmadd213pd], self.pair(b, c, false)),
        };
        self.emit(self.pick(mnemonics), &[self.vector(to), first, second]);
    }

    pub(super) fn primitive(&mut self, primitive: Primitive, to: usize, arguments @ [a, b, _]: [Source; 3]) {
        use Primitive as P;
        let binary = |x86: &mut Self, mnemonics: ByWidth, commutes: bool| {
            let [a, b] = x86.pair(a, b, commutes);
            x86.emit(x86.pick(mnemonics), &[x86.vector(to), a, b]);
        };
        let unary = |x86: &mut Self, mnemonics: ByWidth, byte: u8| {
            let a = x86.in_register(a);
            x86.emit(x86.pick(mnemonics), &[x86.vector(to), a, Byte(byte)]);
        };
        let compare = |x86: &mut Self, mnemonics: ByWidth, [a, b]: [Source; 2], predicate: Option<u8>| {
            let pair = x86.pair(a, b, matches!(predicate, Some(EQUAL | NOT_EQUAL)));
            let operands: Vec<Operand> = pair.into_iter().chain(predicate.map(Byte)).collect();
            E::compare(x86, x86.pick(mnemonics), to, &operands);
        };
        // Bit 3 keeps a rounding from raising the inexact flag.
        let (floats, quietly) = ([Vcmpps, Vcmppd], 8);
        match primitive {
            P::Add => binary(self, [Vaddps, Vaddpd], true),
            P::Sub => binary(self, [Vsubps, Vsubpd], false),
            P::Mul => binary(self, [Vmulps, Vmulpd], true),
            P::Div => binary(self, [Vdivps, Vdivpd], false),
            P::MulAdd => self.multiply_add(to, arguments),
            P::Scale => binary(self, [Vscalefps, Vscalefpd], false),
            P::Sqrt => {
                let a = self.operand(a);
                self.emit(self.pick([Vsqrtps, Vsqrtpd]), &[self.vector(to), a]);
            }
            P::Round => unary(self, E::ROUND, quietly),
            P::Floor => unary(self, E::ROUND, quietly | 1),
            P::Ceil => unary(self, E::ROUND, quietly | 2),
            P::Trunc => unary(self, E::ROUND, quietly | 3),
            P::AtMost => binary(self, [Vminps, Vminpd], false),
            P::AtLeast => binary(self, [Vmaxps, Vmaxpd], false),
            P::Min => E::extreme(self, [Vminps, Vminpd], to, a, b),
            P::Max => E::extreme(self, [Vmaxps, Vmaxpd], to, a, b),
            P::Eq => compare(self, floats, [a, b], Some(EQUAL)),
            P::Ne => compare(self, floats, [a, b], Some(NOT_EQUAL)),
            P::Lt => compare(self, floats, [a, b], Some(LESS)),
            P::Le => compare(self, floats, [a, b], Some(LESS_OR_EQUAL)),
            P::Blend => E::blend(self, to, arguments),
            P::And => binary(self, [Vandps, Vandpd], true),
            P::Or => binary(self, [Vorps, Vorpd], true),
            P::Xor => binary(self, [Vxorps, Vxorpd], true),
            P::AddBits => binary(self, [Vpaddd, Vpaddq], true),
            P::SubBits => binary(self, [Vpsubd, Vpsubq], false),
            P::MulHalves => binary(self, [Vpmuludq; 2], true),
            P::EqBits => compare(self, [Vpcmpeqd, Vpcmpeqq], [a, b], None),
            P::LtBits => compare(self, [Vpcmpgtd, Vpcmpgtq], [b, a], None),
            P::ShiftLeft(by) => unary(self, [Vpslld, Vpsllq], by),
            P::ShiftRight(by) => unary(self, [Vpsrld, Vpsrlq], by),
            P::ShiftLeftBy => binary(self, [Vpsllvd, Vpsllvq], false),
            P::ShiftRightBy => binary(self, [Vpsrlvd, Vpsrlvq], false),
        }
    }

    pub(super) fn broadcast(&mut self, to: usize, from: Address) {
        let from = self.memory(from);
        let wide = if self.vectors.bytes == 16 { Vmovddup } else { Vbroadcastsd };
        self.emit(self.pick([Vbroadcastss, wide]), &[self.vector(to), from]);
    }

    /// The move that takes the most lanes from the start of a vector at once, and its bytes.
    fn leading_move(&self, stride: isize, lanes: usize) -> (Mnemonic, usize) {
        let bytes = if stride == 1 { 1 << (lanes * self.element()).ilog2() } else { self.element() };
        ([Vmovss, Vmovsd, Vmovups][(bytes / 8).min(2)], bytes)
    }

    /// The groups of 16 bytes past the first `done` bytes: the number of each, where it lies, and its lanes.
    fn quarters(
        &self,
        start: Address,
        stride: isize,
        lanes: usize,
        done: usize,
    ) -> Vec<(u8, Address, usize)> {
        let each = 16 / self.element();
        let quarter =
            |at: usize| (at as u8, start.plus(16 * at as isize * stride), each.min(lanes - at * each));
        (done.div_ceil(16)..lanes.div_ceil(each)).map(quarter).collect()
    }

    pub(super) fn load_pieces(&mut self, to: usize, from: Address, stride: isize, lanes: usize) {
        let ((mnemonic, leading), element) = (self.leading_move(stride, lanes), self.element());
        let start = self.memory(from);
        self.emit(mnemonic, &[sized(to, leading), start]);
        for lane in leading / element..lanes.min(16 / element) {
            let from = self.memory(from.plus(stride * (lane * element) as isize));
            match element {
                4 => self.emit(Vinsertps, &[xmm(to), xmm(to), from, Byte((lane as u8) << 4)]),
                _ => self.emit(Vmovhpd, &[xmm(to), xmm(to), from]),
            }
        }
        for (quarter, from, lanes) in self.quarters(from, stride, lanes, leading) {
            self.load_pieces(E::SPARE, from, stride, lanes);
            self.emit(E::INSERT, &[self.vector(to), self.vector(to), xmm(E::SPARE), Byte(quarter)]);
        }
    }

    pub(super) fn store_pieces(&mut self, to: Address, from: usize, stride: isize, lanes: usize) {
        let ((mnemonic, leading), element) = (self.leading_move(stride, lanes), self.element());
        let start = self.memory(to);
        self.emit(mnemonic, &[start, sized(from, leading)]);
        for lane in leading / element..lanes.min(16 / element) {
            let to = self.memory(to.plus(stride * (lane * element) as isize));
            match element {
                4 => self.emit(Vextractps, &[to, xmm(from), Byte(lane as u8)]),
                _ => self.emit(Vmovhpd, &[to, xmm(from)]),
            }
        }
        for (quarter, to, lanes) in self.quarters(to, stride, lanes, leading) {
            self.emit(E::EXTRACT, &[xmm(E::SPARE), self.vector(from), Byte(quarter)]);
            self.store_pieces(to, E::SPARE, stride, lanes);
        }
    }
}
