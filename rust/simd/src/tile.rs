//! The microkernel: a tile of a matrix product, held in registers.

use fearless_simd::prelude::*;

use crate::{Matrix, PANEL_VECTORS, Panels, Real, Vector, lanes, load, splat};

/// `sums + a · b`, for the first `M` rows of `a` and the first `N` vectors of `b`.
///
/// Each step broadcasts `M` elements of `a`, loads `N` vectors of `b` and does `M * N` fused multiply-adds.
/// Two FMA units with a latency of four need eight independent sums, and sixteen registers leave room for twelve,
/// so the shapes that run at peak are 6 x 2 and 3 x 4; 4 x 2, 2 x 4 and 1 x 8 just hide the latency.
/// With 32 registers, 6 x 4 and 4 x 4 are a quarter faster than 6 x 2, which loads too much.
#[inline(always)]
pub fn accumulate_tile<T: Real, S: Simd, const M: usize, const N: usize>(
    sums: [[Vector<T, S>; N]; M],
    a: Matrix<'_, T>,
    b: Panels<'_, T, S>,
) -> [[Vector<T, S>; N]; M] {
    accumulate_and_prefetch(sums, a, b, None)
}

/// Asks for the line at `address` to be brought to L2. Any address will do.
#[inline(always)]
#[allow(unsafe_code, unused_unsafe, unused_variables)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: SSE is part of x86-64, and a prefetch accesses nothing.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}

/// [`accumulate_tile`], which also prefetches the line that lies `ahead` elements from each row of `b`.
#[inline(always)]
#[allow(unsafe_code, clippy::needless_range_loop)]
pub(crate) fn accumulate_and_prefetch<T: Real, S: Simd, const M: usize, const N: usize>(
    mut sums: [[Vector<T, S>; N]; M],
    a: Matrix<'_, T>,
    b: Panels<'_, T, S>,
    ahead: Option<isize>,
) -> [[Vector<T, S>; N]; M] {
    assert!(M <= a.rows && N <= b.vectors && a.cols == b.depth);
    let (simd, lanes) = (b.simd, lanes::<T, S>());
    let rows: [*const T; M] = std::array::from_fn(|i| a.data.as_ptr().wrapping_add(i * a.row_stride));
    // Hidden from the optimiser, the rows keep a register each. It would otherwise work each out from the one
    // before at every step, in up to a quarter of the loop's instructions.
    let rows = if M >= 4 { std::hint::black_box(rows) } else { rows };
    for k in 0..b.depth {
        if let Some(ahead) = ahead {
            prefetch(b.data.as_ptr().wrapping_offset(ahead).wrapping_add(k * b.row_stride));
        }
        let mut column = [T::ZERO; M];
        for i in 0..M {
            // SAFETY: i < a.rows and k < a.cols, and a `Matrix` holds all its elements.
            column[i] = unsafe { *rows[i].add(k * a.col_stride) };
        }
        let mut row = [splat(simd, T::ZERO); N];
        for j in 0..N {
            let start = k * b.row_stride + j / PANEL_VECTORS * b.panel_stride + j % PANEL_VECTORS * lanes;
            // SAFETY: j < b.vectors and k < b.depth, and `Panels` hold all their vectors.
            row[j] = load(simd, unsafe { b.data.get_unchecked(start..start + lanes) });
        }
        // The shorter side stays in registers while the longer one passes through a single register.
        // Two short loops are unrolled where one long one would not be.
        for outer in 0..if N <= M { M } else { N } {
            for inner in 0..if N <= M { N } else { M } {
                let (i, j) = if N <= M { (outer, inner) } else { (inner, outer) };
                sums[i][j] = splat(simd, column[i]).mul_add(row[j], sums[i][j]);
            }
        }
    }
    sums
}

/// The dot products of the first `M` rows of `a` with the first `N` rows of `b`, with the depth in the lanes.
#[inline(always)]
#[allow(unsafe_code, clippy::needless_range_loop)]
pub(crate) fn dot_tile<T: Real, S: Simd, const M: usize, const N: usize>(
    simd: S,
    a: Matrix<'_, T>,
    b: Matrix<'_, T>,
) -> [[T; N]; M] {
    assert!(M <= a.rows && N <= b.rows && a.cols == b.cols && a.col_stride == 1 && b.col_stride == 1);
    let lanes = lanes::<T, S>();
    let mut sums = [[splat(simd, T::ZERO); N]; M];
    for step in 0..a.cols / lanes {
        for j in 0..N {
            // SAFETY: j < b.rows, the row is dense, and its vector number `step` ends within b.cols.
            let y = load(simd, unsafe {
                b.data.get_unchecked(j * b.row_stride + step * lanes..).get_unchecked(..lanes)
            });
            for i in 0..M {
                // SAFETY: likewise for `a`.
                let x =
                    unsafe { a.data.get_unchecked(i * a.row_stride + step * lanes..).get_unchecked(..lanes) };
                sums[i][j] = load(simd, x).mul_add(y, sums[i][j]);
            }
        }
    }
    let mut totals = [[T::ZERO; N]; M];
    for (i, j) in (0..M * N).map(|index| (index / N, index % N)) {
        totals[i][j] = sums[i][j].reduce_sum();
    }
    for k in a.cols / lanes * lanes..a.cols {
        for (i, j) in (0..M * N).map(|index| (index / N, index % N)) {
            totals[i][j] += a.get(i, k) * b.get(j, k);
        }
    }
    totals
}
