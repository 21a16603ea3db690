//! The memory that gathers read a table from. See `plan/direct.rs`.

use blocksparse_simd::Executor;

use crate::cpu::array::{Array, ArrayMut};
use crate::cpu::idle::Arena;
use crate::cpu::plan::Direct;
use crate::error::Result;
use crate::ir::access::volume;

/// In row-major order.
pub enum Table<'a> {
    InPlace(&'a [u8]),
    Copied(Arena),
}

impl<'a> Table<'a> {
    pub fn new(table: &Direct, constants: &[Array<'a>], executor: &dyn Executor) -> Result<Self> {
        let array = constants[table.port].clone().turned_if(table.is_turned);
        if let Some(bytes) = array.as_dense() {
            return Ok(Self::InPlace(bytes));
        }
        let mut copy = Arena::of(volume(&array.shape) * array.dtype.bytes());
        ArrayMut::new(array.dtype, &mut copy[..], &array.shape).copy_on(executor, &array)?;
        Ok(Self::Copied(copy))
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::InPlace(bytes) => bytes,
            Self::Copied(arena) => arena,
        }
    }
}
