//! Shares the points of an instruction among threads, so that no two of them write one element.

use std::cmp::Reverse;

use super::Unsupported;
use crate::analysis::instruction::{Action, Instruction, Nest, Operand, Store, Term};
use crate::ir::Op;
use crate::ir::access::{Axis, coalesce};

/// Stand-ins for sizes that only the launch knows.
const TYPICAL_STEPS: usize = 256;
const TYPICAL_GRID: usize = 1 << 15;
pub const WARP: usize = 32;
/// Neighbouring threads that read this many numbers in a row use whole sectors of memory.
const SECTOR_LANES: usize = 8;

/// The threads that run a pass together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Team {
    Thread,
    Block(usize),
    /// All the threads of a launch. They cannot wait for one another, so a launch has one pass.
    Grid,
}

/// Where the steps go, in a pass that does many at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Steps {
    One,
    Parallel,
    Serial,
}

#[derive(Debug)]
pub enum Work {
    /// Its stores all have the same parallel axes. Folds stay in registers, or else work in memory.
    Nest { nest: Nest, in_registers: bool },
    /// With its core axis.
    Alone(Op, Option<Axis>),
}

/// Each point of the parallel axes goes to one thread, which walks the serial axes; or to `lanes` threads of one warp,
/// which share that walk.
#[derive(Debug)]
pub struct Pass {
    pub work: Work,
    pub operands: Vec<Operand>,
    pub is_used: Vec<bool>,
    pub parallel: Vec<Axis>,
    pub serial: Vec<Axis>,
    pub steps: Steps,
    pub lanes: usize,
    /// Whether those threads are neighbours. Otherwise neighbours have different points.
    pub lanes_are_adjacent: bool,
}

pub fn volume(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.extent).product()
}

/// For each axis, whether points that differ along it always have different elements of `operand`.
fn separating(axes: &[Axis], operand: usize) -> Vec<bool> {
    let step = |at: usize| if axes[at].extent == 1 { 0 } else { axes[at].strides[operand].unsigned_abs() };
    let separates = |own: usize| {
        let others = || (0..axes.len()).filter(move |&at| at != own);
        let below: usize =
            others().filter(|&at| step(at) <= step(own)).map(|at| step(at) * (axes[at].extent - 1)).sum();
        let gcd = |mut a: usize, mut b: usize| {
            while b > 0 {
                (a, b) = (b, a % b);
            }
            a
        };
        // The longer strides move by multiples of `period`, and so cannot make up for a move along this axis.
        let period = others().map(step).filter(|&other| other > step(own)).fold(0, gcd);
        below < step(own) && (period == 0 || below + step(own) * (axes[own].extent - 1) < period)
    };
    (0..axes.len()).map(|own| axes[own].extent == 1 || separates(own)).collect()
}

fn power_of_two_within(most: usize) -> usize {
    1 << most.max(1).ilog2()
}

impl Pass {
    /// The passes that do what `instruction` does, in order.
    pub fn all(instruction: &Instruction, team: Team) -> Result<Vec<Self>, Unsupported> {
        match &instruction.action {
            Action::Nest(nest) => Self::of_nest(instruction, nest, team),
            Action::Alone(Op::Dot { onto }) => Self::of_nest(instruction, &Nest::dot(*onto), team),
            Action::Alone(op) => Ok(vec![Self::alone(instruction, *op)?]),
        }
    }

    fn of_nest(instruction: &Instruction, nest: &Nest, team: Team) -> Result<Vec<Self>, Unsupported> {
        let (axes, mut passes) = (instruction.axes(), Vec::new());
        let mut groups: Vec<(_, Vec<Store>)> = Vec::new();
        for store in &nest.stores {
            let is_parallel = separating(&axes, store.operand);
            let stays =
                |(axis, &is_parallel): (&Axis, &bool)| is_parallel || axis.strides[store.operand] == 0;
            let in_registers = axes.iter().zip(&is_parallel).all(stays);
            if let (false, Some(fill)) = (in_registers, store.initial_fill(instruction)) {
                passes.extend(Self::all(&fill, team)?);
            }
            let is_walked = is_parallel.contains(&false);
            let has_steps = instruction.operands[store.operand].step != 0;
            let key = (is_parallel, in_registers && (store.fold.is_some() || !is_walked), has_steps);
            match groups.iter_mut().find(|(known, _)| *known == key) {
                Some((_, stores)) => stores.push(*store),
                None => groups.push((key, vec![*store])),
            }
        }
        for ((is_parallel, in_registers, _), stores) in groups {
            let nest = Nest { terms: nest.terms.clone(), stores };
            let mut is_used = vec![false; instruction.operands.len()];
            nest.stores.iter().for_each(|store| is_used[store.operand] = true);
            for (term, is_live) in nest.terms.iter().zip(live_terms(&nest)) {
                if let (Term::Load(operand), true) = (term, is_live) {
                    is_used[*operand] = true;
                }
            }
            let target = nest.stores[0].operand;
            let mut pass =
                Self::new(instruction, Work::Nest { nest, in_registers }, is_used, &is_parallel, target);
            if in_registers {
                pass.share_the_walk(team);
            }
            passes.push(pass);
        }
        Ok(passes)
    }

    fn alone(instruction: &Instruction, op: Op) -> Result<Self, Unsupported> {
        let mut axes = instruction.axes();
        let mut is_parallel = separating(&axes, 0);
        let core = (op.core_axes() == 1).then(|| (is_parallel.pop(), axes.pop())).and_then(|(_, core)| core);
        if matches!(op, Op::Running { .. }) && is_parallel.contains(&false) {
            return Err(Unsupported(
                "the CUDA kernel has no running fold into overlapping memory".to_owned(),
            ));
        }
        Ok(Self::new(
            instruction,
            Work::Alone(op, core),
            vec![true; instruction.operands.len()],
            &is_parallel,
            0,
        ))
    }

    fn new(
        instruction: &Instruction,
        work: Work,
        is_used: Vec<bool>,
        is_parallel: &[bool],
        target: usize,
    ) -> Self {
        let (mut parallel, mut serial) = (Vec::new(), Vec::new());
        for (mut axis, &is_parallel) in instruction.axes().into_iter().zip(is_parallel) {
            axis.strides
                .iter_mut()
                .zip(&is_used)
                .for_each(|(stride, &is_used)| *stride *= isize::from(is_used));
            if is_parallel { &mut parallel } else { &mut serial }.push(axis);
        }
        // The serial axes keep their order, since of two writes to one element the later must stay.
        let mut parallel = coalesce(parallel);
        parallel.sort_by_key(|axis| Reverse(axis.strides[target].abs()));
        let operands = instruction.operands.clone();
        let steps = match (operands[target].step != 0, operands.iter().any(|operand| operand.step != 0)) {
            (true, _) => Steps::Parallel,
            (false, true) => Steps::Serial,
            (false, false) => Steps::One,
        };
        Self { work, operands, is_used, parallel, serial, steps, lanes: 1, lanes_are_adjacent: true }
    }

    /// Gives a fold several lanes, if threads would be idle or the largest operand lies along the walk.
    fn share_the_walk(&mut self, team: Team) {
        self.serial = coalesce(std::mem::take(&mut self.serial));
        let spanned = |operand: usize| -> usize {
            let axes = self.parallel.iter().chain(&self.serial);
            axes.filter(|axis| axis.strides[operand] != 0).map(|axis| axis.extent).product()
        };
        let read = (0..self.operands.len()).filter(|&operand| !self.operands[operand].written);
        let Some(largest) = read.max_by_key(|&operand| spanned(operand)) else { return };
        self.serial.sort_by_key(|axis| (axis.strides[largest] != 0, Reverse(axis.strides[largest].abs())));
        let with_steps = |steps: Steps| if self.steps == steps { TYPICAL_STEPS } else { 1 };
        let (points, walk) = (
            volume(&self.parallel) * with_steps(Steps::Parallel),
            volume(&self.serial) * with_steps(Steps::Serial),
        );
        let threads = match team {
            Team::Thread => return,
            Team::Block(threads) => threads,
            Team::Grid => TYPICAL_GRID,
        };
        self.lanes_are_adjacent = self.serial.last().is_some_and(|axis| axis.strides[largest].abs() == 1);
        let wanted = (threads / points).max(if self.lanes_are_adjacent { SECTOR_LANES } else { 1 });
        self.lanes = power_of_two_within(wanted.min(WARP).min(walk / 2));
    }

    /// The threads that have work, for each step if the steps are parallel.
    pub fn threads(&self) -> usize {
        volume(&self.parallel) * self.lanes
    }

    /// A number `n` such that element `e` of the operand is touched by thread `(e - n) % threads` alone.
    pub fn owner(&self, operand: usize, threads: usize) -> Option<isize> {
        let core = if let Work::Alone(_, core) = &self.work { core.as_ref() } else { None };
        let is_dense =
            |(at, axis): (usize, &Axis)| axis.strides[operand] == volume(&self.parallel[at + 1..]) as isize;
        let is_owned = self.lanes == 1
            && self.serial.iter().chain(core).all(|axis| axis.strides[operand] == 0)
            && self.parallel.iter().enumerate().all(is_dense);
        is_owned.then(|| self.operands[operand].offset.rem_euclid(threads as isize))
    }
}

/// Which terms the stores need.
pub fn live_terms(nest: &Nest) -> Vec<bool> {
    let mut is_live = vec![false; nest.terms.len()];
    let stored = nest.stores.iter().flat_map(|store| store.factor.into_iter().chain([store.value]));
    stored.for_each(|term| is_live[term] = true);
    for (index, term) in nest.terms.iter().enumerate().rev() {
        if let (Term::Elementwise(_, arguments), true) = (term, is_live[index]) {
            arguments.iter().for_each(|&argument| is_live[argument] = true);
        }
    }
    is_live
}
