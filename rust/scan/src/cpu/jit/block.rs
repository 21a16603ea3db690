//! Straight-line vector code in which every value is assigned once.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::integers;
use crate::cpu::kernel::lane::{Lane, Primitive, arithmetic};
use crate::cpu::kernel::maths::evaluate;
use crate::ir::{DType, Elementwise};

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
    Apply(Primitive, [ValueId; 3]),
    /// [`Lane::patch`] of a value, a mask and two arguments, of which so many lanes matter.
    Patch(Elementwise, [ValueId; 4], usize),
    /// [`Lane::shortcut`] of a quick value, a mask and the full value, of which so many lanes matter.
    Shortcut([ValueId; 3], usize),
    /// The lanes of the second value whose bits are set, and the others of the first.
    Mix([ValueId; 2], u16),
    /// Swaps neighbouring groups of so many bytes.
    Swap(ValueId, usize),
    Store(Lanes, ValueId),
    /// These come last in a block.
    Pin(usize, ValueId),
}

impl Step {
    pub fn arguments_mut(&mut self) -> &mut [ValueId] {
        match self {
            Self::Constant(_) | Self::Load(_) | Self::Pinned(_) => &mut [],
            Self::Apply(_, arguments) | Self::Shortcut(arguments, _) => arguments,
            Self::Patch(_, arguments, _) => arguments,
            Self::Mix(arguments, _) => arguments,
            Self::Swap(value, _) | Self::Store(_, value) | Self::Pin(_, value) => std::slice::from_mut(value),
        }
    }

    pub fn arguments(mut self) -> Vec<ValueId> {
        self.arguments_mut().to_vec()
    }
}

/// What the formulas of a block may depend on.
#[derive(Clone, Copy)]
pub struct Setting {
    pub dtype: DType,
    pub can_scale: bool,
    /// Whether it has too little work to hide the latency of its instructions.
    pub is_one_chain: bool,
}

#[derive(Default)]
struct Steps {
    list: Vec<Step>,
    known: FxHashMap<Step, ValueId>,
}

pub struct Block {
    setting: Setting,
    steps: RefCell<Steps>,
}

/// A value in a block. Arithmetic on it adds steps.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    block: &'a Block,
    pub id: ValueId,
    /// How many of its lanes matter.
    pub lanes: usize,
}

impl Block {
    pub fn new(setting: Setting) -> Self {
        Self { setting, steps: RefCell::default() }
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

    pub fn dtype(&self) -> DType {
        self.setting.dtype
    }

    pub fn evaluate<L: Lane>(&self, map: Elementwise, [a, b, c]: [L; 3]) -> L {
        match self.setting.dtype {
            DType::I64 => integers::evaluate(map, a, b, c),
            DType::F32 | DType::F64 => evaluate(map, a, b, c),
        }
    }

    pub fn finish(self) -> Vec<Step> {
        self.steps.into_inner().list
    }

    /// The mask of which `value` is the 0 or 1, if it came about that way.
    fn mask_behind(&self, value: ValueId) -> Option<ValueId> {
        use Primitive::{And, Eq, Le, Lt, Ne};
        let list = &self.steps.borrow().list;
        let Step::Apply(And, [mask, one, _]) = list[value] else { return None };
        let is_comparison = matches!(list[mask], Step::Apply(Eq | Ne | Lt | Le, _));
        (is_comparison && list[one] == Step::Constant(self.setting.dtype.bits(1.0))).then_some(mask)
    }
}

impl Lane for Value<'_> {
    fn is_double(self) -> bool {
        self.block.setting.dtype.bytes() == 8
    }

    fn can_scale(self) -> bool {
        self.block.setting.can_scale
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
        self.block.value(Step::Apply(primitive, [self.id, b.id, c.id]), self.lanes)
    }

    fn patch(self, mask: Self, map: Elementwise, a: Self, b: Self) -> Self {
        self.block.value(Step::Patch(map, [self.id, mask.id, a.id, b.id], self.lanes), self.lanes)
    }

    fn shortcut(self, quick: Self, is_needed: Self) -> Self {
        match self.block.setting.is_one_chain {
            true => {
                self.block.value(Step::Shortcut([quick.id, is_needed.id, self.id], self.lanes), self.lanes)
            }
            false => self,
        }
    }
}
arithmetic!(Value<'_>);

/// Values that go through a formula side by side, so that neighbouring instructions do not wait for each other.
#[derive(Clone, Copy)]
pub struct Abreast<'a> {
    /// Those past `count` are only padding.
    pub values: [Value<'a>; MOST_ABREAST],
    count: usize,
}

pub const MOST_ABREAST: usize = 8;

impl<'a> Abreast<'a> {
    pub fn new(count: usize, value: impl Fn(usize) -> Value<'a>) -> Self {
        let mut values = [value(0); MOST_ABREAST];
        (1..count).for_each(|at| values[at] = value(at));
        Self { values, count }
    }
}

impl Lane for Abreast<'_> {
    fn is_double(self) -> bool {
        self.values[0].is_double()
    }

    fn can_scale(self) -> bool {
        self.values[0].can_scale()
    }

    fn bits(self, bits: u64) -> Self {
        let id = self.values[0].bits(bits).id;
        Self::new(self.count, |at| Value { id, ..self.values[at] })
    }

    fn apply(self, primitive: Primitive, b: Self, c: Self) -> Self {
        Self::new(self.count, |at| self.values[at].apply(primitive, b.values[at], c.values[at]))
    }

    fn patch(self, mask: Self, map: Elementwise, a: Self, b: Self) -> Self {
        Self::new(self.count, |at| self.values[at].patch(mask.values[at], map, a.values[at], b.values[at]))
    }

    fn shortcut(self, quick: Self, is_needed: Self) -> Self {
        Self::new(self.count, |at| self.values[at].shortcut(quick.values[at], is_needed.values[at]))
    }
}
arithmetic!(Abreast<'_>);
