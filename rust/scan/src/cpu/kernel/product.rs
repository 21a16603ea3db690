//! Runs a `Dot` on the matrix microkernel, with weights packed once a call.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};

use blocksparse_simd::{
    Executor, MAX_LANES, Matrix, MatrixMut, Packed, Real, Write, for_each, matmul, matmul_packed, pieces,
};
use bytemuck::{cast_slice, cast_slice_mut};
use smallvec::smallvec;

use super::memory::{Scratch, Span};
use super::{Instruction, Memory, Space, share_out};
use crate::cpu::idle::{Arena, Lent};
use crate::ir::DType;
use crate::ir::access::{Axis, coalesce, points};

/// Beyond this many separate products, their list outweighs them.
const MOST_PRODUCTS: usize = 1 << 16;
/// With fewer rows than this a product takes no less time, since it waits for its weights.
pub const STREAMING_ROWS: usize = 8;
/// The points that take about five times as long as handing work to another thread.
pub const LARGE_PRODUCT: usize = 1 << 19;
/// A large product is cut into bands of columns, each with about so many bytes of weights, in whole panels.
const BAND_BYTES: usize = 256 << 10;
const BAND_COLUMNS: usize = 64;
/// With so many rows for each thread, reading all the weights takes little of its time.
const ROWS_TO_SHARE: usize = 48;

/// A `Dot` as `c[m, n] = Σ a[m, k] · b[k, n]`, repeated over other loops. Strides are those of the place and the reads.
pub struct ProductShape {
    m: Axis,
    n: Axis,
    k: Axis,
    rest: Vec<Axis>,
    /// Which operands are `a` and `b`.
    a: usize,
    b: usize,
}

impl ProductShape {
    /// `None` where a fused nest would be faster. `is_fixed` says which reads are weights that can be packed.
    pub fn find(dtype: DType, mut axes: Vec<Axis>, is_fixed: [bool; 2]) -> Option<Self> {
        if dtype == DType::I64 || axes.iter().flat_map(|axis| &axis.strides).any(|&stride| stride < 0) {
            return None;
        }
        let mut take = |suits: &dyn Fn(&[isize]) -> bool| {
            let longest =
                (0..axes.len()).filter(|&at| suits(&axes[at].strides)).max_by_key(|&at| axes[at].extent);
            longest.map(|at| axes.remove(at))
        };
        let n = take(&|strides| strides[0] == 1 && (strides[1] == 0) != (strides[2] == 0))?;
        let (a, b) = if n.strides[1] == 0 { (1, 2) } else { (2, 1) };
        let k = take(&|strides| strides[0] == 0)?;
        let m = take(&|strides| strides[0] != 0 && strides[b] == 0)
            .unwrap_or(Axis { extent: 1, strides: smallvec![0; 3] });
        let weights = k.extent * n.extent;
        let is_worthwhile = n.extent >= 8
            && k.extent >= 8
            && (m.extent >= 4 && m.extent * weights >= 4096 || is_fixed[b - 1] && weights >= 512)
            && axes.iter().map(|axis| axis.extent).product::<usize>() <= MOST_PRODUCTS;
        is_worthwhile.then_some(Self { m, n, k, rest: axes, a, b })
    }

    pub fn depth_and_columns(&self) -> [usize; 2] {
        [self.k.extent, self.n.extent]
    }
}

pub fn prefers_product(dtype: DType, axes: Vec<Axis>, is_fixed: [bool; 2]) -> bool {
    ProductShape::find(dtype, axes, is_fixed).is_some()
}

/// A matrix in the shared arena.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Weights {
    dtype: DType,
    offset: usize,
    shape: [usize; 2],
    strides: [usize; 2],
}

/// The weights that the products of one schedule want packed, each with its number.
#[derive(Default)]
pub struct Packing(HashMap<Weights, usize>);

/// The packed weights of one call. Each is packed by the first thread that needs it.
pub struct Packs {
    single: Vec<Pack<f32>>,
    double: Vec<Pack<f64>>,
}

type Pack<T> = OnceLock<Lent<Packed<T>>>;

impl Packing {
    pub fn for_one_call(&self) -> Packs {
        Packs {
            single: self.0.iter().map(|_| OnceLock::new()).collect(),
            double: self.0.iter().map(|_| OnceLock::new()).collect(),
        }
    }
}

/// One call of the microkernel.
struct Single {
    /// Of `c`, `a` and `b`, within their spans.
    starts: [usize; 3],
    write: Write,
    packed: Option<(usize, Weights)>,
}

/// The part of the work that gives some of the `n` columns.
struct Band {
    first: usize,
    columns: usize,
    singles: Vec<Single>,
}

pub struct Product {
    dtype: DType,
    m: usize,
    k: usize,
    /// Of `c`, `a` and `b`.
    strides: [[usize; 2]; 3],
    spans: [Span; 3],
    bands: Vec<Band>,
    /// Whether it takes long enough to be shared among threads.
    is_large: bool,
}

/// What the calls of the microkernel read.
struct Operands<'a, T: Real> {
    left: &'a [T],
    right: &'a [T],
    shared: &'a [T],
    packs: &'a [Pack<T>],
}

/// Picks the scratch memory for one type of number.
type Room<T> = fn(&mut Scratch) -> &mut blocksparse_simd::Scratch<T>;

impl Product {
    /// `threads` are expected to share it, if it is large.
    pub fn new(instruction: &Instruction, onto: bool, packing: &mut Packing, threads: usize) -> Option<Self> {
        let operands = &instruction.operands;
        let (dtype, is_fixed) = (operands[0].dtype, [1, 2].map(|at| operands[at].space == Space::Shared));
        let ProductShape { m, n, k, rest, a, b } =
            ProductShape::find(dtype, coalesce(instruction.axes()), is_fixed)?;
        let strides_of = |operand: usize, axes: [&Axis; 2]| axes.map(|axis| axis.strides[operand] as usize);
        let strides = [strides_of(0, [&m, &n]), strides_of(a, [&m, &k]), strides_of(b, [&k, &n])];
        let repeats = points(&rest, 3);
        let is_large = m.extent.max(STREAMING_ROWS) * k.extent * n.extent >= LARGE_PRODUCT;
        let band = |range: Range<usize>| {
            let (first, columns, mut written) = (range.start, range.len(), HashSet::new());
            let single = |offsets: &Vec<isize>| {
                let starts =
                    [0, a, b].map(|operand| offsets[operand] as usize + first * n.strides[operand] as usize);
                let offset = operands[b].offset as usize + starts[2];
                let weights = Weights { dtype, offset, shape: [k.extent, columns], strides: strides[2] };
                let count = packing.0.len();
                Single {
                    starts,
                    write: if !onto && written.insert(starts[0]) {
                        Write::Overwrite
                    } else {
                        Write::Accumulate
                    },
                    packed: is_fixed[b - 1].then(|| (*packing.0.entry(weights).or_insert(count), weights)),
                }
            };
            Band { first, columns, singles: repeats.iter().map(single).collect() }
        };
        let bands = match is_large {
            true => cut_bands(n.extent, k.extent * dtype.bytes(), threads).map(band).collect(),
            false => std::iter::once(0..n.extent).map(band).collect(),
        };
        let spans = Span::of_operands(instruction);
        let spans = [0, a, b].map(|operand| spans[operand].clone());
        Some(Self { dtype, m: m.extent, k: k.extent, strides, spans, bands, is_large })
    }

    pub fn run(&self, memory: &mut Memory, slot: usize) {
        let packs = memory.packs;
        match self.dtype {
            DType::F32 => self.run_as(memory, slot, &packs.single, |scratch| &mut scratch.single),
            _ => self.run_as(memory, slot, &packs.double, |scratch| &mut scratch.double),
        }
    }

    /// `c` holds the rows from `first_row` on.
    fn multiply<T: Real>(
        &self,
        single: &Single,
        operands: &Operands<T>,
        first_row: usize,
        c: MatrixMut<T>,
        write: Write,
        scratch: &mut blocksparse_simd::Scratch<T>,
    ) {
        let start = single.starts[1] + first_row * self.strides[1][0];
        let a = Matrix::new(&operands.left[start..], [c.shape()[0], self.k], self.strides[1]);
        if let Some((number, Weights { offset, shape, strides, .. })) = single.packed {
            let pack = || {
                let mut packed = Lent::new(shape[0] * shape[1] * size_of::<T>(), Packed::default);
                packed.repack(Matrix::new(&operands.shared[offset..], shape, strides));
                packed
            };
            matmul_packed(a, operands.packs[number].get_or_init(pack), c, write);
        } else {
            let b = Matrix::new(&operands.right[single.starts[2]..], [self.k, c.shape()[1]], self.strides[2]);
            matmul(a, b, c, write, scratch);
        }
    }

    fn run_as<T: Real>(&self, memory: &mut Memory, slot: usize, packs: &[Pack<T>], room: Room<T>) {
        let (shared, helpers) = (cast_slice(memory.shared), memory.helpers.filter(|_| self.is_large));
        let (target, readable, scratch) = memory.split::<T>(&self.spans[0], slot);
        let operands = Operands {
            left: readable.get(&self.spans[1]),
            right: readable.get(&self.spans[2]),
            shared,
            packs,
        };
        match helpers {
            Some(helpers) if self.m >= helpers.threads() * ROWS_TO_SHARE => {
                self.share_rows(helpers, &operands, target, room)
            }
            Some(helpers) => self.share_bands(helpers, &operands, target, slot, room),
            None => {
                for band in back_and_forth(&self.bands, slot) {
                    for single in &band.singles {
                        let to = &mut target[single.starts[0]..];
                        let c = MatrixMut::new(to, [self.m, band.columns], self.strides[0][0]);
                        self.multiply(single, &operands, 0, c, single.write, room(scratch));
                    }
                }
            }
        }
    }

    /// Each thread reads all of `b`, and writes its own rows in place.
    fn share_rows<T: Real>(
        &self,
        helpers: &dyn Executor,
        operands: &Operands<T>,
        target: &mut [T],
        room: Room<T>,
    ) {
        let (rows, stride) = (self.m.div_ceil(helpers.threads()), self.strides[0][0]);
        for (repeat, leftmost) in self.bands[0].singles.iter().enumerate() {
            let start = leftmost.starts[0];
            let shares = (0..self.m).step_by(rows).zip(target[start..].chunks_mut(rows * stride));
            for_each(helpers, shares, Scratch::lend, |scratch, (first, own)| {
                // From both ends, so that two threads do not wait for the same band to be packed.
                for band in back_and_forth(&self.bands, first / rows) {
                    let (single, shape) = (&band.singles[repeat], [rows.min(self.m - first), band.columns]);
                    let c = MatrixMut::new(&mut own[single.starts[0] - start..], shape, stride);
                    self.multiply(single, operands, first, c, single.write, room(scratch));
                }
            });
        }
    }

    /// Each thread reads a part of `b`. The bands interleave in `c`, so each is computed apart, and stored in turn.
    fn share_bands<T: Real>(
        &self,
        helpers: &dyn Executor,
        operands: &Operands<T>,
        target: &mut [T],
        slot: usize,
        room: Room<T>,
    ) {
        let columns = self.bands.last().map_or(0, |band| band.first + band.columns);
        let (target, each) = (Mutex::new(target), columns_per_thread(columns, helpers.threads()));
        let shares = || self.bands.chunk_by(|a, b| a.first / each == b.first / each);
        share_out(helpers, shares().count(), &|share| {
            let (own, mut scratch) = (shares().nth(share).unwrap_or_default(), Scratch::lend());
            let mut part = Arena::of(self.m * self.bands[0].columns * size_of::<T>());
            for band in back_and_forth(own, slot) {
                let part = &mut cast_slice_mut::<u8, T>(&mut part)[..self.m * band.columns];
                for single in &band.singles {
                    let c = MatrixMut::row_major(part, [self.m, band.columns]);
                    self.multiply(single, operands, 0, c, Write::Overwrite, room(&mut scratch));
                    let mut target = target.lock().unwrap_or_else(PoisonError::into_inner);
                    for (index, row) in part.chunks_exact(band.columns).enumerate() {
                        let to = &mut target[single.starts[0] + index * self.strides[0][0]..][..row.len()];
                        match single.write {
                            Write::Overwrite => to.copy_from_slice(row),
                            Write::Accumulate => to.iter_mut().zip(row).for_each(|(to, &value)| *to += value),
                        }
                    }
                }
            }
        });
    }
}

fn columns_per_thread(columns: usize, threads: usize) -> usize {
    columns.div_ceil(threads).max(BAND_COLUMNS).next_multiple_of(MAX_LANES)
}

/// No band is wider than the first, and none lies across the columns of two threads.
fn cut_bands(columns: usize, column_bytes: usize, threads: usize) -> impl Iterator<Item = Range<usize>> {
    let width = (BAND_BYTES / column_bytes).min(columns / 4).max(1).next_multiple_of(BAND_COLUMNS);
    pieces(0..columns, columns_per_thread(columns, threads)).flat_map(move |own| pieces(own, width))
}

/// Every other step goes through the bands backwards, and so starts with the weights that are still in the cache.
fn back_and_forth(bands: &[Band], slot: usize) -> impl Iterator<Item = &Band> {
    (0..bands.len()).map(move |at| &bands[if slot.is_multiple_of(2) { at } else { bands.len() - 1 - at }])
}
