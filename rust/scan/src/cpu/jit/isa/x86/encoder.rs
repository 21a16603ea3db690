//! Encodes x86-64 instructions with `iced-x86`, which has a name for each form of each. This finds the form.

use std::cell::RefCell;

use iced_x86::{Code, IcedError, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Register(Register),
    /// A base, an index or `Register::None`, and a displacement.
    Memory(Register, Register, i32),
    Byte(u8),
}

impl Operand {
    /// What stands for all the operands that take the same form.
    fn class(self) -> Self {
        match self {
            Self::Register(register) => {
                let firsts = [Register::XMM0, Register::YMM0, Register::ZMM0];
                let mut banks = firsts.into_iter().flat_map(|first| [first, first + 16]);
                Self::Register(
                    banks.find(|&bank| bank <= register && register <= bank + 15).unwrap_or(register),
                )
            }
            Self::Memory(..) => Self::Memory(Register::RAX, Register::None, 0),
            Self::Byte(_) => Self::Byte(0),
        }
    }
}

/// A mnemonic, the classes of its operands, and its mask register.
type Form = (Mnemonic, [Option<Operand>; 4], Register);

thread_local! {
    /// Finding a form takes as long as encoding hundreds of instructions.
    static FORMS: RefCell<FxHashMap<Form, Code>> = RefCell::default();
}

pub struct Encoder {
    inner: iced_x86::Encoder,
    pub code: Vec<u8>,
}

fn instruction(code: Code, operands: &[Operand], mask: Register) -> Instruction {
    let mut made = Instruction::default();
    made.set_code(code);
    made.set_op_mask(mask);
    for (at, &operand) in (0..).zip(operands) {
        match operand {
            Operand::Register(register) => made.set_op_register(at, register),
            Operand::Memory(base, index, displacement) => {
                made.set_op_kind(at, OpKind::Memory);
                made.set_memory_base(base);
                made.set_memory_index(index);
                made.set_memory_displacement64(i64::from(displacement).cast_unsigned());
                made.set_memory_displ_size(u32::from(displacement != 0));
            }
            Operand::Byte(byte) => {
                made.set_op_kind(at, OpKind::Immediate8);
                made.set_immediate8(byte);
            }
        }
    }
    made
}

fn find(mnemonic: Mnemonic, operands: &[Operand], mask: Register) -> Code {
    let mut fitting = Code::values().filter(|code| code.mnemonic() == mnemonic).filter(|&code| {
        let trial = instruction(code, operands, mask);
        trial.op_count() as usize == operands.len() && iced_x86::Encoder::new(64).encode(&trial, 0).is_ok()
    });
    // AVX2's forms come first and are shorter. Only AVX-512's take a mask.
    let found = if mask == Register::None { fitting.next() } else { fitting.next_back() };
    found.expect("the instruction has such a form")
}

impl Encoder {
    pub fn new() -> Self {
        Self { inner: iced_x86::Encoder::new(64), code: Vec::new() }
    }

    pub fn put(&mut self, instruction: Result<Instruction, IcedError>) {
        let at = self.code.len() as u64;
        self.inner.set_buffer(std::mem::take(&mut self.code));
        instruction.and_then(|each| self.inner.encode(&each, at)).expect("the operands suit the code");
        self.code = self.inner.take_buffer();
    }

    pub fn emit(&mut self, mnemonic: Mnemonic, operands: &[Operand]) {
        self.emit_masked(mnemonic, operands, Register::None);
    }

    pub fn emit_masked(&mut self, mnemonic: Mnemonic, operands: &[Operand], mask: Register) {
        let form = (mnemonic, std::array::from_fn(|at| operands.get(at).map(|each| each.class())), mask);
        let code = FORMS
            .with_borrow_mut(|forms| *forms.entry(form).or_insert_with(|| find(mnemonic, operands, mask)));
        self.put(Ok(instruction(code, operands, mask)));
    }
}
