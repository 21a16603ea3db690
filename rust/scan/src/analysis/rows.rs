//! Finds *rows*: slices of the state that never meet, so that each can go through all of time by itself.
//!
//! A node is split if its elements fall into `count` rows, `stride` apart: element `e` is in row
//! `e / stride % count`. A write is split if one axis of its domain steps through the rows of all that it
//! touches. Each fact implies the others next to it, so one guess at a carry spreads through the whole body.

use super::hoist::Body;
use crate::ir::access::{Access, reach};
use crate::ir::{Node, NodeId, Statement};

#[derive(Clone, Debug)]
pub struct Split {
    pub count: usize,
    /// For each node. One that is not split is computed whole by every tile, or is a total over all rows.
    pub strides: Vec<Option<usize>>,
    /// For each write of each node.
    pub axes: Vec<Vec<Option<usize>>>,
}

/// The node behind each access of a write, but for those outside the loop, which any tile may read at will.
fn accesses<'a>(
    body: &'a Body,
    id: NodeId,
    statement: &'a Statement,
) -> impl Iterator<Item = (NodeId, &'a Access)> {
    let reads = statement.reads.iter().map(|read| (read.node, &read.access));
    reads.filter(|&(node, _)| body.nodes[node].outer.is_none()).chain([(id, &statement.place)])
}

impl Split {
    /// One row that holds everything.
    pub fn none(body: &Body) -> Self {
        let axes = body.nodes.iter().map(|node| vec![None; node.statements.len()]).collect();
        Self { count: 1, strides: vec![None; body.nodes.len()], axes }
    }

    /// Every way to split along an axis of the largest state, outermost first. A call-out needs all rows at once.
    pub fn candidates(body: &Body) -> Vec<Self> {
        let mut splits = Self::guesses(body, |split| split.holds(body));
        splits.retain(|split| {
            let (shared, repeated) = split.work(body);
            repeated < shared / 4
        });
        splits
    }

    /// What follows from each axis of the largest state, as far as it `is_sound`.
    pub fn guesses(body: &Body, is_sound: impl Fn(&Self) -> bool) -> Vec<Self> {
        let mut states: Vec<NodeId> = body.carries.iter().map(|carry| carry.node).collect();
        states.sort_by_key(|&id| std::cmp::Reverse(body.nodes[id].len()));
        states.extend(&body.stacks);
        states.retain(|&id| body.nodes[id].len() > 1);
        let Some(&first) = states.first().filter(|_| !body.nodes.iter().any(Node::calls_out)) else {
            return Vec::new();
        };
        let along = |(axis, &count): (usize, &usize)| {
            let mut split = (count > 1)
                .then(|| Self { count, ..Self::none(body) })?
                .spread(body, first, axis)
                .filter(&is_sound)?;
            for &id in &states {
                let axis = body.nodes[id].shape.iter().position(|&extent| extent == count);
                if let (None, Some(axis)) = (split.strides[id], axis) {
                    split = split.clone().spread(body, id, axis).filter(&is_sound).unwrap_or(split);
                }
            }
            Some(split)
        };
        body.nodes[first].shape.iter().enumerate().filter_map(along).collect()
    }

    /// The work that tiles share out, and the work that each of them repeats.
    pub fn work(&self, body: &Body) -> (usize, usize) {
        let statements =
            body.nodes.iter().zip(&self.axes).flat_map(|(node, axes)| node.statements.iter().zip(axes));
        statements.fold((0, 0), |(shared, repeated), (statement, axis)| match axis {
            Some(_) => (shared + statement.work(), repeated),
            None => (shared, repeated + statement.work()),
        })
    }

    /// The axis of `domain` along which `access` steps through the rows of `node`.
    pub fn axis_of(&self, node: NodeId, domain: &[usize], access: &Access) -> Option<usize> {
        let all_rows = (self.strides[node]? * self.count) as isize;
        let covers = |(&extent, &stride): (&usize, &isize)| {
            extent.is_multiple_of(self.count) && stride * extent as isize == all_rows
        };
        domain.iter().zip(&access.strides).position(covers)
    }

    /// Whether `id` is a total to which every row adds.
    pub fn is_partial(&self, id: NodeId) -> bool {
        self.strides[id].is_none() && self.axes[id].iter().any(Option::is_some)
    }

    fn spread(mut self, body: &Body, seed: NodeId, axis: usize) -> Option<Self> {
        self.strides[seed] = Some(Access::dense(&body.nodes[seed].shape).strides[axis] as usize);
        let ids = 0..body.nodes.len();
        loop {
            let known = self.strides.iter().flatten().count();
            for carry in &body.carries {
                let stride = self.strides[carry.node].or(self.strides[carry.next]);
                self.strides[carry.node] = stride;
                self.strides[carry.next] = self.strides[carry.next].or(stride);
            }
            for id in ids.clone().chain(ids.clone().rev()) {
                for position in 0..body.nodes[id].statements.len() {
                    self.spread_through(body, id, position)?;
                }
            }
            if self.strides.iter().flatten().count() == known {
                return Some(self);
            }
        }
    }

    fn spread_through(&mut self, body: &Body, id: NodeId, position: usize) -> Option<()> {
        let statement = &body.nodes[id].statements[position];
        let known = accesses(body, id, statement).find(|&(node, _)| self.strides[node].is_some());
        let (None, Some((node, access))) = (self.axes[id][position], known) else { return Some(()) };
        let free_axes = statement.domain.len() - statement.op.core_axes();
        let axis = self.axis_of(node, &statement.domain[..free_axes], access)?;
        self.axes[id][position] = Some(axis);
        for (node, access) in accesses(body, id, statement).filter(|(_, access)| access.strides[axis] != 0) {
            let stride = usize::try_from(access.strides[axis]).ok()? * (statement.domain[axis] / self.count);
            self.strides[node].get_or_insert(stride);
        }
        Some(())
    }

    /// Whether `access` stays in row `r` of `node` wherever `axis` is in its `r`-th part.
    fn keeps_rows_apart(&self, node: NodeId, domain: &[usize], access: &Access, axis: usize) -> bool {
        let Some(stride) = self.strides[node] else { return access.strides[axis] == 0 };
        let all_rows = (stride * self.count) as isize;
        let mut one_row = domain.to_vec();
        one_row[axis] /= self.count;
        let within: Vec<isize> = access.strides.iter().map(|stride| stride % all_rows).collect();
        let ((low, high), start) = (reach(&one_row, &within), access.offset % all_rows);
        access.strides[axis] * one_row[axis] as isize == stride as isize
            && start + low >= 0
            && start + high < stride as isize
    }

    fn holds(&self, body: &Body) -> bool {
        let node_holds = |(id, node): (NodeId, &Node)| {
            let divides =
                self.strides[id].is_none_or(|stride| node.len().is_multiple_of(stride * self.count));
            let is_partial = self.is_partial(id);
            let write_holds = |(statement, axis): (&Statement, &Option<usize>)| match *axis {
                Some(axis) => accesses(body, id, statement)
                    .all(|(node, access)| self.keeps_rows_apart(node, &statement.domain, access, axis)),
                None => !is_partial,
            };
            divides
                && (!is_partial || body.totals.contains(&id))
                && node.statements.iter().zip(&self.axes[id]).all(write_holds)
        };
        let has_row_axis = |id: NodeId| {
            let shape = &body.nodes[id].shape;
            self.strides[id].is_none() || self.axis_of(id, shape, &Access::dense(shape)).is_some()
        };
        body.nodes.iter().enumerate().all(node_holds)
            && body.ports().all(has_row_axis)
            && body.carries.iter().all(|carry| self.strides[carry.node] == self.strides[carry.next])
    }
}
