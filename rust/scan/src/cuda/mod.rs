//! Renders a program as CUDA C, with the buffers and launches that run it. Nothing here touches a GPU.
//!
//! ```text
//! before   what is the same at every step          one launch for each fused instruction
//! early    products with weights, of the slices    likewise, for all steps at once
//! loop     everything that the carries need        one kernel: a thread or a block for each row
//! late     products that no carry needs            like `early`; the gradients of weights are these
//! after    what is left to do to the totals        like `before`
//! ```
//!
//! Outside the loop, matrix products are left to the caller's library. Every buffer is dense, and every argument of a
//! kernel takes eight bytes.

mod flat;
mod formula;
mod partition;
mod pass;
mod recurrence;
mod rows;
mod writer;

use serde::Serialize;

use self::partition::{Part, Partition};
use crate::analysis::hoist::hoist;
use crate::analysis::stage::Stage;
use crate::ir::{DType, Graph, Node, NodeId, Op, Program};

/// The parameters of a kernel may take 4 KiB.
const MOST_ARGUMENTS: usize = 500;

type BufferId = usize;

/// What the kernels cannot do, in words for the user.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(String);

/// How often a buffer holds its `len` elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Repeat {
    Once,
    EachStep,
    /// For each step of a replayed segment.
    EachReplayed,
}

#[derive(Debug, Serialize)]
struct Buffer {
    bytes: usize,
    is_float: bool,
    len: usize,
    repeat: Repeat,
}

/// Its arguments are the buffers' addresses, the address of the fault flag, and then counts of steps.
#[derive(Debug, Serialize)]
struct Kernel {
    name: String,
    buffers: Vec<BufferId>,
    /// The threads that have work, and how many more do for each step.
    threads: usize,
    threads_per_step: usize,
    block: usize,
    shared_bytes: usize,
}

#[derive(Debug, Serialize)]
struct View {
    buffer: BufferId,
    offset: isize,
    strides: Vec<isize>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
enum Launch {
    Kernel(Kernel),
    /// The views are the result and the two factors.
    Product {
        domain: Vec<usize>,
        views: Vec<View>,
        onto: bool,
    },
}

#[derive(Debug, Serialize)]
struct CarryBuffers {
    /// For a replayed carry, its value at the start of the first segment; those of later segments lie before it.
    start: BufferId,
    end: Option<BufferId>,
    snapshots: Option<BufferId>,
}

/// The loop leaves a total in `parts`, one after another, which the caller adds to `total`.
#[derive(Debug, Serialize)]
struct Parts {
    parts: BufferId,
    total: BufferId,
}

/// The source of a program's kernels, and what the caller needs to launch them.
#[derive(Debug, Default, Serialize)]
pub struct Plan {
    source: String,
    buffers: Vec<Buffer>,
    /// Whether any kernel can set the fault flag.
    may_fault: bool,

    carries: Vec<CarryBuffers>,
    slices: Vec<Option<BufferId>>,
    constants: Vec<Option<BufferId>>,
    stacks: Vec<BufferId>,
    sums: Vec<BufferId>,
    /// They must start at zero.
    totals: Vec<BufferId>,
    parts: Vec<Parts>,

    before: Vec<Launch>,
    early: Vec<Launch>,
    recurrence: Option<Kernel>,
    late: Vec<Launch>,
    after: Vec<Launch>,
}

impl Plan {
    /// `shared_bytes` is the most shared memory that a block may have.
    pub fn new(Program(graph): &Program, shared_bytes: usize) -> Result<Self, Unsupported> {
        check(graph)?;
        let (outer, body) = hoist(graph);
        let mut plan = Self { source: include_str!("prelude.cu").to_owned(), ..Self::default() };
        let outside: Vec<BufferId> =
            outer.nodes.iter().map(|node| plan.add_like(node, Repeat::Once)).collect();
        let buffer_of = |(id, node): (NodeId, &Node)| {
            let total = body.totals.iter().position(|&total| total == id).map(|at| outer.totals[at]);
            node.outer.or(total).map_or_else(|| plan.add_like(node, Repeat::EachStep), |id| outside[id])
        };
        let inside: Vec<BufferId> = body.nodes.iter().enumerate().map(buffer_of).collect();
        plan.slices = body.slices.iter().map(|id| id.map(|id| inside[id])).collect();
        plan.constants = outer.constants.iter().map(|id| id.map(|id| outside[id])).collect();
        plan.stacks = body.stacks.iter().map(|&id| inside[id]).collect();
        plan.sums = outer.sums.iter().map(|&id| outside[id]).collect();
        plan.totals = outer.totals.iter().map(|&id| outside[id]).collect();

        let wanted: Vec<NodeId> =
            body.nodes.iter().filter_map(|node| node.outer).chain(outer.sums.clone()).collect();
        let [before, after] = [Stage::Before, Stage::After].map(|stage| {
            let nodes = Selection::new(&outer.nodes, |id| outer.stages[id] == stage, &wanted);
            flat::render(&mut plan, &nodes, &outside, &[], Stage::Before)
        });
        let partition = Partition::new(&body);
        let ports: Vec<NodeId> = body.ports().collect();
        let [early, late] = [Part::Early, Part::Late].map(|part| {
            let nodes = Selection::new(&body.nodes, |id| partition.parts[id] == part, &ports);
            flat::render(&mut plan, &nodes, &inside, &body.totals, Stage::Derive)
        });
        (plan.before, plan.early, plan.late, plan.after) = (before?, early?, late?, after?);
        plan.recurrence =
            Some(recurrence::render(&mut plan, &partition.loop_body(&body), &inside, shared_bytes)?);
        Ok(plan)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it holds no map")
    }

    fn add(&mut self, dtype: DType, len: usize, repeat: Repeat) -> BufferId {
        self.buffers.push(Buffer { bytes: dtype.bytes(), is_float: dtype != DType::I64, len, repeat });
        self.buffers.len() - 1
    }

    fn add_like(&mut self, node: &Node, repeat: Repeat) -> BufferId {
        self.add(node.dtype, node.len(), repeat)
    }
}

fn check(graph: &Graph) -> Result<(), Unsupported> {
    if graph.goes_on.is_some() {
        return Err(Unsupported("the CUDA kernel cannot end a loop early".to_owned()));
    }
    for statement in graph.nodes.iter().flat_map(|node| &node.statements) {
        let what = match statement.op {
            op if op.fuses() => continue,
            Op::Cast | Op::Gather | Op::Scatter { .. } | Op::Running { .. } => continue,
            Op::Lu => "LU factorisation",
            Op::Cholesky => "Cholesky factorisation",
            Op::MatrixExp => "matrix exponential",
            Op::LuSolve { .. } | Op::LowerSolve { .. } => "linear solver",
            _ => "way to leave an operator to torch",
        };
        return Err(Unsupported(format!("the CUDA kernel has no {what}")));
    }
    Ok(())
}

/// Some nodes of a graph. The others have lost their statements, and so count as inputs.
struct Selection {
    nodes: Vec<Node>,
    /// Those that are wanted, or that the rest of the graph reads.
    kept: Vec<bool>,
}

impl Selection {
    fn new(nodes: &[Node], is_chosen: impl Fn(NodeId) -> bool, wanted: &[NodeId]) -> Self {
        let mut selection = Self { nodes: nodes.to_vec(), kept: vec![false; nodes.len()] };
        wanted.iter().for_each(|&id| selection.kept[id] = true);
        for id in (0..nodes.len()).filter(|&id| !is_chosen(id)) {
            nodes[id].operands().for_each(|operand| selection.kept[operand] = true);
            selection.nodes[id].statements.clear();
        }
        selection
    }
}
