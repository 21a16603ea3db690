//! Puts the sums of a tile into the output of a product.

use crate::{MAX_LANES, MatrixMut, Real, Simd, Vector, lanes, load, store};

/// What a product does with the earlier contents of its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    Overwrite,
    Accumulate,
}

#[inline(always)]
pub(crate) fn write_vectors<T: Real, S: Simd>(
    simd: S,
    vectors: &[Vector<T, S>],
    row: &mut [T],
    write: Write,
) {
    let lanes = lanes::<T, S>();
    let row = &mut row[..vectors.len() * lanes];
    for (index, &sum) in vectors.iter().enumerate() {
        let to = &mut row[index * lanes..];
        store::<T, S>(if write == Write::Accumulate { sum + load(simd, to) } else { sum }, to);
    }
}

/// Writes the start of a vector to each row of `c`, in a few moves of fixed sizes. A call of `memcpy` would take longer.
#[inline(never)]
pub(crate) fn write_edge<T: Real>(vectors: &[[T; MAX_LANES]], mut c: MatrixMut<'_, T>, write: Write) {
    write_piece::<T, 8>(vectors, &mut c, write);
    write_piece::<T, 4>(vectors, &mut c, write);
    write_piece::<T, 2>(vectors, &mut c, write);
    write_piece::<T, 1>(vectors, &mut c, write);
}

/// The columns that the bit `W` of the width stands for.
#[inline(always)]
fn write_piece<T: Real, const W: usize>(vectors: &[[T; MAX_LANES]], c: &mut MatrixMut<'_, T>, write: Write) {
    if c.cols & W == 0 {
        return;
    }
    let start = c.cols & (MAX_LANES - 2 * W);
    for (row, vector) in vectors.iter().enumerate() {
        let (to, sums) = (&mut c.data[row * c.row_stride + start..][..W], &vector[start..][..W]);
        let written: [T; W] =
            std::array::from_fn(|at| if write == Write::Accumulate { to[at] + sums[at] } else { sums[at] });
        to.copy_from_slice(&written);
    }
}
