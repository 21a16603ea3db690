//! Copies one dense run of a strided transfer, with hints for the cache where the machine takes them.

#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

use blocksparse_simd::prefetch;

const LINE: usize = 64;
/// Shorter runs were faster with a prefetch only when the steps go backwards.
const PREFETCHED_BYTES: usize = 16 * LINE;
/// An output this large would only push everything else out of the cache before it is read.
const UNCACHED_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub struct Hints {
    /// How many bytes further on the next chunk of steps will read, or 0. The hardware does not foresee strided runs.
    pub ahead: isize,
    /// Whether to write past the cache, which saves reading each line first.
    pub streams: bool,
}

impl Hints {
    pub fn inward(ahead: isize) -> Self {
        Self { ahead, streams: false }
    }

    pub fn outward(array_bytes: usize) -> Self {
        Self { ahead: 0, streams: array_bytes >= UNCACHED_BYTES }
    }

    /// For a run that is not read by [`Self::copy`].
    #[inline(always)]
    pub fn prefetch(self, source: *const u8, bytes: usize) {
        if self.ahead != 0 {
            (0..bytes)
                .step_by(LINE)
                .for_each(|at| prefetch(source.wrapping_add(at).wrapping_offset(self.ahead)));
        }
    }

    /// # Safety
    /// `bytes` must be valid to read from `source` and to write to `target`, without overlap, and [`Self::finish`]
    /// must be called before the target is used again.
    #[allow(unsafe_code)]
    #[inline(always)]
    pub unsafe fn copy(self, source: *const u8, target: *mut u8, bytes: usize) {
        // SAFETY: SSE2 is part of x86-64. The streaming stores are aligned, and each branch
        // covers exactly the bytes of the plain copy.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            {
                use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
                if self.streams && (target.addr() | bytes).is_multiple_of(LINE) {
                    return (0..bytes).step_by(16).for_each(|at| {
                        _mm_stream_si128(target.add(at).cast(), _mm_loadu_si128(source.add(at).cast()))
                    });
                }
                if self.ahead != 0 && bytes >= if self.ahead < 0 { LINE } else { PREFETCHED_BYTES } {
                    // One prefetch a line, since a burst of them stalls. The last line may overlap the one before.
                    for line in 0..bytes.div_ceil(LINE) {
                        let at = (line * LINE).min(bytes - LINE);
                        prefetch(source.add(at).wrapping_offset(self.ahead));
                        target.add(at).copy_from_nonoverlapping(source.add(at), LINE);
                    }
                    return;
                }
            }
            target.copy_from_nonoverlapping(source, bytes);
        }
    }

    /// Orders the streaming stores before whatever follows.
    #[allow(unsafe_code, unused_unsafe)]
    pub fn finish(self) {
        #[cfg(target_arch = "x86_64")]
        if self.streams {
            // SAFETY: SSE is part of x86-64.
            unsafe { std::arch::x86_64::_mm_sfence() }
        }
    }
}
