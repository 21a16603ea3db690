//! The product with the rows in the vector lanes.
//!
//! A panel of rows is transposed once, so that each source feature is a few whole vectors. Each weight is then
//! broadcast from where it lies, which works for any block size and from either side of the tile, and a target's
//! sum stays in registers across tiles. The register tile is up to six targets by two vectors: four by three would
//! divide the usual block sizes, but needs all sixteen registers, and the compiler then spills a sum.

use blocksparse_simd::prelude::*;
use blocksparse_simd::{Matrix, MatrixMut, Real, copy_matrix, lanes, load, pieces, splat, store};

use crate::layout::{Side, Term};
use crate::product::{Part, Product};
use crate::work::Scratch;

/// A line's terms are taken this many at a time, so that their weights and their part of a panel stay in L1
/// while each group of targets passes over them.
const DEPTH: usize = 128;

/// Sums are transposed back about this many targets at a time, while they are still in L1.
const STAGED_TARGETS: usize = 64;

/// A larger weight is taken to come from main memory.
const CACHED_WEIGHT_BYTES: usize = 12 << 20;

/// The rows in a full panel. Tiny blocks have too few targets to fill the registers with two vectors.
fn panel_height(side: &Side, lanes: usize) -> usize {
    if side.block <= 2 { 4 * lanes } else { 2 * lanes }
}

/// The most rows that [`multiply`] should be given at once. Their panels share each fetch of the weights, but
/// must be fetched themselves once they outgrow L2, and that costs more the smaller the block.
pub(crate) fn part_height<T>(product: &Product<'_, T>, lanes: usize) -> usize {
    let vectors = match (product.side.block, size_of_val(product.weight)) {
        (..16, _) => 4,
        (_, ..CACHED_WEIGHT_BYTES) => 8,
        _ => 16,
    };
    vectors * lanes
}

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
    let (side, lanes) = (product.side, lanes::<T, S>());
    // Each panel's rows, and its height with padding.
    let panels = pieces(0..part.rows.len(), panel_height(side, lanes));
    let panels = panels.map(|rows| (rows.clone(), rows.len().next_power_of_two().max(lanes)));
    let padded_rows: usize = panels.clone().map(|(_, height)| height).sum();
    let staged_lines = STAGED_TARGETS.div_ceil(side.block);
    let staged = side.targets.min(staged_lines * side.block);
    let [packed, stage] = scratch.buffers([side.sources * padded_rows, 2 * staged * padded_rows]);
    let (sums, by_row) = stage.split_at_mut(staged * padded_rows);
    for (rows, height) in panels.clone().filter(|_| !is_packed) {
        let panel = &mut packed[rows.start * side.sources..][..height * side.sources];
        if rows.len() < height {
            panel.fill(T::ZERO);
        }
        let x = x.slice_rows(rows).transposed();
        copy_matrix(simd, x, MatrixMut::new(panel, x.shape(), height));
    }
    // Terms for one group of targets are read once a panel, so there is nothing to keep in L1.
    let depth = if side.block <= 6 { usize::MAX } else { DEPTH };
    for lines in pieces(part.lines.clone(), staged_lines) {
        for line in lines.clone() {
            let (terms, targets) = (side.terms.line(line), side.targets_of(line..line + 1).len());
            // An empty line takes one pass, which writes its zeros.
            for (index, terms) in terms.chunks(depth).chain(terms.is_empty().then_some(terms)).enumerate() {
                for (rows, height) in panels.clone() {
                    let panel = &packed[rows.start * side.sources..][..height * side.sources];
                    let sums = &mut sums[rows.start * staged + (line - lines.start) * side.block * height..];
                    let pass = Pass { simd, product, terms, panel, is_first: index == 0 };
                    match height / lanes {
                        1 => pass.sum_targets::<1>(targets, sums),
                        2 => pass.sum_targets::<2>(targets, sums),
                        _ => pass.sum_targets::<4>(targets, sums),
                    }
                }
            }
        }
        let (offset, width) = ((lines.start - part.lines.start) * side.block, side.targets_of(lines).len());
        for (rows, height) in panels.clone() {
            let sums = Matrix::row_major(&sums[rows.start * staged..], [width, height]).transposed();
            copy_matrix(simd, sums, MatrixMut::row_major(by_row, [height, width]));
            for (to, from) in part.rows[rows].iter_mut().zip(by_row.chunks_exact(width)) {
                to[offset..][..width].copy_from_slice(from);
            }
        }
    }
}

/// Some terms of one line, against a panel.
struct Pass<'a, T, S> {
    simd: S,
    product: &'a Product<'a, T>,
    terms: &'a [Term],
    panel: &'a [T],
    is_first: bool,
}

impl<T: Real, S: Simd> Pass<'_, T, S> {
    /// Adds to `N` vectors of `sums` for each target.
    #[inline(never)]
    fn sum_targets<const N: usize>(&self, targets: usize, sums: &mut [T]) {
        if self.terms.is_empty() {
            return sums[..targets * N * lanes::<T, S>()].fill(T::ZERO);
        }
        let mut first = 0;
        while first < targets {
            let left = targets - first;
            // Groups of about equal size, since a small one is slow. A single vector of rows needs eight
            // targets to hide the latency of a multiply-add.
            first += match left.div_ceil(left.div_ceil(6)) {
                1 => self.sum_group::<1, N>(first, sums),
                size if size == 2 || N > 2 => self.sum_group::<2, N>(first, sums),
                _ if N == 1 && left >= 8 => self.sum_group::<8, N>(first, sums),
                3 => self.sum_group::<3, N>(first, sums),
                4 => self.sum_group::<4, N>(first, sums),
                5 => self.sum_group::<5, N>(first, sums),
                _ => self.sum_group::<6, N>(first, sums),
            };
        }
    }

    /// Adds to the sums of `M` targets from `first` on, and returns `M`.
    #[inline(always)]
    fn sum_group<const M: usize, const N: usize>(&self, first: usize, sums: &mut [T]) -> usize {
        let sums = &mut sums[first * N * lanes::<T, S>()..];
        self.simd.vectorize(
            #[inline(always)]
            || self.microkernel::<M, N>(first, sums),
        );
        M
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn microkernel<const M: usize, const N: usize>(&self, first: usize, sums: &mut [T]) {
        let Self { simd, product, terms, panel, is_first } = *self;
        let (lanes, stride) = (lanes::<T, S>(), product.side.target_stride());
        // Slices of one length share one bounds check.
        let len = product.weight.len() - (first + M - 1) * stride;
        let weights: [&[T]; M] = std::array::from_fn(|i| &product.weight[(first + i) * stride..][..len]);
        let mut held = [[splat(simd, T::ZERO); N]; M];
        for term in terms {
            let start = term.source as usize * N * lanes;
            let x = &panel[start..start + N * lanes];
            let mut row = [splat(simd, T::ZERO); N];
            for j in 0..N {
                row[j] = load(simd, &x[j * lanes..]);
            }
            for i in 0..M {
                let weight = splat(simd, weights[i][term.weight as usize]);
                for j in 0..N {
                    held[i][j] = weight.mul_add(row[j], held[i][j]);
                }
            }
        }
        let sums = &mut sums[..M * N * lanes];
        for i in 0..M {
            for j in 0..N {
                let to = &mut sums[(i * N + j) * lanes..];
                store::<T, S>(if is_first { held[i][j] } else { held[i][j] + load(simd, to) }, to);
            }
        }
    }
}
