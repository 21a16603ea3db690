//! A fused loop nest: at each point of a domain, some loads, some arithmetic and some stores.

use super::{Action, Instruction, Operand};
use crate::access::{Axis, coalesce};
use crate::program::{Fold, Kind, Map};

/// A value at one point. It refers to operands of the instruction, and to earlier terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    Load(usize),
    Literal(u64),
    /// The last argument is repeated to make three.
    Map(Map, [usize; 3]),
}

#[derive(Clone, Copy, Debug)]
pub struct Store {
    pub operand: usize,
    pub value: usize,
    /// A term that multiplies the value of a sum.
    pub factor: Option<usize>,
    pub fold: Option<Fold>,
    /// Whether a fold starts from what the operand holds.
    pub onto: bool,
}

/// A store may overwrite an operand that is loaded, if both name the same element at every point.
#[derive(Clone, Debug, Default)]
pub struct Nest {
    pub terms: Vec<Term>,
    pub stores: Vec<Store>,
}

impl Nest {
    /// The nest that does what `Action::Alone(Op::Dot { onto })` does.
    pub fn dot(onto: bool) -> Self {
        let store = Store { operand: 0, value: 0, factor: Some(1), fold: Some(Fold::Sum), onto };
        Self { terms: vec![Term::Load(1), Term::Load(2)], stores: vec![store] }
    }

    /// Roughly the machine instructions for one vector of points, loads and stores aside.
    pub fn cost(&self) -> usize {
        let maps = self.terms.iter().map(|term| if let Term::Map(map, _) = term { map.cost() } else { 0 });
        maps.sum::<usize>() + self.stores.iter().filter(|store| store.fold.is_some()).count()
    }

    /// The loops of `instruction`, outermost first. The last is the one to vectorise.
    pub fn loops(&self, instruction: &Instruction) -> Vec<Axis> {
        let mut axes = coalesce(instruction.axes());
        if axes.is_empty() {
            return vec![Axis { extent: 1, strides: vec![0; instruction.operands.len()] }];
        }
        let written: Vec<usize> = self.stores.iter().map(|store| store.operand).collect();
        let inner = axes.remove(vector_axis(&axes, instruction.operands[0].kind, self.cost(), &written).0);
        // Loops that fold go inside, where the running values can stay in registers.
        axes.sort_by_key(|axis| {
            let folds = written.iter().filter(|&&operand| axis.strides[operand] == 0).count();
            (folds, std::cmp::Reverse(axis.strides.iter().map(|stride| stride.unsigned_abs()).max()))
        });
        axes.push(inner);
        axes
    }
}

impl Store {
    /// The instruction that must run first, if this is a fold that starts afresh but works in memory.
    pub fn initial_fill(&self, instruction: &Instruction) -> Option<Instruction> {
        let (fold, target): (Fold, &Operand) =
            (self.fold.filter(|_| !self.onto)?, &instruction.operands[self.operand]);
        let extents = instruction.domain.iter().zip(&target.strides);
        let store = Self { operand: 0, value: 0, factor: None, fold: None, onto: false };
        Some(Instruction {
            domain: extents.map(|(&extent, &stride)| if stride == 0 { 1 } else { extent }).collect(),
            operands: vec![target.clone()],
            action: Action::Nest(Nest {
                terms: vec![Term::Literal(fold.identity(target.kind))],
                stores: vec![store],
            }),
        })
    }
}

/// The best axis to lay across the vector lanes, and then the rough number of machine instructions for each point.
pub fn vector_axis(axes: &[Axis], kind: Kind, arithmetic: usize, written: &[usize]) -> (usize, f64) {
    const HORIZONTAL_FOLD: usize = 6;
    let cost = |axis: &Axis| {
        let lanes = axis.extent.min(kind.lanes());
        let moves: usize =
            axis.strides.iter().map(|&stride| if matches!(stride, 0 | 1) { 1 } else { 2 * lanes }).sum();
        let folds = written.iter().filter(|&&operand| axis.strides[operand] == 0).count();
        (axis.extent.div_ceil(lanes) * (arithmetic + moves) + folds * HORIZONTAL_FOLD) as f64
            / axis.extent as f64
    };
    axes.iter().map(cost).enumerate().rev().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((0, 4.0))
}
