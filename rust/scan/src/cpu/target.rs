//! The machine that a plan is made for.

use std::fmt;

use blocksparse_simd::InstructionSet;

use super::jit;
use crate::ir::DType;

/// What runs a plan's fused loops: machine code for an instruction set that this machine has, or the interpreter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target(InstructionSet);

impl Target {
    pub fn current() -> Self {
        Self(if jit::is_allowed() { InstructionSet::current() } else { InstructionSet::Portable })
    }

    /// The interpreter comes first.
    #[cfg(test)]
    pub fn available() -> impl Iterator<Item = Self> {
        InstructionSet::available().map(Self)
    }

    pub fn set(self) -> InstructionSet {
        self.0
    }

    pub fn is_compiled(self) -> bool {
        self.0 != InstructionSet::Portable
    }

    pub fn vector_bytes(self) -> usize {
        match self.0 {
            InstructionSet::Neon => 16,
            // The interpreter needs runs this long to pay for its dispatch.
            InstructionSet::Portable | InstructionSet::Avx2 => 32,
            InstructionSet::Avx512 => 64,
        }
    }

    pub fn lanes(self, dtype: DType) -> usize {
        self.vector_bytes() / dtype.bytes()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.is_compiled(), jit::is_allowed()) {
            (true, _) => write!(out, "compiled for {}", self.0.name()),
            (false, true) => write!(out, "interpreted, for want of AVX2 or NEON"),
            (false, false) => write!(out, "interpreted, since the system forbids this process to make code"),
        }
    }
}
