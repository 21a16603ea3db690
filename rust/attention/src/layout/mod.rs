//! What each query sees. Patterns, lists of blocks and masks all become the same tiles and spans.

mod grouping;
mod indices;
pub(crate) mod mask;
mod plan;

use std::sync::Arc;

use blocksparse_patterns::Pattern2d;
use blocksparse_simd::{Executor, for_each, memory};

pub use indices::Indices;
pub use mask::Mask;
pub use plan::{Band, Plan, PlannedTile};

use crate::tokens::{distinct, pick};
use crate::{Error, Tokens};
use plan::Planner;

/// A query sees the blocks of its head's pattern and those that `indices` lists, less what `mask` hides.
#[derive(Clone, Copy)]
pub struct Sight<'a> {
    pub patterns: &'a [&'a Pattern2d],
    /// An index into `patterns` for all heads or for each; or nothing, if there is no pattern.
    pub pattern_of_head: &'a [usize],
    /// Where there is a pattern too, these are the blocks that each query chose from outside it.
    pub indices: Option<Indices<'a>>,
    pub mask: Option<Mask<'a>>,
}

/// The plans of a whole call. Batch rows that are alike form a class, and so do heads, with a plan for each pair.
#[derive(Debug)]
pub struct Layout {
    /// The classes of heads vary fastest.
    pub plans: Vec<Plan>,
    /// The class of each batch row, or of all.
    pub of_batch: Vec<usize>,
    pub of_head: Vec<usize>,
    head_classes: usize,
}

impl Layout {
    /// For at least one batch row and one head.
    pub fn new(
        tokens: &Tokens,
        sight: &Sight<'_>,
        [batches, heads]: [usize; 2],
        executor: &dyn Executor,
    ) -> Result<Self, Error> {
        // The plane of the indices and of the mask that a batch row or a head reads.
        let planes = |axis: usize, index: usize, count: usize| {
            let of_indices = sight.indices.map_or(1, |indices| indices.table.planes(axis));
            let of_mask = sight.mask.map_or(1, |mask| mask.planes(axis));
            [of_indices, of_mask].map(|planes| index / (count / planes))
        };
        let varies = |axis, count, list: &[usize]| list.len() > 1 || planes(axis, count - 1, count) != [0, 0];
        let rows = if varies(0, batches, &tokens.of_batch) { batches } else { 1 };
        let (row_classes, of_batch) = distinct(&memory::collect(
            (0..rows).map(|row| (pick(&tokens.of_batch, row), planes(0, row, batches))),
        ));
        let pattern = |head| (!sight.patterns.is_empty()).then(|| pick(sight.pattern_of_head, head));
        let listed = if varies(1, heads, sight.pattern_of_head) { heads } else { 1 };
        let (head_classes, of_head) =
            distinct(&memory::collect((0..listed).map(|head| (pattern(head), planes(1, head, heads)))));

        let mut plans = memory::collect((0..row_classes.len() * head_classes.len()).map(|_| None));
        let make = |index: usize| {
            let (sequence, row) = row_classes[index / head_classes.len()];
            let (pattern, head) = head_classes[index % head_classes.len()];
            let planner = Planner {
                sequence: Arc::clone(&tokens.sequences[sequence]),
                pattern: pattern.map(|index| sight.patterns[index]),
                indices: sight.indices.map(|indices| indices.plane(row[0], head[0], pattern.is_some())),
                mask: sight.mask.map(|mask| mask.plane(row[1], head[1])),
            };
            planner.plan(executor)
        };
        for_each(
            executor,
            plans.iter_mut().enumerate(),
            || (),
            |(), (index, plan)| *plan = Some(make(index)),
        );
        let mut made = memory::with_capacity(plans.len());
        for plan in plans.into_iter().flatten() {
            made.push(plan?);
        }
        Ok(Self { plans: made, of_batch, of_head, head_classes: head_classes.len() })
    }

    pub fn plan(&self, batch: usize, head: usize) -> &Plan {
        &self.plans[pick(&self.of_batch, batch) * self.head_classes + pick(&self.of_head, head)]
    }

    /// Cuts queries and slots into squares of `side`, and sets those of `cells` in which some plan shows a pair.
    pub fn paint(&self, cells: &mut [u8], side: usize) {
        for plan in &self.plans {
            let cols = plan.sequence.keys.div_ceil(side);
            for tile in &plan.tiles {
                let mut rows = memory::collect(plan.queries(tile).iter().map(|query| query / side));
                rows.dedup();
                for row in rows {
                    for span in &plan.spans[tile.spans.clone()] {
                        cells[row * cols..][span.keys.start / side..span.keys.end.div_ceil(side)].fill(1);
                    }
                }
            }
        }
    }
}
