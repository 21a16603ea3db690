//! A program with what the analyses know of it, as JSON, for a back end that runs its statements with torch.

use serde_json::{Value, json};

use crate::analysis::hoist::{Body, hoist};
use crate::analysis::linear::{Linear, linear_operands};
use crate::ir::access::Access;
use crate::ir::{Carry, DType, Graph, Node, NodeId, Program};

fn node_json(node: &Node, number: impl Fn(NodeId) -> NodeId) -> Value {
    let access = |access: &Access| json!([access.offset, access.strides]);
    let statements = node.statements.iter().map(|statement| {
        let reads: Vec<Value> = statement.reads.iter().map(|read| json!([number(read.node), access(&read.access)])).collect();
        json!({"op": statement.op, "domain": statement.domain, "reads": reads, "place": access(&statement.place)})
    });
    let dtype = match node.dtype {
        DType::F32 => "float32",
        DType::F64 => "float64",
        DType::I64 => "int64",
    };
    json!({"dtype": dtype, "shape": node.shape, "literal": node.literal, "statements": statements.collect::<Vec<_>>()})
}

/// The carries of one direction. `linear` has, for each node of their recurrence, the operands in which each of its
/// statements is linear; it is null if some statement is not. `groups` is empty if each element is a group.
fn recurrence_json(graph: &Graph, body: &Body, replayed: bool, first: NodeId) -> Value {
    let own = body.carries.iter().filter(|carry| carry.replayed == replayed);
    let carries: Vec<Carry> = own.map(|carry| Carry { replayed: false, ..*carry }).collect();
    let ends: Vec<_> = carries.iter().map(|carry| [first + carry.node, first + carry.next]).collect();
    let Some(Linear { recurs, groups }) =
        Linear::find(&Graph { nodes: body.nodes.clone(), carries, ..graph.clone() })
    else {
        return json!({"carries": ends, "linear": null, "groups": []});
    };
    let linear = body.nodes.iter().enumerate().filter(|&(id, _)| recurs[id]).map(|(id, node)| {
        let operands =
            node.statements.iter().map(|statement| linear_operands(&body.nodes, &recurs, statement));
        json!([first + id, operands.collect::<Vec<_>>()])
    });
    let is_elementwise = groups.iter().zip(0..).all(|(&group, element)| group == element);
    json!({"carries": ends, "linear": linear.collect::<Vec<_>>(), "groups": if is_elementwise { &[] } else { &groups[..] }})
}

/// The nodes outside the loop come first, and `first_inside` is the number of them. `totals` pairs each node that the
/// loop adds to with the input that stands for its sum afterwards.
pub fn outline(Program(graph): &Program) -> String {
    let (outer, body) = hoist(graph);
    let first = outer.nodes.len();
    let number = |id: NodeId| body.nodes[id].outer.unwrap_or(first + id);
    let outside = outer.nodes.iter().map(|node| node_json(node, |id| id));
    let nodes: Vec<Value> = outside.chain(body.nodes.iter().map(|node| node_json(node, number))).collect();
    json!({
        "nodes": nodes,
        "first_inside": first,
        "main": recurrence_json(graph, &body, false, first),
        "replay": recurrence_json(graph, &body, true, first),
        "slices": body.slices.iter().map(|id| id.map(number)).collect::<Vec<_>>(),
        "constants": outer.constants,
        "stacks": body.stacks.iter().map(|&id| number(id)).collect::<Vec<_>>(),
        "totals": body.totals.iter().map(|&id| number(id)).zip(&outer.totals).collect::<Vec<_>>(),
        "sums": outer.sums,
        "may_stop": graph.goes_on.is_some(),
    })
    .to_string()
}
