//! The memory that a kernel works in.

use std::ops::Range;

use blocksparse_simd::Executor;
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::product::Packs;
use super::{Action, CallOut, Instruction, Operand, Space};
use crate::cpu::idle::Lent;
use crate::error::{Error, Result};
use crate::ir::Op;
use crate::ir::access::reach;

/// Room for the widest vector, on a cache line of its own.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(C, align(64))]
pub struct Line(pub [u64; 8]);

/// Room that a thread keeps from one kernel to the next.
#[derive(Default)]
pub struct Scratch {
    /// Always empty: compiled code uses its capacity.
    pub frame: Vec<Line>,
    pub words: Vec<u64>,
    pub offsets: Vec<isize>,
    pub single: blocksparse_simd::Scratch<f32>,
    pub double: blocksparse_simd::Scratch<f64>,
}

impl Scratch {
    /// The most that its products' buffers grow to.
    const BYTES: usize = 256 << 10;

    pub fn lend() -> Lent<Self> {
        Lent::new(Self::BYTES, Self::default)
    }
}

/// The arrays of `Space::Table`, as one tile sees them.
#[derive(Clone, Copy, Default)]
pub struct Tables<'a> {
    pub arrays: &'a [&'a [u8]],
    pub first_row: usize,
}

/// Both arenas start on a multiple of 8 bytes.
pub struct Memory<'a> {
    pub local: &'a mut [u8],
    pub shared: &'a [u8],
    pub tables: Tables<'a>,
    pub packs: &'a Packs,
    pub scratch: &'a mut Scratch,
    pub call_out: Option<&'a CallOut<'a>>,
    /// The other threads, if they have no tiles of their own.
    pub helpers: Option<&'a dyn Executor>,
}

/// What kernels may touch: arenas of so many bytes, at slots below `slots`.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub local: usize,
    pub shared: usize,
    pub slots: usize,
    /// Whether they go through the slots from the last to the first.
    pub descending: bool,
}

impl Bounds {
    /// Compiled code checks nothing as it runs, so this is what makes it safe.
    pub fn check(&self, instruction: &Instruction) -> Result<()> {
        let fits = |operand: &Operand| {
            let (low, high) = reach(&instruction.domain, &operand.strides);
            let last = operand.offset + high + operand.step * (self.slots as isize - 1);
            let bytes = match operand.space {
                Space::Local => self.local,
                Space::Shared => self.shared,
                // A gather is not compiled, and checks its own reads.
                Space::Table { .. } if matches!(instruction.action, Action::Alone(Op::Gather)) => {
                    isize::MAX as usize
                }
                Space::Table { .. } => return false,
            };
            operand.step >= 0
                && operand.offset + low >= 0
                && last < (bytes / operand.dtype.bytes()) as isize
                && (!operand.written || operand.space == Space::Local)
        };
        match instruction.operands.iter().all(fits) {
            true => Ok(()),
            false => Err(Error::Program(format!("the planned kernel {instruction} leaves its arena"))),
        }
    }
}

/// The stretch of an arena that an operand covers.
#[derive(Clone, Debug)]
pub struct Span {
    space: Space,
    bytes: Range<usize>,
    bytes_per_step: usize,
    /// The index, within the stretch, of the domain's first point.
    pub origin: isize,
}

impl Span {
    pub fn of_operands(instruction: &Instruction) -> Vec<Self> {
        let span = |operand: &Operand| {
            let ((low, high), size) = (reach(&instruction.domain, &operand.strides), operand.dtype.bytes());
            let bytes = (operand.offset + low) as usize * size..(operand.offset + high + 1) as usize * size;
            Self { space: operand.space, bytes, bytes_per_step: operand.step as usize * size, origin: -low }
        };
        instruction.operands.iter().map(span).collect()
    }

    /// The first `len` elements from the start of `operand`.
    pub fn dense(operand: &Operand, len: usize) -> Self {
        let (start, size) = (operand.offset as usize, operand.dtype.bytes());
        let bytes = start * size..(start + len) * size;
        Self { space: operand.space, bytes, bytes_per_step: operand.step as usize * size, origin: 0 }
    }

    fn at(&self, slot: usize) -> Range<usize> {
        self.bytes.start + slot * self.bytes_per_step..self.bytes.end + slot * self.bytes_per_step
    }
}

/// All memory but the stretch that is being written.
pub struct Readable<'a> {
    below: &'a [u8],
    above: &'a [u8],
    above_start: usize,
    shared: &'a [u8],
    tables: Tables<'a>,
    slot: usize,
}

impl<'a> Readable<'a> {
    pub fn get<T: Pod>(&self, span: &Span) -> &'a [T] {
        let bytes = span.at(self.slot);
        cast_slice(match span.space {
            Space::Shared => &self.shared[bytes],
            Space::Table { number, row_bytes } => {
                &self.tables.arrays[number][self.tables.first_row * row_bytes..][bytes]
            }
            Space::Local if bytes.start < self.above_start => &self.below[bytes],
            Space::Local => &self.above[bytes.start - self.above_start..bytes.end - self.above_start],
        })
    }
}

impl Memory<'_> {
    pub fn split<T: Pod>(&mut self, written: &Span, slot: usize) -> (&mut [T], Readable<'_>, &mut Scratch) {
        let bytes = written.at(slot);
        let (rest, above) = self.local.split_at_mut(bytes.end);
        let (below, target) = rest.split_at_mut(bytes.start);
        let readable =
            Readable { below, above, above_start: bytes.end, shared: self.shared, tables: self.tables, slot };
        (cast_slice_mut(target), readable, self.scratch)
    }
}
