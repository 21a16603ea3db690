//! What the code generator asks of an instruction set. Everything outside this folder is the same for all of them.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

use blocksparse_simd::InstructionSet;

use crate::cpu::kernel::lane::Primitive;
use crate::ir::DType;

/// An integer register, by a number that each set maps to one of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word(pub usize);

impl Word {
    /// The only one that a call to Rust preserves.
    pub const FRAME: Self = Self(0);
    pub const LOCAL: Self = Self(1);
    pub const SHARED: Self = Self(2);
    pub const CONSTANTS: Self = Self(3);
    pub const SLOT: Self = Self(4);
    /// The turns left in the innermost loop.
    pub const TURNS: Self = Self(5);
    pub const TEMPORARY: Self = Self(6);
    /// From here on they hold pointers.
    pub const FIRST_FREE: usize = 7;
}

/// So many bytes past what a register points to. Any distance is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub Word, pub isize);

impl Address {
    pub fn plus(self, bytes: isize) -> Self {
        Self(self.0, self.1 + bytes)
    }
}

/// Where a whole vector is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Register(usize),
    Memory(Address),
}

/// The vectors that a stretch of code works on: a power of two from 16 bytes up to the set's widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vectors {
    pub dtype: DType,
    pub bytes: usize,
}

impl Vectors {
    pub fn lanes(self) -> usize {
        self.bytes / self.dtype.bytes()
    }
}

/// The end of a jump or a call whose target is set by [`Isa::link`].
#[must_use]
pub struct Jump(pub usize);

pub struct Resources {
    /// Those that may hold values. A set keeps any others for itself.
    pub vector_registers: usize,
    pub words: usize,
    /// The distances from a register that cost no further instruction.
    pub reach: Range<isize>,
    /// Whether one argument of [`Isa::apply`] may be in memory.
    pub reads_memory: bool,
    /// Whether it has [`Primitive::Scale`].
    pub can_scale: bool,
}

/// An assembler. A result may go to the register of any argument, and no other register changes.
pub trait Isa {
    fn resources(&self) -> Resources;

    fn code(&self) -> &[u8];

    /// Starts a function of one argument, which goes to [`Word::FRAME`].
    fn enter(&mut self);

    fn leave(&mut self);

    fn set(&mut self, to: Word, value: isize);

    /// `to = address`.
    fn point(&mut self, to: Word, address: Address);

    /// `to += factor · of`.
    fn add_multiple(&mut self, to: Word, of: Word, factor: isize);

    fn load_word(&mut self, to: Word, from: Address);

    fn store_word(&mut self, to: Address, from: Word);

    /// Subtracts 1, and jumps unless that leaves 0.
    fn count_down(&mut self, counter: Word) -> Jump;

    /// Jumps if the first `lanes` lanes of a mask are all clear.
    fn jump_if_clear(&mut self, mask: usize, lanes: usize) -> Jump;

    /// Calls a routine of this code, which ends with [`Self::end_routine`].
    fn call_routine(&mut self) -> Jump;

    /// From a routine, calls the Rust function at `address` with the frame. That may change any other register.
    fn call_rust(&mut self, address: usize);

    fn end_routine(&mut self);

    fn link(&mut self, jump: Jump, target: usize);

    /// Holds for all the vector instructions that follow.
    fn use_vectors(&mut self, vectors: Vectors);

    /// Loads `lanes` elements, `stride` elements apart, and touches no others. The other lanes are cleared, but a
    /// stride of 0 fills them all.
    fn load(&mut self, to: usize, from: Address, stride: isize, lanes: usize);

    /// Stores `lanes` elements, `stride` elements apart, and touches no others.
    fn store(&mut self, to: Address, from: usize, stride: isize, lanes: usize);

    fn copy(&mut self, to: usize, from: Source);

    /// The last argument is repeated to make three.
    fn apply(&mut self, primitive: Primitive, to: usize, arguments: [Source; 3]);

    /// The lanes of `b` whose bits are set in `from_b`, and the others of `a`.
    fn mix(&mut self, to: usize, a: usize, b: usize, from_b: u16);

    /// Swaps neighbouring groups of so many bytes.
    fn swap(&mut self, to: usize, from: usize, bytes: usize);
}

/// Defines a function, or a type of one, with the calling convention that generated code follows.
/// Windows has its own on x86-64, but Rust can use this one there too.
macro_rules! native {
    ($(#[$about:meta])* $visibility:vis fn $($rest:tt)*) => {
        #[cfg(target_arch = "x86_64")]
        $(#[$about])* $visibility extern "sysv64" fn $($rest)*
        #[cfg(not(target_arch = "x86_64"))]
        $(#[$about])* $visibility extern "C" fn $($rest)*
    };
    (type $name:ident = fn $arguments:tt) => {
        #[cfg(target_arch = "x86_64")]
        type $name = unsafe extern "sysv64" fn $arguments;
        #[cfg(not(target_arch = "x86_64"))]
        type $name = unsafe extern "C" fn $arguments;
    };
}
pub(super) use native;

/// `None` for a set that is interpreted.
pub fn assembler(set: InstructionSet) -> Option<Box<dyn Isa>> {
    match set {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 => Some(Box::new(x86::X86::<x86::Avx2>::new())),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 => Some(Box::new(x86::X86::<x86::Avx512>::new())),
        #[cfg(target_arch = "aarch64")]
        InstructionSet::Neon => Some(Box::new(neon::Neon::new())),
        _ => None,
    }
}
