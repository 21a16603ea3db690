//! Machine instructions, by way of the `iced-x86` encoder, and the layout of a compiled function's stack frame.

use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, Register};

use super::Constant;
use crate::ir::DType;

/// The one vector register that holds no value, for the halves of partial loads and stores.
const SPARE: usize = 15;
pub const VALUE_REGISTERS: usize = SPARE;
pub const CONSTANTS: Register = Register::R12;

/// Offsets from the stack pointer, which is a multiple of 32.
pub mod frame {
    /// The three vectors that `Primitive::Exact` takes. The first is replaced by its result.
    pub const EXACT: isize = 0;
    pub const SLOTS_LEFT: isize = 96;
    pub const DIRECTION: isize = 104;
    /// Where a call of `Primitive::Exact` saves the vector registers, and then the others.
    pub const SAVED: isize = 128;
    /// The turns left in each outer loop.
    pub const COUNTERS: isize = SAVED + 16 * 32 + 128;
    /// The pointers that have no register.
    pub const POINTERS: isize = COUNTERS + 32 * 8;
    pub const SPILLS: isize = POINTERS + 160 * 8;
}

/// `displacement` bytes past what a register points to.
#[derive(Clone, Copy, Debug)]
pub struct Address(pub Register, pub isize);

impl Address {
    pub fn stack(offset: isize) -> Self {
        Self(Register::RSP, offset)
    }

    pub fn plus(self, bytes: isize) -> Self {
        Self(self.0, self.1 + bytes)
    }

    pub fn operand(self) -> MemoryOperand {
        MemoryOperand::with_base_displ(self.0, self.1 as i64)
    }
}

/// The last operand of a vector instruction, which may be in memory.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Register(usize),
    Memory(Address),
}

pub fn ymm(index: usize) -> Register {
    Register::YMM0 + index as u32
}

fn xmm(index: usize) -> Register {
    Register::XMM0 + index as u32
}

pub struct Assembler {
    encoder: Encoder,
    pub code: Vec<u8>,
    pub constants: Vec<Constant>,
    /// The most spill slots that any block needs.
    pub spills: usize,
}

/// Emits one instruction. Memory operands are given as `Address::operand()`.
macro_rules! emit {
    ($assembler:expr, $code:expr) => {
        $assembler.put(Ok(iced_x86::Instruction::with($code)))
    };
    ($assembler:expr, $code:expr, $a:expr) => {
        $assembler.put(iced_x86::Instruction::with1($code, $a))
    };
    ($assembler:expr, $code:expr, $a:expr, $b:expr) => {
        $assembler.put(iced_x86::Instruction::with2($code, $a, $b))
    };
    ($assembler:expr, $code:expr, $a:expr, $b:expr, $c:expr) => {
        $assembler.put(iced_x86::Instruction::with3($code, $a, $b, $c))
    };
    ($assembler:expr, $code:expr, $a:expr, $b:expr, $c:expr, $d:expr) => {
        $assembler.put(iced_x86::Instruction::with4($code, $a, $b, $c, $d))
    };
}
pub(super) use emit;

/// Like `emit!`, for an instruction in which a `Source` stands between two lists of operands.
macro_rules! emit_from {
    ($assembler:expr, $code:expr, [$($before:expr),*], $source:expr $(, $after:expr)?) => {
        match $source {
            Source::Register(index) => emit!($assembler, $code, $($before,)* ymm(index) $(, $after)?),
            Source::Memory(address) => emit!($assembler, $code, $($before,)* address.operand() $(, $after)?),
        }
    };
}
pub(super) use emit_from;

impl Assembler {
    pub fn new() -> Self {
        Self { encoder: Encoder::new(64), code: Vec::new(), constants: Vec::new(), spills: 0 }
    }

    pub fn put(&mut self, instruction: Result<Instruction, IcedError>) {
        let at = self.code.len() as u64;
        self.encoder.set_buffer(std::mem::take(&mut self.code));
        instruction
            .and_then(|instruction| self.encoder.encode(&instruction, at))
            .expect("the operands suit the code");
        self.code = self.encoder.take_buffer();
    }

    /// A jump or a call to code that has been emitted.
    pub fn branch(&mut self, code: Code, target: usize) {
        self.put(Instruction::with_branch(code, target as u64));
    }

    /// Overwrites the four bytes that end at `end`, which is how an instruction's last operand is filled in late.
    pub fn patch(&mut self, end: usize, value: usize) {
        self.code[end - 4..end].copy_from_slice(&(value as u32).to_le_bytes());
    }

    pub fn constant(&mut self, dtype: DType, bits: u64) -> Address {
        let constant = Constant([if dtype == DType::F32 { bits << 32 | bits } else { bits }; 4]);
        let index = self.constants.iter().position(|known| *known == constant).unwrap_or_else(|| {
            self.constants.push(constant);
            self.constants.len() - 1
        });
        Address(CONSTANTS, (index * size_of::<Constant>()) as isize)
    }

    pub fn copy(&mut self, to: usize, from: Source) {
        if !matches!(from, Source::Register(same) if same == to) {
            emit_from!(self, Code::VEX_Vmovups_ymm_ymmm256, [ymm(to)], from);
        }
    }

    pub fn store_whole(&mut self, to: Address, from: usize) {
        emit!(self, Code::VEX_Vmovups_ymmm256_ymm, to.operand(), ymm(from));
    }

    /// Loads `lanes` elements, `stride` elements apart, and touches no others. A stride of 0 fills every lane.
    pub fn load(&mut self, dtype: DType, to: usize, from: Address, stride: isize, lanes: usize) {
        let half = dtype.lanes() / 2;
        match (stride, dtype) {
            (0, DType::F32) => emit!(self, Code::VEX_Vbroadcastss_ymm_m32, ymm(to), from.operand()),
            (0, _) => emit!(self, Code::VEX_Vbroadcastsd_ymm_m64, ymm(to), from.operand()),
            (1, _) if lanes == dtype.lanes() => self.copy(to, Source::Memory(from)),
            _ => {
                self.load_half(dtype, to, from, stride, lanes.min(half));
                if lanes > half {
                    self.load_half(dtype, SPARE, from.plus(stride * 16), stride, lanes - half);
                    emit!(self, Code::VEX_Vinsertf128_ymm_ymm_xmmm128_imm8, ymm(to), ymm(to), xmm(SPARE), 1);
                }
            }
        }
    }

    /// How many bytes of a half vector one plain move can take.
    fn leading_bytes(dtype: DType, stride: isize, lanes: usize) -> usize {
        if stride == 1 { 1 << (lanes * dtype.bytes()).ilog2() } else { dtype.bytes() }
    }

    fn load_half(&mut self, dtype: DType, to: usize, from: Address, stride: isize, lanes: usize) {
        let (to, leading) = (xmm(to), Self::leading_bytes(dtype, stride, lanes));
        let moves = [Code::VEX_Vmovss_xmm_m32, Code::VEX_Vmovsd_xmm_m64, Code::VEX_Vmovups_xmm_xmmm128];
        emit!(self, moves[leading / 8], to, from.operand());
        for lane in leading / dtype.bytes()..lanes {
            let from = from.plus(stride * (lane * dtype.bytes()) as isize).operand();
            match dtype {
                DType::F32 => {
                    emit!(self, Code::VEX_Vinsertps_xmm_xmm_xmmm32_imm8, to, to, from, (lane as u32) << 4)
                }
                _ => emit!(self, Code::VEX_Vmovhpd_xmm_xmm_m64, to, to, from),
            }
        }
    }

    /// Stores `lanes` elements, `stride` elements apart, and touches no others.
    pub fn store(&mut self, dtype: DType, to: Address, from: usize, stride: isize, lanes: usize) {
        let half = dtype.lanes() / 2;
        if stride == 1 && lanes == dtype.lanes() {
            return self.store_whole(to, from);
        }
        self.store_half(dtype, to, from, stride, lanes.min(half));
        if lanes > half {
            emit!(self, Code::VEX_Vextractf128_xmmm128_ymm_imm8, xmm(SPARE), ymm(from), 1);
            self.store_half(dtype, to.plus(stride * 16), SPARE, stride, lanes - half);
        }
    }

    fn store_half(&mut self, dtype: DType, to: Address, from: usize, stride: isize, lanes: usize) {
        let (from, leading) = (xmm(from), Self::leading_bytes(dtype, stride, lanes));
        let moves = [Code::VEX_Vmovss_m32_xmm, Code::VEX_Vmovsd_m64_xmm, Code::VEX_Vmovups_xmmm128_xmm];
        emit!(self, moves[leading / 8], to.operand(), from);
        for lane in leading / dtype.bytes()..lanes {
            let to = to.plus(stride * (lane * dtype.bytes()) as isize).operand();
            match dtype {
                DType::F32 => emit!(self, Code::VEX_Vextractps_rm32_xmm_imm8, to, from, lane as u32),
                _ => emit!(self, Code::VEX_Vmovhpd_m64_xmm, to, from),
            }
        }
    }
}
