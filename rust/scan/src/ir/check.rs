//! The checks that every later stage relies on.

use super::{DType, Graph, Node, NodeId, Op, Statement};
use crate::error::Error;
use crate::ir::access::Access;

const MOST_AXES: usize = 24;
/// Per value and step. With the other limits it keeps all later arithmetic on offsets far from overflow.
const MOST_ELEMENTS: usize = 1 << 31;
const MOST_POINTS: usize = 1 << 44;
const MOST_NODES: usize = 1 << 17;

type Checked = Result<(), String>;

fn require(holds: bool, problem: &str) -> Checked {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}

fn check_size(what: &str, extents: &[usize], most: usize) -> Checked {
    let size = extents.iter().try_fold(1usize, |size, &extent| size.checked_mul(extent.max(1)));
    if extents.len() > MOST_AXES || size.is_none_or(|size| size > most) {
        return Err(format!(
            "{what} of shape {extents:?} is past the limit of {most} points and {MOST_AXES} axes"
        ));
    }
    Ok(())
}

fn check_limits(graph: &Graph) -> Checked {
    if graph.nodes.len() > MOST_NODES {
        return Err(format!("a step of {} values is past the limit of {MOST_NODES}", graph.nodes.len()));
    }
    graph.nodes.iter().try_for_each(|node| {
        check_size("a value", &node.shape, MOST_ELEMENTS)?;
        node.statements.iter().try_for_each(|each| check_size("an operation", &each.domain, MOST_POINTS))
    })
}

/// Also clears the strides that have no effect, so that equal accesses compare equal.
fn check_access(access: &mut Access, domain: &[usize], len: usize) -> Checked {
    require(access.strides.len() == domain.len(), "an access has the wrong number of strides")?;
    let (mut low, mut high) = (access.offset as i128, access.offset as i128);
    for (stride, &extent) in access.strides.iter_mut().zip(domain) {
        *stride = if extent == 1 { 0 } else { *stride };
        let last = *stride as i128 * (extent as i128 - 1);
        (low, high) = (low + last.min(0), high + last.max(0));
    }
    require(low >= 0 && high < len as i128, "an access is out of bounds")
}

fn check_statement(statement: &mut Statement, dtype: DType, len: usize, earlier: &[Node]) -> Checked {
    let Statement { op, domain, reads, place } = statement;
    if let Op::CallOut { .. } = op {
        require(reads.iter().all(|read| read.node < earlier.len()), "it reads a later node")?;
        let is_whole = domain.is_empty() && statement.accesses().all(|access| *access == Access::default());
        return require(is_whole, "a call-out takes and gives whole nodes");
    }
    require(!domain.contains(&0), "a write is empty")?;
    require(Some(reads.len()) == op.arity(), "an operation has the wrong number of operands")?;
    require(domain.len() >= op.core_axes(), "a domain lacks its core axes")?;
    check_access(place, domain, len)?;
    for (position, read) in reads.iter_mut().enumerate() {
        let source = earlier.get(read.node).ok_or("it reads a later node")?;
        check_access(&mut read.access, domain, source.len())?;
        let expected = match op {
            Op::Cast => source.dtype,
            Op::Gather | Op::Scatter { .. } if position == 1 => DType::I64,
            _ => dtype,
        };
        require(source.dtype == expected, "an operand is of the wrong kind")?;
    }
    let core = &domain[domain.len() - op.core_axes()..];
    match op {
        Op::Elementwise(map) => require(map.suits(dtype), "a function does not suit its kind")?,
        Op::Lu | Op::LuSolve { .. } | Op::LowerSolve { .. } | Op::Cholesky | Op::MatrixExp => {
            require(dtype != DType::I64 && core[0] == core[1], "a matrix is not square, or not of floats")?;
            require(*op != Op::Lu || core[2] == 2, "a factorisation needs two planes")?;
        }
        _ => {}
    }
    statement.squeeze();
    Ok(())
}

fn check_ports(graph: &Graph) -> Checked {
    let node = |id: NodeId| graph.nodes.get(id).ok_or("a port names no node");
    let mut is_port = vec![false; graph.nodes.len()];
    let carried = graph.carries.iter().map(|carry| &carry.node);
    for &id in carried.chain(&graph.slices).chain(&graph.constants) {
        let is_input = node(id)?.statements.is_empty() && node(id)?.literal.is_none();
        require(
            is_input && !std::mem::replace(&mut is_port[id], true),
            "an input is computed, or used twice",
        )?;
    }
    for (node, is_port) in graph.nodes.iter().zip(is_port) {
        let has_value = is_port || node.literal.is_some() || !node.statements.is_empty() || node.len() == 0;
        require(has_value, "a node has no value")?;
    }
    for &id in graph.stacks.iter().chain(&graph.goes_on) {
        node(id)?;
    }
    for &id in &graph.sums {
        require(node(id)?.dtype != DType::I64, "only floats can be summed over steps")?;
    }
    for carry in &graph.carries {
        let (old, new) = (node(carry.node)?, node(carry.next)?);
        require(old.dtype == new.dtype && old.shape == new.shape, "a carry changes its kind or shape")?;
    }
    let replays = graph.carries.iter().any(|carry| carry.replayed);
    require(!replays || graph.goes_on.is_none(), "a program with a replay cannot stop early")?;
    let follows_main = graph.follows_main_carries();
    let is_tangled = graph.carries.iter().any(|carry| carry.replayed && follows_main[carry.next]);
    require(!is_tangled, "a replayed carry depends on one that runs the other way")
}

fn check_node(node: &mut Node, earlier: &[Node]) -> Checked {
    let (dtype, len) = (node.dtype, node.len());
    let has_call_out = node.statements.iter().any(|statement| matches!(statement.op, Op::CallOut { .. }));
    require(node.calls_out() || !has_call_out, "a call-out shares its node")?;
    if let Some(bits) = node.literal {
        let fits = dtype != DType::F32 || u32::try_from(bits).is_ok();
        require(fits && len == 1 && node.statements.is_empty(), "a literal must be one number of its kind")?;
    }
    node.statements.iter_mut().try_for_each(|statement| check_statement(statement, dtype, len, earlier))
}

pub fn check(graph: &mut Graph) -> Result<(), Error> {
    check_limits(graph).map_err(Error::Limit)?;
    for id in 0..graph.nodes.len() {
        let (earlier, rest) = graph.nodes.split_at_mut(id);
        check_node(&mut rest[0], earlier)
            .map_err(|problem| Error::Program(format!("node {id}: {problem}")))?;
    }
    check_ports(graph).map_err(Error::Program)
}
