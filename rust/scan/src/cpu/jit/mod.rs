//! Compiles loop nests to machine code.
//!
//! A nest's shape is known in full, so short axes are unrolled, ragged ends need no masks, and values and running
//! folds stay in registers. For the sum of `a · b` over the rows of `[64, 12]`, with AVX2:
//!
//! ```text
//! unroll      one loop over the rows, two at a time; its body covers 8 + 4 lanes of each
//! block       v0 = load a[0..8]   v1 = load b[0..8]   pinned0 = v0 · v1 + pinned0   ...
//! registers   register 4 = [pointer 0]   register 0 = register 4 · [pointer 1] + register 0   ...
//! isa         vmovups ymm4, [rdx]   vfmadd231ps ymm0, ymm4, [rsi]   ...
//! ```

mod block;
mod folds;
mod frame;
mod function;
mod integers;
mod isa;
mod join;
mod pointers;
mod registers;
mod shape;
#[cfg(test)]
mod tests;
mod unroll;

use std::io;
use std::marker::PhantomData;
use std::sync::{LazyLock, OnceLock};

use memmap2::{Mmap, MmapMut};

use self::frame::{Header, Padded};
use self::function::Function;
use crate::cpu::Target;
use crate::cpu::kernel::{Bounds, Instruction, Line, Memory, Scratch, share_out};
use crate::error::{Error, Result};
use crate::ir::{DType, Elementwise};

isa::native!(type Entry = fn(*mut Header));

pub struct Compiled {
    code: Mmap,
    constants: Vec<Line>,
    frame_lines: usize,
    bounds: Bounds,
}

/// The memory that compiled code works in.
struct Arenas<'a> {
    local: *mut [u8],
    shared: &'a [u8],
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: only the shares of one nest run at once. They write different elements, and a nest overwrites no element
// that another of its points reads.
#[allow(unsafe_code)]
unsafe impl Sync for Arenas<'_> {}

impl<'a> Arenas<'a> {
    fn new(local: &'a mut [u8], shared: &'a [u8]) -> Self {
        Self { local, shared, borrow: PhantomData }
    }
}

fn executable(code: &[u8]) -> io::Result<Mmap> {
    let mut map = MmapMut::map_anon(code.len())?;
    map.copy_from_slice(code);
    let map = map.make_exec()?;
    #[cfg(target_arch = "aarch64")]
    dynasmrt::cache_control::synchronize_icache(&map);
    Ok(map)
}

/// Hardened systems may forbid a process to make code.
pub fn is_allowed() -> bool {
    static IS_ALLOWED: LazyLock<bool> = LazyLock::new(|| {
        executable(&[0; 4]).err().is_none_or(|error| error.kind() == io::ErrorKind::OutOfMemory)
    });
    *IS_ALLOWED
}

impl Compiled {
    /// `target` must be one that is compiled.
    pub fn new(nests: &[Instruction], bounds: Bounds, target: Target) -> Result<Self> {
        nests.iter().try_for_each(|nest| bounds.check(nest))?;
        let isa = isa::assembler(target.set()).expect("the target is compiled");
        let Function { isa, constants, room, .. } = Function::new(isa, target, nests, bounds);
        let code = executable(isa.code()).map_err(|_| Error::Memory(isa.code().len()))?;
        Ok(Self { code, constants, frame_lines: room.most.div_ceil(size_of::<Line>()), bounds })
    }

    pub fn is_descending(&self) -> bool {
        self.bounds.descending
    }

    /// Runs all nests `count` times, from slot `first` on.
    pub fn run(&self, memory: &mut Memory, first: usize, count: usize) -> Result<()> {
        self.run_in(&Arenas::new(memory.local, memory.shared), memory.scratch, first, count)
    }

    /// Runs the shares of one nest, as `shares_of` cuts it, on the helpers.
    pub fn run_shares(shares: &[Self], memory: &mut Memory, slot: usize) -> Result<()> {
        let Some(helpers) = memory.helpers else {
            return shares.iter().try_for_each(|share| share.run(memory, slot, 1));
        };
        let arenas = Arenas::new(memory.local, memory.shared);
        let faults: Vec<OnceLock<Error>> = shares.iter().map(|_| OnceLock::new()).collect();
        share_out(helpers, shares.len(), &|index| {
            if let Err(fault) = shares[index].run_in(&arenas, &mut Scratch::default(), slot, 1) {
                let _ = faults[index].set(fault);
            }
        });
        faults.into_iter().find_map(OnceLock::into_inner).map_or(Ok(()), Err)
    }

    #[allow(unsafe_code)]
    fn run_in(&self, arenas: &Arenas, scratch: &mut Scratch, first: usize, count: usize) -> Result<()> {
        let Bounds { local, shared, slots, descending } = self.bounds;
        assert!(arenas.local.len() >= local && arenas.shared.len() >= shared, "an arena is too small");
        assert!(first < slots && count <= if descending { first + 1 } else { slots - first }, "no such slot");
        if count == 0 {
            return Ok(());
        }
        let frame = &mut scratch.frame;
        frame
            .try_reserve(self.frame_lines)
            .map_err(|_| Error::Memory(self.frame_lines * size_of::<Line>()))?;
        let header = Header {
            vectors: Default::default(),
            map: Padded(Elementwise::Copy),
            dtype: Padded(DType::F32),
            lanes: 0,
            local: arenas.local.cast(),
            shared: arenas.shared.as_ptr(),
            constants: self.constants.as_ptr(),
            first_slot: first,
            slots: count,
            fault: None,
        };
        #[cfg(target_arch = "aarch64")]
        dynasmrt::cache_control::prepare_for_execution(&self.code);
        // SAFETY: the frame's capacity is aligned for a header, and has room for one and for all that the code keeps
        // after it. The code is a function of this signature, for an instruction set that the machine has, since a
        // `Target` names no other. Beyond its frame and its constants it touches exactly the elements of its operands,
        // which `new` checked against `bounds` for every slot, as the assertions do the arenas and slots.
        let fault = unsafe {
            let frame = frame.as_mut_ptr().cast::<Header>();
            frame.write(header);
            std::mem::transmute::<*const u8, Entry>(self.code.as_ptr())(frame);
            (*frame).fault.take()
        };
        fault.map_or(Ok(()), Err)
    }
}
