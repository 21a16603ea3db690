//! Takes out of the loop the work that is far cheaper for all steps at once: products with weights.

use super::Selection;
use crate::analysis::hoist::Body;
use crate::analysis::stage::{Stage, is_product};
use crate::ir::access::Axis;
use crate::ir::{DType, Node, NodeId, Op, ancestors, descendants};

/// A smaller product gains less from the library than its launch and its operands' trip through memory cost.
const LEAST_PRODUCT_POINTS: usize = 1 << 14;
const LEAST_PRODUCT_SIDE: usize = 4;
/// In the loop each row has a copy of a total, which must not be a whole table of embeddings.
const MOST_SCATTERED_TOTAL: usize = 1 << 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Early,
    Loop,
    Late,
}

/// Whether a `Dot` over these loops is a matrix product of some size.
pub fn prefers_library(dtype: DType, axes: Vec<Axis>, _: [bool; 2]) -> bool {
    let side = |still: usize| -> usize {
        let spans = |axis: &&Axis| (0..3).all(|operand| (axis.strides[operand] == 0) == (operand == still));
        axes.iter().filter(spans).map(|axis| axis.extent).product()
    };
    let sides = [0, 1, 2].map(side);
    dtype != DType::I64
        && sides.iter().all(|&side| side >= LEAST_PRODUCT_SIDE)
        && sides.iter().product::<usize>() >= LEAST_PRODUCT_POINTS
}

pub struct Partition {
    pub parts: Vec<Part>,
}

impl Partition {
    pub fn new(body: &Body) -> Self {
        let nodes = &body.nodes;
        let follows = descendants(nodes, body.carries.iter().map(|carry| carry.node));
        let leads = ancestors(nodes, body.carries.iter().map(|carry| carry.next));
        let gains = |&id: &NodeId| {
            let is_total = body.totals.contains(&id);
            nodes[id].statements.iter().any(|statement| match statement.op {
                Op::Scatter { .. } => is_total && nodes[id].len() > MOST_SCATTERED_TOTAL,
                _ => {
                    (is_total || statement.reads.iter().any(|read| nodes[read.node].outer.is_some()))
                        && is_product(nodes, id, statement, Stage::Derive, is_total, prefers_library)
                }
            })
        };
        let gainers: Vec<NodeId> = (0..nodes.len()).filter(gains).collect();
        let early = ancestors(nodes, gainers.iter().copied().filter(|&id| !follows[id]));
        let late = descendants(nodes, gainers.iter().copied().filter(|&id| follows[id] && !leads[id]));
        let part = |id: NodeId| match (early[id] || body.slices.contains(&Some(id)), late[id]) {
            (true, _) => Part::Early,
            (false, true) => Part::Late,
            (false, false) => Part::Loop,
        };
        Self { parts: (0..nodes.len()).map(part).collect() }
    }

    /// The loop alone. What it takes from the early part are its slices, and what it leaves are its stacks.
    pub fn loop_body(&self, body: &Body) -> Body {
        let is_inside = |id: NodeId| self.parts[id] == Part::Loop;
        let Selection { nodes, kept: is_left } = Selection::new(&body.nodes, is_inside, &body.stacks);
        let mut is_read = vec![false; nodes.len()];
        let nexts = body.carries.iter().map(|carry| carry.next);
        nodes.iter().flat_map(Node::operands).chain(nexts).for_each(|id| is_read[id] = true);
        let varying = || (0..nodes.len()).filter(|&id| nodes[id].outer.is_none());
        Body {
            slices: varying().filter(|&id| is_read[id] && !is_inside(id)).map(Some).collect(),
            stacks: varying().filter(|&id| is_left[id] && is_inside(id)).collect(),
            totals: body.totals.iter().copied().filter(|&id| is_inside(id)).collect(),
            nodes,
            ..body.clone()
        }
    }
}
