//! The product with the rows in the vector lanes.
//!
//! A panel of rows is transposed once, so that each source feature is a few whole vectors. Each weight is then
//! broadcast from where it lies, which works for any block size and from either side of the tile, and a target's
//! sum stays in registers across tiles. Four targets by three vectors fill twelve of sixteen registers, and four
//! divides the usual block sizes.

use std::ops::Range;

use blocksparse_simd::prelude::*;
use blocksparse_simd::{Matrix, MatrixMut, Real, Vector, copy_matrix, lanes, load, splat, store};

use crate::layout::Entry;
use crate::product::{Part, Product};
use crate::work::{Scratch, pieces};

/// The most vectors of rows in a panel.
pub(crate) const VECTORS: usize = 3;

/// A line's tiles are taken this many sources at a time, so that they and their part of the panel stay in L1
/// while each group of targets passes over them.
const DEPTH: usize = 128;

/// Sums are transposed back about this many targets at a time, while they are still in L1.
const STAGED_TARGETS: usize = 64;

/// Fills `part`. `is_packed` says that `scratch` holds these rows from the previous call.
#[inline(always)]
pub(crate) fn multiply<T: Real, S: Simd>(
    simd: S,
    product: &Product<'_, T>,
    x: Matrix<'_, T>,
    part: &mut Part<'_, T>,
    scratch: &mut Scratch,
    is_packed: bool,
) {
    let rows = part.rows.len();
    let height = rows.next_multiple_of(lanes::<T, S>());
    let staged_lines = STAGED_TARGETS.div_ceil(product.block);
    let staged = product.targets.min(staged_lines * product.block) * height;
    let [panel, stage] = scratch.buffers([product.sources * height, 2 * staged]);
    let (sums, by_row) = stage.split_at_mut(staged);
    if !is_packed {
        if rows < height {
            panel.fill(T::ZERO);
        }
        copy_matrix(simd, x.transposed(), MatrixMut::new(panel, [product.sources, rows], height));
    }
    for lines in pieces(part.lines.clone(), staged_lines) {
        let width = product.line_targets(lines.end - 1).end - lines.start * product.block;
        let offset = (lines.start - part.lines.start) * product.block;
        let sums = &mut sums[..width * height];
        match height / lanes::<T, S>() {
            1 => sum_lines::<T, S, 1>(simd, product, lines, panel, sums),
            2 => sum_lines::<T, S, 2>(simd, product, lines, panel, sums),
            _ => sum_lines::<T, S, VECTORS>(simd, product, lines, panel, sums),
        }
        let sums = Matrix::row_major(sums, [width, height]).transposed();
        copy_matrix(simd, sums, MatrixMut::row_major(by_row, [height, width]));
        for (to, from) in part.rows.iter_mut().zip(by_row.chunks_exact(width)) {
            to[offset..][..width].copy_from_slice(from);
        }
    }
}

/// Writes `N` vectors of `sums` for each target of `lines`.
#[inline(never)]
fn sum_lines<T: Real, S: Simd, const N: usize>(
    simd: S,
    product: &Product<'_, T>,
    lines: Range<usize>,
    panel: &[T],
    sums: &mut [T],
) {
    let height = N * lanes::<T, S>();
    // Tiles of one group of targets are read once, so there is nothing to keep in L1.
    let at_once = if product.block <= 4 { usize::MAX } else { DEPTH.div_ceil(product.block) };
    for (line, sums) in lines.zip(sums.chunks_mut(product.block * height)) {
        let entries = product.lines.entries(product.lines.span(line));
        if entries.is_empty() {
            sums.fill(T::ZERO);
        }
        for (index, entries) in entries.chunks(at_once).enumerate() {
            let pass = Pass { simd, product, entries, panel, is_first: index == 0 };
            // A constant block size unrolls the loop over a tile, which is most of the time for tiny ones.
            match (product.block, sums.len() / height) {
                (1, _) => pass.sum_targets::<1, N, 1>(0, sums),
                (2, 2) => pass.sum_targets::<2, N, 2>(0, sums),
                (4, 4) => pass.sum_targets::<4, N, 4>(0, sums),
                _ => {
                    // With one vector of rows, four sums are too few to hide the latency of a multiply-add.
                    let done = if N == 1 { pass.sum_targets::<8, N, 0>(0, sums) } else { 0 };
                    let done = pass.sum_targets::<4, N, 0>(done, sums);
                    let done = pass.sum_targets::<2, N, 0>(done, sums);
                    pass.sum_targets::<1, N, 0>(done, sums)
                }
            };
        }
    }
}

/// Some tiles of one line, against a panel.
struct Pass<'a, T, S> {
    simd: S,
    product: &'a Product<'a, T>,
    entries: &'a [Entry],
    panel: &'a [T],
    is_first: bool,
}

impl<T: Real, S: Simd> Pass<'_, T, S> {
    /// Adds to the sums of as many groups of `M` targets as fit from `first` on, and returns the first left over.
    /// `BLOCK` is the block size, or 0 to leave it to run time.
    #[inline(always)]
    fn sum_targets<const M: usize, const N: usize, const BLOCK: usize>(
        &self,
        first: usize,
        sums: &mut [T],
    ) -> usize {
        let height = N * lanes::<T, S>();
        let groups = (sums.len() / height - first) / M;
        let sums = &mut sums[first * height..][..groups * M * height];
        match (groups, self.product.transposed) {
            (0, _) => {}
            (_, false) => self.sum_groups::<M, N, BLOCK, false>(first, sums),
            (_, true) => self.sum_groups::<M, N, BLOCK, true>(first, sums),
        }
        first + groups * M
    }

    #[inline(never)]
    #[allow(clippy::needless_range_loop)]
    fn sum_groups<const M: usize, const N: usize, const BLOCK: usize, const TRANSPOSED: bool>(
        &self,
        first: usize,
        sums: &mut [T],
    ) {
        let Self { simd, product, entries, panel, is_first } = *self;
        simd.vectorize(
            #[inline(always)]
            || {
                let lanes = lanes::<T, S>();
                let block = if BLOCK == 0 { product.block } else { BLOCK };
                for (group, sums) in sums.chunks_exact_mut(M * N * lanes).enumerate() {
                    let target = if BLOCK == 0 { first + group * M } else { 0 };
                    let mut held = [[splat(simd, T::ZERO); N]; M];
                    if !is_first {
                        for step in 0..M * N {
                            held[step / N][step % N] = load(simd, &sums[step * lanes..]);
                        }
                    }
                    for entry in entries {
                        let tile = &product.weight[entry.tile as usize * block * block..][..block * block];
                        let x = &panel[entry.across as usize * block * N * lanes..];
                        held = match x.get(..block * N * lanes) {
                            Some(x) => add_tile::<T, S, M, N, TRANSPOSED>(simd, held, tile, block, target, x),
                            // The panel ends where the padding of a short tile starts.
                            None => add_tile::<T, S, M, N, TRANSPOSED>(simd, held, tile, block, target, x),
                        };
                    }
                    for step in 0..M * N {
                        store::<T, S>(held[step / N][step % N], &mut sums[step * lanes..]);
                    }
                }
            },
        );
    }
}

/// Adds what `tile` gives to the `M` targets from `target` on, over the sources that `x` holds.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn add_tile<T: Real, S: Simd, const M: usize, const N: usize, const TRANSPOSED: bool>(
    simd: S,
    mut sums: [[Vector<T, S>; N]; M],
    tile: &[T],
    block: usize,
    target: usize,
    x: &[T],
) -> [[Vector<T, S>; N]; M] {
    let height = N * lanes::<T, S>();
    let depth = x.len() / height;
    let weights = if TRANSPOSED {
        Matrix::new(&tile[target..], [M, depth], [1, block])
    } else {
        Matrix::new(&tile[target * block..], [M, depth], [block, 1])
    };
    let x = blocksparse_simd::Panels::in_place(simd, Matrix::row_major(x, [depth, height]));
    sums = blocksparse_simd::accumulate_tile(sums, weights, x);
    sums
}
