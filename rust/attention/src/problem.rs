//! The inputs of one call.

use std::ops::Range;

use blocksparse_simd::{AlignedVec, Matrix, Real};
use half::slice::HalfFloatSliceExt;

use crate::{Dropout, Layout};

/// `[batch, head, row, column]`, with strides in elements.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a, T> {
    pub data: &'a [T],
    pub shape: [usize; 4],
    pub strides: [usize; 4],
}

impl<'a, T: Copy> Tensor<'a, T> {
    pub fn contiguous(data: &'a [T], shape: [usize; 4]) -> Self {
        let [_, heads, rows, cols] = shape;
        Self { data, shape, strides: [heads * rows * cols, rows * cols, cols, 1] }
    }

    fn matrix(&self, start: [usize; 3], row_axis: usize) -> Matrix<'a, T> {
        let first: usize = start.iter().zip(self.strides).map(|(index, stride)| index * stride).sum();
        let shape = [self.shape[row_axis] - start[row_axis], self.shape[3]];
        Matrix::new(
            self.data.get(first..).unwrap_or_default(),
            shape,
            [self.strides[row_axis], self.strides[3]],
        )
    }

    pub(crate) fn plane(&self, batch: usize, head: usize) -> Matrix<'a, T> {
        self.matrix([batch, head, 0], 2)
    }

    /// How many different planes lie along the batch's axis or the heads'.
    pub(crate) fn planes(&self, axis: usize) -> usize {
        if self.strides[axis] == 0 { 1 } else { self.shape[axis] }
    }

    /// One row of every head.
    pub(crate) fn across_heads(&self, batch: usize, row: usize) -> Matrix<'a, T> {
        self.matrix([batch, 0, row], 1)
    }
}

/// Keys or values. The 16-bit kinds go with `f32` and are widened a chunk at a time, so that a step of decoding
/// does not convert the whole cache.
#[derive(Clone, Copy, Debug)]
pub enum Keys<'a, T> {
    Real(Tensor<'a, T>),
    BFloat16(Tensor<'a, i16>),
    Float16(Tensor<'a, i16>),
}

impl<'a, T: Real> Keys<'a, T> {
    pub fn shape(&self) -> [usize; 4] {
        match self {
            Self::Real(tensor) => tensor.shape,
            Self::BFloat16(tensor) | Self::Float16(tensor) => tensor.shape,
        }
    }

    /// The rows `runs` of one head as one matrix: in place if possible, and otherwise gathered into `buffer`.
    pub(crate) fn fetch<'b>(
        &self,
        batch: usize,
        head: usize,
        runs: &[Range<usize>],
        buffer: &'b mut AlignedVec<T>,
    ) -> Matrix<'b, T>
    where
        'a: 'b,
    {
        if let (Self::Real(tensor), [run]) = (self, runs) {
            return tensor.plane(batch, head).slice_rows(run.clone());
        }
        let shape = [runs.iter().map(Range::len).sum(), self.shape()[3]];
        let target = buffer.reuse(shape[0] * shape[1]);
        match self {
            Self::Real(tensor) => gather(tensor.plane(batch, head), runs, target, <[T]>::copy_from_slice),
            Self::BFloat16(tensor) => gather(tensor.plane(batch, head), runs, target, widen_bfloat16),
            Self::Float16(tensor) => gather(tensor.plane(batch, head), runs, target, widen_float16),
        }
        Matrix::row_major(buffer, shape)
    }
}

fn gather<E: Copy, T>(
    plane: Matrix<'_, E>,
    runs: &[Range<usize>],
    mut target: &mut [T],
    copy: fn(&mut [T], &[E]),
) {
    let width = plane.shape()[1];
    for run in runs.iter().filter(|_| width > 0) {
        let source = plane.slice_rows(run.clone());
        let rows = target.split_off_mut(..run.len() * width).expect("the target holds every run");
        if let Some(all) = source.as_slice() {
            copy(rows, all);
            continue;
        }
        for (index, row) in rows.chunks_exact_mut(width).enumerate() {
            if source.has_dense_rows() {
                copy(row, source.row(index));
            } else {
                row.chunks_mut(1).enumerate().for_each(|(col, to)| copy(to, &[source.get(index, col)]));
            }
        }
    }
}

fn widen_bfloat16<T: Real>(target: &mut [T], bits: &[i16]) {
    // `half` also quietens NaNs, which keeps its loop from being vectorised well.
    for (to, &bits) in bytemuck::cast_slice_mut::<T, i32>(target).iter_mut().zip(bits) {
        *to = i32::from(bits) << 16;
    }
}

fn widen_float16<T: Real>(target: &mut [T], bits: &[i16]) {
    bytemuck::cast_slice::<i16, half::f16>(bits).convert_to_f32_slice(bytemuck::cast_slice_mut(target));
}

/// How a query's scores become weights: each is `f(score) / total`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Normalize {
    /// `exp(score - shift)`, over the sum of those.
    Softmax,
    /// The score, over 1.
    None,
    /// The score, over the sum of the magnitudes plus 1e-6.
    L1,
}

/// Shapes that disagree cause a panic, never a read out of bounds.
#[derive(Clone, Copy)]
pub struct Problem<'a, T> {
    pub q: Tensor<'a, T>,
    pub k: Keys<'a, T>,
    pub v: Keys<'a, T>,
    pub layout: &'a Layout,
    pub scale: T,
    pub normalize: Normalize,
    /// `[batch, keys]`, row-major; 0 hides a key.
    pub key_mask: Option<&'a [u8]>,
    /// Above 0.
    pub softcap: Option<T>,
    /// A slope for each head.
    pub alibi: Option<&'a [T]>,
    /// `[batch, heads, queries, keys]`, with a stride of 0 where it is broadcast.
    pub bias: Option<Tensor<'a, T>>,
    pub dropout: Option<Dropout>,
}

impl<T: Real> Problem<'_, T> {
    /// The head of `keys` that a query head reads.
    pub(crate) fn head_of(&self, keys: &Keys<'_, T>, head: usize) -> usize {
        head / (self.q.shape[1] / keys.shape()[1])
    }

    /// The most heads that are sure to share both keys and values.
    pub(crate) fn heads_sharing_both(&self) -> usize {
        let [for_k, for_v] = [self.k, self.v].map(|keys| self.q.shape[1] / keys.shape()[1]);
        (1..=for_k).rfind(|&size| for_k.is_multiple_of(size) && for_v.is_multiple_of(size)).unwrap_or(1)
    }
}
