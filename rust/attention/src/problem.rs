//! The inputs of one call.

use blocksparse_simd::{Matrix, Real};

use crate::{Dropout, Keys, Layout};

/// `[batch, head, row, column]`, with strides in elements.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a, T> {
    pub data: &'a [T],
    pub shape: [usize; 4],
    pub strides: [usize; 4],
}

impl<T> Tensor<'_, T> {
    /// Where in `data` the row `[batch, head, row]` starts.
    pub(crate) fn start_of(&self, row: [usize; 3]) -> usize {
        row.iter().zip(self.strides).map(|(index, stride)| index * stride).sum()
    }
}

impl<'a, T: Copy> Tensor<'a, T> {
    pub fn contiguous(data: &'a [T], shape: [usize; 4]) -> Self {
        let [_, heads, rows, cols] = shape;
        Self { data, shape, strides: [heads * rows * cols, rows * cols, cols, 1] }
    }

    fn matrix(&self, start: [usize; 3], row_axis: usize) -> Matrix<'a, T> {
        let shape = [self.shape[row_axis] - start[row_axis], self.shape[3]];
        Matrix::new(
            self.data.get(self.start_of(start)..).unwrap_or_default(),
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
    /// Whether a softmax is all that happens to the products.
    pub(crate) fn is_plain_softmax(&self) -> bool {
        let Self { normalize, softcap, alibi, bias, dropout, .. } = self;
        *normalize == Normalize::Softmax
            && softcap.is_none()
            && alibi.is_none()
            && bias.is_none()
            && dropout.is_none()
    }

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
