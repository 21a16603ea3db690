//! Factorisations, solves and exponentials of small matrices, one matrix at a time, by the textbook algorithms.

use std::array::from_fn;

use blocksparse_simd::{Real, memory};
use bytemuck::cast_slice_mut;

use super::convert::Convert;
use super::matrix_exp::{WORK_MATRICES, matrix_exp};
use super::memory::Span;
use super::scalar::BAD_INDEX;
use super::{Instruction, Memory};
use crate::error::Result;
use crate::ir::access::{Axis, coalesce, walk};
use crate::ir::{DType, Op};

/// A larger work matrix is not left in the scratch, which outlives the call.
const MOST_KEPT_WORDS: usize = 1 << 13;

/// The most right-hand sides that are solved for at once.
const MOST_SIDES: usize = 8;

pub struct Matrices {
    op: Op,
    dtype: DType,
    spans: Vec<Span>,
    batch: Vec<Axis>,
    /// `i`, `j`, and for LU and the solves a third.
    core: Vec<Axis>,
}

/// Where the elements of one matrix of the batch are.
#[derive(Clone, Copy)]
struct Layout {
    start: isize,
    down: isize,
    right: isize,
}

impl Layout {
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> usize {
        (self.start + row as isize * self.down + column as isize * self.right) as usize
    }

    #[inline(always)]
    fn load<T: Convert<D>, D>(self, source: &[T], dense: &mut [D], [rows, columns]: [usize; 2]) {
        for row in 0..rows {
            (0..columns)
                .for_each(|column| dense[row * columns + column] = source[self.at(row, column)].convert());
        }
    }

    #[inline(always)]
    fn store<T, D: Convert<T>>(self, dense: &[D], target: &mut [T], [rows, columns]: [usize; 2]) {
        for row in 0..rows {
            (0..columns)
                .for_each(|column| target[self.at(row, column)] = dense[row * columns + column].convert());
        }
    }
}

/// Row-major `n x n` factors in place, with partial pivoting. `pivots` counts from 1, as LAPACK's do.
#[inline(always)]
fn lu<T: Real>(a: &mut [T], pivots: &mut [T], n: usize) {
    for k in 0..n {
        let larger =
            |best: usize, row: usize| if a[row * n + k].abs() > a[best * n + k].abs() { row } else { best };
        let pivot = (k + 1..n).fold(k, larger);
        pivots[k] = T::from_f64(pivot as f64 + 1.0);
        (0..n).for_each(|j| a.swap(k * n + j, pivot * n + j));
        let (done, below) = a.split_at_mut((k + 1) * n);
        let top = &done[k * n..];
        for row in below.chunks_exact_mut(n).filter(|_| top[k] != T::ZERO) {
            let factor = row[k] / top[k];
            row[k] = factor;
            row.iter_mut().zip(top).skip(k + 1).for_each(|(value, &above)| *value -= factor * above);
        }
    }
}

/// Like LAPACK's, it stops at a pivot that is not positive, so that a step which discards the factor meets no NaN.
#[inline(always)]
fn cholesky<T: Real>(a: &mut [T], n: usize) {
    (0..n).for_each(|i| a[i * n + i + 1..(i + 1) * n].fill(T::ZERO));
    for j in 0..n {
        let rest =
            |a: &[T], i: usize| (0..j).fold(a[i * n + j], |rest, k| rest - a[i * n + k] * a[j * n + k]);
        let pivot = rest(a, j);
        if pivot <= T::ZERO {
            a[j * n + j] = pivot;
            return;
        }
        a[j * n + j] = pivot.sqrt();
        (j + 1..n).for_each(|i| a[i * n + j] = rest(a, i) / a[j * n + j]);
    }
}

/// Solves in place for `W` vectors side by side, with one triangle of the row-major `a`.
#[inline(always)]
fn substitute<T: Real, const W: usize>(a: &[T], x: &mut [[T; W]], lower: bool, unit: bool) {
    let n = x.len();
    for step in 0..n {
        let (i, known) = if lower { (step, 0..step) } else { (n - 1 - step, n - step..n) };
        let row = &a[i * n..][..n];
        let rest = known.fold(x[i], |rest, j| from_fn(|k| rest[k] - row[j] * x[j][k]));
        x[i] = if unit { rest } else { from_fn(|k| rest[k] / row[i]) };
    }
}

impl Matrices {
    pub fn new(op: Op, instruction: &Instruction) -> Self {
        let mut batch = instruction.axes();
        let core = batch.split_off(batch.len() - op.core_axes());
        let (dtype, spans) = (instruction.operands[0].dtype, Span::of_operands(instruction));
        Self { op, dtype, spans, batch: coalesce(batch), core }
    }

    pub fn run(&self, memory: &mut Memory, slot: usize) -> Result<()> {
        if self.dtype == DType::F32 {
            self.run_as::<f32>(memory, slot)
        } else {
            self.run_as::<f64>(memory, slot)
        }
    }

    fn run_as<T>(&self, memory: &mut Memory, slot: usize) -> Result<()>
    where
        T: Real + Convert<T> + Convert<f64>,
        f64: Convert<T>,
    {
        let (target, readable, scratch) = memory.split::<T>(&self.spans[0], slot);
        let (n, last) = (self.core[0].extent, self.spans.len() - 1);
        let len = if self.op == Op::MatrixExp { WORK_MATRICES * n * n } else { n * n + n * MOST_SIDES };
        let mut large = Vec::new();
        let words = if len <= MOST_KEPT_WORDS { &mut scratch.words } else { &mut large };
        if words.len() < len {
            *words = memory::zeroed(len);
        }
        let sources: [&[T]; 3] = [1, 2.min(last), last].map(|operand| readable.get(&self.spans[operand]));
        let mut starts: [isize; 4] = from_fn(|operand| self.spans[operand.min(last)].origin);
        if self.op == Op::MatrixExp {
            return walk(&self.batch, &mut starts, &mut |starts| {
                let work = cast_slice_mut::<u64, f64>(words);
                self.layout(starts, 1, 1).load(sources[0], work, [n, n]);
                self.layout(starts, 0, 1).store(matrix_exp(work, n, &mut scratch.double), target, [n, n]);
                Ok(())
            });
        }
        let work = cast_slice_mut::<u64, T>(words);
        let has_one_side = last == 1 || self.core[2].extent == 1;
        macro_rules! choose {
            ($($rows:literal)*) => {
                match (n, has_one_side) {
                    $(($rows, true) => Self::run_one::<T, $rows, 1>, ($rows, false) => Self::run_one::<T, $rows, 4>,)*
                    (_, true) => Self::run_one::<T, 0, 1>,
                    (_, false) => Self::run_one::<T, 0, MOST_SIDES>,
                }
            };
        }
        let run = choose!(2 3 4 5 6);
        walk(&self.batch, &mut starts, &mut |starts| run(self, target, sources, starts, work))
    }

    /// Of the operand's matrix whose columns go along that core axis.
    #[inline(always)]
    fn layout(&self, starts: &[isize], operand: usize, columns: usize) -> Layout {
        Layout {
            start: starts[operand],
            down: self.core[0].strides[operand],
            right: self.core[columns].strides[operand],
        }
    }

    /// `N` is the number of rows, or 0 if it is not known: the loops of a tiny matrix must be unrolled to be quick.
    /// The sources are the matrix, the pivots and the right-hand sides, of which it takes `W` at a time.
    fn run_one<T: Real + Convert<T>, const N: usize, const W: usize>(
        &self,
        target: &mut [T],
        sources: [&[T]; 3],
        starts: &[isize],
        work: &mut [T],
    ) -> Result<()> {
        let (n, last) = (if N == 0 { self.core[0].extent } else { N }, self.spans.len() - 1);
        let layout = |operand, columns| self.layout(starts, operand, columns);
        let (a, x) = work[..n * n + n * W].split_at_mut(n * n);
        let (given, is_transposed) = (layout(1, 1), self.op == Op::LuSolve { transposed: true });
        let given =
            if is_transposed { Layout { down: given.right, right: given.down, ..given } } else { given };
        given.load(sources[0], a, [n, n]);
        if last == 1 {
            let result = layout(0, 1);
            if self.op == Op::Lu {
                lu(a, x, n);
                Layout { start: result.start + self.core[2].strides[0], ..result }.store(x, target, [1, n]);
            } else {
                cholesky(a, n);
            }
            result.store(a, target, [n, n]);
            return Ok(());
        }
        let (pivots, sides, result) = (layout(2, 2), layout(last, 2), layout(0, 2));
        let swap = |x: &mut [[T; W]], i: usize| {
            let pivot = (sources[1][pivots.at(i, 0)].as_f64() as i32 as usize).wrapping_sub(1);
            (pivot < n).then(|| x.swap(i, pivot)).ok_or(BAD_INDEX)
        };
        let (x, width) = (&mut x.as_chunks_mut::<W>().0[..n], self.core[2].extent);
        for first in (0..width).step_by(W) {
            // The last side fills what is left of its group.
            let columns: [usize; W] = from_fn(|k| (first + k).min(width - 1));
            (0..n).for_each(|i| x[i] = from_fn(|k| sources[2][sides.at(i, columns[k])]));
            if let Op::LowerSolve { unit } = self.op {
                substitute(a, x, true, unit);
            } else if is_transposed {
                substitute(a, x, true, false);
                substitute(a, x, false, true);
                (0..n).rev().try_for_each(|i| swap(x, i))?;
            } else {
                (0..n).try_for_each(|i| swap(x, i))?;
                substitute(a, x, true, true);
                substitute(a, x, false, false);
            }
            (0..n).for_each(|i| (0..W).for_each(|k| target[result.at(i, columns[k])] = x[i][k]));
        }
        Ok(())
    }
}
