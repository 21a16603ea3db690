//! Factorisations and solves of small matrices, one matrix at a time, by the textbook algorithms.

use blocksparse_simd::{Real, memory};
use bytemuck::cast_slice_mut;

use super::memory::Span;
use super::scalar::BAD_INDEX;
use super::{Instruction, Memory};
use crate::error::Result;
use crate::ir::access::{Axis, coalesce, walk};
use crate::ir::{DType, Op};

/// A larger work matrix is not left in the scratch, which outlives the call.
const MOST_KEPT_WORDS: usize = 1 << 13;

pub struct Matrices {
    op: Op,
    dtype: DType,
    spans: Vec<Span>,
    batch: Vec<Axis>,
    /// `i`, `j`, and for all but Cholesky a third.
    core: Vec<Axis>,
}

/// Row-major `n x n` factors in place, with partial pivoting. `pivots` counts from 1, as LAPACK's do.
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

fn cholesky<T: Real>(a: &mut [T], n: usize) {
    for i in 0..n {
        for j in 0..=i {
            let rest = (0..j).fold(a[i * n + j], |rest, k| rest - a[i * n + k] * a[j * n + k]);
            a[i * n + j] = if i == j { rest.sqrt() } else { rest / a[j * n + j] };
        }
        a[i * n + i + 1..(i + 1) * n].fill(T::ZERO);
    }
}

/// Solves in place for the `n x width` matrix `x`, with one triangle of `a`.
#[inline(always)]
fn substitute<T: Real>(
    a: impl Fn(usize, usize) -> T,
    x: &mut [T],
    [n, width]: [usize; 2],
    lower: bool,
    unit: bool,
) {
    for step in 0..n {
        let (i, known) = if lower { (step, 0..step) } else { (n - 1 - step, n - step..n) };
        for k in 0..width {
            let rest = known.clone().fold(x[i * width + k], |rest, j| rest - a(i, j) * x[j * width + k]);
            x[i * width + k] = if unit { rest } else { rest / a(i, i) };
        }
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

    fn run_as<T: Real>(&self, memory: &mut Memory, slot: usize) -> Result<()> {
        let (target, readable, scratch) = memory.split::<T>(&self.spans[0], slot);
        let (n, last) = (self.core[0].extent, self.spans.len() - 1);
        // The work matrix starts as the last operand and ends as the result: `[i, j]` or, for a solve, `[i, k]`.
        let columns = &self.core[if last == 1 { 1 } else { 2 }];
        let (rows, width) = (&self.core[0], columns.extent);
        let (len, mut large) = (n * width + n, Vec::new());
        let words = if len <= MOST_KEPT_WORDS { &mut scratch.words } else { &mut large };
        if words.len() < len {
            *words = memory::zeroed(len);
        }
        let (x, pivots) = cast_slice_mut::<u64, T>(words)[..len].split_at_mut(n * width);
        let sources: [&[T]; 3] = [1, 2.min(last), last].map(|operand| readable.get(&self.spans[operand]));
        let mut starts: [isize; 4] = std::array::from_fn(|operand| self.spans[operand.min(last)].origin);
        walk(&self.batch, &mut starts, &mut |starts| {
            let at = |operand: usize, i: usize, axis: &Axis, j: usize| {
                (starts[operand] + i as isize * rows.strides[operand] + j as isize * axis.strides[operand])
                    as usize
            };
            let a = |i: usize, j: usize| sources[0][at(1, i, &self.core[1], j)];
            for (i, row) in x.chunks_exact_mut(width).enumerate() {
                row.iter_mut()
                    .enumerate()
                    .for_each(|(j, value)| *value = sources[2][at(last, i, columns, j)]);
            }
            let swap_rows = |x: &mut [T], i: usize| {
                let pivot = (sources[1][at(2, i, columns, 0)].as_f64() as usize).wrapping_sub(1);
                if pivot >= n {
                    return Err(BAD_INDEX);
                }
                (0..width).for_each(|k| x.swap(i * width + k, pivot * width + k));
                Ok(())
            };
            match self.op {
                Op::Lu => {
                    lu(x, pivots, n);
                    let plane = self.core[2].strides[0];
                    (0..n).for_each(|j| target[at(0, 0, columns, j).wrapping_add_signed(plane)] = pivots[j]);
                }
                Op::LowerSolve { unit } => substitute(a, x, [n, width], true, unit),
                Op::LuSolve { transposed: false } => {
                    (0..n).try_for_each(|i| swap_rows(x, i))?;
                    substitute(a, x, [n, width], true, true);
                    substitute(a, x, [n, width], false, false);
                }
                Op::LuSolve { transposed: true } => {
                    substitute(|i, j| a(j, i), x, [n, width], true, false);
                    substitute(|i, j| a(j, i), x, [n, width], false, true);
                    (0..n).rev().try_for_each(|i| swap_rows(x, i))?;
                }
                _ => cholesky(x, n),
            }
            for (i, row) in x.chunks_exact(width).enumerate() {
                row.iter().enumerate().for_each(|(j, &value)| target[at(0, i, columns, j)] = value);
            }
            Ok(())
        })
    }
}
