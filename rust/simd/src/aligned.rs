use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use crate::memory;

pub const CACHE_LINE: usize = 64;

/// A buffer that starts on a cache line, so that no vector in it straddles two. It allocates through [`memory`].
#[derive(Debug)]
pub struct AlignedVec<T> {
    storage: Vec<T>,
    start: usize,
    len: usize,
}

impl<T> Default for AlignedVec<T> {
    fn default() -> Self {
        Self { storage: Vec::new(), start: 0, len: 0 }
    }
}

impl<T: Pod> AlignedVec<T> {
    pub fn zeroed(len: usize) -> Self {
        let storage = memory::zeroed::<T>(len.saturating_add(CACHE_LINE / size_of::<T>()));
        let start = storage.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>();
        Self { storage, start, len }
    }

    /// Changes the length, allocating only to grow past every earlier length. The contents are then arbitrary.
    #[inline]
    pub fn reuse(&mut self, len: usize) -> &mut [T] {
        if len > self.storage.len() - self.start {
            *self = Self::default();
            *self = Self::zeroed(len);
        }
        self.len = len;
        self
    }
}

impl<T> Deref for AlignedVec<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.storage[self.start..][..self.len]
    }
}

impl<T> DerefMut for AlignedVec<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.storage[self.start..][..self.len]
    }
}
