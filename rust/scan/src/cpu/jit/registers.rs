//! Emits a block, choosing registers as it goes: when none is free, the value needed latest gives up its own.

use super::block::{Lanes, Step, ValueId};
use super::frame::{argument, field};
use super::function::Function;
use super::isa::{Address, Source, Vectors, Word};
use super::pointers::Pointers;
use crate::cpu::kernel::lane::Primitive;
use crate::ir::{DType, Elementwise};

/// A value in memory that is needed again within so many steps is worth a free register.
const SOON: usize = 24;

struct Emitter<'a> {
    function: &'a mut Function,
    pointers: &'a Pointers,
    vectors: Vectors,
    reads_memory: bool,
    /// Registers below this are not handed out.
    pinned: usize,
    /// For each value, the steps that still need it, soonest last.
    uses: Vec<Vec<usize>>,
    register_of: Vec<Option<usize>>,
    /// Where in memory a value can be read from, if anywhere.
    home_of: Vec<Option<Address>>,
    holder: Vec<Option<ValueId>>,
    /// A bit for each register that the current step works with.
    locked: u64,
    free_spills: Vec<Address>,
    at: usize,
}

/// Whether a step must run even if nothing needs its value. With integers, a patch may find a fault.
fn is_effect(step: &Step, dtype: DType) -> bool {
    matches!((step, dtype), (Step::Store(..) | Step::Pin(..), _) | (Step::Patch(..), DType::I64))
}

/// The steps that need each value, leaving out the steps whose results nothing needs.
fn find_uses(steps: &[Step], dtype: DType) -> Vec<Vec<usize>> {
    let mut uses = vec![Vec::new(); steps.len()];
    for (at, step) in steps.iter().enumerate().rev() {
        if is_effect(step, dtype) || !uses[at].is_empty() {
            for argument in step.arguments() {
                if uses[argument].last() != Some(&at) {
                    uses[argument].push(at);
                }
            }
        }
    }
    uses
}

impl Emitter<'_> {
    fn unlocked(&self) -> impl DoubleEndedIterator<Item = usize> {
        (self.pinned..self.holder.len()).filter(|register| self.locked >> register & 1 == 0)
    }

    fn store_whole(&mut self, to: Address, from: usize) {
        self.function.isa.store(to, from, 1, self.vectors.lanes());
    }

    /// Empties a register, and saves its value if that is nowhere else.
    fn evict(&mut self, register: usize) {
        let Some(evicted) = self.holder[register].take() else { return };
        self.register_of[evicted] = None;
        if self.home_of[evicted].is_none() {
            let slot = self.free_spills.pop().unwrap_or_else(|| self.function.room.take(self.vectors.bytes));
            self.store_whole(slot, register);
            self.home_of[evicted] = Some(slot);
        }
    }

    fn allocate(&mut self) -> usize {
        let next_use = |&register: &usize| {
            self.holder[register].map_or(usize::MAX, |value| {
                let distance = self.uses[value].last().map_or(0, |&next| next - self.at);
                // A value that is already in memory costs only a load to bring back.
                if self.home_of[value].is_some() { 4 * distance } else { distance }
            })
        };
        let register = self.unlocked().rev().max_by_key(next_use).expect("a step needs five at most");
        self.evict(register);
        self.locked |= 1 << register;
        register
    }

    fn assign(&mut self, value: ValueId, register: usize) {
        if let Some(overwritten) = self.holder[register].replace(value) {
            self.register_of[overwritten] = None;
        }
        self.register_of[value] = Some(register);
    }

    fn source(&self, value: ValueId) -> Source {
        let in_memory =
            || Source::Memory(self.home_of[value].expect("a value is in a register or in memory"));
        self.register_of[value].map_or_else(in_memory, Source::Register)
    }

    fn register(&mut self, value: ValueId) -> usize {
        self.register_of[value].unwrap_or_else(|| {
            let (source, register) = (self.source(value), self.allocate());
            self.function.isa.copy(register, source);
            self.assign(value, register);
            register
        })
    }

    /// The register of `value`, if this is its last use.
    fn released(&self, value: ValueId) -> Option<usize> {
        self.register_of[value].filter(|_| self.uses[value] == [self.at])
    }

    /// A register for the result. A pinned one is preferred, so that a running fold stays where it is.
    fn destination(&mut self, arguments: &[ValueId]) -> usize {
        let released = arguments.iter().filter_map(|&argument| self.released(argument)).min();
        released.unwrap_or_else(|| self.allocate())
    }

    fn deserves_register(&self, value: ValueId) -> bool {
        let is_needed_soon = self.uses[value].iter().nth_back(1).is_some_and(|next| next - self.at <= SOON);
        is_needed_soon && self.unlocked().filter(|&register| self.holder[register].is_none()).nth(1).is_some()
    }

    fn apply(&mut self, primitive: Primitive, arguments @ [.., addend]: [ValueId; 3]) -> usize {
        let stays_in_memory = |&value: &ValueId| {
            self.reads_memory && self.register_of[value].is_none() && !self.deserves_register(value)
        };
        let in_memory = arguments.into_iter().rfind(stays_in_memory);
        let sources = arguments.map(|value| match in_memory == Some(value) {
            true => self.source(value),
            false => Source::Register(self.register(value)),
        });
        // Every set can add a product to a register in place.
        let total = self.released(addend).filter(|_| primitive == Primitive::MulAdd);
        let result = total.unwrap_or_else(|| self.destination(&arguments));
        self.function.isa.apply(primitive, result, sources);
        result
    }

    /// `usual`, unless any of the lanes of `mask` is set. Then `rare` runs, and is given the register of the result.
    /// It must not hand out registers, since it may be skipped.
    fn branch(
        &mut self,
        [usual, mask]: [ValueId; 2],
        lanes: usize,
        rare: impl FnOnce(&mut Self, usize),
    ) -> usize {
        let (mask, usual, result) = (self.register(mask), self.source(usual), self.destination(&[usual]));
        self.function.isa.copy(result, usual);
        let skip = self.function.isa.jump_if_clear(mask, lanes);
        rare(self, result);
        let end = self.function.here();
        self.function.isa.link(skip, end);
        result
    }

    fn patch(
        &mut self,
        map: Elementwise,
        arguments @ [value, mask, ..]: [ValueId; 4],
        lanes: usize,
    ) -> usize {
        let registers = arguments.map(|each| self.register(each));
        self.branch([value, mask], lanes, |emitter, result| {
            (0..).zip(registers).for_each(|(at, register)| emitter.store_whole(argument(at), register));
            let highest = emitter.holder.iter().rposition(Option::is_some).unwrap_or(0);
            let Function { isa, calls, saved: (count, bytes), .. } = emitter.function;
            (*count, *bytes) =
                (emitter.pinned.max(highest + 1).max(*count), emitter.vectors.bytes.max(*bytes));
            let dtype = emitter.vectors.dtype as isize;
            for (field, word) in
                [(field!(map), map as isize), (field!(dtype), dtype), (field!(lanes), lanes as isize)]
            {
                isa.set(Word::TEMPORARY, word);
                isa.store_word(field, Word::TEMPORARY);
            }
            calls.push(isa.call_routine());
            isa.copy(result, Source::Memory(argument(0)));
        })
    }

    fn load(&mut self, Lanes { operand, offset, stride, lanes }: Lanes) -> Option<usize> {
        if stride == 1 && lanes == self.vectors.lanes() {
            self.home_of[self.at] = self.pointers.steady_address(operand, offset);
        }
        // What has a home is fetched when it is needed.
        self.home_of[self.at].is_none().then(|| {
            let result = self.allocate();
            let address = self.pointers.address(&mut *self.function.isa, operand, offset);
            self.function.isa.load(result, address, stride, lanes);
            result
        })
    }

    fn pin(&mut self, register: usize, value: ValueId) {
        // The register may hold what a later pin needs, as when two carries change places.
        if let Some(other) = self.holder[register].filter(|&other| other != value) {
            let refuge = self.allocate();
            self.function.isa.copy(refuge, Source::Register(register));
            self.holder[register] = None;
            self.assign(other, refuge);
        }
        let source = self.source(value);
        self.function.isa.copy(register, source);
    }

    /// Returns the register of the result, if it has one.
    fn step(&mut self, step: Step) -> Option<usize> {
        match step {
            Step::Constant(bits) => {
                self.home_of[self.at] = Some(self.function.constant(self.vectors.dtype, bits))
            }
            Step::Load(from) => return self.load(from),
            Step::Pinned(register) => return Some(register),
            Step::Apply(primitive, arguments) => return Some(self.apply(primitive, arguments)),
            Step::Patch(map, arguments, lanes) => return Some(self.patch(map, arguments, lanes)),
            Step::Shortcut([quick, mask, full], lanes) => {
                let full = self.source(full);
                let take_full = |emitter: &mut Self, result| emitter.function.isa.copy(result, full);
                return Some(self.branch([quick, mask], lanes, take_full));
            }
            Step::Mix(arguments, from_second) => {
                let ([a, b], result) =
                    (arguments.map(|each| self.register(each)), self.destination(&arguments));
                self.function.isa.mix(result, a, b, from_second);
                return Some(result);
            }
            Step::Swap(value, bytes) => {
                let (from, result) = (self.register(value), self.destination(&[value]));
                self.function.isa.swap(result, from, bytes);
                return Some(result);
            }
            Step::Store(to, value) => {
                let from = self.register(value);
                let address = self.pointers.address(&mut *self.function.isa, to.operand, to.offset);
                self.function.isa.store(address, from, to.stride, to.lanes);
            }
            Step::Pin(register, value) => self.pin(register, value),
        }
        None
    }

    fn retire(&mut self, value: ValueId) {
        self.uses[value].pop_if(|next| *next == self.at);
        if self.uses[value].is_empty() {
            if let Some(register) = self.register_of[value].take() {
                self.holder[register] = None;
            }
            self.free_spills.extend(self.home_of[value].take().filter(|home| home.0 == Word::FRAME));
        }
    }
}

pub fn emit_block(
    function: &mut Function,
    pointers: &Pointers,
    steps: &[Step],
    vectors: Vectors,
    pinned: usize,
) {
    let (resources, used) = (function.isa.resources(), function.room.used);
    function.isa.use_vectors(vectors);
    let mut emitter = Emitter {
        function,
        pointers,
        vectors,
        reads_memory: resources.reads_memory,
        pinned,
        uses: find_uses(steps, vectors.dtype),
        register_of: vec![None; steps.len()],
        home_of: vec![None; steps.len()],
        holder: vec![None; resources.vector_registers],
        locked: 0,
        free_spills: Vec::new(),
        at: 0,
    };
    for (at, &step) in steps.iter().enumerate() {
        if emitter.uses[at].is_empty() && !is_effect(&step, vectors.dtype) {
            continue;
        }
        let arguments = step.arguments();
        let held = arguments.iter().filter_map(|&argument| emitter.register_of[argument]);
        (emitter.at, emitter.locked) = (at, held.fold(0, |locked, register| locked | 1 << register));
        if let Some(register) = emitter.step(step) {
            emitter.assign(at, register);
        }
        arguments.into_iter().chain([at]).for_each(|value| emitter.retire(value));
    }
    function.room.used = used;
}
