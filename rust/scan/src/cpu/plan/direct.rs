//! The constants and sums that get no place in the arena outside the loop.
//!
//! A *table* is a constant that the loop only gathers from, such as an embedding, or a sequence that is read as
//! `xs[t]`. A step touches little of it, so it is read where the caller has it. Likewise a total that is a sum as it
//! stands, such as a table's gradient, goes straight to the caller's array.

use crate::analysis::hoist::{Body, Outer};
use crate::ir::access::Access;
use crate::ir::{NodeId, Op, Statement, uses};

/// With fewer numbers to an index, a look-up along the last axis is as quick as along the first.
const LEAST_COLUMN: usize = 16;

/// One of the caller's arrays.
#[derive(Clone, Copy)]
pub struct Direct {
    /// Outside the loop.
    pub node: NodeId,
    /// Among the constants, or among the sums.
    pub port: usize,
    /// Whether the loop has its last axis first, since it looks up columns, as `x[:, :, t]` does.
    pub is_turned: bool,
}

pub struct Directs {
    pub tables: Vec<Direct>,
    /// For each total.
    pub sums: Vec<Option<Direct>>,
}

impl Directs {
    /// It turns the nodes that are better so.
    pub fn find(outer: &mut Outer, body: &mut Body) -> Self {
        let uses = uses(&outer.nodes, &outer.sums);
        let mut is_table: Vec<bool> = uses.iter().map(|&count| count == 0).collect();
        for statement in body.nodes.iter().flat_map(|node| &node.statements) {
            for (position, read) in statement.reads.iter().enumerate() {
                if let Some(id) = body.nodes[read.node].outer {
                    is_table[id] &= (statement.op, position) == (Op::Gather, 0)
                        && read.access.strides.iter().all(|&stride| stride >= 0);
                }
            }
        }
        let table = |(port, node): (usize, &Option<NodeId>)| {
            let node = node.filter(|&id| is_table[id])?;
            let inside = body.nodes.iter().position(|each| each.outer == Some(node))?;
            Some(Direct { node, port, is_turned: turn(body, inside) })
        };
        let tables = outer.constants.iter().enumerate().filter_map(table).collect();
        let sum = |(total, &node): (usize, &NodeId)| {
            let port = outer.sums.iter().position(|&sum| sum == node).filter(|_| uses[node] == 1)?;
            Some(Direct { node, port, is_turned: turn(body, body.totals[total]) })
        };
        let directs = Self { tables, sums: outer.totals.iter().enumerate().map(sum).collect() };
        directs
            .all()
            .filter(|each| each.is_turned)
            .for_each(|each| outer.nodes[each.node].shape.rotate_right(1));
        directs
    }

    pub fn all(&self) -> impl Iterator<Item = &Direct> {
        self.tables.iter().chain(self.sums.iter().flatten())
    }

    pub fn has(&self, node: NodeId) -> bool {
        self.all().any(|each| each.node == node)
    }
}

/// Whether `access` has one index pick many numbers, each from a row of `width`.
fn picks_column(statement: &Statement, access: &Access, width: usize) -> bool {
    let (Op::Gather | Op::Scatter { .. }, Some((1, others))) = (statement.op, access.strides.split_last())
    else {
        return false;
    };
    let axes = statement.domain.iter().zip(others).zip(&statement.reads[1].access.strides);
    let column = axes.filter(|&((_, &own), &index)| own != 0 && index == 0).map(|((&extent, _), _)| extent);
    statement.domain.last() == Some(&width)
        && others.iter().chain([&access.offset]).all(|distance| distance % width as isize == 0)
        && column.product::<usize>() >= LEAST_COLUMN
}

/// Puts the last axis of a table or a total first if every use of it picks columns, and says whether it did.
fn turn(body: &mut Body, id: NodeId) -> bool {
    let Some(&width @ 2..) = body.nodes[id].shape.last() else { return false };
    let mut users = Vec::new();
    for (user, node) in body.nodes.iter().enumerate() {
        for (position, statement) in node.statements.iter().enumerate() {
            let read = statement.reads.iter().find(|read| read.node == id).map(|read| &read.access);
            match read.or((user == id).then_some(&statement.place)) {
                Some(access) if picks_column(statement, access, width) => users.push((user, position)),
                Some(_) => return false,
                None => {}
            }
        }
    }
    let height = (body.nodes[id].len() / width) as isize;
    for (user, position) in users {
        let statement = &mut body.nodes[user].statements[position];
        let access = if user == id { &mut statement.place } else { &mut statement.reads[0].access };
        access.strides.pop();
        access
            .strides
            .iter_mut()
            .chain([&mut access.offset])
            .for_each(|distance| *distance /= width as isize);
        access.strides.push(height);
    }
    body.nodes[id].shape.rotate_right(1);
    true
}
