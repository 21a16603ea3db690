//! Prefetching. The products leave memory idle, so the rows that are needed next are asked for while they run.

use std::ops::Range;

use blocksparse_simd::{CACHE_LINE, prefetch};

/// What one request covers.
const PIECE: usize = 4 * CACHE_LINE;

/// The processor streams the rest of a longer row by itself.
const MOST_BYTES: usize = 2 * PIECE;

/// A product's steps between requests. Many requests at once would stall it as long as the loads themselves.
const STRETCH: usize = 16;

/// A stack of addresses: the next tile's rows, and above them this chunk's. Nothing is read through them.
#[derive(Default)]
pub struct Ahead {
    pieces: Vec<usize>,
    /// At most this many of them belong to the next tile.
    of_tile: usize,
}

impl Ahead {
    pub fn start_tile(&mut self) {
        self.pieces.clear();
        self.of_tile = usize::MAX;
    }

    /// Forgets what the last chunk had no time to ask for.
    pub fn start_chunk(&mut self) {
        self.of_tile = self.of_tile.min(self.pieces.len());
        self.pieces.truncate(self.of_tile);
    }

    /// Adds runs of rows that have `width` elements and lie `stride` apart. They may be past the end of `data`.
    #[inline]
    pub fn push<T>(
        &mut self,
        data: &[T],
        first: usize,
        runs: impl Iterator<Item = Range<usize>> + Clone,
        [stride, width]: [usize; 2],
    ) {
        let [first, stride, width] = [first, stride, width].map(|count| count * size_of::<T>());
        let (first, step) = (data.as_ptr().expose_provenance() + first, stride.max(PIECE));
        for offset in (0..width.min(MOST_BYTES)).step_by(PIECE) {
            for run in runs.clone() {
                let mut start = run.start * stride;
                while start < run.end * stride {
                    self.pieces.push(first + offset + start);
                    start += step;
                }
            }
        }
    }

    /// Cuts the steps of a product into stretches, and asks for pieces before each: more for a tile of more
    /// `vectors`, whose steps take longer.
    #[inline(always)]
    pub fn between(&mut self, steps: usize, vectors: usize) -> impl Iterator<Item = Range<usize>> {
        let mut start = 0;
        std::iter::from_fn(
            #[inline(always)]
            move || {
                if start == steps {
                    return None;
                }
                let end = if self.pieces.is_empty() { steps } else { steps.min(start + STRETCH) };
                for _ in 0..vectors.div_ceil(2) {
                    self.pieces.pop().inspect(|&piece| request(piece));
                }
                Some(std::mem::replace(&mut start, end)..end)
            },
        )
    }
}

#[inline(always)]
fn request(piece: usize) {
    for line in 0..PIECE / CACHE_LINE {
        prefetch(std::ptr::with_exposed_provenance::<u8>(piece + line * CACHE_LINE));
    }
}
