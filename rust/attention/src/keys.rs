//! Keys and values, and the fetching of a chunk's rows of them.

use std::ops::Range;

use blocksparse_simd::{AlignedVec, InstructionSet, Matrix, Real, dispatch};
use half::slice::HalfFloatSliceExt;

use crate::Tensor;
use crate::ahead::Ahead;
use crate::chunk::CHUNK_KEYS;
use crate::products::Rows;

/// Keys or values. The 16-bit kinds go with `f32` and are widened a chunk at a time, so that a step of decoding
/// does not convert the whole cache.
#[derive(Clone, Copy, Debug)]
pub enum Keys<'a, T> {
    Real(Tensor<'a, T>),
    BFloat16(Tensor<'a, i16>),
    Float16(Tensor<'a, i16>),
}

impl<T> Keys<'_, T> {
    pub fn shape(&self) -> [usize; 4] {
        match self {
            Self::Real(tensor) => tensor.shape,
            Self::BFloat16(tensor) | Self::Float16(tensor) => tensor.shape,
        }
    }

    /// Asks for the rows `runs` of one head.
    pub(crate) fn request(&self, plane: [usize; 2], runs: &[Range<usize>], ahead: &mut Ahead) {
        match self {
            Self::Real(tensor) => request(tensor, plane, runs, ahead),
            Self::BFloat16(tensor) | Self::Float16(tensor) => request(tensor, plane, runs, ahead),
        }
    }
}

fn request<E>(tensor: &Tensor<'_, E>, [batch, head]: [usize; 2], runs: &[Range<usize>], ahead: &mut Ahead) {
    let first = tensor.start_of([batch, head, 0]);
    ahead.push(tensor.data, first, runs.iter().cloned(), [tensor.strides[2], tensor.shape[3]]);
}

/// How the fetched rows will be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Elements,
    /// In whole vectors, so they must be padded with zeros.
    Vectors,
}

/// One thread's room for a chunk's rows.
pub struct Fetcher<T> {
    set: InstructionSet,
    vector: usize,
    starts: [usize; CHUNK_KEYS],
    buffer: AlignedVec<T>,
}

impl<T: Real> Fetcher<T> {
    pub fn new() -> Self {
        let set = InstructionSet::current();
        Self { set, vector: set.lanes::<T>(), starts: [0; CHUNK_KEYS], buffer: AlignedVec::default() }
    }

    /// The rows `runs` of one head: in place if possible, and otherwise copied.
    pub fn fetch<'a>(
        &'a mut self,
        keys: &Keys<'a, T>,
        [batch, head]: [usize; 2],
        runs: &[Range<usize>],
        reading: Reading,
    ) -> Rows<'a, T> {
        let width = keys.shape()[3];
        let stride = (width + self.vector - 1) & !(self.vector - 1);
        if let Keys::Real(tensor @ Tensor { data, strides, .. }) = *keys
            && width > 0
            && (strides[3] == 1 || width == 1)
            && (reading == Reading::Elements || stride == width)
        {
            let data = &data[tensor.start_of([batch, head, 0])..];
            return Rows { data, starts: scaled(runs, strides[2], &mut self.starts) };
        }
        let count = runs.iter().map(Range::len).sum();
        let target = self.buffer.reuse(count * stride);
        dispatch!(self.set, _simd => match keys {
            Keys::Real(tensor) => gather(tensor.plane(batch, head), runs, target, stride, copy),
            Keys::BFloat16(tensor) => gather(tensor.plane(batch, head), runs, target, stride, widen_bfloat16),
            Keys::Float16(tensor) => gather(tensor.plane(batch, head), runs, target, stride, widen_float16),
        });
        Rows { data: target, starts: scaled(std::slice::from_ref(&(0..count)), stride, &mut self.starts) }
    }
}

/// Each number in `runs` times `stride`.
#[inline]
pub fn scaled<'a>(runs: &[Range<usize>], stride: usize, starts: &'a mut [usize; CHUNK_KEYS]) -> &'a [usize] {
    let mut len = 0;
    for run in runs {
        let mut next = run.start * stride;
        for start in &mut starts[len..len + run.len()] {
            (*start, next) = (next, next + stride);
        }
        len += run.len();
    }
    &starts[..len]
}

#[inline(always)]
fn gather<E: Copy, T: Real>(
    plane: Matrix<'_, E>,
    runs: &[Range<usize>],
    mut target: &mut [T],
    stride: usize,
    convert: impl Fn(&mut [T], &[E]),
) {
    let width = plane.shape()[1];
    for run in runs.iter().filter(|_| width > 0) {
        let source = plane.slice_rows(run.clone());
        let rows = target.split_off_mut(..run.len() * stride).expect("the target holds every run");
        if let Some(all) = source.as_slice().filter(|_| stride == width) {
            convert(rows, all);
            continue;
        }
        for (index, row) in rows.chunks_exact_mut(stride).enumerate() {
            let (row, padding) = row.split_at_mut(width);
            if source.has_dense_rows() {
                convert(row, source.row(index));
            } else {
                row.chunks_mut(1).enumerate().for_each(|(col, to)| convert(to, &[source.get(index, col)]));
            }
            if !padding.is_empty() {
                padding.fill(T::ZERO);
            }
        }
    }
}

#[inline(always)]
fn copy<T: Real>(target: &mut [T], source: &[T]) {
    target.copy_from_slice(source);
}

#[inline(always)]
fn widen_bfloat16<T: Real>(target: &mut [T], bits: &[i16]) {
    // `half` also quietens NaNs, which keeps its loop from being vectorised well.
    for (to, &bits) in bytemuck::cast_slice_mut::<T, i32>(target).iter_mut().zip(bits) {
        *to = i32::from(bits) << 16;
    }
}

#[inline(always)]
fn widen_float16<T: Real>(target: &mut [T], bits: &[i16]) {
    bytemuck::cast_slice::<i16, half::f16>(bits).convert_to_f32_slice(bytemuck::cast_slice_mut(target));
}
