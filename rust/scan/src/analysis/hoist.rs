//! Takes out of the loop whatever need not be in it.
//!
//! A value that depends on no carry and no slice is computed once, before the loop. And since
//! `Σ f(v) = f(Σ v)` for a linear `f` that is the same at every step, the loop only keeps *totals*, and
//! `f` is applied once, after it. That covers the backward of everything a step does to its weights.

use super::stage::Stage;
use crate::ir::access::volume;
use crate::ir::{Carry, Elementwise, Graph, Node, NodeId, Op, Reduction, Statement, uses};

/// What runs once, before and after the loop.
#[derive(Default)]
pub struct Outer {
    pub nodes: Vec<Node>,
    pub stages: Vec<Stage>,
    /// `None` where nothing needs one.
    pub constants: Vec<Option<NodeId>>,
    /// Inputs of the `After` stage: one for each total of the body.
    pub totals: Vec<NodeId>,
    pub sums: Vec<NodeId>,
}

impl Outer {
    /// The same ports on other `nodes`, among which each of its own is at `moved`. A new node takes the stage of
    /// the next old one.
    pub fn renumbered(&self, nodes: Vec<Node>, moved: &[NodeId]) -> Self {
        let mut stages = Vec::new();
        moved.iter().zip(&self.stages).for_each(|(&id, &stage)| stages.resize(id + 1, stage));
        Self {
            nodes,
            stages,
            constants: self.constants.iter().map(|id| id.map(|id| moved[id])).collect(),
            totals: self.totals.iter().map(|&id| moved[id]).collect(),
            sums: self.sums.iter().map(|&id| moved[id]).collect(),
        }
    }
}

/// What runs at every step. Each `next` and each total is a computed node that has no other role.
#[derive(Clone, Default)]
pub struct Body {
    pub nodes: Vec<Node>,
    pub carries: Vec<Carry>,
    /// `None` where nothing needs one.
    pub slices: Vec<Option<NodeId>>,
    pub stacks: Vec<NodeId>,
    /// Nodes that start at zero and are only ever added to. Nothing in the body reads them.
    pub totals: Vec<NodeId>,
    /// A computed node with no other role. The loop ends after a step at which it is all zero.
    pub goes_on: Option<NodeId>,
}

impl Body {
    /// The nodes that meet memory outside a tile.
    pub fn ports(&self) -> impl Iterator<Item = NodeId> {
        let carried = self.carries.iter().flat_map(|carry| [carry.node, carry.next]);
        carried.chain(
            self.slices
                .iter()
                .flatten()
                .chain(&self.stacks)
                .chain(&self.totals)
                .chain(&self.goes_on)
                .copied(),
        )
    }

    /// The same ports on other `nodes`, among which each of its own is at `moved`.
    pub fn renumbered(&self, nodes: Vec<Node>, moved: &[NodeId]) -> Self {
        let carry = |carry: &Carry| Carry { node: moved[carry.node], next: moved[carry.next], ..*carry };
        Self {
            nodes,
            carries: self.carries.iter().map(carry).collect(),
            slices: self.slices.iter().map(|id| id.map(|id| moved[id])).collect(),
            stacks: self.stacks.iter().map(|&id| moved[id]).collect(),
            totals: self.totals.iter().map(|&id| moved[id]).collect(),
            goes_on: self.goes_on.map(|id| moved[id]),
        }
    }
}

/// How the sum of a node over all steps comes about.
#[derive(Clone, Copy, PartialEq)]
enum Summed {
    Not,
    /// After the loop, from the sums of its operands.
    Afterwards,
    /// Its own writes add to the total.
    InPlace,
    /// It is computed, and then added to the total.
    Added,
}

struct Analysis<'a> {
    graph: &'a Graph,
    varies: Vec<bool>,
    /// How often each node is read, or is a sum.
    uses: Vec<usize>,
}

impl Analysis<'_> {
    /// The node that `node` copies with axes of extent 1 added or dropped, if nothing else uses that.
    fn squeezed_source(&self, node: &Node) -> Option<NodeId> {
        let [Statement { op: Op::COPY, domain, reads, place }] = &node.statements[..] else { return None };
        let (read, source) = (&reads[0], &self.graph.nodes[reads[0].node]);
        let long_axes =
            |shape: &[usize]| shape.iter().copied().filter(|&extent| extent != 1).collect::<Vec<_>>();
        let is_same = (&read.access, source.dtype) == (place, node.dtype)
            && volume(domain) == node.len()
            && long_axes(&source.shape) == long_axes(&node.shape);
        (is_same && self.uses[read.node] == 1).then_some(read.node)
    }

    fn is_zero(&self, node: NodeId) -> bool {
        self.graph.nodes[node].literal == Some(0)
    }

    /// The operands that must be summed to give the sum of `write`, if it is linear in them.
    fn linear_operands(&self, statement: &Statement) -> Option<Vec<usize>> {
        let mut linear = match statement.op {
            // Not in `Statement::linear_operands`, since pieces of time cannot be cut through a call-out.
            Op::CallOut { linear: count @ 1.., .. } => {
                let others = statement.reads.get(count..)?;
                others.iter().all(|read| !self.varies[read.node]).then(|| (0..count).collect())?
            }
            _ => statement.linear_operands(|node| self.varies[node])?,
        };
        linear.retain(|&position| !self.is_zero(statement.reads[position].node));
        Some(linear)
    }

    /// The writes that add `node` to a total without storing it first.
    fn adding_statements(&self, node: &Node) -> Option<Vec<Statement>> {
        let mut statements = Vec::new();
        for (position, statement) in node.statements.iter().enumerate() {
            let overwrites_nothing = position == 0 || node.disjoint;
            let op = match statement.op {
                Op::COPY if overwrites_nothing && self.is_zero(statement.reads[0].node) => continue,
                Op::Elementwise(Elementwise::Mul) if overwrites_nothing => Op::Dot { onto: true },
                Op::Dot { onto } if onto || overwrites_nothing => Op::Dot { onto: true },
                Op::Reduce { fold: Reduction::Sum, onto } if onto || overwrites_nothing => Op::ADD_ONTO,
                Op::Scatter { onto: true } => statement.op,
                _ => return None,
            };
            statements.push(Statement { op, ..statement.clone() });
        }
        (!statements.is_empty()).then_some(statements)
    }

    /// Which nodes are needed for their value at a step, and how each sum is made.
    fn needs(&self) -> (Vec<bool>, Vec<Summed>) {
        let graph = self.graph;
        let mut needed = vec![false; graph.nodes.len()];
        let mut summed = vec![Summed::Not; graph.nodes.len()];
        let carried = graph.carries.iter().flat_map(|carry| [carry.node, carry.next]);
        carried.chain(graph.stacks.iter().chain(&graph.goes_on).copied()).for_each(|id| needed[id] = true);
        graph.sums.iter().for_each(|&id| summed[id] = Summed::Added);
        for (id, node) in graph.nodes.iter().enumerate().rev() {
            if summed[id] != Summed::Not && !needed[id] && self.varies[id] && !node.statements.is_empty() {
                let linear: Option<Vec<_>> =
                    node.statements.iter().map(|w| self.linear_operands(w)).collect();
                if let Some(linear) = linear {
                    summed[id] = Summed::Afterwards;
                    for (statement, linear) in node.statements.iter().zip(linear) {
                        for (position, read) in statement.reads.iter().enumerate() {
                            match linear.contains(&position) {
                                true => summed[read.node] = Summed::Added,
                                false => needed[read.node] = true,
                            }
                        }
                    }
                } else if self.adding_statements(node).is_some() {
                    summed[id] = Summed::InPlace;
                }
            }
            needed[id] |= summed[id] == Summed::Added;
            if needed[id] || summed[id] == Summed::InPlace {
                node.operands().for_each(|operand| needed[operand] = true);
            }
        }
        (needed, summed)
    }
}

fn push(nodes: &mut Vec<Node>, node: Node) -> NodeId {
    nodes.push(node);
    nodes.len() - 1
}

/// The two graphs as they grow, and where each node of the program has gone.
struct Halves {
    outer: Outer,
    body: Body,
    value_outside: Vec<Option<NodeId>>,
    value_inside: Vec<Option<NodeId>>,
    sum: Vec<Option<NodeId>>,
}

impl Halves {
    fn push_outer(&mut self, node: Node, stage: Stage) -> NodeId {
        self.outer.stages.push(stage);
        push(&mut self.outer.nodes, node)
    }

    fn outside(&self, id: NodeId) -> NodeId {
        self.value_outside[id].expect("operands come first")
    }

    fn inside(&mut self, id: NodeId) -> NodeId {
        if let Some(found) = self.value_inside[id] {
            return found;
        }
        let outer = self.outside(id);
        let Node { dtype, ref shape, literal, .. } = self.outer.nodes[outer];
        let stand_in = Node { literal, outer: Some(outer), ..Node::input(dtype, shape.clone()) };
        *self.value_inside[id].insert(push(&mut self.body.nodes, stand_in))
    }

    fn push_body(&mut self, mut node: Node) -> NodeId {
        for read in node.statements.iter_mut().flat_map(|statement| &mut statement.reads) {
            read.node = self.inside(read.node);
        }
        push(&mut self.body.nodes, node)
    }

    fn push_total(&mut self, node: Node) -> NodeId {
        let input = self.push_outer(Node::input(node.dtype, node.shape.clone()), Stage::After);
        let total = self.push_body(node);
        self.body.totals.push(total);
        self.outer.totals.push(input);
        input
    }

    fn push_afterwards(&mut self, mut node: Node, analysis: &Analysis) -> NodeId {
        // A weight's gradient often ends so, and a total with the right shape goes straight to the caller.
        if let Some(sum) = analysis.squeezed_source(&node).and_then(|source| self.sum[source])
            && let Some(total) = self.outer.totals.iter().position(|&total| total == sum)
        {
            self.body.nodes[self.body.totals[total]].shape.clone_from(&node.shape);
            self.outer.nodes[sum].shape = node.shape;
            return sum;
        }
        for statement in &mut node.statements {
            let linear = analysis.linear_operands(statement).expect("it was found linear");
            for (position, read) in statement.reads.iter_mut().enumerate() {
                let sum = self.sum[read.node].filter(|_| linear.contains(&position));
                read.node = sum.unwrap_or_else(|| self.outside(read.node));
            }
        }
        self.push_outer(node, Stage::After)
    }
}

pub fn hoist(graph: &Graph) -> (Outer, Body) {
    let count = graph.nodes.len();
    let analysis = Analysis { graph, varies: graph.varying(), uses: uses(&graph.nodes, &graph.sums) };
    let follows_main = graph.follows_main_carries();
    let (needed, summed) = analysis.needs();
    let mut halves = Halves {
        outer: Outer::default(),
        body: Body::default(),
        value_outside: vec![None; count],
        value_inside: vec![None; count],
        sum: vec![None; count],
    };
    for (id, node) in graph.nodes.iter().enumerate() {
        if needed[id] && analysis.varies[id] {
            halves.value_inside[id] = Some(halves.push_body(node.clone()));
        } else if needed[id] {
            let mut node = node.clone();
            for read in node.statements.iter_mut().flat_map(|statement| &mut statement.reads) {
                read.node = halves.outside(read.node);
            }
            halves.value_outside[id] = Some(halves.push_outer(node, Stage::Before));
        }
        halves.sum[id] = match summed[id] {
            Summed::Not => None,
            Summed::Afterwards => Some(halves.push_afterwards(node.clone(), &analysis)),
            Summed::InPlace => analysis
                .adding_statements(node)
                .map(|statements| halves.push_total(Node { statements, ..node.clone() })),
            Summed::Added => Some(halves.push_total(Node::elementwise(Op::ADD_ONTO, id, node))),
        };
    }
    let copy = |id: NodeId| Node::elementwise(Op::COPY, id, &graph.nodes[id]);
    let mut taken = std::collections::HashSet::new();
    for carry in &graph.carries {
        let (node, mut next) = (halves.inside(carry.node), halves.inside(carry.next));
        let is_taken = !taken.insert(next);
        // The replay may need such a value too, and it cannot wait for the main loop.
        let is_ready_early = !carry.replayed && !follows_main[carry.next];
        if is_taken || is_ready_early || halves.body.nodes[next].statements.is_empty() {
            next = halves.push_body(copy(carry.next));
        }
        halves.body.carries.push(Carry { node, next, replayed: carry.replayed });
    }
    for &id in &graph.stacks {
        let stack = if analysis.varies[id] { halves.inside(id) } else { halves.push_body(copy(id)) };
        halves.body.stacks.push(stack);
    }
    halves.body.goes_on = graph.goes_on.map(|id| halves.push_body(copy(id)));
    let Halves { mut outer, mut body, value_outside, value_inside, sum } = halves;
    body.slices = graph.slices.iter().map(|&id| value_inside[id]).collect();
    outer.constants = graph.constants.iter().map(|&id| value_outside[id]).collect();
    outer.sums = graph.sums.iter().filter_map(|&id| sum[id]).collect();
    (outer, body)
}
