//! Rough times, for choosing between ways to run. They are right within a factor of about three.

use crate::analysis::hoist::Body;
use crate::cpu::Target;
use crate::cpu::kernel::{LARGE_PRODUCT, STREAMING_ROWS};
use crate::ir::access::Access;
use crate::ir::{Node, Op, Statement};

/// One vector instruction among others that do not wait for it.
const INSTRUCTION: f64 = 0.25e-9;
/// One element in a kernel that has no vectors.
const ELEMENT: f64 = 1e-9;
/// Entering a kernel that is not compiled.
const ENTRY: f64 = 20e-9;
/// Handing arrays to the caller, and taking one back.
const CALL_OUT: f64 = 1.5e-6;
/// Copying one byte in or out of the arena.
const BYTE: f64 = 0.1e-9;

/// How many elements `access` touches.
fn distinct_points(statement: &Statement, access: &Access) -> usize {
    let axes = statement.domain.iter().zip(&access.strides);
    axes.filter(|(_, stride)| **stride != 0).map(|(extent, _)| extent).product()
}

/// The points of a product, where a row that only waits for its weights counts as several.
fn product_points(statement: &Statement) -> usize {
    let largest = statement.accesses().map(|access| distinct_points(statement, access)).max().unwrap_or(0);
    statement.work().max(STREAMING_ROWS * largest)
}

fn seconds(nodes: &[Node], node: &Node, statement: &Statement, target: Target) -> f64 {
    let (points, lanes) = (statement.work(), target.lanes(node.dtype));
    let vectors =
        |points: usize, instructions: usize| (points.div_ceil(lanes) * instructions) as f64 * INSTRUCTION;
    let fused = match statement.op {
        Op::CallOut { .. } => {
            let bytes: usize = node.operands().map(|operand| nodes[operand].bytes()).sum();
            return CALL_OUT + (bytes + node.bytes()) as f64 * BYTE;
        }
        Op::Dot { .. } => vectors(product_points(statement).min(4 * points), 1),
        Op::Reduce { .. } => vectors(points, 2),
        Op::Elementwise(function) => vectors(points, function.cost() + 1),
        Op::Gather | Op::Scatter { .. } => {
            // One index may serve a whole run of numbers.
            let indices = distinct_points(statement, &statement.reads[1].access);
            return ENTRY + indices as f64 * ELEMENT / 2.0 + vectors(points, 6);
        }
        Op::Cast => return ENTRY + points as f64 * ELEMENT / 2.0,
        _ => return ENTRY + points as f64 * ELEMENT,
    };
    if target.is_compiled() { fused + INSTRUCTION } else { 3.0 * fused + ENTRY }
}

/// One step on one thread.
pub fn step_seconds(body: &Body, target: Target) -> f64 {
    let nodes = &body.nodes;
    let computing = nodes
        .iter()
        .flat_map(|node| node.statements.iter().map(move |each| seconds(nodes, node, each, target)));
    let streamed =
        body.slices.iter().flatten().chain(&body.stacks).map(|&id| nodes[id].bytes() as f64 * BYTE);
    computing.chain(streamed).sum()
}

/// Whether nearly all of a step is in products that threads can share.
pub fn has_only_large_products(body: &Body) -> bool {
    let (mut large, mut rest) = (0, 0);
    for statement in body.nodes.iter().flat_map(|node| &node.statements) {
        let points = if let Op::Dot { .. } = statement.op { product_points(statement) } else { 0 };
        if points >= LARGE_PRODUCT { large += points } else { rest += points.max(8 * statement.work()) }
    }
    large > 4 * rest
}
