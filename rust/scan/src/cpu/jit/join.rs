//! Joins small nests that have no loops into one block, in which values pass in registers: from a store to a later
//! load, and from one step to the next.
//!
//! Every store still happens. Nothing waits for it, though, and a small step is one long wait.

use std::ops::RangeInclusive;

use super::block::{Lanes, Step, ValueId};
use super::isa::Vectors;
use super::unroll::Unrolled;
use crate::cpu::kernel::Operand;

/// Each load is compared with each store, so a block must not grow without end.
const MOST_STEPS: usize = 2000;

pub struct Joined {
    /// One for each way of moving with the slot. Offsets count from the start of the arena.
    pub streams: Vec<Operand>,
    pub vectors: Vectors,
    pub steps: Vec<Step>,
    slots: usize,
    /// What memory is known to hold by now.
    held: Vec<(Lanes, ValueId)>,
    stored: Vec<Lanes>,
    /// The loads of what was there before the block began.
    inherited: Vec<(Lanes, ValueId)>,
}

impl Joined {
    pub fn new(vectors: Vectors, slots: usize) -> Self {
        let (streams, steps, held, stored, inherited) = Default::default();
        Self { streams, vectors, steps, slots, held, stored, inherited }
    }

    pub fn has_room_for(&self, nest: &Unrolled) -> bool {
        nest.is_small && nest.vectors.dtype == self.vectors.dtype && self.steps.len() < MOST_STEPS
    }

    fn in_stream(&mut self, lanes: Lanes, operands: &[Operand]) -> Lanes {
        let own = &operands[lanes.operand];
        let known = self.streams.iter().position(|each| (each.space, each.step) == (own.space, own.step));
        let operand = known.unwrap_or_else(|| {
            self.streams.push(Operand { offset: 0, ..own.clone() });
            self.streams.len() - 1
        });
        Lanes { operand, offset: own.offset + lanes.offset, ..lanes }
    }

    /// The first and the last element that `lanes` covers in so many slots.
    fn span(&self, lanes: &Lanes, slots: usize) -> RangeInclusive<isize> {
        let last = lanes.offset + lanes.stride * (lanes.lanes as isize - 1);
        let travel = self.streams[lanes.operand].step * (slots as isize - 1);
        lanes.offset.min(last)..=lanes.offset.max(last) + travel
    }

    fn may_overlap(&self, a: &Lanes, b: &Lanes) -> bool {
        // Within one stream the distance is the same in every slot.
        let slots = if a.operand == b.operand { 1 } else { self.slots };
        let (first, second) = (self.span(a, slots), self.span(b, slots));
        self.streams[a.operand].space == self.streams[b.operand].space
            && first.start() <= second.end()
            && second.start() <= first.end()
    }

    fn holder(&self, lanes: Lanes) -> Option<ValueId> {
        self.held.iter().find(|&&(place, _)| place == lanes).map(|&(_, value)| value)
    }

    fn push(&mut self, step: Step) -> ValueId {
        self.steps.push(step);
        self.steps.len() - 1
    }

    fn load(&mut self, from: Lanes) -> ValueId {
        self.holder(from).unwrap_or_else(|| {
            let value = self.push(Step::Load(from));
            self.held.push((from, value));
            if !self.stored.iter().any(|stored| self.may_overlap(stored, &from)) {
                self.inherited.push((from, value));
            }
            value
        })
    }

    fn store(&mut self, to: Lanes, value: ValueId) -> ValueId {
        let untouched = self.held.iter().filter(|(place, _)| !self.may_overlap(place, &to));
        self.held = untouched.copied().chain([(to, value)]).collect();
        self.stored.push(to);
        self.push(Step::Store(to, value))
    }

    pub fn add(&mut self, nest: &Unrolled, operands: &[Operand]) {
        self.vectors.bytes = self.vectors.bytes.max(nest.vectors.bytes);
        let mut renamed = Vec::new();
        for mut step in nest.after.iter().copied() {
            step.arguments_mut().iter_mut().for_each(|argument| *argument = renamed[*argument]);
            renamed.push(match step {
                Step::Load(from) => {
                    let from = self.in_stream(from, operands);
                    self.load(from)
                }
                Step::Store(to, value) => {
                    let to = self.in_stream(to, operands);
                    self.store(to, value)
                }
                _ => self.push(step),
            });
        }
    }

    /// For a block that is a whole step: pins up to `most` of the values that the next step would load, in the slot
    /// that is `direction` further on. Returns the block that fills those registers for the first step, and their number.
    pub fn pin_carries(&mut self, direction: isize, most: usize) -> (Vec<Step>, usize) {
        let carried = self.inherited.iter().filter_map(|&(from, old)| {
            let ahead = Lanes { offset: from.offset + direction * self.streams[from.operand].step, ..from };
            Some((from, old, self.holder(ahead).filter(|&new| new != old)?))
        });
        let carried: Vec<(Lanes, ValueId, ValueId)> = carried.take(most).collect();
        let mut pins = Vec::new();
        for (register, &(from, old, mut new)) in carried.iter().enumerate() {
            self.steps[old] = Step::Pinned(register);
            if from.stride != 0 && from.lanes < self.vectors.lanes() {
                // Left to themselves, the spare lanes could decay to subnormal numbers, which are slow.
                let zero = self.push(Step::Constant(0));
                new = self.push(Step::Mix([new, zero], u16::MAX << from.lanes));
            }
            pins.push(Step::Pin(register, new));
        }
        self.steps.append(&mut pins);
        let loads = carried.iter().map(|&(from, ..)| Step::Load(from));
        (loads.chain((0..carried.len()).map(|at| Step::Pin(at, at))).collect(), carried.len())
    }
}
