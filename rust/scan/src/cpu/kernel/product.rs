//! Runs a `Dot` on the matrix microkernel, with weights packed once a call.

use std::collections::HashMap;
use std::sync::OnceLock;

use blocksparse_simd::{Matrix, MatrixMut, Packed, Real, Write, matmul, matmul_packed};
use bytemuck::cast_slice;

use super::memory::{Scratch, Span};
use super::{Instruction, Memory, Space};
use crate::ir::DType;
use crate::ir::access::{Axis, coalesce, points};

/// Beyond this many separate products, their list outweighs them.
const MOST_PRODUCTS: usize = 1 << 12;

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
            .unwrap_or(Axis { extent: 1, strides: vec![0; 3] });
        let weights = k.extent * n.extent;
        let is_worthwhile = n.extent >= 8
            && k.extent >= 8
            && (m.extent >= 4 && m.extent * weights >= 4096 || is_fixed[b - 1] && weights >= 512)
            && axes.iter().map(|axis| axis.extent).product::<usize>() <= MOST_PRODUCTS;
        is_worthwhile.then_some(Self { m, n, k, rest: axes, a, b })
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
    single: Vec<OnceLock<Packed<f32>>>,
    double: Vec<OnceLock<Packed<f64>>>,
}

impl Packing {
    pub fn for_one_call(&self) -> Packs {
        Packs {
            single: self.0.iter().map(|_| OnceLock::new()).collect(),
            double: self.0.iter().map(|_| OnceLock::new()).collect(),
        }
    }
}

struct Single {
    /// Of `c`, `a` and `b`, within their spans.
    starts: [usize; 3],
    write: Write,
    packed: Option<(usize, Weights)>,
}

pub struct Product {
    dtype: DType,
    /// `m`, `k` and `n`.
    extents: [usize; 3],
    /// Of `c`, `a` and `b`.
    strides: [[usize; 2]; 3],
    spans: [Span; 3],
    singles: Vec<Single>,
}

impl Product {
    pub fn new(instruction: &Instruction, onto: bool, packing: &mut Packing) -> Option<Self> {
        let operands = &instruction.operands;
        let (dtype, is_fixed) = (operands[0].dtype, [1, 2].map(|at| operands[at].space == Space::Shared));
        let ProductShape { m, n, k, rest, a, b } =
            ProductShape::find(dtype, coalesce(instruction.axes()), is_fixed)?;
        let strides_of = |operand: usize, axes: [&Axis; 2]| axes.map(|axis| axis.strides[operand] as usize);
        let strides = [strides_of(0, [&m, &n]), strides_of(a, [&m, &k]), strides_of(b, [&k, &n])];
        let mut written = std::collections::HashSet::new();
        let single = |offsets: Vec<isize>| {
            let offset = (operands[b].offset + offsets[b]) as usize;
            let weights = Weights { dtype, offset, shape: [k.extent, n.extent], strides: strides[2] };
            let count = packing.0.len();
            Single {
                starts: [0, a, b].map(|operand| offsets[operand] as usize),
                write: if !onto && written.insert(offsets[0]) { Write::Overwrite } else { Write::Accumulate },
                packed: is_fixed[b - 1].then(|| (*packing.0.entry(weights).or_insert(count), weights)),
            }
        };
        let singles = points(&rest, 3).into_iter().map(single).collect();
        let spans = Span::of_operands(instruction);
        let spans = [0, a, b].map(|operand| spans[operand].clone());
        Some(Self { dtype, extents: [m.extent, k.extent, n.extent], strides, spans, singles })
    }

    pub fn run(&self, memory: &mut Memory, slot: usize) {
        let packs = memory.packs;
        match self.dtype {
            DType::F32 => self.run_as(memory, slot, &packs.single, |scratch| &mut scratch.single),
            _ => self.run_as(memory, slot, &packs.double, |scratch| &mut scratch.double),
        }
    }

    fn run_as<T: Real>(
        &self,
        memory: &mut Memory,
        slot: usize,
        packs: &[OnceLock<Packed<T>>],
        room: impl Fn(&mut Scratch) -> &mut blocksparse_simd::Scratch<T>,
    ) {
        let ([m, k, n], shared) = (self.extents, memory.shared);
        let (target, readable, scratch) = memory.split::<T>(&self.spans[0], slot);
        let (left, right) = (readable.get::<T>(&self.spans[1]), readable.get::<T>(&self.spans[2]));
        for Single { starts, write, packed } in &self.singles {
            let c = MatrixMut::new(&mut target[starts[0]..], [m, n], self.strides[0][0]);
            let a = Matrix::new(&left[starts[1]..], [m, k], self.strides[1]);
            if let Some((number, Weights { offset, shape, strides, .. })) = *packed {
                let pack = || Packed::new(Matrix::new(&cast_slice(shared)[offset..], shape, strides));
                matmul_packed(a, packs[number].get_or_init(pack), c, *write);
            } else {
                matmul(
                    a,
                    Matrix::new(&right[starts[2]..], [k, n], self.strides[2]),
                    c,
                    *write,
                    room(scratch),
                );
            }
        }
    }
}
