//! AVX2 with FMA: 16 registers of 32 bytes.

use iced_x86::Mnemonic::{self, *};
use iced_x86::Register::EAX;

use super::encoder::Operand::{self, Byte};
use super::vectors::UNORDERED;
use super::{ByWidth, Extension, Isa, Source, X86};

pub struct Avx2;

impl Extension for Avx2 {
    const SPARE: usize = 15;
    const CAN_SCALE: bool = false;
    const ROUND: ByWidth = [Vroundps, Vroundpd];
    const INSERT: Mnemonic = Vinsertf128;
    const EXTRACT: Mnemonic = Vextractf128;

    fn compare(x86: &mut X86<Self>, mnemonic: Mnemonic, to: usize, operands: &[Operand]) {
        x86.emit(mnemonic, &[&[x86.vector(to)], operands].concat());
    }

    fn blend(x86: &mut X86<Self>, to: usize, [mask, masked, otherwise]: [Source; 3]) {
        let (mask, otherwise, masked) =
            (x86.in_register(mask), x86.in_register(otherwise), x86.operand(masked));
        x86.emit(x86.pick([Vblendvps, Vblendvpd]), &[x86.vector(to), otherwise, masked, mask]);
    }

    fn extreme(x86: &mut X86<Self>, mnemonics: ByWidth, to: usize, a: Source, b: Source) {
        let (to, spare) = (x86.vector(to), x86.vector(Self::SPARE));
        x86.copy(Self::SPARE, a);
        let b = x86.operand(b);
        x86.emit(x86.pick(mnemonics), &[to, spare, b]);
        // A mask of all ones is a NaN.
        x86.emit(x86.pick([Vcmpps, Vcmppd]), &[spare, spare, spare, Byte(UNORDERED)]);
        x86.emit(Vorps, &[to, to, spare]);
    }

    fn mix(x86: &mut X86<Self>, to: usize, a: usize, b: usize, from_b: u16) {
        let operands = [x86.vector(to), x86.vector(a), x86.vector(b), Byte(from_b as u8)];
        x86.emit(x86.pick([Vblendps, Vblendpd]), &operands);
    }

    fn gather_bits(x86: &mut X86<Self>, mask: usize) {
        x86.emit(x86.pick([Vmovmskps, Vmovmskpd]), &[Operand::Register(EAX), x86.vector(mask)]);
    }
}
