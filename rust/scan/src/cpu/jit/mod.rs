//! Compiles loop nests to x86-64 machine code with AVX2 and FMA.
//!
//! A nest's shape is known in full, so short axes are unrolled, ragged ends need no masks, and values and running
//! folds stay in registers. For the sum of `a · b` over the rows of `[64, 12]`:
//!
//! ```text
//! unroll      one loop over the rows, two at a time; its body covers 8 + 4 lanes of each
//! block       v0 = load a[0..8]   v1 = load b[0..8]   pinned0 = v0 · v1 + pinned0   ...
//! registers   vmovups ymm4, [rdx]   vmovups ymm5, [rsi]   vfmadd231ps ymm0, ymm4, ymm5   ...
//! ```

mod assembler;
mod block;
mod function;
mod registers;
mod unroll;

use memmap2::{Mmap, MmapMut};

use crate::cpu::kernel::{Bounds, Instruction, Memory};

/// The local arena, the shared one, the first slot, how many slots, their direction, and the constants.
type Entry = unsafe extern "sysv64" fn(*mut u8, *const u8, usize, usize, isize, *const Constant);

/// One number in every lane.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(align(32))]
struct Constant([u64; 4]);

pub struct Compiled {
    code: Mmap,
    entry: usize,
    constants: Vec<Constant>,
    bounds: Bounds,
}

impl Compiled {
    /// `None` if the machine lacks the instructions, the system forbids new code, or an arena is beyond the reach of
    /// 32-bit displacements.
    pub fn new(nests: &[Instruction], bounds: Bounds) -> Option<Self> {
        let can_run = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        let in_bounds = nests.iter().all(|nest| bounds.check(nest).is_ok());
        if !can_run || !in_bounds || bounds.local.max(bounds.shared) >= 1 << 29 {
            return None;
        }
        let (bytes, entry, constants) = function::assemble(nests)?;
        let mut code = MmapMut::map_anon(bytes.len()).ok()?;
        code.copy_from_slice(&bytes);
        Some(Self { code: code.make_exec().ok()?, entry, constants, bounds })
    }

    /// Runs all nests `count` times, from slot `first` up, or down if `descending`.
    #[allow(unsafe_code)]
    pub fn run(&self, memory: &mut Memory, first: usize, count: usize, descending: bool) {
        let Bounds { local, shared, slots } = self.bounds;
        assert!(memory.local.len() >= local && memory.shared.len() >= shared, "an arena is too small");
        assert!(first < slots && count <= if descending { first + 1 } else { slots - first }, "no such slot");
        if count == 0 {
            return;
        }
        let (local, shared) = (memory.local.as_mut_ptr(), memory.shared.as_ptr());
        // SAFETY: `entry` is the start of a function of this signature, which uses only instructions that `new`
        // found the machine to have. Beyond its stack frame and its constants it touches exactly the elements of its
        // operands, which `new` checked against `bounds` for every slot, as the assertions do the arenas and slots.
        unsafe {
            let entry = std::mem::transmute::<*const u8, Entry>(self.code[self.entry..].as_ptr());
            entry(local, shared, first, count, if descending { -1 } else { 1 }, self.constants.as_ptr());
        }
    }
}

impl crate::ir::DType {
    fn lanes(self) -> usize {
        32 / self.bytes()
    }
}
