//! Decides when each value of the body is computed: step by step, or for a whole chunk of steps at once.
//!
//! A chunk turns many thin products into one deep one, and fills the vector lanes of tiny operations. Large
//! elementwise work stays in its loop, where it fuses with its neighbours and never leaves the L1 cache.

use super::hoist::Body;
use super::instruction::axes_of;
use crate::ir::access::{Axis, coalesce};
use crate::ir::{DType, Node, NodeId, Op, Statement, ancestors, descendants};

/// In the order that they run. `Prepare` to `Collect` are repeated for each chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Stage {
    Before,
    /// What the replay needs.
    Prepare,
    /// The loop of the replayed carries.
    Replay,
    /// What does not depend on the main carries.
    Derive,
    /// The loop of the main carries.
    Main,
    /// What no carry depends on.
    Collect,
    After,
}

impl Stage {
    pub const ALL: [Self; 7] =
        [Self::Before, Self::Prepare, Self::Replay, Self::Derive, Self::Main, Self::Collect, Self::After];

    pub fn is_batched(self) -> bool {
        matches!(self, Self::Prepare | Self::Derive | Self::Collect)
    }
}

/// The chunk length that choices are made for, before the real one is known.
const TYPICAL_CHUNK: usize = 32;
/// Below this many points, entering a kernel costs about as much as running it.
const TINY: usize = 32;

/// A back end's answer to whether a `Dot` over these loops should go to its matrix kernel, and not into a fused nest.
/// The flags say which of the two operands are the same at every step.
pub type PrefersProduct = fn(DType, Vec<Axis>, [bool; 2]) -> bool;

/// Whether `statement` is worth the matrix kernel when it runs in `stage`.
pub fn is_product(
    nodes: &[Node],
    id: NodeId,
    statement: &Statement,
    stage: Stage,
    is_total: bool,
    prefers: PrefersProduct,
) -> bool {
    dot_loops(nodes, id, statement, stage, is_total)
        .is_some_and(|(axes, is_fixed)| prefers(nodes[id].dtype, axes, is_fixed))
}

/// For a `Dot` that runs in `stage`: its loops, with those of a typical chunk if it is batched, and which of its two
/// operands are the same at every step.
pub fn dot_loops(
    nodes: &[Node],
    id: NodeId,
    statement: &Statement,
    stage: Stage,
    is_total: bool,
) -> Option<(Vec<Axis>, [bool; 2])> {
    if !matches!(statement.op, Op::Dot { .. }) {
        return None;
    }
    let [a, b] = [0, 1].map(|position| &statement.reads[position]);
    let mut axes =
        axes_of(&statement.domain, vec![&statement.place.strides, &a.access.strides, &b.access.strides]);
    let is_fixed = [a, b].map(|read| nodes[read.node].outer.is_some());
    if stage.is_batched() {
        let step = |node: NodeId, stays: bool| if stays { 0 } else { nodes[node].len() as isize };
        let strides = [step(id, is_total), step(a.node, is_fixed[0]), step(b.node, is_fixed[1])];
        axes.push(Axis { extent: TYPICAL_CHUNK, strides: strides[..].into() });
    }
    Some((coalesce(axes), is_fixed))
}

/// Marks everything that a marked node reads, as far as `passes` allows.
fn mark_ancestors(nodes: &[Node], marks: &mut [bool], passes: impl Fn(NodeId) -> bool) {
    for (id, node) in nodes.iter().enumerate().rev() {
        if marks[id] {
            node.operands().filter(|&operand| passes(operand)).for_each(|operand| marks[operand] = true);
        }
    }
}

/// For the loop of one direction: which nodes follow from what must be in it, and which lead to that.
fn recurrence(body: &Body, replayed: bool, pinned: impl Iterator<Item = NodeId>) -> (Vec<bool>, Vec<bool>) {
    let own = body.carries.iter().filter(|carry| carry.replayed == replayed);
    let ends: Vec<NodeId> = own.flat_map(|carry| [carry.node, carry.next]).chain(pinned).collect();
    (descendants(&body.nodes, ends.iter().copied()), ancestors(&body.nodes, ends))
}

/// The nodes that must run a step at a time: call-outs, and in a loop that may stop, whatever may fault.
fn pinned(body: &Body) -> Vec<NodeId> {
    let is_pinned = |node: &Node| {
        let may_fault = node.statements.iter().any(|statement| statement.op.may_fault(node.dtype));
        node.calls_out() || body.goes_on.is_some() && may_fault
    };
    (0..body.nodes.len()).filter(|&id| is_pinned(&body.nodes[id])).chain(body.goes_on).collect()
}

pub fn assign(body: &Body, prefers: PrefersProduct) -> Vec<Stage> {
    let (nodes, pinned) = (&body.nodes, pinned(body));
    let (_, is_replayed) = recurrence(body, true, std::iter::empty());
    let pinned_in =
        |replay: bool| pinned.iter().copied().filter(|&id| is_replayed[id] == replay).collect::<Vec<_>>();
    let (follows_replay, leads_replay) = recurrence(body, true, pinned_in(true).into_iter());
    let (mut follows_main, leads_main) = recurrence(body, false, pinned_in(false).into_iter());
    let mut is_total = vec![false; nodes.len()];
    for &id in &body.totals {
        is_total[id] = true;
        // Ahead of the loop, it would count steps that never run.
        follows_main[id] |= body.goes_on.is_some();
    }
    let may_be_early = |id: NodeId| !(follows_main[id] || follows_replay[id] && leads_replay[id]);
    let may_be_late = |id: NodeId| follows_main[id] && !leads_main[id];
    let is_tiny = |id: NodeId| nodes[id].work() <= TINY;
    let gains_depth = |id: NodeId| {
        let is_total = is_total[id];
        nodes[id].statements.iter().any(|statement| {
            (is_total || statement.reads.iter().any(|read| nodes[read.node].outer.is_some()))
                && is_product(nodes, id, statement, Stage::Derive, is_total, prefers)
        })
    };
    let ids = 0..nodes.len();

    let mut early: Vec<bool> = ids.clone().map(|id| may_be_early(id) && gains_depth(id)).collect();
    mark_ancestors(nodes, &mut early, may_be_early);
    for id in ids.clone().filter(|&id| may_be_early(id) && is_tiny(id)) {
        let is_ready = |operand: NodeId| {
            early[operand]
                || nodes[operand].statements.is_empty()
                || leads_replay[operand] && !leads_replay[id]
        };
        early[id] |= nodes[id].operands().all(is_ready);
    }

    let mut late = descendants(nodes, ids.clone().filter(|&id| may_be_late(id) && gains_depth(id)));
    let mut read_in_loop = vec![false; nodes.len()];
    for id in ids.clone().rev() {
        let reads_little = nodes[id].operands().all(|operand| nodes[operand].len() <= TINY);
        late[id] |= may_be_late(id) && is_tiny(id) && reads_little && !read_in_loop[id];
        if !late[id] {
            nodes[id].operands().for_each(|operand| read_in_loop[operand] = true);
        }
    }

    ids.map(|id| match (leads_replay[id], early[id], late[id]) {
        (true, true, _) => Stage::Prepare,
        (true, false, _) => Stage::Replay,
        (false, true, _) => Stage::Derive,
        (false, false, false) => Stage::Main,
        (false, false, true) => Stage::Collect,
    })
    .collect()
}
