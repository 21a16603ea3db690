//! The forward product and the input's gradient, which differ only in the side that the weight is read from.
//! This file shares the result out among threads; `panel` and `few_rows` compute it.

use std::ops::Range;

use blocksparse_simd::{
    Executor, InstructionSet, Matrix, Real, ScopedThreads, Simd, dispatch, for_each, lanes, pieces,
};

use crate::layout::Side;
use crate::work::{Scratch, useful_threads};
use crate::{few_rows, panel};

/// Threads draw about this many parts each, so that one that falls behind delays the others little.
const PARTS_PER_THREAD: usize = 6;

pub(crate) struct Product<'a, T> {
    pub side: &'a Side,
    pub weight: &'a [T],
}

/// Some rows and some lines of the result.
pub(crate) struct Part<'a, T> {
    pub first_row: usize,
    pub lines: Range<usize>,
    /// For each row, the features of those lines.
    pub rows: Vec<&'a mut [T]>,
}

impl<'a, T: Real> Product<'a, T> {
    pub fn run(&self, x: Matrix<'_, T>, bias: Option<&[T]>, y: &mut [T], executor: &dyn Executor) {
        let [rows, sources] = x.shape();
        assert!(sources == self.side.sources && rows.checked_mul(self.side.targets) == Some(y.len()));
        assert!(bias.is_none_or(|bias| bias.len() == self.side.targets));
        if y.is_empty() {
            return;
        }
        let set = InstructionSet::current();
        let lanes = dispatch!(set, simd => lanes_of::<T, _>(simd));
        let is_few = few_rows::suits(self.side.block, x, lanes);
        let threads = useful_threads(executor, rows, self.weight.len() + 8 * self.side.targets);
        let parts = self.split(y, panel::part_height(self, lanes), threads);
        let workers: &dyn Executor = if threads == 1 { &ScopedThreads(1) } else { executor };
        for_each(
            workers,
            parts,
            || (Scratch::take(), None),
            |(scratch, packed_from), mut part| {
                executor.stop_if_interrupted();
                let x = x.slice_rows(part.first_row..part.first_row + part.rows.len());
                if is_few {
                    dispatch!(set, simd => few_rows::multiply(simd, self, x, &mut part));
                } else {
                    let is_packed = packed_from.replace(part.first_row) == Some(part.first_row);
                    dispatch!(set, simd => panel::multiply(simd, self, x, &mut part, scratch, is_packed));
                }
                if let Some(bias) = bias {
                    let bias = &bias[part.lines.start * self.side.block..];
                    for row in &mut part.rows {
                        dispatch!(set, _simd => row.iter_mut().zip(bias).for_each(|(y, &b)| *y += b));
                    }
                }
            },
        );
    }

    /// Cuts `y` by rows, and also by lines where the rows alone would not keep the threads evenly busy.
    fn split<'y>(&self, y: &'y mut [T], height: usize, threads: usize) -> impl Iterator<Item = Part<'y, T>> {
        let side = self.side;
        let bands = (y.len() / side.targets).div_ceil(height);
        let cuts = if threads == 1 { 1 } else { (PARTS_PER_THREAD * threads).div_ceil(bands) };
        let line_ranges = pieces(0..side.entries.count(), side.entries.count().div_ceil(cuts));
        y.chunks_mut(height * side.targets).enumerate().flat_map(move |(index, band)| {
            let mut rest: Vec<_> = band.chunks_exact_mut(side.targets).collect();
            line_ranges.clone().map(move |lines| {
                let width = side.targets_of(lines.clone()).len();
                let rows = rest.iter_mut().filter_map(|row| row.split_off_mut(..width)).collect();
                Part { first_row: index * height, lines, rows }
            })
        })
    }
}

#[inline(always)]
fn lanes_of<T: Real, S: Simd>(_: S) -> usize {
    lanes::<T, S>()
}
