//! Cuts off the outputs that mix rows, such as a loss or a check at each step, so that the loop itself has rows that never meet.
//!
//! In the *head*, each row folds its own part, and the parts are kept for every step. The *tail* is a program with no
//! carry, which takes them as slices and does the rest.

use super::hoist::Body;
use super::rows::Split;
use crate::ir::access::Access;
use crate::ir::{Graph, Node, NodeId, Op, Read, Reduction, Statement, ancestors, descendants};

/// The most elements for each row that one step may hand to the tail, beyond one for each fold.
const MOST_HANDED: usize = 8;

pub struct Halves {
    /// Its stacks are the outputs that it finishes, and then the slices of the tail.
    pub head: Graph,
    pub tail: Graph,
    /// For each stack of the whole program, and for each sum: whether it comes from the tail.
    pub late_stacks: Vec<bool>,
    pub late_sums: Vec<bool>,
}

/// A fold across `rows` rows, which lie along `axis`, as the fold within each row and the fold of those at `id`.
fn in_two_stages(node: &Node, axis: usize, rows: usize, id: NodeId) -> Option<[Node; 2]> {
    let [statement] = &node.statements[..] else { return None };
    let fold = match statement.op {
        Op::Dot { onto: false } => Reduction::Sum,
        Op::Reduce { fold, onto: false } => fold,
        _ => return None,
    };
    let (mut within, len) = (statement.clone(), node.len());
    within.domain[axis] /= rows;
    for read in &mut within.reads {
        read.access.strides.insert(0, read.access.strides[axis] * within.domain[axis] as isize);
    }
    within.place.strides.insert(0, len as isize);
    within.domain.insert(0, rows);
    let across = Statement {
        op: Op::Reduce { fold, onto: false },
        domain: vec![rows, len],
        reads: vec![Read { node: id, access: Access::dense(&[rows, len]) }],
        place: Access { offset: 0, strides: vec![0, 1] },
    };
    let parts = Node { statements: vec![within], ..Node::input(node.dtype, vec![rows, len]) };
    Some([parts, Node { statements: vec![across], ..node.clone() }])
}

/// The program with its folds across rows in two stages, and the second stage of each. A fold that is only added up
/// over the steps stays as it is: tiles have totals of their own.
fn with_folds_apart(graph: &Graph, split: &Split) -> Option<(Graph, Vec<NodeId>)> {
    let varies = graph.varying();
    let is_linear = |each: &Statement| each.linear_operands(|id| varies[id]).is_some();
    let nonlinear = (0..graph.nodes.len()).filter(|&id| !graph.nodes[id].statements.iter().all(is_linear));
    let is_needed = ancestors(&graph.nodes, graph.stacks.iter().copied().chain(nonlinear));
    let (mut nodes, mut moved, mut mixing) = (Vec::new(), Vec::<NodeId>::new(), Vec::new());
    for (id, mut node) in graph.nodes.iter().cloned().enumerate() {
        node.statements
            .iter_mut()
            .flat_map(|each| &mut each.reads)
            .for_each(|read| read.node = moved[read.node]);
        if is_needed[id] && split.is_partial(id) {
            nodes.extend(in_two_stages(&node, split.axes[id][0]?, split.count, nodes.len())?);
            mixing.push(nodes.len() - 1);
        } else {
            nodes.push(node);
        }
        moved.push(nodes.len() - 1);
    }
    let mut apart = Graph { nodes, ..graph.clone() };
    let carried = apart.carries.iter_mut().flat_map(|carry| [&mut carry.node, &mut carry.next]);
    let listed = [&mut apart.slices, &mut apart.constants, &mut apart.stacks, &mut apart.sums];
    carried.chain(listed.into_iter().flatten()).chain(&mut apart.goes_on).for_each(|id| *id = moved[*id]);
    Some((apart, mixing))
}

fn cut(graph: &Graph, split: &Split) -> Option<Halves> {
    let (mut head, mixing) = with_folds_apart(graph, split).filter(|(_, mixing)| !mixing.is_empty())?;
    let most = (mixing.len() + MOST_HANDED) * split.count;
    let (is_late, varies) = (descendants(&head.nodes, mixing), head.varying());
    let read_late =
        head.nodes.iter().zip(&is_late).filter(|(_, late)| **late).flat_map(|(node, _)| node.operands());
    let mut handed: Vec<NodeId> = read_late.filter(|&id| varies[id] && !is_late[id]).collect();
    handed.sort_unstable();
    handed.dedup();
    let elements: usize = handed.iter().map(|&id| head.nodes[id].len()).sum();
    if elements > most
        || head.carries.iter().map(|carry| carry.next).chain(head.goes_on).any(|id| is_late[id])
    {
        return None;
    }

    let mut tail = Graph { carries: Vec::new(), slices: handed.clone(), goes_on: None, ..head.clone() };
    for (id, node) in tail.nodes.iter_mut().enumerate().filter(|&(id, _)| varies[id] && !is_late[id]) {
        *node = Node::input(node.dtype, if handed.contains(&id) { node.shape.clone() } else { vec![0] });
    }
    let [late_stacks, late_sums] =
        [&head.stacks, &head.sums].map(|ids| ids.iter().map(|&id| is_late[id]).collect());
    [&mut tail.stacks, &mut tail.sums].into_iter().for_each(|ids| ids.retain(|&id| is_late[id]));
    [&mut head.stacks, &mut head.sums].into_iter().for_each(|ids| ids.retain(|&id| !is_late[id]));
    head.stacks.extend(handed);
    Some(Halves { head, tail, late_stacks, late_sums })
}

/// One way for each axis of the state that might hold rows. Whether the head then has rows is yet to be checked.
pub fn halves(graph: &Graph) -> Vec<Halves> {
    let seen_from_inside = |(id, (node, varies)): (NodeId, (&Node, bool))| match varies {
        true => node.clone(),
        false => Node { outer: Some(id), ..Node::input(node.dtype, node.shape.clone()) },
    };
    let nodes = graph.nodes.iter().zip(graph.varying()).enumerate().map(seen_from_inside).collect();
    let body = Body { nodes, carries: graph.carries.clone(), ..Body::default() };
    Split::guesses(&body, |_| true).iter().filter_map(|split| cut(graph, split)).collect()
}
