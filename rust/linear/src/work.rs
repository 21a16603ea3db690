//! Cutting work into parts, and the memory that a thread does its part in.

use std::cell::Cell;

use blocksparse_simd::{AlignedVec, Executor, Real};

/// A thread is worth waking for about this many multiply-adds, which take some 10 µs.
const LEAST_WORK: usize = 400_000;

/// Fetching a weight costs as much as multiplying it by this many rows.
const FETCH_ROWS: usize = 3;

/// A thread keeps its scratch between calls up to this size, since fresh pages cost more than packing them.
const KEPT_BYTES: usize = 8 << 20;

thread_local! {
    static KEPT: Cell<AlignedVec<u64>> = Cell::default();
}

/// How many threads to use for `rows` rows, each of which meets `per_row` numbers.
pub(crate) fn useful_threads(executor: &dyn Executor, rows: usize, per_row: usize) -> usize {
    ((rows + FETCH_ROWS).saturating_mul(per_row) / LEAST_WORK).clamp(1, executor.threads())
}

/// The calling thread's scratch memory.
pub(crate) struct Scratch(AlignedVec<u64>);

impl Scratch {
    pub fn take() -> Self {
        Self(KEPT.take())
    }

    /// Two aligned buffers. They hold what they held before if the lengths are the same, and else anything.
    pub fn buffers<T: Real>(&mut self, lens: [usize; 2]) -> [&mut [T]; 2] {
        let words = lens.map(|len| (len * size_of::<T>()).next_multiple_of(64) / size_of::<u64>());
        let (first, second) = self.0.reuse(words[0] + words[1]).split_at_mut(words[0]);
        [&mut bytemuck::cast_slice_mut(first)[..lens[0]], &mut bytemuck::cast_slice_mut(second)[..lens[1]]]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if size_of_val(&*self.0) <= KEPT_BYTES {
            KEPT.set(std::mem::take(&mut self.0));
        }
    }
}
