//! Chooses the rows and who takes each, and cuts the loop's body down to one of them.

use std::collections::HashMap;

use super::pass::Team;
use crate::analysis::hoist::Body;
use crate::analysis::rows::Split;
use crate::ir::access::Access;
use crate::ir::{Node, NodeId, Read, Statement};

/// A row within these limits is unrolled into the registers of one thread.
const MOST_THREAD_STATE: usize = 32;
const MOST_THREAD_VALUE: usize = 64;
const MOST_THREAD_POINTS: usize = 1024;
/// A larger block would leave each thread under 128 registers.
const MOST_THREADS: usize = 512;
/// Roughly what a large GPU runs at once.
const RESIDENT_BLOCKS: usize = 256;
const RESIDENT_THREADS: usize = 1 << 16;
/// What a pass through shared memory takes, in operations on registers.
const PASS_COST: usize = 12;
/// The elements in all the rows' own copies of one value.
const MOST_COPIED: usize = 1 << 28;

pub struct Rows {
    pub split: Split,
    pub by_threads: bool,
    /// The body of one row. Its last nodes stand for that row's share of values from outside the loop.
    pub nodes: Vec<Node>,
    /// For each of those: the node of the whole body, and how far it moves from row to row.
    pub shares: Vec<(NodeId, isize)>,
}

fn row_len(body: &Body, split: &Split, id: NodeId) -> usize {
    body.nodes[id].len() / split.strides[id].map_or(1, |_| split.count)
}

/// A rough time for one step, and whether that is with a thread for each row.
fn cost(body: &Body, split: &Split) -> (usize, bool) {
    let statements =
        body.nodes.iter().zip(&split.axes).flat_map(|(node, axes)| node.statements.iter().zip(axes));
    let points: Vec<usize> =
        statements.map(|(each, axis)| each.work() / axis.map_or(1, |_| split.count)).collect();
    let computed = (0..body.nodes.len()).filter(|&id| !body.nodes[id].statements.is_empty());
    let largest = computed.chain(body.ports()).map(|id| row_len(body, split, id)).max().unwrap_or(0);
    let is_too_large =
        |id: NodeId| split.strides[id].is_none() && body.nodes[id].len() * split.count > MOST_COPIED;
    if split.count > 1 && body.ports().any(is_too_large) {
        return (usize::MAX, false);
    }
    let lasting = body.carries.iter().map(|carry| carry.node).chain(body.totals.iter().copied());
    let state: usize = lasting.map(|id| row_len(body, split, id)).sum();
    let all_points = points.iter().sum::<usize>();
    let fits = state <= MOST_THREAD_STATE && largest <= MOST_THREAD_VALUE && all_points <= MOST_THREAD_POINTS;
    let of_threads = all_points * split.count.div_ceil(RESIDENT_THREADS);

    // A block reads whole sectors of memory only if its row comes in long enough stretches.
    let widest = body.ports().filter_map(|id| split.strides[id]).max().unwrap_or(usize::MAX);
    let passes: usize = points.iter().map(|points| PASS_COST * points.div_ceil(MOST_THREADS)).sum();
    let of_blocks = passes * split.count.div_ceil(RESIDENT_BLOCKS) * if widest < 8 { 4 } else { 1 };
    if fits && of_threads <= of_blocks { (of_threads, true) } else { (of_blocks, false) }
}

impl Rows {
    pub fn new(body: &Body) -> Self {
        let splits = Split::candidates(body).into_iter().chain([Split::none(body)]);
        let ((_, by_threads), split) = splits
            .map(|split| (cost(body, &split), split))
            .min_by_key(|((cost, _), _)| *cost)
            .expect("one is left");
        let mut rows = Self { split, by_threads, nodes: body.nodes.clone(), shares: Vec::new() };
        let mut known = HashMap::new();
        for (id, node) in body.nodes.iter().enumerate() {
            rows.nodes[id].shape = vec![row_len(body, &rows.split, id)];
            for (position, statement) in node.statements.iter().enumerate() {
                if let Some(axis) = rows.split.axes[id][position] {
                    rows.nodes[id].statements[position] = rows.cut(body, id, statement, axis, &mut known);
                }
            }
        }
        rows
    }

    pub fn team(&self, most_points: usize) -> Team {
        match self.by_threads {
            true => Team::Thread,
            false => Team::Block(most_points.clamp(1, MOST_THREADS).next_multiple_of(32)),
        }
    }

    fn access(&self, node: NodeId, access: &Access) -> Access {
        let Some(stride) = self.split.strides[node].map(usize::cast_signed) else { return access.clone() };
        let all_rows = stride * self.split.count as isize;
        let moved = |distance: isize| distance / all_rows * stride + distance % all_rows;
        Access { offset: moved(access.offset), strides: access.strides.iter().copied().map(moved).collect() }
    }

    fn cut(
        &mut self,
        body: &Body,
        id: NodeId,
        statement: &Statement,
        axis: usize,
        known: &mut HashMap<(NodeId, isize), NodeId>,
    ) -> Statement {
        let mut cut = Statement { place: self.access(id, &statement.place), ..statement.clone() };
        cut.domain[axis] /= self.split.count;
        for Read { node, access } in &mut cut.reads {
            let share = (*node, access.strides[axis] * cut.domain[axis] as isize);
            if body.nodes[*node].outer.is_none() {
                *access = self.access(*node, access);
            } else if share.1 != 0 {
                *node = *known.entry(share).or_insert_with(|| {
                    self.shares.push(share);
                    self.nodes.push(body.nodes[share.0].clone());
                    self.nodes.len() - 1
                });
            }
        }
        cut.squeeze();
        cut
    }
}
