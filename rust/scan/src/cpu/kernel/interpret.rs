//! Runs a nest a term at a time over short runs of points: for integers, and for machines with no compiler.

use bytemuck::{cast_slice, cast_slice_mut};

use super::scalar::{Element, with_element};
use super::{Instruction, Memory, Nest, Operand, Space, Store, Term};
use crate::error::Result;
use crate::ir::access::{Axis, walk};
use crate::ir::{Elementwise, Reduction};

/// Long enough to hide the dispatch, short enough that all terms stay in the L1 cache.
const RUN: usize = 128;
/// The shortest run that pays for its dispatch, which is to the interpreter what a vector is to machine code.
const LANES: usize = 8;

pub struct Interpreted {
    nest: Nest,
    operands: Vec<Operand>,
    outer: Vec<Axis>,
    inner: Axis,
}

fn load<T: Element>(run: &mut [T], memory: &[T], start: isize, stride: isize) {
    match stride {
        0 => run.fill(memory[start as usize]),
        1 => run.copy_from_slice(&memory[start as usize..][..run.len()]),
        _ => (0..).zip(run).for_each(|(at, value)| *value = memory[(start + at * stride) as usize]),
    }
}

#[inline(always)]
fn fold_into<T: Element>(fold: Reduction, run: &[T], memory: &mut [T], start: isize, stride: isize) {
    let mut add = |at: isize, value: T| memory[at as usize] = T::fold(fold, value, memory[at as usize]);
    match stride {
        0 => {
            // Eight running values break the chain of dependencies, and can share a vector.
            let (groups, rest) = run.as_chunks::<8>();
            let merge = |totals: [T; 8], group: [T; 8]| {
                std::array::from_fn(|at| T::fold(fold, group[at], totals[at]))
            };
            let totals = groups.iter().copied().reduce(merge);
            let all = totals.iter().flatten().chain(rest).copied();
            all.reduce(|total, value| T::fold(fold, value, total))
                .into_iter()
                .for_each(|total| add(start, total));
        }
        1 => memory[start as usize..]
            .iter_mut()
            .zip(run)
            .for_each(|(total, &value)| *total = T::fold(fold, value, *total)),
        _ => (0..).zip(run).for_each(|(at, &value)| add(start + at * stride, value)),
    }
}

fn store<T: Element>(store: &Store, run: &[T], memory: &mut [T], start: isize, stride: isize) {
    match (store.fold, stride) {
        (Some(Reduction::Sum), _) => fold_into(Reduction::Sum, run, memory, start, stride),
        (Some(Reduction::Max), _) => fold_into(Reduction::Max, run, memory, start, stride),
        (Some(fold), _) => fold_into(fold, run, memory, start, stride),
        (None, 1) => memory[start as usize..][..run.len()].copy_from_slice(run),
        (None, _) => (0..).zip(run).for_each(|(at, &value)| memory[(start + at * stride) as usize] = value),
    }
}

impl Interpreted {
    /// Folds work in memory, so their initial fills must run first.
    pub fn new(nest: &Nest, instruction: &Instruction) -> Self {
        let mut outer = nest.loops(instruction, LANES);
        let inner = outer.pop().expect("a nest has a loop");
        Self { nest: nest.clone(), operands: instruction.operands.clone(), outer, inner }
    }

    pub fn run(&self, memory: &mut Memory, slot: usize) -> Result<()> {
        with_element!(self.operands[0].dtype, T => self.run_as::<T>(memory, slot))
    }

    fn run_as<T: Element>(&self, memory: &mut Memory, slot: usize) -> Result<()> {
        let (local, shared): (&mut [T], &[T]) = (cast_slice_mut(memory.local), cast_slice(memory.shared));
        let (words, offsets) = (&mut memory.scratch.words, &mut memory.scratch.offsets);
        words.resize(words.len().max((self.nest.terms.len() + 1) * RUN), 0);
        offsets.clear();
        offsets.extend(self.operands.iter().map(|operand| operand.offset + slot as isize * operand.step));
        let values: &mut [T] = cast_slice_mut(words);
        walk(&self.outer, offsets, &mut |offsets| {
            for first in (0..self.inner.extent).step_by(RUN) {
                let len = RUN.min(self.inner.extent - first);
                let at = |operand: usize| {
                    let stride = self.inner.strides[operand];
                    (offsets[operand] + first as isize * stride, stride)
                };
                for (index, term) in self.nest.terms.iter().enumerate() {
                    let (earlier, run) = values[..(index + 1) * len].split_at_mut(index * len);
                    match *term {
                        Term::Literal(bits) => run.fill(T::from_literal(bits)),
                        Term::Elementwise(map, terms) => {
                            T::map(map, run, terms.map(|term| &earlier[term * len..][..len]))?
                        }
                        Term::Load(operand) => {
                            let source =
                                if self.operands[operand].space == Space::Local { &*local } else { shared };
                            load(run, source, at(operand).0, at(operand).1);
                        }
                    }
                }
                let (terms, spare) = values.split_at_mut(self.nest.terms.len() * len);
                for each in &self.nest.stores {
                    let mut run = &terms[each.value * len..][..len];
                    if let Some(factor) = each.factor {
                        T::map(
                            Elementwise::Mul,
                            &mut spare[..len],
                            [run, &terms[factor * len..][..len], run],
                        )?;
                        run = &spare[..len];
                    }
                    store(each, run, local, at(each.operand).0, at(each.operand).1);
                }
            }
            Ok(())
        })
    }
}
