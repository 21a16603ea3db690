//! One step of a scan, as Python hands it over.

pub mod access;
mod check;
mod op;

use serde::Deserialize;

pub use op::{Elementwise, Op, Reduction};

use crate::error::{Error, Result};
use crate::ir::access::{Access, volume};

pub type NodeId = usize;

/// How numbers are stored. Booleans are 0 and 1 of any dtype, and narrower types are rounded after each operation.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "snake_case")]
pub enum DType {
    F32,
    F64,
    I64,
}

impl DType {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 8 }
    }

    /// The bit pattern of the nearest value.
    pub(crate) fn bits(self, value: f64) -> u64 {
        match self {
            Self::F32 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits(),
            Self::I64 => (value as i64).cast_unsigned(),
        }
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Hash)]
pub struct Read {
    pub node: NodeId,
    pub access: Access,
}

/// At every point of `domain`, `op` takes the elements at `reads` and puts its result at `place`.
#[derive(Clone, Debug, Deserialize)]
pub struct Statement {
    pub op: Op,
    pub domain: Vec<usize>,
    pub reads: Vec<Read>,
    pub place: Access,
}

/// A flat buffer. One without statements is an input or a literal.
#[derive(Clone, Debug, Deserialize)]
pub struct Node {
    #[serde(rename = "kind")]
    pub dtype: DType,
    /// Row-major. It matters only where the node meets one of the caller's arrays.
    pub shape: Vec<usize>,
    /// The bits of its one element.
    #[serde(default)]
    pub literal: Option<u64>,
    /// Applied in order. They read earlier nodes only.
    #[serde(default, rename = "writes")]
    pub statements: Vec<Statement>,
    /// Whether the statements touch different elements, so that their order is free.
    #[serde(default)]
    pub disjoint: bool,
    /// In a loop's body: the node outside the loop that this one stands for.
    #[serde(skip)]
    pub outer: Option<NodeId>,
}

impl Node {
    pub fn input(dtype: DType, shape: Vec<usize>) -> Self {
        Self { dtype, shape, literal: None, statements: Vec::new(), disjoint: false, outer: None }
    }

    /// `op` applied to each element of `source`, whose id is `node`.
    pub fn elementwise(op: Op, node: NodeId, source: &Self) -> Self {
        let place = Access::dense(&source.shape);
        let reads = vec![Read { node, access: place.clone() }];
        let statements =
            (source.len() > 0).then(|| Statement { op, domain: source.shape.clone(), reads, place });
        Self {
            statements: statements.into_iter().collect(),
            ..Self::input(source.dtype, source.shape.clone())
        }
    }

    pub fn len(&self) -> usize {
        volume(&self.shape)
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.bytes()
    }

    pub fn operands(&self) -> impl Iterator<Item = NodeId> {
        self.statements.iter().flat_map(|statement| &statement.reads).map(|read| read.node)
    }

    pub fn calls_out(&self) -> bool {
        matches!(self.statements[..], [Statement { op: Op::CallOut { .. }, .. }])
    }

    /// The number of points in all its statements: a rough measure of time.
    pub fn work(&self) -> usize {
        self.statements.iter().map(Statement::work).fold(0, usize::saturating_add)
    }
}

impl Statement {
    pub fn work(&self) -> usize {
        match (self.op, self.domain.split_last()) {
            (Op::Gather | Op::Scatter { .. }, Some((_, outer))) => volume(outer),
            (Op::MatrixExp, Some((&rows, _))) => volume(&self.domain).saturating_mul(rows),
            _ => volume(&self.domain),
        }
    }

    /// The place, then each read.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        [&self.place].into_iter().chain(self.reads.iter().map(|read| &read.access))
    }

    /// The operands in which it is linear, if it is linear in all those that `varies` holds for.
    pub fn linear_operands(&self, varies: impl Fn(NodeId) -> bool) -> Option<Vec<usize>> {
        use Elementwise::{Add, Copy, Div, Mul, Neg, Select, Sub};
        let varies = |position: usize| varies(self.reads[position].node);
        Some(match self.op {
            Op::Elementwise(Copy | Neg)
            | Op::Reduce { fold: Reduction::Sum, .. }
            | Op::Running { fold: Reduction::Sum, .. } => vec![0],
            Op::Elementwise(Add | Sub) => vec![0, 1],
            Op::Elementwise(Mul) | Op::Dot { .. } if !(varies(0) && varies(1)) => {
                vec![usize::from(varies(1))]
            }
            Op::Elementwise(Div) | Op::Gather | Op::Scatter { .. } if !varies(1) => vec![0],
            Op::Elementwise(Select) if !varies(0) => vec![1, 2],
            _ => return None,
        })
    }

    /// Drops the axes of extent 1, but for those that `op` gives a meaning.
    pub fn squeeze(&mut self) {
        for axis in (0..self.domain.len() - self.op.core_axes()).rev() {
            if self.domain[axis] == 1 {
                self.domain.remove(axis);
                self.place.strides.remove(axis);
                for read in &mut self.reads {
                    read.access.strides.remove(axis);
                }
            }
        }
    }
}

/// State that one step hands to the next: `node` is an input, and takes the value that `next` had a step before.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Carry {
    pub node: NodeId,
    pub next: NodeId,
    /// A forward carry inside a backward program. It runs the other way, from a snapshot for each segment.
    pub replayed: bool,
}

/// A step that has passed every check: no access leaves its buffer, and every operation suits its operands.
#[derive(Clone, Debug)]
pub struct Program(pub(crate) Graph);

#[derive(Clone, Debug, Deserialize)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub carries: Vec<Carry>,
    /// Inputs that have a new value at each step.
    pub slices: Vec<NodeId>,
    pub constants: Vec<NodeId>,
    /// Outputs that are kept for every step.
    pub stacks: Vec<NodeId>,
    /// Outputs that are added up over all steps.
    pub sums: Vec<NodeId>,
    /// The run ends after the first step at which this node is all zero.
    #[serde(default)]
    pub goes_on: Option<NodeId>,
}

/// For each node, whether it is one of `sources` or is computed from one.
pub fn descendants(nodes: &[Node], sources: impl IntoIterator<Item = NodeId>) -> Vec<bool> {
    let mut marks = vec![false; nodes.len()];
    sources.into_iter().for_each(|id| marks[id] = true);
    for (id, node) in nodes.iter().enumerate() {
        marks[id] |= node.operands().any(|operand| marks[operand]);
    }
    marks
}

/// For each node, whether it is one of `sinks` or one of them is computed from it.
pub fn ancestors(nodes: &[Node], sinks: impl IntoIterator<Item = NodeId>) -> Vec<bool> {
    let mut marks = vec![false; nodes.len()];
    sinks.into_iter().for_each(|id| marks[id] = true);
    for (id, node) in nodes.iter().enumerate().rev() {
        if marks[id] {
            node.operands().for_each(|operand| marks[operand] = true);
        }
    }
    marks
}

impl Graph {
    /// For each node, whether it depends on a carry or a slice.
    pub fn varying(&self) -> Vec<bool> {
        descendants(
            &self.nodes,
            self.carries.iter().map(|carry| carry.node).chain(self.slices.iter().copied()),
        )
    }

    pub fn follows_main_carries(&self) -> Vec<bool> {
        descendants(&self.nodes, self.carries.iter().filter(|carry| !carry.replayed).map(|carry| carry.node))
    }
}

impl Program {
    pub fn from_json(text: &str) -> Result<Self> {
        let graph = serde_json::from_str(text).map_err(|error| Error::Program(error.to_string()))?;
        Self::new(graph)
    }

    pub(crate) fn new(mut graph: Graph) -> Result<Self> {
        check::check(&mut graph)?;
        Ok(Self(graph))
    }
}

/// How often each node is read by another, or is among `outputs`.
pub fn uses(nodes: &[Node], outputs: &[NodeId]) -> Vec<usize> {
    let mut counts = vec![0; nodes.len()];
    nodes.iter().flat_map(Node::operands).chain(outputs.iter().copied()).for_each(|id| counts[id] += 1);
    counts
}
