//! Cuts a long run of a small linear step into pieces of time, which fill the vector lanes and the threads.
//!
//! ```text
//! summarise   every piece at once, from zero and from unit states:    its b and its A
//! join        a piece after another, on a few numbers:                 start[p + 1] = A[p] · start[p] + b[p]
//! run         every piece at once, from its start, by the real step:   the outputs, and end[p]
//! check       end[p] is start[p + 1] up to rounding
//! ```
//!
//! Every output comes from the step's own arithmetic. If anything looks wrong, the steps run in order instead.

mod state;

use std::ops::Range;

use blocksparse_simd::Executor;

use self::state::{Buffers, Groups};
use crate::analysis::linear::Linear;
use crate::analysis::pieces::{side_by_side, with_responses};
use crate::cpu::plan::LoopPlan;
use crate::cpu::{Arguments, Array, ArrayMut};
use crate::error::{Error, Result};
use crate::ir::access::Few;
use crate::ir::{DType, Graph, Node, Program};

/// Several vectors for each of a few threads. It is fixed so that results do not depend on the machine.
const PIECES: usize = 64;
const LEAST_STEPS: usize = 256 * PIECES;
/// A larger state fills the vector lanes by itself, and a larger group takes too long to summarise.
const MOST_ELEMENTS: usize = 16;
const MOST_GROUPS: usize = 2;
const LARGEST_GROUP: usize = 8;
/// Slices and stacks are transposed on their way. With more elements in a step, that costs more than is gained.
const MOST_STREAMED: usize = 8;
/// The first try summarises only this fraction of each piece, at its end. A stable filter forgets the rest.
const TAIL_FRACTION: usize = 8;

pub struct Pieces {
    groups: Groups,
    summary: LoopPlan,
    steps: LoopPlan,
}

/// Which steps the pieces cover, counted in the order that they run.
#[derive(Clone, Copy)]
pub struct Cut {
    first: usize,
    length: usize,
}

impl Cut {
    /// Within the longest stretch of steps for which every slice is one array.
    pub fn new(arguments: &Arguments) -> Option<Self> {
        if arguments.steps.len() < LEAST_STEPS || !arguments.snapshots.is_empty() {
            return None;
        }
        let Range { start, end } = arguments.steps;
        let mut edges = vec![start, end];
        for arrays in &arguments.slices {
            let mut time = 0;
            for array in arrays {
                time += array.shape[0];
                edges.push(if arguments.reverse { arguments.length - time } else { time }.clamp(start, end));
            }
        }
        edges.sort_unstable();
        let (steps, first) = edges.windows(2).map(|pair| (pair[1] - pair[0], pair[0])).max()?;
        // An odd number of cache lines, so that the pieces do not fall on the same sets.
        (steps >= LEAST_STEPS).then(|| Self { first, length: (((steps / PIECES / 16) - 1) | 1) * 16 })
    }

    fn end(self) -> usize {
        self.first + PIECES * self.length
    }

    /// Replaces the time axis of an array that starts at `time` by one within a piece and one over the pieces.
    fn fold(
        self,
        arguments: &Arguments,
        time: usize,
        origin: &mut isize,
        shape: &mut Few<usize>,
        strides: &mut Few<isize>,
    ) {
        let (first, direction) = arguments.time_of(self.first);
        *origin += (first - time as isize) * strides[0];
        (shape[0], strides[0]) = (self.length, direction * strides[0]);
        shape.insert(1, PIECES);
        strides.insert(1, strides[0] * self.length as isize);
    }

    /// The slices and constants of `arguments` for all pieces at once.
    fn inputs<'a>(self, arguments: &Arguments<'a>) -> Arguments<'a> {
        let slice = |arrays: &Vec<Array<'a>>| {
            let (first, mut time) = (arguments.time_of(self.first).0 as usize, 0);
            let holds_first = |array: &&Array| {
                time += array.shape[0];
                time > first
            };
            let mut array = arrays.iter().find(holds_first).expect("the arrays cover all steps").clone();
            self.fold(
                arguments,
                time - array.shape[0],
                &mut array.origin,
                &mut array.shape,
                &mut array.strides,
            );
            vec![array]
        };
        let slices = arguments.slices.iter().map(slice).collect();
        Arguments {
            length: self.length,
            steps: 0..self.length,
            reverse: false,
            slices,
            ..arguments.without_outputs()
        }
    }
}

fn carries(graph: &Graph) -> impl Iterator<Item = &Node> {
    graph.carries.iter().map(|carry| &graph.nodes[carry.node])
}

impl Pieces {
    pub fn describe() -> String {
        format!("linear in its carry: {LEAST_STEPS} steps or more run as {PIECES} pieces side by side")
    }

    pub fn new(graph: &Graph) -> Option<Box<Self>> {
        let streamed: usize = graph.slices.iter().chain(&graph.stacks).map(|&id| graph.nodes[id].len()).sum();
        let is_small =
            (1..=MOST_ELEMENTS).contains(&carries(graph).map(Node::len).sum()) && streamed <= MOST_STREAMED;
        // Every value is copied for each piece.
        let is_light = graph.nodes.iter().all(|node| node.len() <= MOST_ELEMENTS.pow(2) && !node.calls_out());
        let linear = (is_small && is_light && graph.goes_on.is_none()).then(|| Linear::find(graph))??;
        let is_single =
            graph.nodes.iter().zip(&linear.recurs).any(|(node, &recurs)| recurs && node.dtype == DType::F32);
        let groups = Groups::new(&linear.groups, if is_single { f32::EPSILON.into() } else { f64::EPSILON });
        if groups.largest() > LARGEST_GROUP
            || linear.groups.iter().any(|&group| group as usize >= MOST_GROUPS)
        {
            return None;
        }
        let plan = |graph: Graph| Program::new(side_by_side(graph, PIECES)).and_then(LoopPlan::new).ok();
        let summary = plan(with_responses(graph, &linear, groups.largest()))?;
        Some(Box::new(Self { groups, summary, steps: plan(graph.clone())? }))
    }

    /// The `b` of each piece, and the columns of each `A`, over the last `steps` of the piece.
    fn summarise(
        &self,
        graph: &Graph,
        inputs: Arguments,
        steps: usize,
        executor: &dyn Executor,
    ) -> Result<[Vec<Vec<f64>>; 2]> {
        let columns = self.groups.largest();
        let blank =
            || (Buffers::new(carries(graph), &[PIECES]), Buffers::new(carries(graph), &[PIECES, columns]));
        let ((zeros, units), (mut offsets, mut responses)) = (blank(), blank());
        let zeros = zeros.filled(PIECES, |_, _| 0.0);
        let units = units.filled(PIECES * columns, |copy, element| self.groups.unit(copy % columns, element));
        let mut arguments = Arguments {
            steps: inputs.length - steps..inputs.length,
            carries: [zeros.inputs(), units.inputs()].concat(),
            finals: offsets.outputs().into_iter().chain(responses.outputs()).collect(),
            ..inputs
        };
        self.summary.run(&mut arguments, executor)?;
        Ok([offsets.states(PIECES), responses.states(PIECES * columns)])
    }

    /// Whether the outputs are right. If not, they hold anything.
    pub fn run(
        &self,
        plan: &LoopPlan,
        cut: Cut,
        arguments: &mut Arguments,
        executor: &dyn Executor,
    ) -> Result<bool> {
        match self.attempt(plan, cut, arguments, executor) {
            // It may come from a wrong start. If not, the run in order finds it too.
            Err(Error::Fault(_)) => Ok(false),
            outcome => outcome,
        }
    }

    fn attempt(
        &self,
        plan: &LoopPlan,
        cut: Cut,
        arguments: &mut Arguments,
        executor: &dyn Executor,
    ) -> Result<bool> {
        let graph = &plan.graph;
        let mut summary =
            self.summarise(graph, cut.inputs(arguments), (cut.length / TAIL_FRACTION).max(128), executor)?;
        if !summary[1].iter().flatten().all(|response| response.abs() < self.groups.epsilon) {
            summary = self.summarise(graph, cut.inputs(arguments), cut.length, executor)?;
        }

        let new_sums = || Buffers::new(graph.sums.iter().map(|&id| &graph.nodes[id]), &[]);
        let mut sums = new_sums().filled(1, |_, _| 0.0);
        // The few steps before and after the pieces.
        let in_order = |steps: Range<usize>, starts: Vec<Array>, sums: &mut Buffers| {
            let (mut ends, mut part) = (Buffers::new(carries(graph), &[]), new_sums());
            if steps.is_empty() {
                ends.outputs().iter_mut().zip(&starts).try_for_each(|(end, start)| end.copy_from(start))?;
                return Ok(ends);
            }
            let stacks = arguments.stacks.iter().map(ArrayMut::shared).collect();
            let (finals, rest) = (ends.outputs(), arguments.without_outputs());
            plan.run(
                &mut Arguments { steps, carries: starts, finals, stacks, sums: part.outputs(), ..rest },
                executor,
            )?;
            sums.add(&part);
            Ok(ends)
        };
        let first = in_order(arguments.steps.start..cut.first, arguments.carries.clone(), &mut sums)?;
        let Some(starts) = self.groups.starts(first.states(1).remove(0), &summary[0], &summary[1]) else {
            return Ok(false);
        };

        let given =
            Buffers::new(carries(graph), &[PIECES]).filled(PIECES, |piece, element| starts[piece][element]);
        let (mut ends, mut part) = (Buffers::new(carries(graph), &[PIECES]), new_sums());
        let mut stacks: Vec<ArrayMut> = arguments.stacks.iter().map(ArrayMut::shared).collect();
        for stack in &mut stacks {
            cut.fold(arguments, 0, &mut stack.origin, &mut stack.shape, &mut stack.strides);
        }
        let (finals, rest) = (ends.outputs(), cut.inputs(arguments));
        self.steps.run(
            &mut Arguments { carries: given.inputs(), finals, stacks, sums: part.outputs(), ..rest },
            executor,
        )?;
        let ends = ends.states(PIECES);
        if !self.groups.seams_hold(&starts, &ends, &summary[1]) {
            return Ok(false);
        }
        sums.add(&part);

        let last = Buffers::new(carries(graph), &[]).filled(1, |_, element| ends[PIECES - 1][element]);
        let finals = in_order(cut.end()..arguments.steps.end, last.inputs(), &mut sums)?;
        let results = finals.inputs().into_iter().chain(sums.inputs());
        for (output, result) in arguments.finals.iter_mut().chain(&mut arguments.sums).zip(results) {
            output.copy_from(&result)?;
        }
        Ok(true)
    }
}
