//! Cuts long sums into blocks, so that their error grows with the logarithm of their length, as torch's does.
//!
//! A sum of `[4096]` becomes a sum of `[16, 256]` along its rows into a new node, and a sum of that node.

use super::instruction::axes_of;
use crate::ir::access::{Access, Axis, coalesce, volume};
use crate::ir::{DType, Node, NodeId, Op, Read, Reduction, Statement};

/// The additions in a row that one running value takes in a block. A sum of up to twice as many is left whole.
const CHAIN: usize = 32;
/// The same for a matrix product, which torch too adds up in long runs.
const PRODUCT_CHAIN: usize = 256;
/// A running value that has no lanes beside it takes fewer, since its block needs no sum across lanes to pay for.
const LONE_CHAIN: usize = 16;
/// A sum over adjacent elements is spread over at least this many running values.
const LANES: usize = 8;

/// The loops of a sum, with the place's stride first. Each block is `inner` by `length` steps along `cut`.
struct Blocks {
    /// The loops that are not summed over, and those that are left to the second sum.
    outer: Vec<Axis>,
    cut: Axis,
    length: usize,
    inner: Vec<Axis>,
}

impl Blocks {
    fn find(statement: &Statement) -> Option<Self> {
        let strides = statement.accesses().map(|access| &access.strides[..]).collect();
        let (mut summed, mut outer): (Vec<Axis>, Vec<Axis>) =
            coalesce(axes_of(&statement.domain, strides)).into_iter().partition(|axis| axis.strides[0] == 0);
        let widest = |axis: &Axis| axis.strides.iter().map(|stride| stride.unsigned_abs()).max();
        summed.sort_by_key(|axis| std::cmp::Reverse(widest(axis)));
        let innermost = summed.last()?;
        let lanes = if innermost.strides.iter().all(|stride| matches!(stride, 0 | 1)) { LANES } else { 1 };
        let is_product = statement.reads.len() == 2 && outer.iter().any(|axis| axis.strides.contains(&0));
        let mut room = lanes.min(innermost.extent) * if is_product { PRODUCT_CHAIN } else { CHAIN };
        if summed.iter().map(|axis| axis.extent).product::<usize>() <= 2 * room {
            return None;
        }
        if room == CHAIN {
            room = LONE_CHAIN;
        }
        let mut inner = Vec::new();
        while let Some(axis) = summed.pop_if(|axis| axis.extent <= room) {
            room /= axis.extent;
            inner.insert(0, axis);
        }
        let cut = summed.pop()?;
        outer.append(&mut summed);
        Some(Self { outer, cut, length: room, inner })
    }

    /// The node of the sums of the blocks, and the statement that adds those up in place of `statement`.
    fn apply(&self, statement: &Statement, dtype: DType, id: NodeId) -> (Node, Statement) {
        // The blocks go outside, which keeps the loops that are not summed over dense.
        let mut outer: Vec<&Axis> = self.outer.iter().collect();
        outer.sort_by_key(|axis| (axis.strides[0] != 0, std::cmp::Reverse(axis.strides[0].abs())));
        let shape: Vec<usize> = [self.cut.extent.div_ceil(self.length)]
            .into_iter()
            .chain(outer.iter().map(|axis| axis.extent))
            .collect();
        let dense = Access::dense(&shape);
        let run_of_blocks = |first: usize, count: usize, length: usize| {
            let read = |(position, read): (usize, &Read)| {
                let along = self.cut.strides[position + 1];
                let block = along * self.length as isize;
                let rest = outer.iter().copied().chain([&self.cut]).chain(&self.inner);
                let strides =
                    [block].into_iter().chain(rest.map(|axis| axis.strides[position + 1])).collect();
                Read {
                    node: read.node,
                    access: Access { offset: read.access.offset + first as isize * block, strides },
                }
            };
            let within = [length].into_iter().chain(self.inner.iter().map(|axis| axis.extent));
            let domain: Vec<usize> =
                [count].into_iter().chain(shape[1..].iter().copied()).chain(within).collect();
            let mut place = Access { offset: (first * volume(&shape[1..])) as isize, ..dense.clone() };
            place.strides.resize(domain.len(), 0);
            let op = match statement.op {
                Op::Dot { .. } => Op::Dot { onto: false },
                _ => Op::Reduce { fold: Reduction::Sum, onto: false },
            };
            let mut sums = Statement {
                op,
                domain,
                reads: statement.reads.iter().enumerate().map(read).collect(),
                place,
            };
            sums.squeeze();
            sums
        };
        let (whole, rest) = (self.cut.extent / self.length, self.cut.extent % self.length);
        let mut statements = vec![run_of_blocks(0, whole, self.length)];
        statements.extend((rest > 0).then(|| run_of_blocks(whole, 1, rest)));

        let onto = matches!(statement.op, Op::Dot { onto: true } | Op::Reduce { onto: true, .. });
        let strides = [0].into_iter().chain(outer.iter().map(|axis| axis.strides[0])).collect();
        let total = Statement {
            op: Op::Reduce { fold: Reduction::Sum, onto },
            domain: shape.clone(),
            reads: vec![Read { node: id, access: dense }],
            place: Access { offset: statement.place.offset, strides },
        };
        (Node { statements, disjoint: true, ..Node::input(dtype, shape) }, total)
    }
}

/// The nodes with the new ones among them, and where each old one has gone. A statement that `is_exempt` stays.
pub fn block_long_sums(
    nodes: &[Node],
    is_exempt: impl Fn(NodeId, &Statement) -> bool,
) -> (Vec<Node>, Vec<NodeId>) {
    let (mut blocked, mut moved) = (Vec::new(), vec![None; nodes.len()]);
    for (id, old) in nodes.iter().enumerate() {
        if moved[id].is_some() {
            continue;
        }
        let mut node = old.clone();
        for (statement, original) in node.statements.iter_mut().zip(&old.statements) {
            for read in &mut statement.reads {
                // A tile's excerpts are inputs that come after their readers.
                read.node = *moved[read.node].get_or_insert_with(|| {
                    blocked.push(nodes[read.node].clone());
                    blocked.len() - 1
                });
            }
            let is_sum = matches!(statement.op, Op::Dot { .. } | Op::Reduce { fold: Reduction::Sum, .. });
            if is_sum && node.dtype != DType::I64 && !is_exempt(id, original) {
                while let Some(blocks) = Blocks::find(statement) {
                    let (sums, total) = blocks.apply(statement, node.dtype, blocked.len());
                    blocked.push(sums);
                    *statement = total;
                }
            }
        }
        moved[id] = Some(blocked.len());
        blocked.push(node);
    }
    (blocked, moved.into_iter().flatten().collect())
}
