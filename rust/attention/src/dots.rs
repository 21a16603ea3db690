//! The scores of a few queries, with the depth in the lanes.

use blocksparse_simd::prelude::*;
use blocksparse_simd::{InstructionSet, MAX_LANES, Real, dispatch, lanes, load, splat, store};

use crate::products::{Rows, Strided};

/// Rows of `a` that are read side by side. More would not keep their pointers in registers.
const MOST_ROWS: usize = 8;

/// `c[i * stride + j] = a[i] · b[j]`, for a `b` of one, two or four rows. Both have rows of `b.stride` elements,
/// padded with zeros to whole vectors. `c` must have room for a vector past its last row.
pub fn dots<T: Real>(set: InstructionSet, a: Rows<'_, T>, b: Strided<'_, T>, c: &mut [T], stride: usize) {
    dispatch!(set, simd => match b.count {
        1 => dots_with::<T, _, 1>(simd, a, b, c, stride),
        2 => dots_with::<T, _, 2>(simd, a, b, c, stride),
        _ => dots_with::<T, _, 4>(simd, a, b, c, stride),
    });
}

/// A vector's worth of dot products at a time, so that their lanes can be summed together.
#[inline(always)]
#[allow(unsafe_code, clippy::needless_range_loop)]
fn dots_with<T: Real, S: Simd, const N: usize>(
    simd: S,
    a: Rows<'_, T>,
    b: Strided<'_, T>,
    c: &mut [T],
    stride: usize,
) {
    let (lanes, depth) = (lanes::<T, S>(), b.stride);
    assert!(b.count == N && N <= lanes && depth.is_multiple_of(lanes));
    assert!(a.starts.iter().fold(0, |most, &start| start.max(most)).saturating_add(depth) <= a.data.len());
    let (height, b) = (lanes / N, &b.data[..N * depth]);
    let together = height.min(MOST_ROWS);
    for (group, listed) in a.starts.chunks(height).enumerate() {
        // A short group repeats a row.
        let mut spare = [listed[0]; MAX_LANES];
        let starts = if listed.len() == height {
            listed
        } else {
            spare[..listed.len()].copy_from_slice(listed);
            &spare[..height]
        };
        let mut sums = [splat(simd, T::ZERO); MAX_LANES];
        for first in (0..height / together).map(|index| index * together) {
            for k in (0..depth / lanes).map(|index| index * lanes) {
                for i in first..first + together {
                    // SAFETY: every start lies `depth` or more before the end, and k + lanes <= depth.
                    let x = load(simd, unsafe { a.data.get_unchecked(starts[i] + k..starts[i] + k + lanes) });
                    for j in 0..N {
                        // SAFETY: `b` was cut to `N` rows of `depth`.
                        let y = load(simd, unsafe { b.get_unchecked(j * depth + k..j * depth + k + lanes) });
                        sums[i * N + j] = x.mul_add(y, sums[i * N + j]);
                    }
                }
            }
        }
        // Each round adds neighbouring lanes, and so packs two vectors into one.
        for round in 1..lanes.ilog2() + 1 {
            for index in 0..lanes >> round {
                let (even, odd) = sums[2 * index].deinterleave(sums[2 * index + 1]);
                sums[index] = even + odd;
            }
        }
        let to = &mut c[group * height * stride..];
        if stride == N {
            store::<T, S>(sums[0], to);
        } else {
            let mut spilled = [T::ZERO; MAX_LANES];
            store::<T, S>(sums[0], &mut spilled);
            for (i, sums) in spilled.chunks_exact(N).take(listed.len()).enumerate() {
                to[i * stride..][..N].copy_from_slice(sums);
            }
        }
    }
}
