//! Instructions with their addresses, and the code that runs them.

mod interpret;
mod lookup;
pub mod maths;
mod matrices;
mod memory;
mod nest;
mod product;
mod scalar;
mod sequence;

use std::fmt;

pub use memory::{Bounds, Memory, Scratch};
pub use nest::{Nest, Store, Term, vector_axis};
pub use product::{Packing, Packs, ProductShape};
pub use scalar::exact;
pub use sequence::Sequence;

use crate::access::Axis;
use crate::program::{Kind, NodeId, Op, Read};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// The arena of the thread that runs the kernel.
    Local,
    /// What was computed before the loop. All threads read it, and none writes.
    Shared,
}

/// At slot `t`, point `i` is element `offset + t · step + Σ strides[d] · i[d]` of the space.
#[derive(Clone, Debug)]
pub struct Operand {
    pub node: NodeId,
    pub kind: Kind,
    pub written: bool,
    pub space: Space,
    pub offset: isize,
    pub step: isize,
    pub strides: Vec<isize>,
}

impl Operand {
    pub fn starts_with(&self, other: &Self) -> bool {
        (self.space, self.offset) == (other.space, other.offset)
    }

    /// An operand whose offset is still relative to its node.
    pub fn new(read: &Read, kind: Kind, written: bool) -> Self {
        let (offset, strides) = (read.access.offset, read.access.strides.clone());
        Self { node: read.node, kind, written, space: Space::Local, offset, step: 0, strides }
    }
}

#[derive(Clone, Debug)]
pub enum Action {
    Nest(Nest),
    /// One operation with a kernel of its own. Its operands are its place, then its reads.
    Alone(Op),
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub domain: Vec<usize>,
    pub operands: Vec<Operand>,
    pub action: Action,
}

/// The loops of `domain`, given the strides of each operand.
pub fn axes_of(domain: &[usize], strides: Vec<&[isize]>) -> Vec<Axis> {
    let axis =
        |(at, &extent): (usize, &usize)| Axis { extent, strides: strides.iter().map(|s| s[at]).collect() };
    domain.iter().enumerate().map(axis).collect()
}

impl Instruction {
    pub fn axes(&self) -> Vec<Axis> {
        axes_of(&self.domain, self.operands.iter().map(|operand| &operand.strides[..]).collect())
    }

    pub fn uses(&self, node: NodeId) -> impl Iterator<Item = &Operand> {
        self.operands.iter().filter(move |operand| operand.node == node)
    }

    /// Whether `operand` is written, or is a carry that is updated in place.
    pub fn overwrites(&self, operand: usize) -> bool {
        self.operands.iter().any(|other| other.written && other.starts_with(&self.operands[operand]))
    }

    /// The same work for `steps` slots at once.
    pub fn batched(&self, steps: usize) -> Self {
        let mut batched = self.clone();
        if steps > 1 {
            batched.domain.insert(0, steps);
            batched.operands.iter_mut().for_each(|operand| operand.strides.insert(0, operand.step));
        }
        batched
    }

    /// Removes from a nest the stores to operands that `is_unwanted`.
    pub fn drop_stores(&mut self, is_unwanted: impl Fn(&Operand) -> bool) {
        let Action::Nest(nest) = &mut self.action else { return };
        let stays: Vec<bool> =
            self.operands.iter().map(|each| !(each.written && is_unwanted(each))).collect();
        let renumber =
            |operand: &mut usize| *operand = stays[..*operand].iter().filter(|&&stays| stays).count();
        nest.stores.retain(|store| stays[store.operand]);
        nest.stores.iter_mut().for_each(|store| renumber(&mut store.operand));
        for term in &mut nest.terms {
            if let Term::Load(operand) = term {
                renumber(operand);
            }
        }
        let mut stays = stays.iter();
        self.operands.retain(|_| stays.next() == Some(&true));
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let words = match &self.action {
            Action::Alone(Op::Dot { .. }) => "matrix product".to_owned(),
            Action::Alone(op) => format!("{op:?}").split([' ', '(']).take(1).collect(),
            Action::Nest(nest) => {
                let maps = nest.terms.iter().filter_map(|term| match term {
                    Term::Map(map, _) => Some(format!("{map:?}")),
                    _ => None,
                });
                let folds = nest.stores.iter().filter_map(|store| match (store.fold?, store.factor) {
                    (_, Some(_)) => Some("dot".to_owned()),
                    (fold, None) => Some(format!("fold-{fold:?}")),
                });
                let names: Vec<String> = maps.chain(folds).collect();
                if names.is_empty() { "copy".to_owned() } else { names.join(" ") }
            }
        };
        write!(out, "{:?} {}", self.domain, words.to_lowercase())
    }
}
