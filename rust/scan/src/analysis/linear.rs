//! Proves that a step is linear in its carries, `next = A · carry + b`, and finds the diagonal blocks of `A`.
//!
//! `A` and `b` may be any functions of the slices and constants. Only the operations are looked at, never values.

use std::convert::Infallible;

use blocksparse_simd::memory;
use smallvec::smallvec;

use super::instruction::axes_of;
use crate::ir::access::{Axis, walk};
use crate::ir::{DType, Graph, Node, NodeId, Op, Program, Statement, ancestors, descendants};

/// Finding the groups visits every point of the recurrence. Past this many it gives up.
const MOST_POINTS: usize = 1 << 28;
/// The label of an element that no carry reaches.
const FREE: u32 = u32::MAX;

/// A graph whose carries are all linear.
pub struct Linear {
    /// For each node, whether it is a carry, or lies between one and a next carry.
    pub recurs: Vec<bool>,
    /// For each element of each carry, its group. A new element depends only on the old ones of its group.
    /// Groups are numbered in the order that they first appear.
    pub groups: Vec<u32>,
}

/// The operands of a statement of the recurrence in which it is linear. The others do not depend on a carry.
pub fn linear_operands(nodes: &[Node], recurs: &[bool], statement: &Statement) -> Option<Vec<usize>> {
    match statement.op {
        Op::Cast if nodes[statement.reads[0].node].dtype != DType::I64 => Some(vec![0]),
        _ => statement.linear_operands(|node| recurs[node]),
    }
}

/// Disjoint sets of carry elements. Each is named by its lowest.
struct Sets(Vec<u32>);

impl Sets {
    fn find(&mut self, mut element: u32) -> u32 {
        while self.0[element as usize] != element {
            let above = self.0[self.0[element as usize] as usize];
            self.0[element as usize] = above;
            element = above;
        }
        element
    }

    fn join(&mut self, a: u32, b: u32) -> u32 {
        if a == FREE || b == FREE || a == b {
            return a.min(b);
        }
        let (a, b) = (self.find(a), self.find(b));
        self.0[a.max(b) as usize] = a.min(b);
        a.min(b)
    }
}

/// Loops over every pair of a written element and an element of operand `position` that it may depend on.
fn pairs(statement: &Statement, position: usize) -> Vec<Axis> {
    let mut axes =
        axes_of(&statement.domain, vec![&statement.place.strides, &statement.reads[position].access.strides]);
    if let (Op::Running { .. }, Some(core)) = (statement.op, axes.last_mut()) {
        let earlier =
            Axis { extent: core.extent, strides: smallvec![0, std::mem::take(&mut core.strides[1])] };
        axes.push(earlier);
    }
    axes
}

impl Linear {
    pub fn find(graph: &Graph) -> Option<Self> {
        let (nodes, carries) = (&graph.nodes, &graph.carries);
        let mut recurs = descendants(nodes, carries.iter().map(|carry| carry.node));
        let leads = ancestors(nodes, carries.iter().flat_map(|carry| [carry.node, carry.next]));
        recurs.iter_mut().zip(leads).for_each(|(recurs, leads)| *recurs &= leads);

        let elements: usize = carries.iter().map(|carry| nodes[carry.node].len()).sum();
        let mut points = elements;
        // Each is a node, a statement, and an operand of it that depends on a carry.
        let mut edges: Vec<(NodeId, &Statement, usize)> = Vec::new();
        for (id, node) in nodes.iter().enumerate().filter(|&(id, _)| recurs[id]) {
            if node.dtype == DType::I64 {
                return None;
            }
            for statement in &node.statements {
                for position in linear_operands(nodes, &recurs, statement)? {
                    if recurs[statement.reads[position].node] {
                        let extents = pairs(statement, position).into_iter().map(|axis| axis.extent);
                        points = points.saturating_add(extents.fold(1, usize::saturating_mul));
                        edges.push((id, statement, position));
                    }
                }
            }
        }
        if points > MOST_POINTS || carries.iter().any(|carry| carry.replayed) {
            return None;
        }

        let mut sets = Sets(memory::collect(0..elements as u32));
        let mut labels: Vec<Vec<u32>> = vec![Vec::new(); nodes.len()];
        let mut all = 0..elements as u32;
        for carry in carries {
            labels[carry.node] = memory::collect(all.by_ref().take(nodes[carry.node].len()));
        }
        for (id, statement, position) in edges {
            let (read, (earlier, own)) = (&statement.reads[position], labels.split_at_mut(id));
            if own[0].is_empty() {
                own[0] = memory::filled(FREE, nodes[id].len());
            }
            let mut offsets = [statement.place.offset, read.access.offset];
            let Ok(()) = walk::<Infallible>(&pairs(statement, position), &mut offsets, &mut |offsets| {
                let label = &mut own[0][offsets[0] as usize];
                *label = sets.join(*label, earlier[read.node][offsets[1] as usize]);
                Ok(())
            });
        }
        for carry in carries {
            for (&old, &new) in labels[carry.node].iter().zip(&labels[carry.next]) {
                sets.join(old, new);
            }
        }

        let (mut groups, mut count) = (memory::filled(0, elements), 0);
        for element in 0..elements {
            let first = sets.find(element as u32) as usize;
            groups[element] = if first == element { count } else { groups[first] };
            count += u32::from(first == element);
        }
        Some(Self { recurs, groups })
    }
}

/// The group of each element of the carries, one carry after another, if the step is linear in them.
pub fn linear_groups(program: &Program) -> Option<Vec<u32>> {
    Linear::find(&program.0).map(|linear| linear.groups)
}
