//! Prefetching for tiles of listed queries, whose rows lie where the processor cannot guess.

use std::ops::Range;

pub const CACHE_LINE: usize = 64;

/// The processor streams the rest of a longer row by itself.
const MOST_BYTES: usize = 8 * CACHE_LINE;

/// Rows that will be read soon.
#[derive(Clone, Copy)]
pub struct Ahead<'a, T> {
    /// Never read through, so the rows may be written meanwhile.
    data: *const T,
    starts: &'a [usize],
    width: usize,
}

impl<'a, T> Ahead<'a, T> {
    pub fn new(data: &[T], starts: &'a [usize], width: usize) -> Self {
        Self { data: data.as_ptr(), starts, width }
    }

    #[inline(always)]
    fn request(&self, row: usize) {
        let Some(&start) = self.starts.get(row) else { return };
        let (row, mut offset) = (self.data.wrapping_add(start).cast::<i8>(), 0);
        while offset < (self.width * size_of::<T>()).min(MOST_BYTES) {
            request_line(row.wrapping_add(offset));
            offset += CACHE_LINE;
        }
    }
}

/// Cuts `0..steps` into a stretch for each of `rows`, and asks for that row of every list before it. All the requests
/// at once would stall the processor as long as the loads themselves.
#[inline(always)]
pub fn between<T>(
    lists: &[Ahead<'_, T>],
    rows: Range<usize>,
    steps: usize,
) -> impl Iterator<Item = Range<usize>> {
    let stretch = if lists.is_empty() { steps } else { steps.div_ceil(rows.len()) };
    let (mut start, mut row) = (0, rows.start);
    std::iter::from_fn(
        #[inline(always)]
        move || {
            let range = Some(start..steps.min(start + stretch)).filter(|range| !range.is_empty())?;
            for list in lists {
                list.request(row);
            }
            (start, row) = (range.end, row + 1);
            Some(range)
        },
    )
}

#[inline(always)]
#[allow(unsafe_code)]
fn request_line(_address: *const i8) {
    // SAFETY: every x86-64 has SSE, and a prefetch reads nothing and cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address);
    }
}
