//! AVX-512 (F, DQ and VL): 32 registers of 64 bytes. Masks are kept as vectors, and only pass through `k1`.

use iced_x86::Mnemonic::{self, *};
use iced_x86::Register::{EAX, K1, RAX};

use super::encoder::Operand::{self, Byte};
use super::vectors::EQUAL;
use super::{ByWidth, Extension, Isa, Source, X86};

const MASK: Operand = Operand::Register(K1);

pub struct Avx512;

impl Extension for Avx512 {
    const SPARE: usize = 31;
    const CAN_SCALE: bool = true;
    const ROUND: ByWidth = [Vrndscaleps, Vrndscalepd];
    const INSERT: Mnemonic = Vinsertf32x4;
    const EXTRACT: Mnemonic = Vextractf32x4;

    fn compare(x86: &mut X86<Self>, mnemonic: Mnemonic, to: usize, operands: &[Operand]) {
        x86.emit(mnemonic, &[&[MASK], operands].concat());
        x86.emit(x86.pick([Vpmovm2d, Vpmovm2q]), &[x86.vector(to), MASK]);
    }

    /// `vpternlogd` overwrites its first operand, and takes any function of three bits as a table.
    fn blend(x86: &mut X86<Self>, to: usize, arguments: [Source; 3]) {
        let rank = |&at: &usize| match arguments[at] {
            Source::Register(index) => usize::from(index != to),
            Source::Memory(_) => 2,
        };
        let mut order = [0, 1, 2];
        order.sort_by_key(rank);
        let mut columns = [0u8; 3];
        order.into_iter().zip([0xf0, 0xcc, 0xaa]).for_each(|(at, column)| columns[at] = column);
        let ([mask, masked, otherwise], [first, second, third]) = (columns, order.map(|at| arguments[at]));
        x86.copy(to, first);
        let (second, third) = (x86.in_register(second), x86.operand(third));
        x86.emit(Vpternlogd, &[x86.vector(to), second, third, Byte(mask & masked | !mask & otherwise)]);
    }

    /// The lanes in which `a` is NaN are left as they are.
    fn extreme(x86: &mut X86<Self>, mnemonics: ByWidth, to: usize, a: Source, b: Source) {
        let work = if b == Source::Register(to) { Self::SPARE } else { to };
        x86.copy(work, a);
        let (a, b) = (x86.vector(work), x86.operand(b));
        x86.emit(x86.pick([Vcmpps, Vcmppd]), &[MASK, a, a, Byte(EQUAL)]);
        x86.encoder.emit_masked(x86.pick(mnemonics), &[a, a, b], K1);
        x86.copy(to, Source::Register(work));
    }

    fn mix(x86: &mut X86<Self>, to: usize, a: usize, b: usize, from_b: u16) {
        x86.set_register(RAX, from_b as isize);
        x86.emit(Kmovw, &[MASK, Operand::Register(EAX)]);
        let operands = [to, a, b].map(|index| x86.vector(index));
        x86.encoder.emit_masked(x86.pick([Vblendmps, Vblendmpd]), &operands, K1);
    }

    fn gather_bits(x86: &mut X86<Self>, mask: usize) {
        x86.emit(x86.pick([Vpmovd2m, Vpmovq2m]), &[MASK, x86.vector(mask)]);
        x86.emit(Kmovw, &[Operand::Register(EAX), MASK]);
    }
}
