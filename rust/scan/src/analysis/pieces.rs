//! The programs that let pieces of time run side by side, for a step that is linear in its carries.

use super::linear::{Linear, linear_operands};
use crate::ir::access::Access;
use crate::ir::{Carry, DType, Elementwise, Graph, Node, NodeId, Op, Read, Reduction, Statement};

fn push(graph: &mut Graph, node: Node) -> NodeId {
    graph.nodes.push(node);
    graph.nodes.len() - 1
}

fn push_literal(graph: &mut Graph, dtype: DType, value: f64) -> NodeId {
    push(graph, Node { literal: Some(dtype.bits(value)), ..Node::input(dtype, Vec::new()) })
}

/// A node of the shape of `like`, from operands that have that shape too or are literals.
fn push_elementwise(graph: &mut Graph, function: Elementwise, operands: &[NodeId], like: NodeId) -> NodeId {
    let mut node = Node::elementwise(Op::Elementwise(function), like, &graph.nodes[like]);
    for statement in &mut node.statements {
        let read = |&node: &NodeId| match graph.nodes[node].literal {
            Some(_) => everywhere(node, &statement.domain),
            None => Read { node, access: statement.place.clone() },
        };
        statement.reads = operands.iter().map(read).collect();
    }
    push(graph, node)
}

fn everywhere(literal: NodeId, domain: &[usize]) -> Read {
    Read { node: literal, access: Access { offset: 0, strides: vec![0; domain.len()] } }
}

/// Gives each node that `is_wide` a new first axis of `count`. All that read such a node must be wide too.
fn widen(nodes: &mut [Node], is_wide: &[bool], count: usize) {
    let strides: Vec<isize> = nodes
        .iter()
        .zip(is_wide)
        .map(|(node, &is_wide)| if is_wide { node.len() as isize } else { 0 })
        .collect();
    for (id, node) in nodes.iter_mut().enumerate().filter(|&(id, _)| is_wide[id]) {
        node.shape.insert(0, count);
        for statement in &mut node.statements {
            statement.domain.insert(0, count);
            statement.place.strides.insert(0, strides[id]);
            statement.reads.iter_mut().for_each(|read| read.access.strides.insert(0, strides[read.node]));
        }
    }
}

/// The step for `count` sequences at once. Carries, slices and stacks get a first axis, and sums run over it.
pub fn side_by_side(mut graph: Graph, count: usize) -> Graph {
    let mut is_wide = graph.varying();
    let Graph { nodes, carries, stacks, sums, .. } = &mut graph;
    for output in carries.iter_mut().map(|carry| &mut carry.next).chain(stacks).chain(&mut *sums) {
        if !is_wide[*output] {
            nodes.push(Node::elementwise(Op::COPY, *output, &nodes[*output]));
            is_wide.push(true);
            *output = nodes.len() - 1;
        }
    }
    widen(nodes, &is_wide, count);
    for sum in sums {
        let (dtype, domain) = (nodes[*sum].dtype, nodes[*sum].shape.clone());
        let (mut place, mut total) = (Access::dense(&domain), Node::input(dtype, domain[1..].to_vec()));
        let reads = vec![Read { node: *sum, access: place.clone() }];
        place.strides[0] = 0;
        let op = Op::Reduce { fold: Reduction::Sum, onto: false };
        total.statements.extend((total.len() > 0).then_some(Statement { op, domain, reads, place }));
        nodes.push(total);
        *sum = nodes.len() - 1;
    }
    graph
}

/// The recurrence alone, with a second set of carries that follow `next = A · carry` for `columns` starts at once.
///
/// From zero, the first set ends as the `b` of all the steps together. From unit vectors, the second ends as the
/// columns of their `A`.
pub fn with_responses(original: &Graph, linear: &Linear, columns: usize) -> Graph {
    let mut graph = Graph { stacks: Vec::new(), sums: Vec::new(), ..original.clone() };
    let zeros = [DType::F32, DType::F64].map(|dtype| push_literal(&mut graph, dtype, 0.0));
    let zero = |dtype: DType| zeros[usize::from(dtype == DType::F64)];
    // A response that dies out is cut off here, since subnormal numbers are many times slower.
    let floors = [(DType::F32, 1e-25), (DType::F64, 1e-250)]
        .map(|(dtype, floor)| push_literal(&mut graph, dtype, floor));
    let first_new = graph.nodes.len();

    let mut twins: Vec<Option<NodeId>> = vec![None; original.nodes.len()];
    for (id, node) in original.nodes.iter().enumerate().filter(|&(id, _)| linear.recurs[id]) {
        let mut twin = node.clone();
        for statement in &mut twin.statements {
            for position in linear_operands(&original.nodes, &linear.recurs, statement).expect("it is linear")
            {
                let read = &mut statement.reads[position];
                match twins[read.node] {
                    Some(twin) => read.node = twin,
                    None => *read = everywhere(zero(original.nodes[read.node].dtype), &statement.domain),
                }
            }
        }
        twins[id] = Some(push(&mut graph, twin));
    }
    for carry in &original.carries {
        let (node, dtype) = (twins[carry.node].expect("a carry recurs"), original.nodes[carry.node].dtype);
        let next = twins[carry.next].unwrap_or(zero(dtype));
        let size = push_elementwise(&mut graph, Elementwise::Abs, &[next], node);
        let is_tiny = push_elementwise(
            &mut graph,
            Elementwise::Lt,
            &[size, floors[usize::from(dtype == DType::F64)]],
            node,
        );
        let next = push_elementwise(&mut graph, Elementwise::Select, &[is_tiny, zero(dtype), next], node);
        graph.carries.push(Carry { node, next, replayed: false });
    }
    let is_new: Vec<bool> = (0..graph.nodes.len()).map(|id| id >= first_new).collect();
    widen(&mut graph.nodes, &is_new, columns);
    graph
}
