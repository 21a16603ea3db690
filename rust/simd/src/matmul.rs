//! Single-threaded matrix products, for operands that fit a core's caches. Larger ones belong to torch.
//!
//! The left operand is read where it lies, a few rows at a time, and stays in L1 while the panels of the right
//! operand stream past it.

use fearless_simd::prelude::*;

use crate::real::{MAX_LANES, has_32_registers};
use crate::tile::{accumulate_and_prefetch, dot_tile, prefetch};
use crate::write::{write_edge, write_vectors};
use crate::{
    AlignedVec, Matrix, MatrixMut, PANEL_VECTORS, Packed, Panels, Real, Write, dispatch, lanes, pack, pieces,
    splat, store,
};

const TILE_ROWS: usize = 6;
/// Whole tiles and whole cache lines, so that a copy of the left operand fetches each line once.
const COPIED_ROWS: usize = 48;

/// Products are cut to this depth, so that a tile's rows of the left operand take a fraction of L1.
const BLOCK_DEPTH: usize = 256;

/// And to a width at which a block of the right operand takes this much of L2.
const BLOCK_BYTES: usize = 128 << 10;
/// With sixteen registers a tile has no load to spare for a prefetch, so a right operand up to this size gets none.
const CACHED_BYTES: usize = 256 << 10;

/// Where [`matmul`] packs its right operand. It grows to 128 KiB at most, and then never allocates again.
pub type Scratch<T> = AlignedVec<T>;

/// `c = a · b` or `c += a · b`. Panics unless the shapes agree.
#[inline]
pub fn matmul<T: Real>(
    a: Matrix<'_, T>,
    b: Matrix<'_, T>,
    c: MatrixMut<'_, T>,
    write: Write,
    scratch: &mut Scratch<T>,
) {
    T::multiply(Product { a, b: Right::Strided(b, scratch), c, write });
}

/// [`matmul`] for a right operand that was packed beforehand.
#[inline]
pub fn matmul_packed<T: Real>(a: Matrix<'_, T>, b: &Packed<T>, c: MatrixMut<'_, T>, write: Write) {
    assert!(b.shape()[1] == c.cols, "the shapes of a product disagree");
    matmul_packed_from(a, b, 0, c, write);
}

/// [`matmul_packed`] for as many columns of `b` as `c` has, from `first_col` on, which must start a panel.
#[inline]
pub fn matmul_packed_from<T: Real>(
    a: Matrix<'_, T>,
    b: &Packed<T>,
    first_col: usize,
    c: MatrixMut<'_, T>,
    write: Write,
) {
    T::multiply(Product { a, b: Right::Packed(b, first_col), c, write });
}

pub struct Product<'a, T> {
    a: Matrix<'a, T>,
    b: Right<'a, T>,
    c: MatrixMut<'a, T>,
    write: Write,
}

enum Right<'a, T> {
    Packed(&'a Packed<T>, usize),
    Strided(Matrix<'a, T>, &'a mut Scratch<T>),
}

#[inline(always)]
pub(crate) fn multiply<T: Real>(Product { a, b, mut c, write }: Product<'_, T>) {
    let b_shape = match &b {
        Right::Packed(b, first_col) => [b.shape()[0], c.cols.min(b.shape()[1].saturating_sub(*first_col))],
        Right::Strided(b, _) => b.shape(),
    };
    assert!(a.rows == c.rows && b_shape == [a.cols, c.cols], "the shapes of a product disagree");
    if a.cols == 0 && write == Write::Overwrite {
        c.fill(T::ZERO);
    }
    if a.cols == 0 || c.rows == 0 || c.cols == 0 {
        return;
    }
    match b {
        Right::Packed(b, first_col) => {
            dispatch!(b.set, simd => multiply_packed(a, b.panels(simd), first_col, c, write));
        }
        Right::Strided(b, scratch) => dispatch!(simd => multiply_strided(simd, a, b, c, write, scratch)),
    }
}

/// The columns in a block of the right operand: a whole number of the widest tiles.
#[inline(always)]
fn block_cols<T>(depth: usize) -> usize {
    (BLOCK_BYTES / size_of::<T>()) >> depth.clamp(32, BLOCK_DEPTH).next_power_of_two().ilog2()
}

#[inline(always)]
fn multiply_packed<T: Real, S: Simd>(
    a: Matrix<'_, T>,
    b: Panels<'_, T, S>,
    first_col: usize,
    mut c: MatrixMut<'_, T>,
    write: Write,
) {
    let lanes = lanes::<T, S>();
    assert!(first_col.is_multiple_of(lanes));
    let prefetches = most_sums::<T, S>() > 12 || size_of_val(b.data) > CACHED_BYTES;
    let b = b.slice_vectors(first_col / lanes..b.vectors);
    for cols in pieces(0..c.cols, block_cols::<T>(a.cols)) {
        let b = b.slice_vectors(cols.start / lanes..cols.end.div_ceil(lanes));
        for depth in pieces(0..a.cols, BLOCK_DEPTH) {
            let write = if depth.start == 0 { write } else { Write::Accumulate };
            let next = match depth.end < a.cols {
                true => depth.len() * b.row_stride,
                false => b.vectors.div_ceil(PANEL_VECTORS) * b.panel_stride - depth.start * b.row_stride,
            };
            let c = c.slice(0..a.rows, cols.clone());
            multiply_panels(
                a.slice_cols(depth.clone()),
                b.slice_rows(depth),
                c,
                write,
                prefetches.then_some(next),
            );
        }
    }
}

#[inline(always)]
fn multiply_strided<'a, T: Real, S: Simd>(
    simd: S,
    mut a: Matrix<'a, T>,
    mut b: Matrix<'a, T>,
    mut c: MatrixMut<'_, T>,
    write: Write,
    scratch: &mut Scratch<T>,
) {
    let lanes = lanes::<T, S>();
    if a.col_stride == 1 && b.row_stride == 1 && a.cols >= lanes && c.rows.min(c.cols) <= 4 {
        return multiply_by_dots(simd, a, b.transposed(), c, write);
    }
    if c.cols == 1 && c.row_stride == 1 && a.row_stride == 1 {
        // As a row, a column of results fills the lanes.
        (a, b, c) = (b.transposed(), a.transposed(), MatrixMut::row_major(c.data, [1, c.rows]));
    }
    // Packing pays when the block is read many times and its rows are too far apart to share L1's sets.
    let is_compact = a.cols.saturating_mul(b.row_stride) <= (32 << 10) / size_of::<T>();
    // It also pays when the rows end within a vector, whose columns would otherwise make a narrow tile of their own.
    let in_place =
        b.col_stride == 1 && (is_compact && c.cols.is_multiple_of(lanes) || a.rows <= 3 * TILE_ROWS);
    let in_place_cols = if in_place { c.cols - c.cols % lanes } else { 0 };
    let mut start = 0;
    while start < c.cols {
        let limit = if start < in_place_cols { in_place_cols } else { c.cols };
        let cols = start..limit.min(start + block_cols::<T>(a.cols));
        for depth in pieces(0..a.cols, BLOCK_DEPTH) {
            let block = b.slice_rows(depth.clone()).slice_cols(cols.clone());
            let panels = if start < in_place_cols {
                Panels::in_place(simd, block)
            } else {
                pack(simd, block, scratch)
            };
            let write = if depth.start == 0 { write } else { Write::Accumulate };
            multiply_panels(a.slice_cols(depth), panels, c.slice(0..a.rows, cols.clone()), write, None);
        }
        start = cols.end;
    }
}

/// `a · bᵀ` for dense rows, with the depth in the lanes: for a few rows, packing would cost more than the product.
#[inline(always)]
fn multiply_by_dots<T: Real, S: Simd>(
    simd: S,
    a: Matrix<'_, T>,
    b: Matrix<'_, T>,
    c: MatrixMut<'_, T>,
    write: Write,
) {
    let (few, many, strides) =
        if a.rows <= b.rows { (a, b, [c.row_stride, 1]) } else { (b, a, [1, c.row_stride]) };
    let mut results = Dots { data: c.data, strides, write };
    let whole = many.rows - many.rows % 4;
    for j in (0..whole).step_by(4) {
        let four = many.slice_rows(j..j + 4);
        for i in (0..few.rows - 1).step_by(2) {
            results.put([i, j], dot_tile::<T, S, 2, 4>(simd, few.slice_rows(i..i + 2), four));
        }
        if !few.rows.is_multiple_of(2) {
            let last = few.rows - 1;
            results.put([last, j], dot_tile::<T, S, 1, 4>(simd, few.slice_rows(last..few.rows), four));
        }
    }
    for j in whole..many.rows {
        for i in 0..few.rows {
            results.put(
                [i, j],
                dot_tile::<T, S, 1, 1>(simd, few.slice_rows(i..i + 1), many.slice_rows(j..j + 1)),
            );
        }
    }
}

/// The output of [`multiply_by_dots`], which may be transposed.
struct Dots<'a, T> {
    data: &'a mut [T],
    strides: [usize; 2],
    write: Write,
}

impl<T: Real> Dots<'_, T> {
    #[inline(always)]
    fn put<const M: usize, const N: usize>(&mut self, [row, col]: [usize; 2], tile: [[T; N]; M]) {
        for (i, sums) in tile.into_iter().enumerate() {
            for (j, sum) in sums.into_iter().enumerate() {
                let result = &mut self.data[(row + i) * self.strides[0] + (col + j) * self.strides[1]];
                *result = if self.write == Write::Accumulate { *result + sum } else { sum };
            }
        }
    }
}

/// One block of a product.
/// The last vector of `b` may reach past the columns of `c`.
/// `next` is how many elements past `b` the next block starts, if that is to be fetched meanwhile.
#[inline(never)]
fn multiply_panels<T: Real, S: Simd>(
    a: Matrix<'_, T>,
    b: Panels<'_, T, S>,
    mut c: MatrixMut<'_, T>,
    write: Write,
    next: Option<usize>,
) {
    assert!(a.rows == c.rows && b.vectors == c.cols.div_ceil(lanes::<T, S>()));
    // Columns a multiple of 2 KiB apart fall into few cache sets, and evict each other between panels.
    let is_aliased = a.row_stride == 1 && a.col_stride.is_multiple_of(2048 / size_of::<T>());
    if is_aliased && b.vectors >= 16 && a.rows >= COPIED_ROWS && (64..=BLOCK_DEPTH).contains(&a.cols) {
        return multiply_copies(a, b, c, write, next);
    }
    let mut row = 0;
    while row < a.rows {
        // A short tile is slow, so seven to nine rows make two of about equal height. Where the registers allow,
        // a product of seven or eight is one tile, which reads `b` from L2 once and not twice.
        let height = match a.rows - row {
            left @ ..=TILE_ROWS => left,
            left @ (7 | 8) if row == 0 && left * PANEL_VECTORS <= most_sums::<T, S>() => left,
            7 | 8 => 4,
            9 => 5,
            _ => TILE_ROWS,
        };
        let (a, c) = (a.slice_rows(row..row + height), &mut c.slice(row..row + height, 0..c.cols));
        // Four tiles down, each fetching another vector of the four that a tile is wide, cover the next block.
        let vector = (row / TILE_ROWS).min(3);
        let within = vector / PANEL_VECTORS * b.panel_stride + vector % PANEL_VECTORS * lanes::<T, S>();
        let ahead = next.map(|next| (next + within) as isize);
        match height {
            1 => multiply_rows::<T, S, 1>(&a, &b, c, write, ahead),
            2 => multiply_rows::<T, S, 2>(&a, &b, c, write, ahead),
            3 => multiply_rows::<T, S, 3>(&a, &b, c, write, ahead),
            4 => multiply_rows::<T, S, 4>(&a, &b, c, write, ahead),
            5 => multiply_rows::<T, S, 5>(&a, &b, c, write, ahead),
            7 => multiply_rows::<T, S, 7>(&a, &b, c, write, ahead),
            8 => multiply_rows::<T, S, 8>(&a, &b, c, write, ahead),
            _ => multiply_rows::<T, S, TILE_ROWS>(&a, &b, c, write, ahead),
        }
        row += height;
    }
}

/// [`multiply_panels`] for an `a` with dense columns, which is copied some rows at a time.
#[inline(never)]
fn multiply_copies<T: Real, S: Simd>(
    a: Matrix<'_, T>,
    b: Panels<'_, T, S>,
    mut c: MatrixMut<'_, T>,
    write: Write,
    next: Option<usize>,
) {
    let mut columns = [[T::ZERO; COPIED_ROWS]; BLOCK_DEPTH];
    for rows in pieces(0..a.rows, COPIED_ROWS) {
        let start = rows.start.min(a.rows - COPIED_ROWS);
        for (col, column) in columns[..a.cols].iter_mut().enumerate() {
            column.copy_from_slice(&a.data[start + col * a.col_stride..][..COPIED_ROWS]);
        }
        let copy = Matrix::new(columns.as_flattened(), [COPIED_ROWS, a.cols], [1, COPIED_ROWS]);
        let copy = copy.slice_rows(rows.start - start..COPIED_ROWS);
        multiply_panels(copy, b, c.slice(rows, 0..c.cols), write, next);
    }
}

/// Three quarters of the vector registers.
#[inline(always)]
const fn most_sums<T: Real, S: Simd>() -> usize {
    if has_32_registers::<T>(lanes::<T, S>()) { 24 } else { 12 }
}

/// `M` rows of the product, in the widest tiles that the registers hold.
#[inline(never)]
fn multiply_rows<T: Real, S: Simd, const M: usize>(
    a: &Matrix<'_, T>,
    b: &Panels<'_, T, S>,
    c: &mut MatrixMut<'_, T>,
    write: Write,
    ahead: Option<isize>,
) {
    b.simd.vectorize(
        #[inline(always)]
        || {
            let mut done = 0;
            if M == 1 {
                done = multiply_tiles::<T, S, M, 8>(*a, *b, c, write, ahead, done);
            }
            if 4 * M <= most_sums::<T, S>() {
                done = multiply_tiles::<T, S, M, 4>(*a, *b, c, write, ahead, done);
            }
            done = multiply_tiles::<T, S, M, 2>(*a, *b, c, write, ahead, done);
            multiply_tiles::<T, S, M, 1>(*a, *b, c, write, ahead, done);
        },
    );
}

/// As many `M` x `N` tiles as fit from vector `first` on. Returns the first vector left over.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn multiply_tiles<T: Real, S: Simd, const M: usize, const N: usize>(
    a: Matrix<'_, T>,
    b: Panels<'_, T, S>,
    c: &mut MatrixMut<'_, T>,
    write: Write,
    ahead: Option<isize>,
    mut first: usize,
) -> usize {
    let (simd, lanes) = (b.simd, lanes::<T, S>());
    while first + N <= b.vectors {
        let zeros = [[splat(simd, T::ZERO); N]; M];
        let col = first * lanes;
        for (i, j) in (0..M * N).map(|index| (index / N, index % N)).filter(|_| write == Write::Accumulate) {
            prefetch(c.data.as_ptr().wrapping_add(i * c.row_stride + col + j * lanes));
        }
        let own = b.slice_vectors(first..first + N);
        // Two calls, so that neither loop branches. A product of few rows waits for memory whatever it does.
        let sums = match ahead {
            Some(ahead) if M >= 4 => accumulate_and_prefetch(zeros, a, own, Some(ahead)),
            _ => accumulate_and_prefetch(zeros, a, own, None),
        };
        let is_whole = col + N * lanes <= c.cols;
        let (data, stride) = (&mut c.data[col..], c.row_stride);
        if is_whole {
            for i in 0..M {
                write_vectors::<T, S>(simd, &sums[i], &mut data[i * stride..], write);
            }
        } else {
            let mut last = [[T::ZERO; MAX_LANES]; M];
            for i in 0..M {
                write_vectors::<T, S>(simd, &sums[i][..N - 1], &mut data[i * stride..], write);
                store::<T, S>(sums[i][N - 1], &mut last[i]);
            }
            write_edge(&last, c.slice(0..M, col + (N - 1) * lanes..c.cols), write);
        }
        first += N;
    }
    first
}
