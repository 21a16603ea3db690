//! x86-64: the integer instructions, and the vector ones that AVX2 and AVX-512 share.

mod avx2;
mod avx512;
mod encoder;
mod vectors;

use std::marker::PhantomData;

use iced_x86::Register::{self, *};
use iced_x86::{Code, Instruction, Mnemonic};

pub use self::avx2::Avx2;
pub use self::avx512::Avx512;
use self::encoder::{Encoder, Operand};
use super::{Address, Isa, Jump, Resources, Source, Vectors, Word};
use crate::cpu::kernel::lane::Primitive;
use crate::ir::DType;

/// `rax` is kept for the assembler's own use.
const WORDS: [Register; 14] = [RBX, R15, R14, R12, R13, RCX, R11, RDX, RSI, RDI, R8, R9, R10, RBP];
/// An even number, so that the stack is aligned inside a routine.
const CALLEE_SAVED: [Register; 6] = [RBX, RBP, R12, R13, R14, R15];

/// The instruction for lanes of 4 bytes, and for lanes of 8.
type ByWidth = [Mnemonic; 2];

/// What differs between the vector extensions.
pub trait Extension: Sized {
    /// The last register, which holds no value.
    const SPARE: usize;
    const CAN_SCALE: bool;
    const ROUND: ByWidth;
    /// These move 16 bytes into and out of a wider vector.
    const INSERT: Mnemonic;
    const EXTRACT: Mnemonic;

    /// Makes a mask. `operands` are those that follow the instruction's destination.
    fn compare(x86: &mut X86<Self>, mnemonic: Mnemonic, to: usize, operands: &[Operand]);

    fn blend(x86: &mut X86<Self>, to: usize, arguments: [Source; 3]);

    /// `vminps` or `vmaxps`, but a NaN in `a` wins as well as one in `b`.
    fn extreme(x86: &mut X86<Self>, mnemonics: ByWidth, to: usize, a: Source, b: Source);

    fn mix(x86: &mut X86<Self>, to: usize, a: usize, b: usize, from_b: u16);

    /// Puts one bit for each lane of a mask in `eax`.
    fn gather_bits(x86: &mut X86<Self>, mask: usize);
}

pub struct X86<E> {
    encoder: Encoder,
    vectors: Vectors,
    extension: PhantomData<E>,
}

fn word(word: Word) -> Operand {
    Operand::Register(WORDS[word.0])
}

impl<E> X86<E> {
    pub fn new() -> Self {
        let vectors = Vectors { dtype: DType::F32, bytes: 16 };
        Self { encoder: Encoder::new(), vectors, extension: PhantomData }
    }

    fn emit(&mut self, mnemonic: Mnemonic, operands: &[Operand]) {
        self.encoder.emit(mnemonic, operands);
    }

    fn set_register(&mut self, to: Register, value: isize) {
        self.encoder.put(match u32::try_from(value) {
            Ok(short) => Instruction::with2(Code::Mov_r32_imm32, EAX + (to as u32 - RAX as u32), short),
            Err(_) => Instruction::with2(Code::Mov_r64_imm64, to, value as i64),
        });
    }

    /// The answer may rest on `rax`, so it must be used at once.
    fn memory(&mut self, Address(base, distance): Address) -> Operand {
        if let Ok(near) = i32::try_from(distance) {
            return Operand::Memory(WORDS[base.0], Register::None, near);
        }
        self.set_register(RAX, distance);
        Operand::Memory(WORDS[base.0], RAX, 0)
    }

    fn jump(&mut self, code: Code) -> Jump {
        self.encoder.put(Instruction::with_branch(code, 0));
        Jump(self.encoder.code.len())
    }
}

impl<E: Extension> Isa for X86<E> {
    fn resources(&self) -> Resources {
        Resources {
            vector_registers: E::SPARE,
            words: WORDS.len(),
            reach: -(1 << 30)..1 << 30,
            reads_memory: true,
            can_scale: E::CAN_SCALE,
        }
    }

    fn code(&self) -> &[u8] {
        &self.encoder.code
    }

    fn enter(&mut self) {
        CALLEE_SAVED.into_iter().for_each(|each| self.emit(Mnemonic::Push, &[Operand::Register(each)]));
        self.emit(Mnemonic::Mov, &[word(Word::FRAME), Operand::Register(RDI)]);
    }

    fn leave(&mut self) {
        CALLEE_SAVED.into_iter().rev().for_each(|each| self.emit(Mnemonic::Pop, &[Operand::Register(each)]));
        self.emit(Mnemonic::Vzeroupper, &[]);
        self.end_routine();
    }

    fn set(&mut self, to: Word, value: isize) {
        self.set_register(WORDS[to.0], value);
    }

    fn point(&mut self, to: Word, address: Address) {
        let address = self.memory(address);
        self.emit(Mnemonic::Lea, &[word(to), address]);
    }

    fn add_multiple(&mut self, to: Word, of: Word, factor: isize) {
        self.set_register(RAX, factor);
        self.emit(Mnemonic::Imul, &[Operand::Register(RAX), word(of)]);
        self.emit(Mnemonic::Add, &[word(to), Operand::Register(RAX)]);
    }

    fn load_word(&mut self, to: Word, from: Address) {
        let from = self.memory(from);
        self.emit(Mnemonic::Mov, &[word(to), from]);
    }

    fn store_word(&mut self, to: Address, from: Word) {
        let to = self.memory(to);
        self.emit(Mnemonic::Mov, &[to, word(from)]);
    }

    fn count_down(&mut self, counter: Word) -> Jump {
        self.emit(Mnemonic::Dec, &[word(counter)]);
        self.jump(Code::Jne_rel32_64)
    }

    fn jump_if_clear(&mut self, mask: usize, lanes: usize) -> Jump {
        E::gather_bits(self, mask);
        self.encoder.put(Instruction::with2(Code::Test_rm32_imm32, EAX, (1u32 << lanes) - 1));
        self.jump(Code::Je_rel32_64)
    }

    fn call_routine(&mut self) -> Jump {
        self.jump(Code::Call_rel32_64)
    }

    fn call_rust(&mut self, address: usize) {
        self.emit(Mnemonic::Vzeroupper, &[]);
        self.emit(Mnemonic::Mov, &[Operand::Register(RDI), word(Word::FRAME)]);
        self.set_register(RAX, address.cast_signed());
        self.emit(Mnemonic::Call, &[Operand::Register(RAX)]);
    }

    fn end_routine(&mut self) {
        self.encoder.put(Ok(Instruction::with(Code::Retnq)));
    }

    fn link(&mut self, Jump(end): Jump, target: usize) {
        let distance = i32::try_from(target as isize - end as isize).expect("a function is short");
        self.encoder.code[end - 4..end].copy_from_slice(&distance.to_le_bytes());
    }

    fn use_vectors(&mut self, vectors: Vectors) {
        self.vectors = vectors;
    }

    fn load(&mut self, to: usize, from: Address, stride: isize, lanes: usize) {
        match stride {
            0 => self.broadcast(to, from),
            _ => self.load_pieces(to, from, stride, lanes),
        }
    }

    fn store(&mut self, to: Address, from: usize, stride: isize, lanes: usize) {
        self.store_pieces(to, from, stride, lanes);
    }

    fn copy(&mut self, to: usize, from: Source) {
        if from != Source::Register(to) {
            let from = self.operand(from);
            self.emit(Mnemonic::Vmovups, &[self.vector(to), from]);
        }
    }

    fn apply(&mut self, primitive: Primitive, to: usize, arguments: [Source; 3]) {
        self.primitive(primitive, to, arguments);
    }

    fn mix(&mut self, to: usize, a: usize, b: usize, from_b: u16) {
        E::mix(self, to, a, b, from_b);
    }

    fn swap(&mut self, to: usize, from: usize, bytes: usize) {
        let (to, from) = (self.vector(to), self.vector(from));
        let [neighbours, pairs] = [0b10_11_00_01, 0b01_00_11_10].map(Operand::Byte);
        match bytes {
            4 => self.emit(Mnemonic::Vpshufd, &[to, from, neighbours]),
            8 => self.emit(Mnemonic::Vpshufd, &[to, from, pairs]),
            16 => self.emit(Mnemonic::Vpermpd, &[to, from, pairs]),
            _ => self.emit(Mnemonic::Vshuff32x4, &[to, from, from, pairs]),
        }
    }
}
