//! The product for too few rows to fill a vector, with a tile's rows in the lanes instead.
//!
//! Forward, a tile's row runs along the sources, so each target is a dot product whose lanes are summed once a
//! line. Transposed, it runs along the targets, so the rows are scaled and added.

use blocksparse_simd::prelude::*;
use blocksparse_simd::{Matrix, Panels, Real, accumulate_tile, lanes, load, pieces, splat, store};

use crate::layout::Entry;
use crate::product::{Part, Product};

/// Rows are taken two at a time, against this many targets or vectors of targets.
const GROUP: usize = 4;

/// Whether this beats a panel, which takes as long for one row as for a vector of them.
pub(crate) fn suits<T: Real>(block: usize, x: Matrix<'_, T>, lanes: usize) -> bool {
    block.is_multiple_of(lanes) && x.shape()[0] <= lanes / 2 && x.has_dense_rows() && x.shape()[1] > 0
}

#[inline(always)]
pub(crate) fn multiply<T: Real, S: Simd>(
    simd: S,
    product: &Product<'_, T>,
    x: Matrix<'_, T>,
    part: &mut Part<'_, T>,
) {
    for line in part.lines.clone() {
        let entries = product.side.entries.line(line);
        let start = (line - part.lines.start) * product.side.block;
        let targets = start..start + product.side.targets_of(line..line + 1).len();
        for (index, rows) in part.rows.chunks_mut(2).enumerate() {
            let x = x.slice_rows(2 * index..2 * index + rows.len());
            match rows {
                [a, b] => {
                    let y = [&mut a[targets.clone()], &mut b[targets.clone()]];
                    multiply_line(simd, product, entries, x, y);
                }
                _ => multiply_line(simd, product, entries, x, [&mut rows[0][targets.clone()]]),
            }
        }
    }
}

#[inline(always)]
fn multiply_line<T: Real, S: Simd, const R: usize>(
    simd: S,
    product: &Product<'_, T>,
    entries: &[Entry],
    x: Matrix<'_, T>,
    mut y: [&mut [T]; R],
) {
    if product.side.transposed {
        let done = add_rows::<T, S, R, GROUP>(simd, product, entries, x, &mut y, 0);
        let done = add_rows::<T, S, R, 2>(simd, product, entries, x, &mut y, done);
        add_rows::<T, S, R, 1>(simd, product, entries, x, &mut y, done);
    } else {
        dot_rows(simd, product, entries, x, &mut y);
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn dot_rows<T: Real, S: Simd, const R: usize>(
    simd: S,
    product: &Product<'_, T>,
    entries: &[Entry],
    x: Matrix<'_, T>,
    y: &mut [&mut [T]; R],
) {
    let (lanes, block) = (lanes::<T, S>(), product.side.block);
    let x: [&[T]; R] = std::array::from_fn(|row| x.row(row));
    for targets in pieces(0..y[0].len(), GROUP) {
        // A short group repeats its last target.
        let starts: [usize; GROUP] =
            std::array::from_fn(|i| (targets.start + i).min(targets.end - 1) * block);
        let mut sums = [[splat(simd, T::ZERO); GROUP]; R];
        let mut tails = [[T::ZERO; GROUP]; R];
        for entry in entries {
            let sources = product.side.sources_of(entry);
            let depth = sources.len();
            let tile = &product.weight[entry.tile as usize * block * block..];
            let weights: [&[T]; GROUP] = std::array::from_fn(|i| &tile[starts[i]..][..depth]);
            let x: [&[T]; R] = std::array::from_fn(|row| &x[row][sources.start..][..depth]);
            let mut k = 0;
            while k + lanes <= depth {
                for step in 0..GROUP * R {
                    let (i, row) = (step / R, step % R);
                    let weight = load(simd, &weights[i][k..k + lanes]);
                    sums[row][i] = weight.mul_add(load(simd, &x[row][k..k + lanes]), sums[row][i]);
                }
                k += lanes;
            }
            for k in k..depth {
                for step in 0..GROUP * R {
                    let (i, row) = (step / R, step % R);
                    tails[row][i] += weights[i][k] * x[row][k];
                }
            }
        }
        for row in 0..R {
            let mut totals = tails[row];
            for i in 0..GROUP {
                totals[i] += sums[row][i].reduce_sum();
            }
            y[row][targets.clone()].iter_mut().zip(totals).for_each(|(to, total)| *to = total);
        }
    }
}

/// Writes as many groups of `N` vectors of targets as fit from `first` on, and returns the first left over.
/// The last vector of a short tile reaches into its padding, but those lanes are dropped.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn add_rows<T: Real, S: Simd, const R: usize, const N: usize>(
    simd: S,
    product: &Product<'_, T>,
    entries: &[Entry],
    x: Matrix<'_, T>,
    y: &mut [&mut [T]; R],
    mut first: usize,
) -> usize {
    let (lanes, block, targets) = (lanes::<T, S>(), product.side.block, y[0].len());
    while first + N * lanes <= targets.next_multiple_of(lanes) {
        let mut sums = [[splat(simd, T::ZERO); N]; R];
        for entry in entries {
            let sources = product.side.sources_of(entry);
            let tile = &product.weight[entry.tile as usize * block * block + first..];
            let weights = Panels::in_place(simd, Matrix::new(tile, [sources.len(), N * lanes], [block, 1]));
            sums = accumulate_tile(sums, x.slice_cols(sources), weights);
        }
        for step in 0..R * N {
            let (sum, to) = (sums[step / N][step % N], &mut y[step / N][first + step % N * lanes..]);
            if to.len() >= lanes {
                store::<T, S>(sum, to);
            } else {
                to.copy_from_slice(&sum.as_slice()[..to.len()]);
            }
        }
        first += N * lanes;
    }
    first
}
