//! Allocation that can fail.
//!
//! `Vec` aborts the process when memory runs out. These functions unwind with [`Stop::OutOfMemory`] instead, through
//! the kernel and its executor, up to [`Stop::catch`]. Every allocation that grows with the input goes through them.

use bytemuck::Zeroable;

use crate::Stop;

const HUGE_PAGE: usize = 2 << 20;

/// Below this the allocator reuses its memory. From here on, page faults cost more than filling the pages does.
const LEAST_FOR_HUGE_PAGES: usize = 2 * HUGE_PAGE;

fn out_of_memory<T>(len: usize) -> ! {
    Stop::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) }.raise()
}

/// `vec![0; len]`, on huge pages if it is large.
pub fn zeroed<T: Zeroable>(len: usize) -> Vec<T> {
    let values: Vec<T> =
        bytemuck::allocation::try_zeroed_vec(len).unwrap_or_else(|()| out_of_memory::<T>(len));
    advise_huge_pages(values.as_ptr().addr(), size_of_val::<[T]>(&values));
    values
}

/// `vec![value; len]`.
pub fn filled<T: Clone>(value: T, len: usize) -> Vec<T> {
    let mut values = with_capacity(len);
    values.resize(len, value);
    values
}

pub fn with_capacity<T>(len: usize) -> Vec<T> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).unwrap_or_else(|_| out_of_memory::<T>(len));
    values
}

pub fn collect<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values = Vec::new();
    values.add_all(items);
    values
}

/// `reserve`, `push` and `extend`.
pub trait Grow<T> {
    fn make_room(&mut self, more: usize);
    fn add(&mut self, item: T);
    fn add_all(&mut self, items: impl IntoIterator<Item = T>);
}

impl<T> Grow<T> for Vec<T> {
    #[inline]
    fn make_room(&mut self, more: usize) {
        if self.capacity() - self.len() < more && self.try_reserve(more).is_err() {
            out_of_memory::<T>(self.len().saturating_add(more));
        }
    }

    #[inline]
    fn add(&mut self, item: T) {
        self.make_room(1);
        self.push(item);
    }

    #[inline]
    fn add_all(&mut self, items: impl IntoIterator<Item = T>) {
        let items = items.into_iter();
        self.make_room(items.size_hint().0);
        items.for_each(|item| self.add(item));
    }
}

/// Where a block should begin: at the edge of a huge page if it gets them, since what lay before would get small ones.
pub fn best_alignment(bytes: usize) -> usize {
    if bytes >= LEAST_FOR_HUGE_PAGES { HUGE_PAGE } else { 1 }
}

/// Asks for huge pages under a large block of memory, which makes its first touch several times cheaper.
#[allow(unsafe_code)]
pub fn advise_huge_pages(address: usize, bytes: usize) {
    let start = address.saturating_add(HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    let end = address.saturating_add(bytes) / HUGE_PAGE * HUGE_PAGE;
    if bytes >= LEAST_FOR_HUGE_PAGES && start < end {
        // SAFETY: this advice changes no contents and no permissions, and fails harmlessly on unmapped memory.
        #[cfg(all(target_os = "linux", not(miri)))]
        unsafe {
            libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_HUGEPAGE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AlignedVec, Executor, ScopedThreads};

    #[test]
    fn what_cannot_be_allocated_stops_the_kernel_from_any_thread() {
        let attempts: [fn(usize); 4] = [
            |len| drop(std::hint::black_box(zeroed::<u32>(len))),
            |len| drop(std::hint::black_box(filled(1u32, len))),
            |len| drop(std::hint::black_box(collect(0..len))),
            |len| drop(std::hint::black_box(AlignedVec::<f32>::zeroed(len))),
        ];
        for attempt in attempts {
            assert_eq!(Stop::catch(|| attempt(100)), Ok(()));
            for len in [1 << 58, usize::MAX] {
                let outcome = Stop::catch(|| ScopedThreads(2).run(4, &|_| attempt(len)));
                assert!(matches!(outcome, Err(Stop::OutOfMemory { .. })));
            }
        }
    }
}
