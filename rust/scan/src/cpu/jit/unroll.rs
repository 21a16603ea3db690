//! Turns a nest into a few loops around straight-line blocks.
//!
//! ```text
//! for each outer loop:   before;   repeat { body };   after
//! ```
//!
//! The body covers the short inner axes whole, and a few turns of the next. A fold that this repeated axis does not
//! move runs in *pinned* registers: `before` clears them, and `after` adds the leftover turns and stores the result.

use std::collections::HashMap;

use super::block::{Block, Lanes, Step, Value};
use crate::cpu::kernel::maths::{Lane, evaluate};
use crate::cpu::kernel::{Instruction, Nest, Store, Term};
use crate::ir::access::{Axis, points};
use crate::ir::{DType, Reduction};

/// Of the 15 registers that values may have.
const MOST_PINNED: usize = 8;
/// A body longer than this many machine instructions gains nothing more from unrolling.
const BODY_COST: usize = 200;
const MOST_VECTORS: usize = 16;
/// Independent chains that it takes to keep the arithmetic units busy.
const CHAINS: usize = 4;

pub struct Unrolled {
    pub outer: Vec<Axis>,
    pub before: Vec<Step>,
    /// Its extent is the number of repeats, and its strides those of one repeat.
    pub repeat: Axis,
    pub body: Vec<Step>,
    pub after: Vec<Step>,
    pub pinned: usize,
    /// For folds that are completed in memory.
    pub fills: Vec<Instruction>,
}

/// One vector of points: every operand's offset, and how many lanes are in use.
#[derive(Clone)]
struct Vector {
    offsets: Vec<isize>,
    lanes: usize,
}

/// The vectors of `turns` turns of `axis`, each of which covers `inner`.
fn repeated(inner: &[Vector], axis: &Axis, turns: usize) -> Vec<Vector> {
    let moves = points(&[Axis { extent: turns, ..axis.clone() }], axis.strides.len());
    let moved = |by: &Vec<isize>, vector: &Vector| Vector {
        offsets: vector.offsets.iter().zip(by).map(|(offset, by)| offset + by).collect(),
        lanes: vector.lanes,
    };
    moves.iter().flat_map(|by| inner.iter().map(move |vector| moved(by, vector))).collect()
}

/// The vectors of the first `extent` points of the vector axis.
fn across(axis: &Axis, extent: usize, width: usize) -> Vec<Vector> {
    let vector = |first: usize| Vector {
        offsets: axis.strides.iter().map(|stride| stride * first as isize).collect(),
        lanes: width.min(extent - first),
    };
    (0..extent).step_by(width).map(vector).collect()
}

/// Takes from `axes` what the body covers. Returns the repeated axis, the body's vectors and the leftover ones.
fn choose_body(
    axes: &mut Vec<Axis>,
    vector_axis: &Axis,
    width: usize,
    cost: usize,
) -> (Axis, Vec<Vector>, Vec<Vector>) {
    let affordable = (BODY_COST / cost).clamp(1, MOST_VECTORS);
    let scaled = |axis: &Axis, by: usize| Axis {
        extent: axis.extent / by,
        strides: axis.strides.iter().map(|stride| stride * by as isize).collect(),
    };
    if vector_axis.extent > width * affordable.clamp(CHAINS, MOST_PINNED) {
        let span = width * affordable.clamp(2, CHAINS);
        let (body, leftover) =
            (across(vector_axis, span, width), across(vector_axis, vector_axis.extent % span, width));
        return (scaled(vector_axis, span), body, leftover);
    }
    let mut inner = across(vector_axis, vector_axis.extent, width);
    while let Some(axis) = axes.pop() {
        if inner.len() * axis.extent > affordable {
            let turns = (affordable.clamp(2, CHAINS) / inner.len()).clamp(1, axis.extent);
            let (body, leftover) =
                (repeated(&inner, &axis, turns), repeated(&inner, &axis, axis.extent % turns));
            return (scaled(&axis, turns), body, leftover);
        }
        inner = repeated(&inner, &axis, axis.extent);
    }
    (Axis { extent: 0, strides: vec![0; vector_axis.strides.len()] }, Vec::new(), inner)
}

/// A store's index and an offset of its operand: where some vectors of a fold end up.
type Target = (usize, isize);

struct Unroller<'a> {
    nest: &'a Nest,
    instruction: &'a Instruction,
    dtype: DType,
    vector_axis: &'a Axis,
    /// For each store: whether it is a fold that must be combined with what its operand holds.
    reads_memory: Vec<bool>,
    /// The registers of each pinned target, and the lanes that it stores.
    pins: Vec<(Target, Vec<usize>, usize)>,
}

impl Unroller<'_> {
    fn lanes(&self, operand: usize, offset: isize, lanes: usize) -> Lanes {
        let stride = self.vector_axis.strides[operand];
        match stride {
            0 => Lanes { operand, offset, stride, lanes: 1 },
            _ => Lanes { operand, offset, stride, lanes },
        }
    }

    /// Whether the lanes of a vector all fold into one element.
    fn is_horizontal(&self, store: &Store) -> bool {
        store.fold.is_some() && self.vector_axis.strides[store.operand] == 0
    }

    /// How many lanes of a horizontal fold's running value are combined at the end.
    fn folded_lanes(&self) -> usize {
        self.vector_axis.extent.next_power_of_two().min(self.dtype.lanes())
    }

    fn pin(&mut self, body: &[Vector], repeat: &Axis) -> usize {
        let mut wanted: Vec<(Target, usize, usize)> = Vec::new();
        for (index, store) in self.nest.stores.iter().enumerate() {
            let mut own: Vec<(Target, usize, usize)> = Vec::new();
            for vector in body.iter().filter(|_| store.fold.is_some() && repeat.strides[store.operand] == 0) {
                let target = (index, vector.offsets[store.operand]);
                match own.iter_mut().find(|(known, ..)| *known == target) {
                    Some((_, vectors, _)) => *vectors += 1,
                    None => own.push((target, 1, vector.lanes)),
                }
            }
            if wanted.len() + own.len() <= MOST_PINNED {
                wanted.append(&mut own);
            }
        }
        let (ways, mut count) = ((CHAINS / wanted.len().max(1)).max(1), 0);
        for (target, vectors, lanes) in wanted {
            self.pins.push((target, (count..count + ways.min(vectors)).collect(), lanes));
            count += ways.min(vectors);
        }
        count
    }

    /// The term after which each store can be made. A store must not overtake a load of the same elements.
    fn store_points(&self) -> Vec<usize> {
        let operands = &self.instruction.operands;
        let point = |store: &Store| {
            let overwrites = |term: &Term| matches!(*term, Term::Load(loaded) if operands[loaded].starts_with(&operands[store.operand]));
            store
                .value
                .max(store.factor.unwrap_or(0))
                .max(self.nest.terms.iter().rposition(overwrites).unwrap_or(0))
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
            [store.value]
                .into_iter()
                .chain(store.factor)
                .for_each(|term| last_use[term] = last_use[term].max(point));
        }
        let alive = |at: usize| {
            (0..=at).filter(|&term| last_use[term] > at && !matches!(terms[term], Term::Literal(_))).count()
        };
        let pinned: usize = self.pins.iter().map(|(_, registers, _)| registers.len()).sum();
        ((12 - pinned) / (0..terms.len()).map(alive).max().unwrap_or(0).max(1)).clamp(1, CHAINS)
    }

    fn fold_in<'b>(
        &self,
        block: &'b Block,
        store: &Store,
        terms: &[Value<'b>],
        running: Option<Value<'b>>,
    ) -> Value<'b> {
        let (fold, mut value) = (store.fold.unwrap_or(Reduction::Sum), terms[store.value]);
        let has_stray_lanes = self.is_horizontal(store) && value.lanes < self.folded_lanes();
        match (store.factor.map(|factor| terms[factor]), running) {
            (Some(factor), Some(running)) if !has_stray_lanes => return value.times_plus(factor, running),
            (Some(factor), _) => value = value * factor,
            (None, _) => {}
        }
        if has_stray_lanes {
            let identity = value.bits(fold.identity(self.dtype));
            value = block.value(Step::Splice(value.id, identity.id, value.lanes), value.lanes);
        }
        running.map_or(value, |running| evaluate(fold.map(), value, running, running))
    }

    fn complete<'b>(&self, block: &'b Block, (index, offset): Target, mut total: Value<'b>, lanes: usize) {
        let store = &self.nest.stores[index];
        let (map, place) =
            (store.fold.unwrap_or(Reduction::Sum).map(), self.lanes(store.operand, offset, lanes));
        let mut apart = if self.is_horizontal(store) { self.folded_lanes() / 2 } else { 0 };
        while apart > 0 {
            total = evaluate(
                map,
                block.value(Step::Swap(total.id, apart * self.dtype.bytes()), lanes),
                total,
                total,
            );
            apart /= 2;
        }
        if self.reads_memory[index] {
            total = evaluate(map, block.value(Step::Load(place), lanes), total, total);
        }
        block.effect(Step::Store(place, total.id));
    }

    /// The code for `vectors`. In the body, pinned folds stay in their registers; after it, they are completed.
    fn block(&self, vectors: &[Vector], is_body: bool) -> Vec<Step> {
        let block = Block::new(self.dtype);
        let Nest { terms, stores } = self.nest;
        let mut remaining: HashMap<Target, usize> = HashMap::new();
        for (index, store) in stores.iter().enumerate() {
            vectors.iter().for_each(|vector| {
                *remaining.entry((index, vector.offsets[store.operand])).or_default() += 1
            });
        }
        let mut running: HashMap<Target, Value> = HashMap::new();
        let mut pinned: HashMap<Target, Vec<Value>> = HashMap::new();
        for (target, registers, lanes) in &self.pins {
            let values = registers.iter().map(|&register| block.value(Step::Pinned(register), *lanes));
            if is_body {
                pinned.insert(*target, values.collect());
                continue;
            }
            let map = stores[target.0].fold.unwrap_or(Reduction::Sum).map();
            let total = values
                .reduce(|total, value| evaluate(map, value, total, total))
                .expect("a target has a register");
            match remaining.contains_key(target) {
                true => drop(running.insert(*target, total)),
                false => self.complete(&block, *target, total, *lanes),
            }
        }

        let store_points = self.store_points();
        for group in vectors.chunks(self.group_size(&store_points)) {
            let mut values: Vec<Vec<Value>> = vec![Vec::new(); group.len()];
            for (at, term) in terms.iter().enumerate() {
                for (vector, values) in group.iter().zip(&mut values) {
                    let place = |operand: usize| self.lanes(operand, vector.offsets[operand], vector.lanes);
                    values.push(match *term {
                        Term::Literal(bits) => block.value(Step::Constant(bits), vector.lanes),
                        Term::Load(operand) => block.value(Step::Load(place(operand)), vector.lanes),
                        Term::Elementwise(map, [a, b, c]) => evaluate(map, values[a], values[b], values[c]),
                    });
                    for (index, store) in
                        stores.iter().enumerate().filter(|&(index, _)| store_points[index] == at)
                    {
                        let target = (index, vector.offsets[store.operand]);
                        let left = remaining.entry(target).and_modify(|left| *left -= 1).or_default();
                        if store.fold.is_none() {
                            block.effect(Step::Store(place(store.operand), values[store.value].id));
                        } else if let Some(ways) = pinned.get_mut(&target) {
                            let way = *left % ways.len();
                            ways[way] = self.fold_in(&block, store, values, Some(ways[way]));
                        } else {
                            let total = self.fold_in(&block, store, values, running.remove(&target));
                            match *left {
                                0 => self.complete(&block, target, total, vector.lanes),
                                _ => drop(running.insert(target, total)),
                            }
                        }
                    }
                }
            }
        }
        for (target, registers, _) in self.pins.iter().filter(|_| is_body) {
            registers
                .iter()
                .zip(&pinned[target])
                .for_each(|(&register, value)| block.effect(Step::Pin(register, value.id)));
        }
        block.finish()
    }

    fn before(&self) -> Vec<Step> {
        let block = Block::new(self.dtype);
        for ((index, _), registers, lanes) in &self.pins {
            let identity = self.nest.stores[*index].fold.unwrap_or(Reduction::Sum).identity(self.dtype);
            let identity = block.value(Step::Constant(identity), *lanes);
            registers.iter().for_each(|&register| block.effect(Step::Pin(register, identity.id)));
        }
        block.finish()
    }
}

pub fn unroll(nest: &Nest, instruction: &Instruction) -> Unrolled {
    let dtype = instruction.operands[0].dtype;
    let mut outer = nest.loops(instruction, dtype.lanes());
    let vector_axis = &outer.pop().expect("a nest has a loop");
    let moves =
        vector_axis.strides.iter().map(|stride| if matches!(stride, 0 | 1) { 1 } else { dtype.lanes() });
    let (repeat, body, leftover) =
        choose_body(&mut outer, vector_axis, dtype.lanes(), nest.cost() + moves.sum::<usize>());

    let mut unroller =
        Unroller { nest, instruction, dtype, vector_axis, reads_memory: Vec::new(), pins: Vec::new() };
    let pinned = unroller.pin(&body, &repeat);
    let mut fills = Vec::new();
    for (index, store) in nest.stores.iter().enumerate() {
        let is_pinned = unroller.pins.iter().any(|((pinned, _), ..)| *pinned == index);
        let loops = outer.iter().chain((repeat.extent > 0 && !is_pinned).then_some(&repeat));
        let is_revisited = loops.into_iter().any(|axis| axis.strides[store.operand] == 0);
        unroller.reads_memory.push(store.onto || is_revisited);
        fills.extend(store.initial_fill(instruction).filter(|_| is_revisited));
    }
    let (before, body, after) =
        (unroller.before(), unroller.block(&body, true), unroller.block(&leftover, false));
    Unrolled { outer, before, repeat, body, after, pinned, fills }
}
