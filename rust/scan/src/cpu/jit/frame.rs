//! The memory that a compiled function has to itself, and the call by which it gets values from Rust.
//!
//! A frame is on the heap, so it may be of any size, and needs no probing of the stack.

use std::mem::offset_of;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::isa::{Address, Word, native};
use crate::cpu::kernel::{Line, exact, exact_integer};
use crate::error::Error;
use crate::ir::{DType, Elementwise};

/// A field that generated code overwrites with a whole word, whose low byte comes first.
#[repr(C, align(8))]
pub struct Padded<T>(pub T);

/// The start of a frame. Counters, pointers and vectors that have no register follow it.
#[repr(C)]
pub struct Header {
    /// For [`patch_lanes`]: a value, a mask, and two arguments.
    pub vectors: [Line; 4],
    pub map: Padded<Elementwise>,
    pub dtype: Padded<DType>,
    pub lanes: usize,
    pub local: *mut u8,
    pub shared: *const u8,
    pub constants: *const Line,
    pub first_slot: usize,
    pub slots: usize,
    /// The first one. The code runs on after it, which is safe since no address depends on a value.
    pub fault: Option<Error>,
}

/// The address of a field of the [`Header`].
macro_rules! field {
    ($name:ident) => {
        $crate::cpu::jit::frame::at(std::mem::offset_of!($crate::cpu::jit::frame::Header, $name))
    };
}
pub(super) use field;

pub fn at(offset: usize) -> Address {
    Address(Word::FRAME, offset as isize)
}

pub fn argument(index: usize) -> Address {
    at(offset_of!(Header, vectors) + index * size_of::<Line>())
}

fn patch<T: Pod>(vectors: &mut [Line; 4], lanes: usize, mut function: impl FnMut(T, T) -> T) {
    let [values, mask, a, b] = vectors;
    let (values, mask) = (cast_slice_mut::<u64, T>(&mut values.0), cast_slice::<u64, u8>(&mask.0));
    for lane in (0..lanes).filter(|lane| mask[lane * size_of::<T>()] != 0) {
        values[lane] = function(cast_slice(&a.0)[lane], cast_slice(&b.0)[lane]);
    }
}

native! {
    /// Replaces the masked lanes of the value by `map(a, b)`, as the interpreter has it.
    pub fn patch_lanes(header: &mut Header) {
        let Header { vectors, map: Padded(map), dtype: Padded(dtype), lanes, fault, .. } = header;
        match dtype {
            DType::F32 => patch(vectors, *lanes, |a: f32, b| exact(*map, a.into(), b.into()) as f32),
            DType::F64 => patch(vectors, *lanes, |a, b| exact(*map, a, b)),
            DType::I64 => patch(vectors, *lanes, |a, b| {
                exact_integer(*map, a, b).unwrap_or_else(|error| {
                    fault.get_or_insert(error);
                    0
                })
            }),
        }
    }
}

/// Hands out the rest of a frame.
pub struct Room {
    pub used: usize,
    pub most: usize,
}

impl Room {
    pub fn new() -> Self {
        Self { used: size_of::<Header>(), most: size_of::<Header>() }
    }

    pub fn take(&mut self, bytes: usize) -> Address {
        let start = self.used.next_multiple_of(bytes);
        self.used = start + bytes;
        self.most = self.most.max(self.used);
        at(start)
    }
}
