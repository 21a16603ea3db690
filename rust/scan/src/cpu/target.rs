//! The machine that a plan is made for.

use blocksparse_simd::InstructionSet;

use crate::ir::DType;

/// What runs a plan's fused loops: machine code for one instruction set, or the interpreter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target(InstructionSet);

impl Target {
    pub fn current() -> Self {
        Self(InstructionSet::current())
    }

    pub fn is_compiled(self) -> bool {
        self.0 != InstructionSet::Portable
    }

    pub fn vector_bytes(self) -> usize {
        32
    }

    pub fn lanes(self, dtype: DType) -> usize {
        self.vector_bytes() / dtype.bytes()
    }
}
