//! What forward and backward share: a chunk's scores, with the cap, ALiBi, the bias and the mask.

use std::ops::Range;

use blocksparse_simd::{
    AlignedVec, MAX_LANES, Matrix, MatrixMut, Real, Simd, copy_matrix, dispatch, lanes, load,
    transpose_square,
};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::ahead::Ahead;
use crate::chunk::Chunk;
use crate::keys::Reading;
use crate::products::{Rows, Strided, spread};
use crate::rows::copy_scaled;
use crate::schedule::Tile;
use crate::scores::{PerLane, Right, Scores};
use crate::{Normalize, Problem, TILE_QUERIES, Tensor, alibi, softcap};

/// Up to this many lanes, a dot product for each beats a product that fills whole vectors.
const FEW_LANES: usize = 4;

/// Copies the rows of `source` that belong to some lanes, `stride` apart, each times its lane's factor.
#[inline(always)]
fn copy_lanes<T: Real, S: Simd>(
    simd: S,
    tile: &Tile<'_>,
    source: Matrix<'_, T>,
    lanes: Range<usize>,
    factors: &PerLane<T>,
    target: &mut [T],
    stride: usize,
) {
    let width = source.shape()[1];
    for (index, lane) in lanes.enumerate().filter(|_| width > 0) {
        let (place, factor, row) = (tile.place(lane), factors[lane], &mut target[index * stride..][..width]);
        if source.has_dense_rows() {
            copy_scaled(simd, source.row(place), factor, row);
        } else if factor == T::ZERO || source.strides()[1] == 0 {
            row.fill(if factor == T::ZERO { factor } else { source.get(place, 0) * factor });
        } else {
            row.iter_mut().enumerate().for_each(|(col, to)| *to = source.get(place, col) * factor);
        }
    }
}

#[inline(always)]
fn transpose<T: Real, S: Simd>(simd: S, from: Matrix<'_, T>, to: &mut [T], stride: usize) {
    let [rows, cols] = from.shape();
    copy_matrix(simd, from.transposed(), MatrixMut::new(to, [cols, rows], stride));
}

/// Writes the lanes' rows of `source`, which are dense and whole vectors, as `count` columns. Padding repeats a lane.
#[inline(always)]
fn gather_transposed<T: Real, S: Simd>(
    simd: S,
    tile: &Tile<'_>,
    source: Matrix<'_, T>,
    scale: T,
    to: &mut [T],
    count: usize,
) {
    let (vector, stride) = (lanes::<T, S>(), spread::<T>(count));
    for first in (0..count).step_by(vector) {
        let mut rows = [source.row(0); MAX_LANES];
        for (index, row) in rows[..vector].iter_mut().enumerate() {
            *row = source.row(tile.place((first + index).min(tile.len() - 1)));
        }
        for col in (0..source.shape()[1]).step_by(vector) {
            transpose_square(
                simd,
                #[inline(always)]
                |index| load(simd, &rows[index][col..]) * scale,
                &mut to[col * stride + first..],
                stride,
            );
        }
    }
}

/// Which kind of [`Right`] a tile makes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Rows,
    Paired,
    Columns,
}

/// A tile's rows of the queries or of the result's gradient, and their products with a chunk's keys or values.
pub struct TileRows<T> {
    /// Padded with zeros, to whole vectors in both directions.
    rows: AlignedVec<T>,
    width: usize,
    stride: usize,
    /// With their padding.
    lanes: usize,
    form: Form,
    transposed: AlignedVec<T>,
    pub products: Scores<T>,
}

impl<T: Real> TileRows<T> {
    pub fn new() -> Self {
        let [rows, transposed] = Default::default();
        Self { rows, width: 0, stride: 0, lanes: 0, form: Form::Columns, transposed, products: Scores::new() }
    }

    /// Chooses the form. For `may_pack`, see [`Scores::start_packed_tile`].
    fn start(&mut self, tile: &Tile<'_>, width: usize, may_pack: bool) {
        let (len, vector) = (tile.len(), self.products.vector);
        self.form = match len {
            // A listed query's result must not depend on how many others list the same block.
            _ if tile.adjacent_places().is_none() => Form::Columns,
            ..=FEW_LANES if len <= vector => Form::Rows,
            _ if len <= vector && size_of::<T>() == 4 && width.is_multiple_of(2) => Form::Paired,
            _ => Form::Columns,
        };
        let lanes =
            if self.form == Form::Rows { len.next_power_of_two() } else { len.next_multiple_of(vector) };
        let padded = width.next_multiple_of(vector);
        let stride = if self.form == Form::Columns { spread::<T>(padded) } else { padded };
        (self.width, self.stride, self.lanes) = (width, stride, lanes);
        if may_pack && self.form == Form::Rows {
            self.products.start_packed_tile(lanes);
        } else {
            self.products.start_tile(len);
        }
    }

    /// Copies the tile's rows of `source`, each times its factor. A factor of 0 gives zeros, even for NaN.
    pub fn load(&mut self, tile: &Tile<'_>, source: &Tensor<'_, T>, factors: &PerLane<T>) {
        self.start(tile, source.shape[3], false);
        self.copy(tile, source, factors);
    }

    /// Loads the queries for [`Self::multiply`] alone, which spares most tiles a copy.
    pub fn load_to_multiply(&mut self, problem: &Problem<'_, T>, tile: &Tile<'_>) {
        let (source, scale) = (tile.rows_of(&problem.q), problem.scale);
        self.start(tile, source.shape()[1], problem.is_plain_softmax());
        if self.form != Form::Columns
            || !self.width.is_multiple_of(self.products.vector)
            || self.width == 0
            || !source.has_dense_rows()
        {
            return self.copy(tile, &problem.q, &[scale; TILE_QUERIES]);
        }
        let (count, transposed) = (self.lanes, self.transposed.reuse(self.width * spread::<T>(self.lanes)));
        dispatch!(self.products.set, simd => gather_transposed(simd, tile, source, scale, transposed, count));
    }

    fn copy(&mut self, tile: &Tile<'_>, source: &Tensor<'_, T>, factors: &PerLane<T>) {
        let (len, width, stride, lanes) = (tile.len(), self.width, self.stride, self.lanes);
        let rows = self.rows.reuse(lanes * stride);
        let padded = width.next_multiple_of(self.products.vector);
        rows[if padded == width { len * stride } else { 0 }..].fill(T::ZERO);
        dispatch!(self.products.set, simd => {
            copy_lanes(simd, tile, tile.rows_of(source), 0..len, factors, rows, stride);
            match self.form {
                Form::Rows => {}
                Form::Paired => {
                    let pairs = cast_slice_mut(self.transposed.reuse(stride * lanes));
                    transpose::<f64, _>(simd, Matrix::row_major(cast_slice(rows), [lanes, stride / 2]), pairs, lanes);
                }
                Form::Columns => {
                    let (from, apart) = (Matrix::new(rows, [lanes, padded], [stride, 1]), spread::<T>(lanes));
                    transpose(simd, from, self.transposed.reuse(padded * apart), apart);
                }
            }
        });
    }

    pub fn row(&self, lane: usize) -> &[T] {
        &self.rows[lane * self.stride..][..self.width]
    }

    /// The rows of the chunk's lanes.
    pub fn of_chunk(&self, chunk: &Chunk) -> Strided<'_, T> {
        Strided {
            data: &self.rows[chunk.lanes.start * self.stride..],
            count: chunk.lanes.len(),
            stride: self.stride,
        }
    }

    /// How [`Self::multiply`] reads the keys.
    pub fn reading(&self) -> Reading {
        if self.form == Form::Rows { Reading::Vectors } else { Reading::Elements }
    }

    /// Fills `products` with `keys` times the transposed rows.
    pub fn multiply(&mut self, keys: Rows<'_, T>, chunk: &Chunk, ahead: &mut Ahead) {
        let right = match self.form {
            Form::Rows => Right::Rows(Strided { data: &self.rows, count: self.lanes, stride: self.stride }),
            Form::Paired => Right::Paired(&self.transposed[..self.width * self.lanes]),
            Form::Columns => Right::Columns(Strided {
                data: &self.transposed,
                count: self.width,
                stride: spread::<T>(self.lanes),
            }),
        };
        self.products.multiply(chunk, keys, right, ahead);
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

    /// Leaves the chunk's scores in `queries.products`. Masked ones are those that give no weight.
    pub fn score(
        &mut self,
        problem: &Problem<'_, T>,
        tile: &Tile<'_>,
        chunk: &Chunk,
        keys: Rows<'_, T>,
        ahead: &mut Ahead,
    ) {
        self.queries.multiply(keys, chunk, ahead);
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
                    copy_lanes(simd, tile, source, lanes.clone(), &[T::ONE; TILE_QUERIES], by_lane, rows.len());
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
