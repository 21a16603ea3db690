//! Cuts the body down to a few rows, and says how its ports line up with the whole arrays.

use std::collections::HashMap;

use smallvec::smallvec;

use super::direct::Direct;
use super::layout::is_faster_in_lanes;
use crate::analysis::hoist::Body;
use crate::analysis::rows::Split;
use crate::cpu::Target;
use crate::cpu::kernel::Space;
use crate::ir::access::{Access, Axis, coalesce};
use crate::ir::{Node, NodeId, Read, Statement};

/// Where the rows go in a tile's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Where they are in the whole arrays.
    Natural,
    /// Innermost, so that the vector lanes hold different rows. For rows of a few numbers.
    RowsInLanes,
}

/// How a buffer of the tile lines up with a whole array.
#[derive(Clone, Debug, Default)]
pub struct Window {
    /// Of each loop: its extent, its stride in the tile, and the axis of the array with the indices that it skips.
    loops: Vec<(usize, isize, usize, usize)>,
    /// The axis of the array that holds the rows, and how many of its indices make one.
    rows: Option<(usize, usize)>,
    /// How many axes the array has, apart from one for time.
    pub rank: usize,
}

impl Window {
    pub fn whole(shape: &[usize]) -> Self {
        let strides = Access::dense(shape).strides;
        Self {
            loops: (0..shape.len()).map(|axis| (shape[axis], strides[axis], axis, 1)).collect(),
            rows: None,
            rank: shape.len(),
        }
    }

    pub fn is_split(&self) -> bool {
        self.rows.is_some()
    }

    /// The extent of its first loop, which is that of the rows if it has any, and the points of the others.
    pub fn outer_and_inner(&self) -> [usize; 2] {
        let mut extents = self.loops.iter().map(|&(extent, ..)| extent);
        [extents.next().unwrap_or(1), extents.product()]
    }

    /// For an array of these `strides`: the offset of the tile that starts at `row`, and loops whose two strides are
    /// those of the array and of the tile.
    pub fn onto(&self, strides: &[isize], row: usize) -> (isize, Vec<Axis>) {
        let axes = self.loops.iter().map(|&(extent, local, axis, skip)| Axis {
            extent,
            strides: smallvec![strides[axis] * skip as isize, local],
        });
        let offset = self.rows.map_or(0, |(axis, skip)| strides[axis] * (skip * row) as isize);
        (offset, coalesce(axes.collect()))
    }
}

/// The tile's own copy of its rows of a value from outside the loop.
#[derive(Clone, Debug)]
pub struct Excerpt {
    pub node: NodeId,
    /// Of a node of the outer graph.
    pub source: Read,
    pub window: Window,
}

pub struct Tile {
    pub body: Body,
    pub layout: Layout,
    pub windows: HashMap<NodeId, Window>,
    pub excerpts: Vec<Excerpt>,
    /// The nodes that stand for tables.
    pub tables: Vec<(NodeId, Space)>,
}

struct Cutter<'a> {
    body: &'a Body,
    split: &'a Split,
    outer_tables: &'a [Direct],
    rows: usize,
    layout: Layout,
    excerpts: Vec<Excerpt>,
    tables: Vec<(NodeId, Space)>,
    new_nodes: Vec<Node>,
    known_excerpts: HashMap<(Read, Vec<usize>, usize), Read>,
}

impl Cutter<'_> {
    /// `domain` with a new first axis for the rows, which `axis` no longer spans.
    fn domain(&self, domain: &[usize], axis: usize) -> Vec<usize> {
        let mut cut = [&[self.rows], domain].concat();
        cut[axis + 1] /= self.split.count;
        cut
    }

    fn access(&self, node: NodeId, access: &Access) -> Access {
        let Some(stride) = self.split.strides[node].map(|stride| stride as isize) else {
            return Access { offset: access.offset, strides: [&[0], &access.strides[..]].concat() };
        };
        let (all_rows, rows) = (stride * self.split.count as isize, self.rows as isize);
        let (row_stride, spacing) = if self.layout == Layout::Natural { (stride, 1) } else { (1, rows) };
        let moved = |distance: isize| distance / all_rows * stride * rows + distance % all_rows * spacing;
        let strides = [row_stride].into_iter().chain(access.strides.iter().copied().map(moved)).collect();
        Access { offset: moved(access.offset), strides }
    }

    fn window_of(&self, cut: &[usize], local: &[isize], axis: usize) -> Window {
        let per_row = cut[axis + 1];
        let rest = (1..cut.len()).map(|at| (cut[at], local[at], at - 1, 1));
        let loops = [(self.rows, local[0], axis, per_row)].into_iter().chain(rest).collect();
        Window { loops, rows: Some((axis, per_row)), rank: cut.len() - 1 }
    }

    fn window(&self, id: NodeId) -> Window {
        let shape = &self.body.nodes[id].shape;
        let dense = Access::dense(shape);
        match self.split.axis_of(id, shape, &dense) {
            Some(axis) => self.window_of(&self.domain(shape, axis), &self.access(id, &dense).strides, axis),
            None => Window::whole(shape),
        }
    }

    fn add_node(&mut self, node: Node) -> NodeId {
        self.new_nodes.push(node);
        self.body.nodes.len() + self.new_nodes.len() - 1
    }

    fn table_number(&self, id: NodeId) -> Option<usize> {
        self.outer_tables.iter().position(|table| Some(table.node) == self.body.nodes[id].outer)
    }

    fn rows_of_table(&mut self, read: &Read, number: usize, domain: &[usize], axis: usize) -> Read {
        let table = self.body.nodes[read.node].clone();
        let row_stride = read.access.strides[axis] * (domain[axis] / self.split.count) as isize;
        let space = Space::Table { number, row_bytes: row_stride as usize * table.dtype.bytes() };
        let node = self.add_node(table);
        self.tables.push((node, space));
        let strides = [&[row_stride], &read.access.strides[..]].concat();
        Read { node, access: Access { offset: read.access.offset, strides } }
    }

    fn excerpt(&mut self, read: &Read, outer: NodeId, domain: &[usize], axis: usize) -> Read {
        let mut cut = self.domain(domain, axis);
        for (extent, &stride) in cut[1..].iter_mut().zip(&read.access.strides) {
            *extent = if stride == 0 { 1 } else { *extent };
        }
        let key = (read.clone(), cut.clone(), axis);
        if let Some(known) = self.known_excerpts.get(&key) {
            return known.clone();
        }
        let row_stride = match self.layout {
            Layout::Natural => read.access.strides[axis].abs() * cut[axis + 1] as isize,
            Layout::RowsInLanes => 0,
        };
        let mut innermost_first: Vec<usize> = (0..cut.len()).filter(|&at| cut[at] > 1).collect();
        innermost_first
            .sort_by_key(|&at| if at == 0 { row_stride } else { read.access.strides[at - 1].abs() });
        let (mut strides, mut len) = (vec![0; cut.len()], 1);
        for at in innermost_first {
            strides[at] = len as isize;
            len *= cut[at];
        }
        let node = self.add_node(Node::input(self.body.nodes[read.node].dtype, vec![len]));
        let source = Read { node: outer, access: read.access.clone() };
        self.excerpts.push(Excerpt { node, source, window: self.window_of(&cut, &strides, axis) });
        self.known_excerpts.entry(key).or_insert(Read { node, access: Access { offset: 0, strides } }).clone()
    }

    fn statement(&mut self, id: NodeId, statement: &Statement, axis: usize) -> Statement {
        let reads = statement.reads.iter().map(|read| match self.body.nodes[read.node].outer {
            Some(outer) if read.access.strides[axis] != 0 => match self.table_number(read.node) {
                Some(number) => self.rows_of_table(read, number, &statement.domain, axis),
                None => self.excerpt(read, outer, &statement.domain, axis),
            },
            _ => Read { node: read.node, access: self.access(read.node, &read.access) },
        });
        let reads = reads.collect();
        let (domain, place) = (self.domain(&statement.domain, axis), self.access(id, &statement.place));
        let mut cut = Statement { op: statement.op, domain, reads, place };
        cut.squeeze();
        cut
    }

    fn node(&mut self, id: NodeId) -> Node {
        let mut node = self.body.nodes[id].clone();
        self.tables.extend(self.table_number(id).map(|number| (id, Space::Table { number, row_bytes: 0 })));
        if self.split.strides[id].is_some() {
            node.shape = vec![node.len() / self.split.count * self.rows];
        }
        for (statement, axis) in node.statements.iter_mut().zip(&self.split.axes[id]) {
            if let Some(axis) = *axis {
                *statement = self.statement(id, statement, axis);
            }
        }
        node
    }
}

impl Tile {
    /// `rows` rows of the body, in whichever layout looks faster.
    pub fn new(body: &Body, tables: &[Direct], split: &Split, rows: usize, target: Target) -> Self {
        let natural = Self::cut(body, tables, split, rows, Layout::Natural);
        if rows == 1 {
            return natural;
        }
        let in_lanes = Self::cut(body, tables, split, rows, Layout::RowsInLanes);
        if is_faster_in_lanes(&natural, &in_lanes, target) { in_lanes } else { natural }
    }

    fn cut(body: &Body, outer_tables: &[Direct], split: &Split, rows: usize, layout: Layout) -> Self {
        let (excerpts, tables, new_nodes, known_excerpts) = Default::default();
        let mut cutter =
            Cutter { body, split, outer_tables, rows, layout, excerpts, tables, new_nodes, known_excerpts };
        let mut nodes: Vec<Node> = (0..body.nodes.len()).map(|id| cutter.node(id)).collect();
        let windows = body.ports().map(|id| (id, cutter.window(id))).collect();
        nodes.append(&mut cutter.new_nodes);
        Self {
            body: Body { nodes, ..body.clone() },
            layout,
            windows,
            excerpts: cutter.excerpts,
            tables: cutter.tables,
        }
    }
}
