//! Memory held back for the moment when there is no other.
//!
//! Allocations that grow with the input report failure (`blocksparse_simd::memory`). The small ones around them
//! cannot, and nor can the making of the error itself. When one of those fails, the reserve is freed to serve it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

/// Never touched, so it takes address space only. It is past the size up to which glibc may keep a freed block
/// for one thread's arena.
const RESERVE: Layout = Layout::new::<[u8; 33 << 20]>();

/// Larger requests are those that can fail.
const SMALL: usize = 1 << 20;

static HELD: AtomicPtr<u8> = AtomicPtr::new(null_mut());

struct WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

/// Takes the reserve, if it is not held and there is room.
#[allow(unsafe_code)]
pub fn refill() {
    if HELD.load(Ordering::Relaxed).is_null() {
        // SAFETY: the layout is not empty.
        release(HELD.swap(unsafe { System.alloc(RESERVE) }, Ordering::AcqRel));
    }
}

#[allow(unsafe_code)]
fn release(block: *mut u8) {
    if !block.is_null() {
        // SAFETY: the block came from `refill`, and the swap that took it out of `HELD` made the caller its owner.
        unsafe { System.dealloc(block, RESERVE) };
    }
}

#[inline]
fn twice(size: usize, attempt: impl Fn() -> *mut u8) -> *mut u8 {
    let block = attempt();
    if !block.is_null() || size > SMALL {
        return block;
    }
    release(HELD.swap(null_mut(), Ordering::AcqRel));
    // Another thread may be freeing the reserve at this moment.
    std::thread::sleep(std::time::Duration::from_millis(1));
    attempt()
}

// SAFETY: every request goes to `System` unchanged. One that failed has changed nothing, so it may be repeated.
#[allow(unsafe_code, unsafe_op_in_unsafe_fn)]
unsafe impl GlobalAlloc for WithReserve {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        twice(layout.size(), || System.alloc(layout))
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        twice(layout.size(), || System.alloc_zeroed(layout))
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        twice(size, || System.realloc(block, layout, size))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        System.dealloc(block, layout);
    }
}
