//! Turns a nest into a few loops around straight-line blocks.
//!
//! ```text
//! for each outer loop:   before;   repeat { body };   after
//! ```
//!
//! The body covers the short inner axes whole, and a few turns of the next. A fold that this repeated axis does not
//! move runs in *pinned* registers: `before` clears them, and `after` adds the leftover turns and stores the result.

use rustc_hash::FxHashMap;

use super::block::{Abreast, Block, Lanes, MOST_ABREAST, Setting, Step, Value};
use super::folds::Totals;
use super::isa::{Resources, Vectors};
use super::shape::{Budget, Shape, Vector};
use crate::cpu::Target;
use crate::cpu::kernel::lane::Lane;
use crate::cpu::kernel::{Action, Instruction, Nest, Store, Term};
use crate::ir::access::Axis;
use crate::ir::{DType, Elementwise, Reduction};

/// With 16 registers, a body longer than this many machine instructions gains nothing more from unrolling.
const BODY_COST: usize = 500;
const MOST_VECTORS: usize = 16;
/// Left free for constants, and for the values inside a formula.
const WORKING_REGISTERS: usize = 3;
/// With more vectors than this, the wait for one of them is spent on the others.
const SMALL_VECTORS: usize = 4;

pub struct Unrolled {
    pub vectors: Vectors,
    pub outer: Vec<Axis>,
    pub before: Vec<Step>,
    /// Its extent is the number of repeats, and its strides those of one repeat.
    pub repeat: Axis,
    pub body: Vec<Step>,
    pub after: Vec<Step>,
    pub pinned: usize,
    /// Whether it is only a few vectors, all in `after`.
    pub is_small: bool,
    /// For folds that are completed in memory.
    pub fills: Vec<Instruction>,
}

/// A store's index and an offset of its operand: where some vectors of a fold end up.
type Place = (usize, isize);

struct Pin {
    place: Place,
    registers: Vec<usize>,
    lanes: usize,
}

struct Unroller<'a> {
    nest: &'a Nest,
    instruction: &'a Instruction,
    setting: Setting,
    vector_axis: &'a Axis,
    /// The lanes of a vector.
    width: usize,
    registers: usize,
    /// Independent chains of instructions that it takes to keep the arithmetic units busy.
    chains: usize,
    /// For each store: whether it is a fold that must be combined with what its operand holds.
    reads_memory: Vec<bool>,
    pins: Vec<Pin>,
}

/// The folds of a block that is being made.
struct Folding<'b> {
    /// For each store.
    totals: Vec<Totals<'b>>,
    /// The vectors that each place still has to take.
    remaining: FxHashMap<Place, usize>,
    running: FxHashMap<Place, Value<'b>>,
    pinned: FxHashMap<Place, Vec<Value<'b>>>,
}

fn reduction(store: &Store) -> Reduction {
    store.fold.unwrap_or(Reduction::Sum)
}

impl Unroller<'_> {
    fn loaded(&self, operand: usize, vector: &Vector) -> Lanes {
        let stride = self.vector_axis.strides[operand];
        // One broadcast serves the whole vectors and the ragged one.
        let lanes = if stride == 0 { self.vector_axis.extent.min(self.width) } else { vector.lanes };
        Lanes { operand, offset: vector.offsets[operand], stride, lanes }
    }

    fn stored(&self, operand: usize, offset: isize, lanes: usize) -> Lanes {
        let stride = self.vector_axis.strides[operand];
        Lanes { operand, offset, stride, lanes: if stride == 0 { 1 } else { lanes } }
    }

    /// How many lanes of a fold's running value make one total.
    fn folded_lanes(&self, store: &Store) -> usize {
        let is_across = self.vector_axis.strides[store.operand] == 0;
        if is_across { self.vector_axis.extent.next_power_of_two().min(self.width) } else { 1 }
    }

    fn pin(&mut self, body: &[Vector], repeat: &Axis) {
        let mut wanted: Vec<(Place, usize, usize)> = Vec::new();
        for (index, store) in self.nest.stores.iter().enumerate() {
            let mut own: Vec<(Place, usize, usize)> = Vec::new();
            for vector in body.iter().filter(|_| store.fold.is_some() && repeat.strides[store.operand] == 0) {
                let place = (index, vector.offsets[store.operand]);
                match own.iter_mut().find(|(known, ..)| *known == place) {
                    Some((_, vectors, _)) => *vectors += 1,
                    None => own.push((place, 1, vector.lanes)),
                }
            }
            if wanted.len() + own.len() <= self.registers.div_ceil(2) {
                wanted.append(&mut own);
            }
        }
        let ways = (self.chains / wanted.len().max(1)).max(1);
        for (place, vectors, lanes) in wanted {
            let first = self.pinned();
            self.pins.push(Pin { place, registers: (first..first + ways.min(vectors)).collect(), lanes });
        }
    }

    fn pinned(&self) -> usize {
        self.pins.iter().map(|pin| pin.registers.len()).sum()
    }

    /// The term after which each store can be made. A store must not overtake a load of the same elements.
    fn store_points(&self) -> Vec<usize> {
        let operands = &self.instruction.operands;
        let point = |store: &Store| {
            let is_overwritten = |operand: usize| operands[operand].starts_with(&operands[store.operand]);
            let mut terms = self.nest.terms.iter();
            let load =
                terms.rposition(|term| matches!(*term, Term::Load(operand) if is_overwritten(operand)));
            store.value.max(store.factor.unwrap_or(0)).max(load.unwrap_or(0))
        };
        self.nest.stores.iter().map(point).collect()
    }

    /// How many vectors can be worked on together before their values outnumber the registers.
    fn group_size(&self, store_points: &[usize]) -> usize {
        let terms = &self.nest.terms;
        let mut last_use: Vec<usize> = (0..terms.len()).collect();
        for (index, term) in terms.iter().enumerate() {
            if let Term::Elementwise(_, arguments) = term {
                arguments.iter().for_each(|&argument| last_use[argument] = index);
            }
        }
        for (store, &point) in self.nest.stores.iter().zip(store_points) {
            let used = [store.value].into_iter().chain(store.factor);
            used.for_each(|term| last_use[term] = last_use[term].max(point));
        }
        let alive = |at: usize| {
            (0..=at).filter(|&term| last_use[term] > at && !matches!(terms[term], Term::Literal(_))).count()
        };
        let most_alive = (0..terms.len()).map(alive).max().unwrap_or(0).max(1);
        ((self.registers - WORKING_REGISTERS - self.pinned()) / most_alive).clamp(1, self.chains)
    }

    fn fold_in<'b>(
        &self,
        totals: &Totals<'b>,
        store: &Store,
        terms: &[Value<'b>],
        running: Option<Value<'b>>,
    ) -> Value<'b> {
        let (block, mut value) = (totals.block, terms[store.value]);
        let has_stray_lanes = value.lanes < self.folded_lanes(store);
        let can_fuse = !has_stray_lanes && self.setting.dtype != DType::I64;
        match (store.factor.map(|factor| terms[factor]), running) {
            (Some(factor), Some(running)) if can_fuse => return value.times_plus(factor, running),
            (Some(factor), _) => value = block.evaluate(Elementwise::Mul, [value, factor, factor]),
            (None, _) => {}
        }
        if has_stray_lanes {
            let identity = value.bits(reduction(store).identity(self.setting.dtype));
            value = block.value(Step::Mix([value.id, identity.id], u16::MAX << value.lanes), value.lanes);
        }
        running.map_or(value, |running| totals.combine(value, running))
    }

    fn complete<'b>(
        &self,
        folding: &mut Folding<'b>,
        (index, offset): Place,
        total: Value<'b>,
        lanes: usize,
    ) {
        let totals = &mut folding.totals[index];
        match totals.folded_lanes {
            1 => totals.store(self.stored(totals.operand, offset, lanes), total),
            _ => totals.add_across(offset, total),
        }
    }

    /// In the body, pinned folds stay in their registers. After it, they are completed.
    fn start_folds<'b>(&self, block: &'b Block, vectors: &[Vector], is_body: bool) -> Folding<'b> {
        let (totals, remaining, running, pinned) = Default::default();
        let mut folding = Folding { totals, remaining, running, pinned };
        for (index, store) in self.nest.stores.iter().enumerate() {
            let (map, reads_memory) = (reduction(store).map(), self.reads_memory[index]);
            folding.totals.push(Totals::new(
                block,
                map,
                store.operand,
                reads_memory,
                self.folded_lanes(store),
            ));
            for vector in vectors {
                *folding.remaining.entry((index, vector.offsets[store.operand])).or_default() += 1;
            }
        }
        for &Pin { place, ref registers, lanes } in &self.pins {
            let values = registers.iter().map(|&register| block.value(Step::Pinned(register), lanes));
            if is_body {
                folding.pinned.insert(place, values.collect());
                continue;
            }
            let total = values.reduce(|total, value| folding.totals[place.0].combine(value, total));
            let total = total.expect("a pin has a register");
            match folding.remaining.contains_key(&place) {
                true => drop(folding.running.insert(place, total)),
                false => self.complete(&mut folding, place, total, lanes),
            }
        }
        folding
    }

    fn store<'b>(&self, folding: &mut Folding<'b>, index: usize, vector: &Vector, terms: &[Value<'b>]) {
        let (store, totals) = (&self.nest.stores[index], &folding.totals[index]);
        let place = (index, vector.offsets[store.operand]);
        let left = *folding.remaining.entry(place).and_modify(|left| *left -= 1).or_default();
        if store.fold.is_none() {
            let to = self.stored(store.operand, place.1, vector.lanes);
            totals.block.effect(Step::Store(to, terms[store.value].id));
        } else if let Some(ways) = folding.pinned.get_mut(&place) {
            let way = left % ways.len();
            ways[way] = self.fold_in(totals, store, terms, Some(ways[way]));
        } else {
            let total = self.fold_in(totals, store, terms, folding.running.remove(&place));
            match left {
                0 => self.complete(folding, place, total, vector.lanes),
                _ => drop(folding.running.insert(place, total)),
            }
        }
    }

    fn block(&self, vectors: &[Vector], is_body: bool) -> Vec<Step> {
        let (block, store_points) = (Block::new(self.setting), self.store_points());
        let mut folding = self.start_folds(&block, vectors, is_body);
        let groups = vectors.len().div_ceil(self.group_size(&store_points)).max(1);
        for group in vectors.chunks(vectors.len().div_ceil(groups).max(1)) {
            // For each vector, the value of each term.
            let mut values: Vec<Vec<Value>> = vec![Vec::new(); group.len()];
            for (at, term) in self.nest.terms.iter().enumerate() {
                let leaf = |step: &dyn Fn(&Vector) -> Step| {
                    Abreast::new(group.len(), |each| block.value(step(&group[each]), group[each].lanes))
                };
                let results = match *term {
                    Term::Literal(bits) => leaf(&|_| Step::Constant(bits)),
                    Term::Load(operand) => leaf(&|vector| Step::Load(self.loaded(operand, vector))),
                    Term::Elementwise(map, terms) => block.evaluate(
                        map,
                        terms.map(|term| Abreast::new(group.len(), |each| values[each][term])),
                    ),
                };
                for ((vector, values), result) in group.iter().zip(&mut values).zip(results.values) {
                    values.push(result);
                    let due = (0..store_points.len()).filter(|&index| store_points[index] == at);
                    due.for_each(|index| self.store(&mut folding, index, vector, values));
                }
            }
        }
        folding.totals.into_iter().for_each(Totals::finish);
        for pin in self.pins.iter().filter(|_| is_body) {
            let ways = pin.registers.iter().zip(&folding.pinned[&pin.place]);
            ways.for_each(|(&register, value)| block.effect(Step::Pin(register, value.id)));
        }
        block.finish()
    }

    fn before(&self) -> Vec<Step> {
        let block = Block::new(self.setting);
        for pin in &self.pins {
            let identity = reduction(&self.nest.stores[pin.place.0]).identity(self.setting.dtype);
            let identity = block.value(Step::Constant(identity), pin.lanes);
            pin.registers.iter().for_each(|&register| block.effect(Step::Pin(register, identity.id)));
        }
        block.finish()
    }
}

pub fn unroll(instruction: &Instruction, target: Target, resources: &Resources) -> Unrolled {
    let Action::Nest(nest) = &instruction.action else { unreachable!("only nests are compiled") };
    let (dtype, registers) = (instruction.operands[0].dtype, resources.vector_registers);
    let mut outer = nest.loops(instruction, target.lanes(dtype));
    let vector_axis = &outer.pop().expect("a nest has a loop");
    // Narrower instructions are no slower, and some are faster.
    let bytes = (vector_axis.extent * dtype.bytes()).next_power_of_two().clamp(16, target.vector_bytes());
    let vectors = Vectors { dtype, bytes };
    let (width, chains) = (vectors.lanes(), registers.div_ceil(4).min(MOST_ABREAST));

    let moves = vector_axis.strides.iter().map(|stride| if matches!(stride, 0 | 1) { 1 } else { width });
    let body_cost = BODY_COST * registers.div_ceil(16);
    let whole = (body_cost / (nest.cost() + moves.sum::<usize>())).clamp(1, MOST_VECTORS);
    let budget =
        Budget { whole, row: whole.clamp(4, registers.div_ceil(2)), turn: 1 << whole.max(2).ilog2() };
    let Shape { repeat, body, leftover } = Shape::choose(&mut outer, vector_axis, width, budget);
    let is_small = body.is_empty() && leftover.len() <= SMALL_VECTORS;

    let setting = Setting { dtype, can_scale: resources.can_scale, is_one_chain: is_small };
    let (reads_memory, pins) = Default::default();
    let mut unroller =
        Unroller { nest, instruction, setting, vector_axis, width, registers, chains, reads_memory, pins };
    unroller.pin(&body, &repeat);
    let mut fills = Vec::new();
    for (index, store) in nest.stores.iter().enumerate() {
        let is_pinned = unroller.pins.iter().any(|pin| pin.place.0 == index);
        let mut loops = outer.iter().chain((repeat.extent > 0 && !is_pinned).then_some(&repeat));
        let is_revisited = loops.any(|axis| axis.strides[store.operand] == 0);
        unroller.reads_memory.push(store.onto || is_revisited);
        fills.extend(store.initial_fill(instruction).filter(|_| is_revisited));
    }
    let (before, body, after) =
        (unroller.before(), unroller.block(&body, true), unroller.block(&leftover, false));
    Unrolled { vectors, outer, before, repeat, body, after, pinned: unroller.pinned(), is_small, fills }
}
