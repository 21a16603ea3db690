//! Straight-line vector code in which every value is assigned once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::{Add, Div, Mul, Sub};

use crate::cpu::kernel::maths::{Lane, Primitive};
use crate::ir::DType;

/// The index of the step that makes it.
pub type ValueId = usize;

/// `lanes` elements of an operand, `stride` apart, from `offset` past where the operand's pointer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lanes {
    pub operand: usize,
    pub offset: isize,
    pub stride: isize,
    pub lanes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    Constant(u64),
    Load(Lanes),
    /// What a register that is kept across blocks holds. It is read at most once in a block.
    Pinned(usize),
    /// With the number of lanes that matter, which only `Exact` looks at.
    Apply(Primitive, [ValueId; 3], usize),
    /// The first so many lanes of one value, and the rest of another.
    Splice(ValueId, ValueId, usize),
    /// Swaps neighbouring groups of so many bytes.
    Swap(ValueId, usize),
    Store(Lanes, ValueId),
    Pin(usize, ValueId),
}

impl Step {
    pub fn arguments(&self) -> Vec<ValueId> {
        match *self {
            Self::Constant(_) | Self::Load(_) | Self::Pinned(_) => Vec::new(),
            Self::Apply(_, arguments, _) => arguments.to_vec(),
            Self::Splice(first, rest, _) => vec![first, rest],
            Self::Swap(value, _) | Self::Store(_, value) | Self::Pin(_, value) => vec![value],
        }
    }
}

#[derive(Default)]
struct Steps {
    list: Vec<Step>,
    known: HashMap<Step, ValueId>,
}

pub struct Block {
    dtype: DType,
    steps: RefCell<Steps>,
}

/// A value in a block. Arithmetic on it adds steps.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    block: &'a Block,
    pub id: ValueId,
    pub lanes: usize,
}

impl Block {
    pub fn new(dtype: DType) -> Self {
        Self { dtype, steps: RefCell::default() }
    }

    /// Adds a step, or finds it if it has been added before.
    pub fn value(&self, step: Step, lanes: usize) -> Value<'_> {
        let Steps { list, known } = &mut *self.steps.borrow_mut();
        let id = *known.entry(step).or_insert_with(|| {
            list.push(step);
            list.len() - 1
        });
        Value { block: self, id, lanes }
    }

    pub fn effect(&self, step: Step) {
        let Steps { list, known } = &mut *self.steps.borrow_mut();
        if let Step::Store(stored, _) = step {
            known.remove(&Step::Load(stored));
        }
        list.push(step);
    }

    pub fn finish(self) -> Vec<Step> {
        self.steps.into_inner().list
    }

    /// The mask of which `value` is the 0 or 1, if it came about that way.
    fn mask_behind(&self, value: ValueId) -> Option<ValueId> {
        use Primitive::{And, Eq, Le, Lt, Ne};
        let list = &self.steps.borrow().list;
        let Step::Apply(And, [mask, one, _], _) = list[value] else { return None };
        let is_comparison = matches!(list[mask], Step::Apply(Eq | Ne | Lt | Le, ..));
        (is_comparison && list[one] == Step::Constant(self.dtype.bits(1.0))).then_some(mask)
    }
}

impl Lane for Value<'_> {
    fn is_double(self) -> bool {
        self.block.dtype == DType::F64
    }

    fn bits(self, bits: u64) -> Self {
        self.block.value(Step::Constant(if self.is_double() { bits } else { bits & 0xffff_ffff }), self.lanes)
    }

    fn apply(self, primitive: Primitive, b: Self, c: Self) -> Self {
        let tests_truth =
            primitive == Primitive::Ne && self.block.steps.borrow().list[b.id] == Step::Constant(0);
        if let Some(id) = self.block.mask_behind(self.id).filter(|_| tests_truth) {
            return Self { id, ..self };
        }
        self.block.value(Step::Apply(primitive, [self.id, b.id, c.id], self.lanes), self.lanes)
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(Primitive::$operator, other)
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div);
