//! What forward and backward share: a chunk's scores, with the cap, ALiBi, the bias and the mask.

use std::ops::Range;

use blocksparse_simd::{
    AlignedVec, Matrix, MatrixMut, PANEL_VECTORS, Packed, Real, Scratch, Simd, Write, copy_matrix, dispatch,
    matmul, matmul_packed_from,
};

use crate::chunk::Chunk;
use crate::rows::{copy, scale_rows};
use crate::schedule::Tile;
use crate::scores::{PerLane, Scores};
use crate::{Normalize, Problem, Tensor, alibi, softcap};

/// Up to this many lanes, a dot product for each beats a product that fills whole vectors.
const FEW_LANES: usize = 4;

/// Copies the rows of `source` that belong to some lanes, one after another.
#[inline(always)]
fn copy_lanes<T: Real, S: Simd>(
    simd: S,
    tile: &Tile<'_>,
    source: Matrix<'_, T>,
    lanes: Range<usize>,
    target: &mut [T],
) {
    let (len, width) = (lanes.len(), source.shape()[1]);
    if let Some(places) = tile.adjacent_places() {
        let source = source.slice_rows(places).slice_rows(lanes);
        return copy_matrix(simd, source, MatrixMut::row_major(target, [len, width]));
    }
    for (lane, row) in lanes.zip(target.chunks_exact_mut(width.max(1))) {
        let place = tile.place(lane);
        if source.has_dense_rows() {
            copy(simd, source.row(place), row);
        } else {
            row.iter_mut().enumerate().for_each(|(col, to)| *to = source.get(place, col));
        }
    }
}

/// A tile's rows of the queries or of the result's gradient, and their products with a chunk's keys or values.
pub struct TileRows<T> {
    /// Row-major, with rows of zeros up to a whole vector of lanes.
    rows: AlignedVec<T>,
    shape: [usize; 2],
    transposed: Packed<T>,
    pub products: Scores<T>,
}

impl<T: Real> TileRows<T> {
    pub fn new() -> Self {
        Self {
            rows: AlignedVec::default(),
            shape: [0, 0],
            transposed: Packed::default(),
            products: Scores::new(),
        }
    }

    /// Copies the tile's rows of `source`, each times its factor. A factor of 0 gives zeros, even for NaN.
    pub fn load(&mut self, tile: &Tile<'_>, source: &Tensor<'_, T>, factors: &PerLane<T>) {
        let (len, width) = (tile.len(), source.shape[3]);
        let padded = len.next_multiple_of(self.products.vector);
        self.shape = [len, width];
        self.products.start_tile(len);
        let (rows, padding) = self.rows.reuse(padded * width).split_at_mut(len * width);
        dispatch!(self.products.set, simd => {
            copy_lanes(simd, tile, tile.rows_of(source), 0..len, rows);
            scale_rows(rows, &factors[..len]);
        });
        if len > FEW_LANES {
            padding.fill(T::ZERO);
            self.transposed.repack(Matrix::row_major(&self.rows, [padded, width]).transposed());
        }
    }

    pub fn row(&self, lane: usize) -> &[T] {
        &self.rows[lane * self.shape[1]..][..self.shape[1]]
    }

    /// The rows of the chunk's lanes.
    pub fn matrix(&self, chunk: &Chunk) -> Matrix<'_, T> {
        Matrix::row_major(&self.rows, self.shape).slice_rows(chunk.lanes.clone())
    }

    /// Fills `products` with `keys` times the transposed rows.
    pub fn multiply(&mut self, keys: Matrix<'_, T>, chunk: &Chunk, scratch: &mut Scratch<T>) {
        if self.shape[0] > FEW_LANES {
            let products = self.products.matrix_mut(chunk.len, self.products.whole_vectors(chunk));
            matmul_packed_from(keys, &self.transposed, chunk.lanes.start, products, Write::Overwrite);
        } else {
            let rows = Matrix::row_major(&self.rows, self.shape).transposed();
            matmul(
                keys,
                rows,
                self.products.matrix_mut(chunk.len, 0..self.shape[0]),
                Write::Overwrite,
                scratch,
            );
        }
    }

    /// The lanes in a panel of the packed rows.
    pub fn panel(&self) -> usize {
        PANEL_VECTORS * self.products.vector
    }
}

/// One thread's means of making scores.
pub struct Scorer<T> {
    /// The scaled queries, whose products are the scores.
    pub queries: TileRows<T>,
    /// The derivatives of capped scores, if they are wanted.
    pub slopes: Option<Scores<T>>,
    bias: AlignedVec<T>,
    bias_by_lane: AlignedVec<T>,
}

impl<T: Real> Scorer<T> {
    pub fn new() -> Self {
        Self {
            queries: TileRows::new(),
            slopes: None,
            bias: AlignedVec::default(),
            bias_by_lane: AlignedVec::default(),
        }
    }

    /// Starts a tile, with a factor for each query.
    pub fn load(&mut self, problem: &Problem<'_, T>, tile: &Tile<'_>, factors: &PerLane<T>) {
        self.queries.load(tile, &problem.q, factors);
        self.slopes.iter_mut().for_each(|slopes| slopes.start_tile(tile.len()));
    }

    /// Leaves the chunk's scores in `queries.products`. Masked ones are those that give no weight.
    pub fn score(
        &mut self,
        problem: &Problem<'_, T>,
        tile: &Tile<'_>,
        chunk: &Chunk,
        keys: Matrix<'_, T>,
        scratch: &mut Scratch<T>,
    ) {
        self.queries.multiply(keys, chunk, scratch);
        if let Some(cap) = problem.softcap {
            softcap::apply(cap, chunk, &mut self.queries.products, self.slopes.as_mut());
        }
        if let Some(slopes) = problem.alibi {
            alibi::subtract(slopes, tile, chunk, &mut self.queries.products);
        }
        if let Some(bias) = &problem.bias {
            self.add_bias(bias, tile, chunk);
        }
        let hidden = if problem.normalize == Normalize::Softmax { T::neg_infinity() } else { T::ZERO };
        self.queries.products.mask(chunk, hidden);
    }

    fn add_bias(&mut self, bias: &Tensor<'_, T>, tile: &Tile<'_>, chunk: &Chunk) {
        let (scores, lanes) = (&mut self.queries.products, chunk.lanes.clone());
        let gathered = self.bias.reuse(chunk.len * lanes.len());
        dispatch!(scores.set, simd => {
            for (slots, rows) in chunk.pieces() {
                let target = MatrixMut::row_major(&mut gathered[rows.start * lanes.len()..], [rows.len(), lanes.len()]);
                let source = tile.rows_of(bias).slice_cols(slots);
                let by_lane = if let Some(places) = tile.adjacent_places() {
                    source.slice_rows(places).slice_rows(lanes.clone())
                } else {
                    let by_lane = self.bias_by_lane.reuse(lanes.len() * rows.len());
                    copy_lanes(simd, tile, source, lanes.clone(), by_lane);
                    Matrix::row_major(by_lane, [lanes.len(), rows.len()])
                };
                copy_matrix(simd, by_lane.transposed(), target);
            }
            for (row, terms) in scores.rows(0..chunk.len).zip(gathered.chunks_exact(lanes.len())) {
                row[lanes.clone()].iter_mut().zip(terms).for_each(|(score, &term)| *score += term);
            }
        });
    }
}
