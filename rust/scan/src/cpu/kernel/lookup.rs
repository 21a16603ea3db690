//! Operations that move or convert elements: casts, gathers, scatters and running folds.

use super::convert::Convert;
use super::memory::Span;
use super::scalar::{BAD_INDEX, Element, with_element};
use super::{Instruction, Memory};
use crate::error::Result;
use crate::ir::access::{Axis, coalesce, walk};
use crate::ir::{DType, Op, Reduction};

/// Of the target, the source and the indices.
type Offsets = [isize; 3];

/// An [`Axis`] that can be held in registers.
#[derive(Clone, Copy)]
struct Loop {
    extent: usize,
    strides: Offsets,
}

/// The innermost loops.
#[derive(Clone, Copy)]
struct Plane {
    middle: Loop,
    inner: Loop,
    /// The axis that an index selects along: in the source of a gather, and in the target of a scatter.
    core: Loop,
}

pub struct Lookup {
    op: Op,
    dtypes: [DType; 2],
    spans: Vec<Span>,
    outer: Vec<Axis>,
    plane: Plane,
}

/// A loop with fewer turns costs more to enter than to run.
const SHORT: usize = 8;
/// And one with so many repays the choice of wider vectors.
const LONG: usize = 32;

impl Loop {
    fn of(axis: Option<&Axis>) -> Self {
        let stride = |operand: usize| axis.and_then(|axis| axis.strides.get(operand)).copied().unwrap_or(0);
        Self { extent: axis.map_or(1, |axis| axis.extent), strides: std::array::from_fn(stride) }
    }

    /// Whether it is a dense run that one index serves whole.
    fn is_run(self) -> bool {
        self.strides == [1, 1, 0]
    }

    #[inline(always)]
    fn moved(self, starts: Offsets, turns: isize) -> Offsets {
        std::array::from_fn(|operand| starts[operand] + turns * self.strides[operand])
    }

    #[inline(always)]
    fn points(self, starts: Offsets) -> impl Iterator<Item = Offsets> {
        (0..self.extent as isize).map(move |turns| self.moved(starts, turns))
    }

    /// `target = combine(source, target)` along the loop. `RUN` is its extent if it is known to be a run, or 0.
    #[inline(always)]
    fn transfer<const RUN: usize, A: Copy, B: Copy>(
        self,
        target: &mut [B],
        source: &[A],
        starts: Offsets,
        mut combine: impl FnMut(A, B) -> B,
    ) {
        if RUN == 0 && self.strides[..2] != [1, 1] {
            for [to, from, _] in self.points(starts) {
                target[to as usize] = combine(source[from as usize], target[to as usize]);
            }
            return;
        }
        let len = if RUN == 0 { self.extent } else { RUN };
        // Groups of a known size become vectors without the checks of a general loop, which would outlast a short run.
        let (target, target_rest) = target[starts[0] as usize..][..len].as_chunks_mut::<8>();
        let (source, source_rest) = source[starts[1] as usize..][..len].as_chunks::<8>();
        for (old, new) in target.iter_mut().zip(source) {
            *old = std::array::from_fn(|at| combine(new[at], old[at]));
        }
        target_rest.iter_mut().zip(source_rest).for_each(|(old, &new)| *old = combine(new, *old));
    }
}

impl Plane {
    /// The offsets with the index applied, unless it is out of range.
    #[inline(always)]
    fn resolve(self, indices: &[i64], offsets: Offsets) -> Option<Offsets> {
        let index = indices[offsets[2] as usize];
        ((index as u64) < self.core.extent as u64).then(|| self.core.moved(offsets, index as isize))
    }

    /// These loops are functions of their own so that the compiler knows the slices to be apart.
    #[inline(never)]
    fn index_for_each_element<T: Copy>(
        self,
        target: &mut [T],
        source: &[T],
        indices: &[i64],
        starts: Offsets,
        combine: impl Fn(T, T) -> T,
    ) -> Option<()> {
        for starts in self.middle.points(starts) {
            for offsets in self.inner.points(starts) {
                let [to, from, _] = self.resolve(indices, offsets)?;
                target[to as usize] = combine(source[from as usize], target[to as usize]);
            }
        }
        Some(())
    }

    /// A dense run of indices into one dense table, as in a bisection or a permutation.
    #[inline(never)]
    fn index_one_table<T: Copy>(
        self,
        target: &mut [T],
        source: &[T],
        indices: &[i64],
        starts: Offsets,
        combine: impl Fn(T, T) -> T,
    ) -> Option<()> {
        for [to, from, at] in self.middle.points(starts).map(|starts| starts.map(|start| start as usize)) {
            let table = &source[from..][..self.core.extent];
            for (old, &index) in target[to..][..self.inner.extent].iter_mut().zip(&indices[at..]) {
                *old = combine(*table.get(usize::try_from(index).ok()?)?, *old);
            }
        }
        Some(())
    }

    #[inline(never)]
    fn index_for_each_loop<const RUN: usize, T: Copy>(
        self,
        target: &mut [T],
        source: &[T],
        indices: &[i64],
        starts: Offsets,
        combine: impl Fn(T, T) -> T,
    ) -> Option<()> {
        for starts in self.middle.points(starts) {
            self.inner.transfer::<RUN, T, T>(target, source, self.resolve(indices, starts)?, &combine);
        }
        Some(())
    }

    #[inline(never)]
    fn convert<From: Copy + Convert<To>, To: Copy>(
        self,
        target: &mut [To],
        source: &[From],
        starts: Offsets,
    ) {
        let Loop { extent, strides } = self.inner;
        for starts @ [to, from, _] in self.middle.points(starts) {
            if strides[..2] == [1, 1] && extent >= LONG {
                From::convert_run(&mut target[to as usize..][..extent], &source[from as usize..][..extent]);
            } else {
                self.inner.transfer::<0, From, To>(target, source, starts, |new, _| new.convert());
            }
        }
    }
}

/// The loops in their fastest order. Innermost is a run if there is one, or else one that is not short.
fn ordered(op: Op, axes: Vec<Axis>) -> Vec<Axis> {
    // Of two writes to one element torch keeps the later, so the loops that may repeat an element stay in their order.
    let keeps_order = op == Op::Scatter { onto: false };
    let mut axes = if keeps_order { axes } else { coalesce(axes) };
    axes.retain(|axis| axis.extent != 1);
    axes.sort_by_key(|axis| {
        let is_short = axis.extent < SHORT && !(keeps_order && axis.strides[0] == 0);
        (Loop::of(Some(axis)).is_run(), !is_short)
    });
    axes
}

impl Lookup {
    pub fn new(op: Op, instruction: &Instruction) -> Self {
        let mut axes = instruction.axes();
        let core = Loop::of(axes.pop_if(|_| op.core_axes() == 1).as_ref());
        let mut outer = ordered(op, axes);
        let inner = if let Op::Running { .. } = op { core } else { Loop::of(outer.pop().as_ref()) };
        let strides = if op == Op::Gather { [0, core.strides[1], 0] } else { [core.strides[0], 0, 0] };
        let plane = Plane { middle: Loop::of(outer.pop().as_ref()), inner, core: Loop { strides, ..core } };
        let dtypes = [0, 1].map(|operand| instruction.operands[operand].dtype);
        Self { op, dtypes, spans: Span::of_operands(instruction), outer, plane }
    }

    pub fn run(&self, memory: &mut Memory, slot: usize) -> Result<()> {
        with_element!(self.dtypes[0], To => match self.op {
            Op::Cast => with_element!(self.dtypes[1], From => self.cast::<From, To>(memory, slot)),
            Op::Running { fold, wide: true } if self.dtypes[0] == DType::F32 => self.running::<f32, f64>(fold, DType::F64, memory, slot),
            Op::Running { fold, .. } => self.running::<To, To>(fold, self.dtypes[0], memory, slot),
            Op::Scatter { onto: true } => self.indexed::<To>(memory, slot, |new, old| To::fold(Reduction::Sum, new, old)),
            _ => self.indexed::<To>(memory, slot, |new, _| new),
        })
    }

    fn each_plane(&self, mut visit: impl FnMut(Offsets) -> Result<()>) -> Result<()> {
        let mut offsets: Offsets =
            std::array::from_fn(|operand| self.spans.get(operand).map_or(0, |span| span.origin));
        walk(&self.outer, &mut offsets, &mut |offsets| visit(std::array::from_fn(|operand| offsets[operand])))
    }

    fn cast<From: Element + Convert<To>, To: Element>(&self, memory: &mut Memory, slot: usize) -> Result<()> {
        let (target, readable, _) = memory.split::<To>(&self.spans[0], slot);
        let source = readable.get::<From>(&self.spans[1]);
        self.each_plane(|starts| {
            self.plane.convert(target, source, starts);
            Ok(())
        })
    }

    fn running<T: Element + Convert<Total>, Total: Element + Convert<T>>(
        &self,
        fold: Reduction,
        total: DType,
        memory: &mut Memory,
        slot: usize,
    ) -> Result<()> {
        let (target, readable, _) = memory.split::<T>(&self.spans[0], slot);
        let (source, identity) =
            (readable.get::<T>(&self.spans[1]), Total::from_literal(fold.identity(total)));
        let Plane { middle, inner, .. } = self.plane;
        self.each_plane(|starts| {
            for starts in middle.points(starts) {
                let mut total = identity;
                inner.transfer::<0, T, T>(target, source, starts, |new, _| {
                    total = Total::fold(fold, new.convert(), total);
                    total.convert()
                });
            }
            Ok(())
        })
    }

    fn indexed<T: Element>(
        &self,
        memory: &mut Memory,
        slot: usize,
        combine: impl Fn(T, T) -> T + Copy,
    ) -> Result<()> {
        let (target, readable, _) = memory.split::<T>(&self.spans[0], slot);
        let (source, indices) = (readable.get::<T>(&self.spans[1]), readable.get::<i64>(&self.spans[2]));
        let inner = self.plane.inner;
        let run = match inner.extent {
            _ if inner.strides == [1, 0, 1] && self.plane.core.strides == [0, 1, 0] => Plane::index_one_table,
            _ if inner.strides[2] != 0 => Plane::index_for_each_element,
            2 if inner.is_run() => Plane::index_for_each_loop::<2, T>,
            3 if inner.is_run() => Plane::index_for_each_loop::<3, T>,
            4 if inner.is_run() => Plane::index_for_each_loop::<4, T>,
            8 if inner.is_run() => Plane::index_for_each_loop::<8, T>,
            16 if inner.is_run() => Plane::index_for_each_loop::<16, T>,
            _ => Plane::index_for_each_loop::<0, T>,
        };
        self.each_plane(|starts| run(self.plane, target, source, indices, starts, combine).ok_or(BAD_INDEX))
    }
}
