//! Turns nodes into instructions, storing as few values as it can.
//!
//! Two things keep a value out of memory. It is *inlined* into its readers if they need each element about once, or
//! if it is cheaper to make again than to load (an outer product, say). And writes over the same domain share one
//! loop nest, inside which they pass values in registers.

use std::collections::HashMap;

use super::instruction::{Action, Instruction, Nest, Operand, Store, Term};
use super::stage::{PrefersProduct, Stage, is_product};
use crate::ir::access::{Access, volume};
use crate::ir::{DType, Elementwise, Node, NodeId, Op, Read, Reduction, Statement};

/// Bounds the recursion, and the work that a reader takes on.
const MOST_INLINED_TERMS: usize = 40;
/// Past these a nest runs out of registers.
const MOST_NEST_TERMS: usize = 120;
const MOST_NEST_OPERANDS: usize = 32;
/// The machine instructions that are worth spending to save a store and a load.
const CHEAP: usize = 2;

/// A graph to fuse. `kept` nodes are wanted in memory whoever reads them.
pub struct Staged<'a> {
    pub nodes: &'a [Node],
    pub stages: &'a [Stage],
    pub kept: &'a [bool],
    pub totals: &'a [NodeId],
    pub prefers_product: PrefersProduct,
}

enum Expression {
    Load(Read),
    Literal(u64),
    Elementwise(Elementwise, Vec<Expression>),
}

impl Expression {
    fn visit_loads<'a>(&'a self, visit: &mut impl FnMut(&'a Read)) {
        match self {
            Self::Load(read) => visit(read),
            Self::Literal(_) => {}
            Self::Elementwise(_, operands) => operands.iter().for_each(|operand| operand.visit_loads(visit)),
        }
    }
}

impl Staged<'_> {
    fn fuses(&self, id: NodeId, statement: &Statement) -> bool {
        statement.op.fuses()
            && !is_product(
                self.nodes,
                id,
                statement,
                self.stages[id],
                self.totals.contains(&id),
                self.prefers_product,
            )
    }

    fn choose_inlined(&self) -> Vec<bool> {
        let mut readers: Vec<Vec<(NodeId, &Statement, &Access)>> = vec![Vec::new(); self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            for statement in &node.statements {
                statement
                    .reads
                    .iter()
                    .for_each(|read| readers[read.node].push((id, statement, &read.access)));
            }
        }
        let mut inlined = vec![false; self.nodes.len()];
        let mut terms = vec![1; self.nodes.len()];
        // Known only for a value that is much larger than what it is made from.
        let mut cost_to_remake: Vec<Option<usize>> = vec![None; self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            let [statement @ Statement { op: Op::Elementwise(map), .. }] = &node.statements[..] else {
                continue;
            };
            let size = 1 + statement.reads.iter().map(|read| terms[read.node]).sum::<usize>();
            let can_take_it = |&(reader, by, access): &(NodeId, &Statement, &Access)| {
                self.fuses(reader, by)
                    && access.trace(&by.domain, &statement.domain, &statement.place).is_some()
            };
            if self.kept[id] || size > MOST_INLINED_TERMS || !readers[id].iter().all(can_take_it) {
                continue;
            }
            let cost = statement.reads.iter().try_fold(map.cost(), |cost, read| match inlined[read.node] {
                true => Some(cost + cost_to_remake[read.node]?),
                false => read.access.broadcasts(&statement.domain).then_some(cost),
            });
            let demand: usize = readers[id].iter().map(|(_, by, _)| volume(&by.domain)).sum();
            let stays_in_stage =
                readers[id].iter().all(|&(reader, ..)| self.stages[reader] == self.stages[id]);
            let grows = readers[id].iter().any(|(_, by, _)| volume(&by.domain) > volume(&statement.domain));
            let is_cheap = cost.is_some_and(|cost| cost <= CHEAP) && !grows;
            if is_cheap || stays_in_stage && demand <= volume(&statement.domain) {
                (inlined[id], terms[id], cost_to_remake[id]) = (true, size, cost);
            }
        }
        inlined
    }
}

/// An instruction that may still take in more writes.
struct Draft {
    stage: Stage,
    instruction: Instruction,
    /// The term that holds each element which the nest loads or stores.
    held: HashMap<Read, usize>,
}

impl Draft {
    fn nest(&mut self) -> &mut Nest {
        let Action::Nest(nest) = &mut self.instruction.action else {
            unreachable!("only nests are extended")
        };
        nest
    }

    fn operand(&mut self, read: &Read, dtype: DType, written: bool) -> usize {
        self.instruction.operands.push(Operand::new(read, dtype, written));
        self.instruction.operands.len() - 1
    }

    fn term(&mut self, expression: &Expression, dtype: DType) -> usize {
        let term = match expression {
            Expression::Load(read) => match self.held.get(read) {
                Some(&term) => return term,
                None => Term::Load(self.operand(read, dtype, false)),
            },
            Expression::Literal(bits) => Term::Literal(*bits),
            Expression::Elementwise(Elementwise::Copy, operands) => return self.term(&operands[0], dtype),
            Expression::Elementwise(map, operands) => {
                let terms: Vec<usize> = operands.iter().map(|operand| self.term(operand, dtype)).collect();
                Term::Elementwise(*map, std::array::from_fn(|position| terms[position.min(terms.len() - 1)]))
            }
        };
        let terms = &mut self.nest().terms;
        let index = terms.iter().position(|known| *known == term).unwrap_or_else(|| {
            terms.push(term);
            terms.len() - 1
        });
        if let Expression::Load(read) = expression {
            self.held.insert(read.clone(), index);
        }
        index
    }

    fn has_room(&self) -> bool {
        matches!(&self.instruction.action, Action::Nest(nest) if nest.terms.len() < MOST_NEST_TERMS)
            && self.instruction.operands.len() < MOST_NEST_OPERANDS
    }
}

struct Fuser<'a> {
    graph: &'a Staged<'a>,
    inlined: Vec<bool>,
    drafts: Vec<Draft>,
    nests: HashMap<(Stage, DType, Vec<usize>), Vec<usize>>,
    /// The last draft that writes each node.
    finished_by: Vec<Option<usize>>,
}

impl Fuser<'_> {
    fn expression(&self, read: Read, domain: &[usize]) -> Expression {
        let node = &self.graph.nodes[read.node];
        if let Some(bits) = node.literal {
            return Expression::Literal(bits);
        }
        match &node.statements[..] {
            [statement @ Statement { op: Op::Elementwise(map), .. }] if self.inlined[read.node] => {
                let points =
                    read.access.trace(domain, &statement.domain, &statement.place).expect("it was traced");
                let operand = |Read { node, access }: &Read| {
                    self.expression(Read { node: *node, access: access.after(&points, domain.len()) }, domain)
                };
                Expression::Elementwise(*map, statement.reads.iter().map(operand).collect())
            }
            _ => Expression::Load(read),
        }
    }

    fn open(&mut self, stage: Stage, domain: &[usize], action: Action) -> usize {
        let instruction = Instruction { domain: domain.to_vec(), operands: Vec::new(), action };
        self.drafts.push(Draft { stage, instruction, held: HashMap::new() });
        self.drafts.len() - 1
    }

    fn add_alone(&mut self, id: NodeId, statement: &Statement) -> usize {
        let index = self.open(self.graph.stages[id], &statement.domain, Action::Alone(statement.op));
        let (draft, nodes) = (&mut self.drafts[index], self.graph.nodes);
        draft.operand(&Read { node: id, access: statement.place.clone() }, nodes[id].dtype, true);
        for read in &statement.reads {
            draft.operand(read, nodes[read.node].dtype, false);
        }
        index
    }

    /// The first draft that may load `read` over `domain`.
    fn earliest_reader(&self, read: &Read, domain: &[usize]) -> usize {
        let Some(writer) = self.finished_by[read.node] else { return 0 };
        let draft = &self.drafts[writer];
        writer + usize::from(draft.instruction.domain != domain || !draft.held.contains_key(read))
    }

    fn add_to_nest(&mut self, id: NodeId, statement: &Statement) -> usize {
        let (node, stage, domain) = (&self.graph.nodes[id], self.graph.stages[id], &statement.domain);
        let operands: Vec<Expression> =
            statement.reads.iter().map(|read| self.expression(read.clone(), domain)).collect();
        let mut earliest = self.finished_by[id].filter(|_| !node.disjoint).map_or(0, |writer| writer + 1);
        for operand in &operands {
            operand.visit_loads(&mut |read| earliest = earliest.max(self.earliest_reader(read, domain)));
        }
        let key = (stage, node.dtype, domain.clone());
        let alike =
            self.nests.get(&key).map_or(&[][..], |all| &all[all.partition_point(|&at| at < earliest)..]);
        let index = alike.iter().copied().find(|&at| self.drafts[at].has_room()).unwrap_or_else(|| {
            let index = self.open(stage, domain, Action::Nest(Nest::default()));
            self.nests.entry(key).or_default().push(index);
            index
        });

        let draft = &mut self.drafts[index];
        let (value, factor, fold, onto) = match statement.op {
            Op::Elementwise(map) => {
                (draft.term(&Expression::Elementwise(map, operands), node.dtype), None, None, false)
            }
            Op::Reduce { fold, onto } => (draft.term(&operands[0], node.dtype), None, Some(fold), onto),
            Op::Dot { onto } => {
                let [a, b] = [0, 1].map(|position| draft.term(&operands[position], node.dtype));
                (a, Some(b), Some(Reduction::Sum), onto)
            }
            _ => unreachable!("only these fuse"),
        };
        let target = Read { node: id, access: statement.place.clone() };
        let operand = draft.operand(&target, node.dtype, true);
        draft.nest().stores.push(Store { operand, value, factor, fold, onto });
        if fold.is_none() {
            draft.held.insert(target, value);
        }
        index
    }
}

/// A sum with its axes in the order in which its operand lies in memory.
///
/// The sums along the rows and along the columns of a matrix then share a nest with whatever makes it. Left in their
/// own order they could not, or, for a square, would read it transposed.
fn oriented(statement: &Statement) -> Statement {
    let mut turned = statement.clone();
    let is_whole = |read: &&Read| !read.access.broadcasts(&statement.domain);
    if let (Op::Reduce { .. } | Op::Dot { .. }, Some(read)) =
        (statement.op, statement.reads.iter().find(is_whole))
    {
        let mut order: Vec<usize> = (0..statement.domain.len()).collect();
        order.sort_by_key(|&axis| -read.access.strides[axis].abs());
        turned.domain = order.iter().map(|&axis| statement.domain[axis]).collect();
        for access in turned.reads.iter_mut().map(|read| &mut read.access).chain([&mut turned.place]) {
            access.strides = order.iter().map(|&axis| access.strides[axis]).collect();
        }
    }
    turned
}

/// The instructions in the order that they run.
pub fn fuse(graph: &Staged) -> Vec<(Stage, Instruction)> {
    let (inlined, finished_by) = (graph.choose_inlined(), vec![None; graph.nodes.len()]);
    let mut fuser = Fuser { graph, inlined, drafts: Vec::new(), nests: HashMap::new(), finished_by };
    let mut order: Vec<NodeId> = (0..graph.nodes.len()).filter(|&id| !fuser.inlined[id]).collect();
    // A patched copy that nothing reads goes last. If it is a carry, it can then take the place of its original.
    let mut goes_last: Vec<bool> = graph
        .nodes
        .iter()
        .map(|node| matches!(node.statements[..], [Statement { op: Op::COPY, .. }, _, ..]))
        .collect();
    graph.nodes.iter().flat_map(Node::operands).for_each(|id| goes_last[id] = false);
    order.sort_by_key(|&id| (graph.stages[id], goes_last[id]));
    for id in order {
        for statement in &graph.nodes[id].statements {
            let index = if graph.fuses(id, statement) {
                fuser.add_to_nest(id, &oriented(statement))
            } else {
                fuser.add_alone(id, statement)
            };
            fuser.finished_by[id] = fuser.finished_by[id].max(Some(index));
        }
    }

    let mut is_loaded = graph.kept.to_vec();
    for operand in fuser.drafts.iter().flat_map(|draft| &draft.instruction.operands) {
        is_loaded[operand.node] |= !operand.written;
    }
    let finish = |Draft { stage, mut instruction, .. }| {
        instruction.drop_stores(|operand| !is_loaded[operand.node]);
        (stage, instruction)
    };
    fuser.drafts.into_iter().map(finish).filter(|(_, instruction)| !instruction.operands.is_empty()).collect()
}
