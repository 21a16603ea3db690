//! Operations that move or convert elements: casts, gathers, scatters and running folds.

use super::memory::Span;
use super::scalar::{BAD_INDEX, Element, with_element};
use super::{Instruction, Memory};
use crate::error::Result;
use crate::ir::access::{Axis, coalesce, walk};
use crate::ir::{DType, Op, Reduction};

pub struct Lookup {
    op: Op,
    dtypes: [DType; 2],
    spans: Vec<Span>,
    outer: Vec<Axis>,
    middle: Axis,
    inner: Axis,
    /// The axis that an index selects along.
    core: Axis,
}

trait Convert<To> {
    fn convert(self) -> To;
}

macro_rules! convert {
    ($($from:ty => $to:ty),* ; $conversion:expr) => {$(
        impl Convert<$to> for $from {
            fn convert(self) -> $to {
                $conversion(self) as $to
            }
        }
    )*};
}
convert!(f32 => f32, f32 => f64, f64 => f32, f64 => f64, i64 => f32, i64 => f64, i64 => i64; std::convert::identity);
convert!(f32 => i64, f64 => i64; truncate);

/// What is out of range is left to the processor in torch: x86 gives the least integer, and Arm saturates.
fn truncate(value: impl Into<f64>) -> i64 {
    let value: f64 = value.into();
    if value.abs() < -(i64::MIN as f64) || !cfg!(target_arch = "x86_64") { value as i64 } else { i64::MIN }
}

/// The loops in their fastest order: innermost, a dense run that one index serves whole, if there is one.
fn coalesce_for(op: Op, axes: Vec<Axis>) -> Vec<Axis> {
    // Of two writes to one element torch keeps the later, so the loops that move the index stay in their order.
    let mut axes = if op == (Op::Scatter { onto: false }) { axes } else { coalesce(axes) };
    axes.sort_by_key(|axis| axis.extent >= 4 && matches!(axis.strides[..], [1, 1] | [1, 1, 0]));
    axes
}

impl Lookup {
    pub fn new(op: Op, instruction: &Instruction) -> Self {
        let mut axes = instruction.axes();
        let point = Axis { extent: 1, strides: vec![0; instruction.operands.len()] };
        let core = if op.core_axes() == 1 { axes.pop() } else { None }.unwrap_or(point.clone());
        let mut outer = coalesce_for(op, axes);
        let inner = match op {
            Op::Running(_) => core.clone(),
            _ => outer.pop().unwrap_or(point.clone()),
        };
        let middle = outer.pop().unwrap_or(point);
        let dtypes = [0, 1].map(|operand| instruction.operands[operand].dtype);
        Self { op, dtypes, spans: Span::of_operands(instruction), outer, middle, inner, core }
    }

    pub fn run(&self, memory: &mut Memory, slot: usize) -> Result<()> {
        with_element!(self.dtypes[0], To => match self.op {
            Op::Cast => with_element!(self.dtypes[1], From => self.cast::<From, To>(memory, slot)),
            // torch keeps the running value of floats in double precision.
            Op::Running(fold) if self.dtypes[0] == DType::F32 => self.running::<f32, f64>(fold, DType::F64, memory, slot),
            Op::Running(fold) => self.running::<To, To>(fold, self.dtypes[0], memory, slot),
            Op::Gather => self.indexed::<To>(1, memory, slot, |new, _| new),
            Op::Scatter { onto: false } => self.indexed::<To>(0, memory, slot, |new, _| new),
            _ => self.indexed::<To>(0, memory, slot, |new, old| To::fold(Reduction::Sum, new, old)),
        })
    }

    /// Calls `visit` with the offsets of the first `N` operands at the start of each inner loop.
    fn each_run<const N: usize>(&self, mut visit: impl FnMut([isize; N]) -> Result<()>) -> Result<()> {
        let mut offsets: [isize; N] = std::array::from_fn(|operand| self.spans[operand].origin);
        let strides: [isize; N] = std::array::from_fn(|operand| self.middle.strides[operand]);
        walk(&self.outer, &mut offsets, &mut |offsets| {
            let starts: [isize; N] = std::array::from_fn(|operand| offsets[operand]);
            (0..self.middle.extent as isize).try_for_each(|at| {
                visit(std::array::from_fn(|operand| starts[operand] + at * strides[operand]))
            })
        })
    }

    /// `target = combine(source, target)` along the inner loop.
    #[inline(always)]
    fn transfer<A: Copy, B: Copy>(
        &self,
        target: &mut [B],
        source: &[A],
        [to, from]: [isize; 2],
        mut combine: impl FnMut(A, B) -> B,
    ) {
        let (len, strides) = (self.inner.extent, &self.inner.strides);
        if strides[..2] == [1, 1] {
            // Groups of a known size become vectors without the checks of a general loop, which would outlast a short run.
            let (target, target_rest) = target[to as usize..][..len].as_chunks_mut::<8>();
            let (source, source_rest) = source[from as usize..][..len].as_chunks::<8>();
            for (old, new) in target.iter_mut().zip(source) {
                *old = std::array::from_fn(|at| combine(new[at], old[at]));
            }
            return target_rest.iter_mut().zip(source_rest).for_each(|(old, &new)| *old = combine(new, *old));
        }
        for at in 0..len as isize {
            let old = &mut target[(to + at * strides[0]) as usize];
            *old = combine(source[(from + at * strides[1]) as usize], *old);
        }
    }

    fn cast<From: Element + Convert<To>, To: Element>(&self, memory: &mut Memory, slot: usize) -> Result<()> {
        let (target, readable, _) = memory.split::<To>(&self.spans[0], slot);
        let source = readable.get::<From>(&self.spans[1]);
        self.each_run(|starts| {
            self.transfer(target, source, starts, |new, _| new.convert());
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
        self.each_run(|starts| {
            let mut total = identity;
            self.transfer(target, source, starts, |new, _| {
                total = Total::fold(fold, new.convert(), total);
                total.convert()
            });
            Ok(())
        })
    }

    /// The index moves operand `moved` along the core axis: the source of a gather, the target of a scatter.
    fn indexed<T: Element>(
        &self,
        moved: usize,
        memory: &mut Memory,
        slot: usize,
        combine: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let (target, readable, _) = memory.split::<T>(&self.spans[0], slot);
        let (source, indices) = (readable.get::<T>(&self.spans[1]), readable.get::<i64>(&self.spans[2]));
        let resolve = |[to, from, index]: [isize; 3]| {
            let (index, mut offsets) = (indices[index as usize], [to, from]);
            if !(0..self.core.extent as i64).contains(&index) {
                return Err(BAD_INDEX);
            }
            offsets[moved] += index as isize * self.core.strides[moved];
            Ok(offsets)
        };
        let strides = &self.inner.strides;
        self.each_run(|starts: [isize; 3]| {
            if strides[2] == 0 {
                return resolve(starts).map(|starts| self.transfer(target, source, starts, &combine));
            }
            for at in 0..self.inner.extent as isize {
                let [to, from] =
                    resolve(std::array::from_fn(|operand| starts[operand] + at * strides[operand]))?;
                target[to as usize] = combine(source[from as usize], target[to as usize]);
            }
            Ok(())
        })
    }
}
