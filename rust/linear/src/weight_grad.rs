//! The weight's gradient: for each tile, its outputs' gradients times its inputs, summed over the rows.
//!
//! A stretch of rows of both operands is copied into strips, because rows a power of two apart would evict each
//! other from L1. The register tile is four outputs by three strips of inputs, which may come from different tiles
//! of the line, so that it is full whatever the block size.
//!
//! - Blocks wider than half a vector: a strip is one vector of features for each row, and a step adds an outer
//!   product.
//! - Narrower blocks would leave those lanes empty: a strip is one feature with the rows in the lanes, and each
//!   weight is a dot product.

use std::ops::Range;

use blocksparse_simd::memory::{self, Grow};
use blocksparse_simd::prelude::*;
use blocksparse_simd::{
    Executor, InstructionSet, Matrix, MatrixMut, Real, Vector, copy_matrix, dispatch, for_each, lanes, load,
    pieces, splat, store,
};

use crate::layout::Layout;
use crate::work::{Scratch, useful_threads};

/// Rows in a stretch: three strips and the outputs of a 32-wide line then fit L1.
const STRETCH: usize = 128;

const OUTPUTS: usize = 4;
const STRIPS: usize = 3;

/// Outputs in a strip for outer products: whole vectors, and whole register tiles.
#[inline(always)]
fn output_strip(lanes: usize) -> usize {
    lanes.max(OUTPUTS)
}

/// `grad_w = gradᵀ · x` at the layout's tiles. Panics unless the sizes agree with the layout.
pub fn grad_weight<T: Real>(
    layout: &Layout,
    grad: Matrix<'_, T>,
    x: Matrix<'_, T>,
    grad_w: &mut [T],
    executor: &dyn Executor,
) {
    let ([rows, outputs], inputs) = (grad.shape(), layout.shape()[1]);
    assert!(outputs == layout.shape()[0] && x.shape() == [rows, inputs]);
    layout.check_weight(grad_w);
    if rows == 0 || grad_w.is_empty() {
        return grad_w.fill(T::ZERO);
    }
    let set = InstructionSet::current();
    let compute = |scratch: &mut Scratch, (rows, tiles, sums): (Range<usize>, Range<usize>, &mut [T])| {
        let (grad, x) = (grad.slice_rows(rows.clone()), x.slice_rows(rows));
        dispatch!(set, simd => sum_rows(simd, layout, tiles, [grad, x], sums, scratch, executor));
    };
    let (threads, tiles) = (useful_threads(executor, rows, grad_w.len()), layout.tiles());
    // Threads that share out the tiles each copy the inputs; threads that share out the rows each need a gradient.
    if threads > 1 && (4 * threads).saturating_mul(grad_w.len()) < rows.saturating_mul(inputs.min(outputs)) {
        let shares = pieces(0..rows, rows.div_ceil(threads));
        let mut others = memory::collect(shares.clone().skip(1).map(|_| memory::zeroed::<T>(grad_w.len())));
        let sums = std::iter::once(&mut *grad_w).chain(others.iter_mut().map(Vec::as_mut_slice));
        for_each(
            executor,
            shares.zip(sums).map(|(rows, sums)| (rows, 0..tiles, sums)),
            Scratch::take,
            compute,
        );
        for other in others {
            grad_w.iter_mut().zip(other).for_each(|(sum, more)| *sum += more);
        }
    } else {
        let share = tiles.div_ceil(threads);
        let shares = grad_w.chunks_mut(share * layout.block().pow(2)).zip(pieces(0..tiles, share));
        for_each(executor, shares.map(|(sums, tiles)| (0..rows, tiles, sums)), Scratch::take, compute);
    }
}

/// How the features of some blocks are cut into strips, and where the strips lie in a buffer.
struct Strips {
    blocks: Range<usize>,
    block: usize,
    /// Features in a strip.
    width: usize,
    per_block: usize,
    /// From one strip to the next: an odd number of cache lines, so that they spread over L1's sets.
    stride: usize,
}

impl Strips {
    fn new<T>(blocks: Range<usize>, block: usize, width: usize, rows: usize) -> Self {
        let line = 64 / size_of::<T>();
        let stride = ((rows * width).div_ceil(line) | 1) * line;
        Self { blocks, block, width, per_block: block.div_ceil(width), stride }
    }

    fn buffer_len(&self) -> usize {
        self.blocks.len() * self.per_block * self.stride
    }

    /// Where a block's first strip starts.
    #[inline(always)]
    fn start(&self, block: usize) -> usize {
        (block - self.blocks.start) * self.per_block * self.stride
    }

    /// Lanes past a block's features keep what they held: they reach only sums that are dropped.
    #[inline(always)]
    fn fill_by_row<T: Real, S: Simd>(&self, simd: S, source: Matrix<'_, T>, buffer: &mut [T]) {
        let [rows, features] = source.shape();
        // A few rows at a time, so that the reads run along the rows and can be prefetched.
        for rows in pieces(0..rows, lanes::<T, S>().max(8)) {
            let source = source.slice_rows(rows.clone());
            for block in self.blocks.clone() {
                let mut start = self.start(block) + rows.start * self.width;
                for cols in pieces(block * self.block..features.min((block + 1) * self.block), self.width) {
                    let strip = MatrixMut::new(&mut buffer[start..], [rows.len(), cols.len()], self.width);
                    copy_matrix(simd, source.slice_cols(cols), strip);
                    start += self.stride;
                }
            }
        }
    }

    /// Each strip is padded with zeros to whole vectors.
    #[inline(always)]
    fn fill_by_feature<T: Real, S: Simd>(&self, simd: S, source: Matrix<'_, T>, buffer: &mut [T]) {
        let [rows, features] = source.shape();
        if !rows.is_multiple_of(lanes::<T, S>()) {
            buffer.fill(T::ZERO);
        }
        let source =
            source.slice_cols(self.blocks.start * self.block..features.min(self.blocks.end * self.block));
        let source = source.transposed();
        copy_matrix(simd, source, MatrixMut::new(buffer, source.shape(), self.stride));
    }
}

/// A strip of inputs, and the weights that it gives for the line's first output.
#[derive(Clone, Copy)]
struct Column {
    strip: usize,
    weight: usize,
    width: usize,
}

/// Writes the gradient of `tiles` over these rows to `sums`.
#[inline(always)]
fn sum_rows<T: Real, S: Simd>(
    simd: S,
    layout: &Layout,
    tiles: Range<usize>,
    [grad, x]: [Matrix<'_, T>; 2],
    sums: &mut [T],
    scratch: &mut Scratch,
    executor: &dyn Executor,
) {
    let (lanes, side, rows) = (lanes::<T, S>(), layout.by_output(), x.shape()[0]);
    let (block, lines) = (side.block, &side.entries);
    let by_dots = 2 * block <= lanes;
    let across = lines.items()[tiles.clone()].iter().map(|entry| entry.across as usize);
    let input_blocks = across.clone().min().unwrap_or(0)..across.max().unwrap_or(0) + 1;
    let output_blocks = lines.line_of(tiles.start)..lines.line_of(tiles.end - 1) + 1;
    let widths = if by_dots { [1, 1] } else { [output_strip(lanes), lanes] };
    let grad_strips = Strips::new::<T>(output_blocks.clone(), block, widths[0], rows.min(STRETCH));
    let x_strips = Strips::new::<T>(input_blocks, block, widths[1], rows.min(STRETCH));
    let [grad_buffer, x_buffer] = scratch.buffers([grad_strips.buffer_len(), x_strips.buffer_len()]);
    let mut columns = Vec::new();
    for rows in pieces(0..rows, STRETCH) {
        executor.stop_if_interrupted();
        for (strips, source, buffer) in
            [(&grad_strips, grad, &mut *grad_buffer), (&x_strips, x, &mut *x_buffer)]
        {
            match by_dots {
                true => strips.fill_by_feature(simd, source.slice_rows(rows.clone()), buffer),
                false => strips.fill_by_row(simd, source.slice_rows(rows.clone()), buffer),
            }
        }
        for line in output_blocks.clone() {
            let height = side.targets_of(line..line + 1).len();
            let span = lines.span(line);
            columns.clear();
            for entry in &lines.items()[span.start.max(tiles.start)..span.end.min(tiles.end)] {
                let tile = (entry.tile as usize - tiles.start) * block * block;
                let width = side.sources_of(entry).len();
                if rows.start == 0 && width.min(height) < block {
                    sums[tile..][..block * block].fill(T::ZERO);
                }
                let mut strip = x_strips.start(entry.across as usize);
                for cols in pieces(0..width, x_strips.width) {
                    columns.add(Column { strip, weight: tile + cols.start, width: cols.len() });
                    strip += x_strips.stride;
                }
            }
            let stretch = Stretch {
                simd,
                grad: &grad_buffer[grad_strips.start(line)..],
                grad_stride: grad_strips.stride,
                x: x_buffer,
                rows: rows.len(),
                is_first: rows.start == 0,
                block,
                height,
            };
            let (full, rest) = columns.as_chunks::<STRIPS>();
            match (by_dots, block) {
                (true, 1) => stretch.add_dots::<1>(&columns, sums),
                (true, 2) => stretch.add_dots::<2>(&columns, sums),
                (true, _) => stretch.add_dots::<OUTPUTS>(&columns, sums),
                (false, _) => {
                    stretch.add_outer_products(full, sums);
                    match *rest {
                        [a, b] => stretch.add_outer_products(&[[a, b]], sums),
                        [a] => stretch.add_outer_products(&[[a]], sums),
                        _ => {}
                    }
                }
            }
        }
    }
}

/// One line over one stretch of rows.
#[derive(Clone, Copy)]
struct Stretch<'a, T, S> {
    simd: S,
    /// The strips of the line's outputs.
    grad: &'a [T],
    grad_stride: usize,
    x: &'a [T],
    rows: usize,
    is_first: bool,
    block: usize,
    /// The line's outputs: `block`, or fewer on the edge.
    height: usize,
}

#[allow(clippy::needless_range_loop)]
impl<T: Real, S: Simd> Stretch<'_, T, S> {
    #[inline(never)]
    fn add_outer_products<const N: usize>(&self, groups: &[[Column; N]], sums: &mut [T]) {
        let Self { simd, grad, grad_stride, x, rows, is_first, block, height } = *self;
        simd.vectorize(
            #[inline(always)]
            || {
                let lanes = lanes::<T, S>();
                for columns in groups {
                    let x: [&[T]; N] = std::array::from_fn(|j| &x[columns[j].strip..][..rows * lanes]);
                    for first in (0..height).step_by(OUTPUTS) {
                        let width = output_strip(lanes);
                        let grad = &grad[first / width * grad_stride..][..rows * width];
                        let group = first % width / OUTPUTS;
                        let mut held = [[splat(simd, T::ZERO); N]; OUTPUTS];
                        let mut strips = x.map(|strip| strip.chunks_exact(lanes));
                        for grad in grad.chunks_exact(width) {
                            let mut row = [splat(simd, T::ZERO); N];
                            for j in 0..N {
                                row[j] =
                                    load(simd, strips[j].next().expect("a strip has a vector for each row"));
                            }
                            for step in 0..OUTPUTS * N {
                                let (i, j) = (step / N, step % N);
                                held[i][j] =
                                    splat(simd, grad[group * OUTPUTS + i]).mul_add(row[j], held[i][j]);
                            }
                        }
                        let outputs = OUTPUTS.min(height - first);
                        for j in 0..N {
                            let Column { weight, width, .. } = columns[j];
                            let to = &mut sums[weight + first * block..];
                            let column = [held[0][j], held[1][j], held[2][j], held[3][j]];
                            if width < lanes || outputs < OUTPUTS {
                                write_edge::<T, S>(column, outputs, width, to, block, is_first);
                                continue;
                            }
                            for i in 0..OUTPUTS {
                                let to = &mut to[i * block..];
                                store::<T, S>(
                                    if is_first { column[i] } else { column[i] + load(simd, to) },
                                    to,
                                );
                            }
                        }
                    }
                }
            },
        );
    }

    /// Short groups, of outputs and of columns, repeat their last member.
    #[inline(never)]
    fn add_dots<const M: usize>(&self, columns: &[Column], sums: &mut [T]) {
        let Self { simd, grad, grad_stride, x, rows, is_first, block, height } = *self;
        simd.vectorize(
            #[inline(always)]
            || {
                let lanes = lanes::<T, S>();
                let vectors = rows.min(STRETCH).div_ceil(lanes);
                let len = vectors * lanes;
                for outputs in pieces(0..height, M) {
                    let grad: [&[T]; M] = std::array::from_fn(|i| {
                        &grad[(outputs.start + i).min(outputs.end - 1) * grad_stride..][..len]
                    });
                    for columns in columns.chunks(STRIPS) {
                        let x: [&[T]; STRIPS] =
                            std::array::from_fn(|j| &x[columns[j.min(columns.len() - 1)].strip..][..len]);
                        let mut held = [[splat(simd, T::ZERO); STRIPS]; M];
                        for k in 0..vectors {
                            let mut row = [splat(simd, T::ZERO); STRIPS];
                            for j in 0..STRIPS {
                                row[j] = load(simd, &x[j][k * lanes..]);
                            }
                            for i in 0..M {
                                let grad = load(simd, &grad[i][k * lanes..]);
                                for j in 0..STRIPS {
                                    held[i][j] = grad.mul_add(row[j], held[i][j]);
                                }
                            }
                        }
                        let mut totals = [[T::ZERO; M]; STRIPS];
                        for i in 0..M {
                            for j in 0..STRIPS {
                                totals[j][i] = held[i][j].reduce_sum();
                            }
                        }
                        for (column, totals) in columns.iter().zip(totals) {
                            for (output, total) in outputs.clone().zip(totals) {
                                let to = &mut sums[column.weight + output * block];
                                *to = if is_first { total } else { *to + total };
                            }
                        }
                    }
                }
            },
        );
    }
}

/// Writes or adds the sums that lie within a short strip or a short line.
#[inline(never)]
fn write_edge<T: Real, S: Simd>(
    sums: [Vector<T, S>; OUTPUTS],
    outputs: usize,
    width: usize,
    to: &mut [T],
    block: usize,
    is_first: bool,
) {
    for (row, sums) in to.chunks_mut(block).zip(&sums[..outputs]) {
        for (to, &sum) in row[..width].iter_mut().zip(sums.as_slice()) {
            *to = if is_first { sum } else { *to + sum };
        }
    }
}
