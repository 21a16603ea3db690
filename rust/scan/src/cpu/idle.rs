//! Memory that is kept from one call to the next, which saves a short call its page faults.
//!
//! Only the memory is kept. No call relies on what it holds.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use blocksparse_simd::AlignedVec;

const MOST_BYTES: usize = 64 << 20;
const MOST_BUFFERS: usize = 256;
/// The allocator reuses smaller buffers as well by itself.
const LEAST_BYTES: usize = 20 << 10;

/// Each with its size, oldest first. It is never waited for, so a fork that finds it locked only loses the reuse.
static IDLE: Mutex<VecDeque<(usize, Box<dyn Any + Send>)>> = Mutex::new(VecDeque::new());

/// A buffer that goes back among the idle ones when it is dropped.
pub struct Lent<T: Any + Send> {
    bytes: usize,
    buffer: Option<Box<T>>,
}

impl<T: Any + Send> Lent<T> {
    /// The smallest idle buffer that was lent for `bytes` or more, or else a new one. So a forward and a backward
    /// pass share theirs.
    pub fn new(bytes: usize, make: impl FnOnce() -> T) -> Self {
        let found = (bytes >= LEAST_BYTES).then(|| IDLE.try_lock().ok()).flatten().and_then(|mut idle| {
            let suitable = (0..idle.len()).rev().filter(|&at| idle[at].0 >= bytes && idle[at].1.is::<T>());
            let (size, buffer) = suitable.min_by_key(|&at| idle[at].0).and_then(|at| idle.remove(at))?;
            Some((size, buffer.downcast().ok()?))
        });
        let (bytes, buffer) = found.unwrap_or_else(|| (bytes, Box::new(make())));
        Self { bytes, buffer: Some(buffer) }
    }
}

pub type Arena = Lent<AlignedVec<u8>>;

impl Arena {
    pub fn of(bytes: usize) -> Self {
        let mut arena = Self::new(bytes, || AlignedVec::zeroed(bytes));
        arena.reuse(bytes);
        arena
    }
}

impl<T: Any + Send> Drop for Lent<T> {
    fn drop(&mut self) {
        if (LEAST_BYTES..=MOST_BYTES / 2).contains(&self.bytes)
            && let (Some(buffer), Ok(mut idle)) = (self.buffer.take(), IDLE.try_lock())
        {
            idle.push_back((self.bytes, buffer));
            while idle.len() > MOST_BUFFERS || idle.iter().map(|(size, _)| size).sum::<usize>() > MOST_BYTES {
                idle.pop_front();
            }
        }
    }
}

impl<T: Any + Send> Deref for Lent<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.buffer.as_ref().expect("it is taken only when dropped")
    }
}

impl<T: Any + Send> DerefMut for Lent<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.buffer.as_mut().expect("it is taken only when dropped")
    }
}
