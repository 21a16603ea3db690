//! What fusion makes: loop nests and lone operations, with the operands that they touch.

use std::fmt;

use crate::ir::access::Axis;
use crate::ir::{DType, Elementwise, NodeId, Op, Read, Reduction};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// The arena of the thread that runs the kernel.
    Local,
    /// What was computed before the loop. All threads read it, and none writes.
    Shared,
    /// One of the caller's arrays, for a gather to read. It starts `row_bytes` later for each row before the tile's.
    Table { number: usize, row_bytes: usize },
}

/// At slot `t`, point `i` is element `offset + t · step + Σ strides[d] · i[d]` of the space.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    pub node: NodeId,
    pub dtype: DType,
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
    pub fn new(read: &Read, dtype: DType, written: bool) -> Self {
        let (offset, strides) = (read.access.offset, read.access.strides.clone());
        Self { node: read.node, dtype, written, space: Space::Local, offset, step: 0, strides }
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

    /// Removes from a nest the stores that put an element back where it was loaded from, as the copy of a carry
    /// that is updated in place does. Returns whether anything is left to do.
    pub fn drop_idle_copies(&mut self) -> bool {
        let Action::Nest(nest) = &self.action else { return true };
        let is_idle = |store: &&Store| {
            let (Term::Load(from), None) = (nest.terms[store.value], store.fold) else { return false };
            let (from, to) = (&self.operands[from], &self.operands[store.operand]);
            from.starts_with(to) && (from.step, &from.strides) == (to.step, &to.strides)
        };
        let idle: Vec<Operand> =
            nest.stores.iter().filter(is_idle).map(|store| self.operands[store.operand].clone()).collect();
        let is_needed = idle.is_empty() || idle.len() < nest.stores.len();
        self.drop_stores(|operand| idle.contains(operand));
        is_needed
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
            Action::Alone(Op::CallOut { index, .. }) => return write!(out, "call-out {index}"),
            Action::Alone(op) => format!("{op:?}").split([' ', '(']).take(1).collect(),
            Action::Nest(nest) => {
                let maps = nest.terms.iter().filter_map(|term| match term {
                    Term::Elementwise(map, _) => Some(format!("{map:?}")),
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

/// A value at one point. It refers to operands of the instruction, and to earlier terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    Load(usize),
    Literal(u64),
    /// The last argument is repeated to make three.
    Elementwise(Elementwise, [usize; 3]),
}

#[derive(Clone, Copy, Debug)]
pub struct Store {
    pub operand: usize,
    pub value: usize,
    /// A term that multiplies the value of a sum.
    pub factor: Option<usize>,
    pub fold: Option<Reduction>,
    /// Whether a fold starts from what the operand holds.
    pub onto: bool,
}

/// A fused loop nest: at each point of a domain, some loads, some arithmetic and some stores.
///
/// A store may overwrite an operand that is loaded, if both name the same element at every point.
#[derive(Clone, Debug, Default)]
pub struct Nest {
    pub terms: Vec<Term>,
    pub stores: Vec<Store>,
}

impl Nest {
    /// The nest that does what `Action::Alone(Op::Dot { onto })` does.
    pub fn dot(onto: bool) -> Self {
        let store = Store { operand: 0, value: 0, factor: Some(1), fold: Some(Reduction::Sum), onto };
        Self { terms: vec![Term::Load(1), Term::Load(2)], stores: vec![store] }
    }

    /// Roughly the machine instructions for one vector of points, loads and stores aside.
    pub fn cost(&self) -> usize {
        let maps =
            self.terms.iter().map(|term| if let Term::Elementwise(map, _) = term { map.cost() } else { 0 });
        maps.sum::<usize>() + self.stores.iter().filter(|store| store.fold.is_some()).count()
    }
}

impl Store {
    /// The instruction that must run first, if this is a fold that starts afresh but works in memory.
    pub fn initial_fill(&self, instruction: &Instruction) -> Option<Instruction> {
        let (fold, target): (Reduction, &Operand) =
            (self.fold.filter(|_| !self.onto)?, &instruction.operands[self.operand]);
        let extents = instruction.domain.iter().zip(&target.strides);
        let store = Self { operand: 0, value: 0, factor: None, fold: None, onto: false };
        Some(Instruction {
            domain: extents.map(|(&extent, &stride)| if stride == 0 { 1 } else { extent }).collect(),
            operands: vec![target.clone()],
            action: Action::Nest(Nest {
                terms: vec![Term::Literal(fold.identity(target.dtype))],
                stores: vec![store],
            }),
        })
    }
}
