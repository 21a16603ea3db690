//! Runs the head of a program, and then its tail. See `analysis/tail.rs`.

use blocksparse_simd::Executor;

use super::idle::Arena;
use super::plan::LoopPlan;
use super::{Arguments, Array, ArrayMut};
use crate::analysis::tail::{Halves, halves};
use crate::error::Result;
use crate::ir::{Node, Program};

/// A step with fewer points gains nothing from rows.
const LEAST_WORK: usize = 256;
/// A run that would hand more than this to the tail goes in one pass.
const MOST_HANDED_BYTES: usize = 32 << 20;

pub struct TwoPasses {
    pub head: LoopPlan,
    pub tail: LoopPlan,
    late_stacks: Vec<bool>,
    late_sums: Vec<bool>,
}

fn those_of<'a>(arrays: &'a [ArrayMut], are_late: &[bool], late: bool) -> Vec<ArrayMut<'a>> {
    arrays.iter().zip(are_late).filter(|(_, each)| **each == late).map(|(array, _)| array.shared()).collect()
}

impl TwoPasses {
    /// For a program that has no rows as it is, and has some without its tail.
    pub fn new(whole: &LoopPlan) -> Option<Self> {
        let work = whole.body.nodes.iter().map(Node::work).fold(0, usize::saturating_add);
        if whole.has_rows() || work < LEAST_WORK {
            return None;
        }
        let plan = |graph| Program::new(graph).and_then(LoopPlan::new).ok();
        halves(&whole.graph).into_iter().find_map(|Halves { head, tail, late_stacks, late_sums }| {
            let head = plan(head).filter(LoopPlan::has_rows)?;
            Some(Self { head, tail: plan(tail)?, late_stacks, late_sums })
        })
    }

    fn handed(&self) -> impl Iterator<Item = &Node> {
        self.tail.graph.slices.iter().map(|&id| &self.tail.graph.nodes[id])
    }

    pub fn suits(&self, length: usize) -> bool {
        self.handed().map(Node::bytes).sum::<usize>().saturating_mul(length) <= MOST_HANDED_BYTES
    }

    pub fn run(&self, arguments: &Arguments, executor: &dyn Executor) -> Result<usize> {
        let shape = |node: &Node| [&[arguments.length], &node.shape[..]].concat();
        let mut handed: Vec<Arena> =
            self.handed().map(|node| Arena::of(node.bytes() * arguments.length)).collect();
        let mut stacks = those_of(&arguments.stacks, &self.late_stacks, false);
        stacks.extend(
            self.handed()
                .zip(&mut handed)
                .map(|(node, room)| ArrayMut::new(node.dtype, &mut room[..], &shape(node))),
        );
        let mut first = Arguments {
            segments: arguments.segments,
            carries: arguments.carries.clone(),
            finals: arguments.finals.iter().map(ArrayMut::shared).collect(),
            snapshots: arguments.snapshots.iter().map(ArrayMut::shared).collect(),
            stacks,
            sums: those_of(&arguments.sums, &self.late_sums, false),
            ..arguments.without_outputs()
        };
        let ran = self.head.run(&mut first, executor)?;
        let slices =
            self.handed().zip(&handed).map(|(node, room)| vec![Array::dense(node.dtype, room, &shape(node))]);
        let mut second = Arguments {
            steps: arguments.steps.start..arguments.steps.start + ran,
            slices: slices.collect(),
            stacks: those_of(&arguments.stacks, &self.late_stacks, true),
            sums: those_of(&arguments.sums, &self.late_sums, true),
            ..arguments.without_outputs()
        };
        self.tail.run(&mut second, executor)
    }
}
