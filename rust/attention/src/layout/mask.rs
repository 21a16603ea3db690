//! Tables with an entry for each query and key slot, which hide some of the pairs in a tile's spans.

use std::ops::Range;

use blocksparse_simd::{Matrix, dispatch};

use crate::Tensor;
use crate::span::{Queries, Span, lanes_of, push_span};

/// Keys are read this many at a time from each query's row.
const STEP: usize = 256;

/// In a grid: the whole cell is hidden, or shown. Larger numbers name the patches.
const HIDDEN: i32 = 0;
const SHOWN: i32 = 1;

/// 0 hides a pair. The tensors have every batch row and head, with a stride of 0 where they are broadcast.
#[derive(Clone, Copy)]
pub enum Mask<'a> {
    /// `[batch, head, query, key]`.
    Whole(Tensor<'a, u8>),
    /// `grid` is `[batch, head, rows, columns]` of cells, and `patches` `[patches, 1, queries, keys]` in a cell.
    Patched { grid: Tensor<'a, i32>, patches: Tensor<'a, u8> },
}

impl<'a> Mask<'a> {
    pub(super) fn planes(&self, axis: usize) -> usize {
        match self {
            Self::Whole(values) => values.planes(axis),
            Self::Patched { grid, .. } => grid.planes(axis),
        }
    }

    pub(super) fn plane(&self, batch: usize, head: usize) -> MaskPlane<'a> {
        match *self {
            Self::Whole(values) => MaskPlane::Whole(values.plane(batch, head)),
            Self::Patched { grid, patches } => MaskPlane::Patched(grid.plane(batch, head), patches),
        }
    }
}

pub enum MaskPlane<'a> {
    Whole(Matrix<'a, u8>),
    Patched(Matrix<'a, i32>, Tensor<'a, u8>),
}

impl MaskPlane<'_> {
    /// Appends to `shown` what the mask leaves of `spans`.
    pub fn narrow(&self, queries: Queries<'_>, spans: &[Span], shown: &mut Vec<Span>) {
        let (grid, patches) = match *self {
            Self::Whole(values) => return narrow_by(values, |value| value != 0, queries, spans, shown),
            Self::Patched(grid, patches) => (grid, patches),
        };
        let [.., height, width] = patches.shape;
        // The rows of the grid that the queries lie in, each with its lanes.
        let mut rows: Vec<(usize, u64)> = Vec::new();
        for (lane, query) in queries.iter().enumerate() {
            match rows.last_mut() {
                Some((row, lanes)) if *row == query / height => *lanes |= 1 << lane,
                _ => rows.push((query / height, 1 << lane)),
            }
        }
        let mut seers = Seers::new();
        for span in spans {
            let mut start = span.keys.start;
            while start < span.keys.end {
                let (col, within) = (start / width, start % width);
                let len = (span.keys.end - start).min(STEP).min(width - within);
                for &(row, lanes) in &rows {
                    match grid.get(row, col) {
                        HIDDEN => {}
                        SHOWN => seers.of_all |= lanes & span.lanes,
                        patch => {
                            let values = patches
                                .plane((patch - SHOWN - 1) as usize, 0)
                                .slice_cols(within..within + len);
                            seers.read(
                                values,
                                |value| value != 0,
                                lanes & span.lanes,
                                |lane| queries.get(lane) - row * height,
                            );
                        }
                    }
                }
                seers.take(start..start + len, shown);
                start += len;
            }
        }
    }
}

/// Appends to `shown` the pairs of `spans` whose entries in `values`, `[query, key]`, pass the test `shows`.
pub fn narrow_by<E: Copy>(
    values: Matrix<'_, E>,
    shows: impl Fn(E) -> bool + Copy,
    queries: Queries<'_>,
    spans: &[Span],
    shown: &mut Vec<Span>,
) {
    let mut seers = Seers::new();
    for span in spans {
        for start in span.keys.clone().step_by(STEP) {
            let keys = start..span.keys.end.min(start + STEP);
            seers.read(values.slice_cols(keys.clone()), shows, span.lanes, |lane| queries.get(lane));
            seers.take(keys, shown);
        }
    }
}

/// The lanes that see each key of one step.
struct Seers {
    of_all: u64,
    /// All zero, unless `is_mixed`.
    of_each: [u64; STEP],
    is_mixed: bool,
}

impl Seers {
    fn new() -> Self {
        Self { of_all: 0, of_each: [0; STEP], is_mixed: false }
    }

    fn read<E: Copy>(
        &mut self,
        values: Matrix<'_, E>,
        shows: impl Fn(E) -> bool + Copy,
        lanes: u64,
        row_of: impl Fn(usize) -> usize,
    ) {
        dispatch!(_simd => if values.strides()[0] == 0 {
            self.read_row(values, 0, shows, lanes);
        } else {
            for lane in lanes_of(lanes) {
                self.read_row(values, row_of(lane), shows, 1 << lane);
            }
        });
    }

    #[inline(always)]
    fn read_row<E: Copy>(
        &mut self,
        values: Matrix<'_, E>,
        row: usize,
        shows: impl Fn(E) -> bool,
        lanes: u64,
    ) {
        if !values.has_dense_rows() {
            self.is_mixed = true;
            for (key, seers) in self.of_each[..values.shape()[1]].iter_mut().enumerate() {
                *seers |= if shows(values.get(row, key)) { lanes } else { 0 };
            }
            return;
        }
        let row = values.row(row);
        let (mut some, mut all) = (false, true);
        for &value in row {
            (some, all) = (some | shows(value), all & shows(value));
        }
        if all {
            self.of_all |= lanes;
        } else if some {
            self.is_mixed = true;
            for (seers, &value) in self.of_each.iter_mut().zip(row) {
                *seers |= if shows(value) { lanes } else { 0 };
            }
        }
    }

    /// Appends the step's spans, and starts afresh.
    fn take(&mut self, keys: Range<usize>, spans: &mut Vec<Span>) {
        let of_all = std::mem::take(&mut self.of_all);
        if !std::mem::take(&mut self.is_mixed) {
            return push_span(spans, keys, of_all);
        }
        for (key, seers) in keys.zip(&mut self.of_each) {
            push_span(spans, key..key + 1, of_all | std::mem::take(seers));
        }
    }
}
