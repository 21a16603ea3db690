//! Expressions that say which tiles are on, and the constructors that keep them valid.

use std::sync::Arc;

use serde::{Serialize, Serializer};

use crate::limits::{self, MAX_DEPTH, MAX_ENTRIES, MAX_RULES};
use crate::neighborhood::Neighborhood;
use crate::shuffle::Shuffle;
use crate::sorted::Sorted;
use crate::{Error, Operator, Result};

/// A tile: its row, then its column.
pub type Pair = [u64; 2];

/// A set of tiles, within the limits. Cloning shares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule(Arc<Node>);

#[derive(Debug, PartialEq, Eq)]
struct Node {
    kind: Kind,
    cost: Cost,
}

/// The derived serialization is the file format.
#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Full {},
    Window {
        before: u64,
        after: u64,
    },
    Columns(Sorted<u64>),
    Rows(Sorted<u64>),
    /// `offset < stride`.
    Strided {
        stride: u64,
        offset: u64,
    },
    /// `size > 0`.
    Segments {
        size: u64,
    },
    Random {
        per_row: u64,
        seed: u64,
    },
    Neighborhood(Neighborhood),
    /// Not empty, and no operand is a union.
    Union(Vec<Rule>),
    /// Not empty, and no operand is an intersection.
    Intersection(Vec<Rule>),
    Difference([Rule; 2]),
    Complement(Rule),
    /// The lower triangle with its diagonal.
    #[serde(untagged)]
    Dense,
    #[serde(untagged)]
    Pairs(Sorted<Pair>),
}

/// What an expression weighs with its shared parts written out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cost {
    depth: usize,
    rules: u64,
    entries: u64,
    /// Whether a row can have many runs, so that it pays to narrow the columns by other operands first.
    pub scattered: bool,
}

impl Cost {
    /// The cost of an operator after it takes one more operand.
    pub fn with_operand(self, operand: &Rule) -> Result<Self> {
        let operand = operand.cost();
        let sum = Self {
            depth: self.depth.max(operand.depth + 1),
            rules: self.rules.max(1) + operand.rules,
            entries: self.entries + operand.entries,
            scattered: self.scattered || operand.scattered,
        };
        limits::check("rules in one pattern", sum.rules, MAX_RULES)?;
        limits::check("listed blocks", sum.entries, MAX_ENTRIES)?;
        Ok(sum)
    }
}

impl Rule {
    pub fn dense() -> Self {
        Self::leaf(Kind::Dense)
    }

    pub fn pairs(pairs: Vec<Pair>) -> Result<Self> {
        Ok(Self::leaf(Kind::Pairs(Sorted::new(pairs)?)))
    }

    pub fn full() -> Self {
        Self::leaf(Kind::Full {})
    }

    pub fn window(before: u64, after: u64) -> Self {
        Self::leaf(Kind::Window { before, after })
    }

    pub fn columns(indices: Vec<u64>) -> Result<Self> {
        Ok(Self::leaf(Kind::Columns(Sorted::new(indices)?)))
    }

    pub fn rows(indices: Vec<u64>) -> Result<Self> {
        Ok(Self::leaf(Kind::Rows(Sorted::new(indices)?)))
    }

    pub fn strided(stride: u64, offset: u64) -> Result<Self> {
        match stride {
            0 => Err(Error::Zero("stride")),
            _ if offset >= stride => Err(Error::OffsetPastStride { offset, stride }),
            _ => Ok(Self::leaf(Kind::Strided { stride, offset })),
        }
    }

    pub fn segments(size: u64) -> Result<Self> {
        if size == 0 { Err(Error::Zero("size")) } else { Ok(Self::leaf(Kind::Segments { size })) }
    }

    pub fn random(per_row: u64, seed: u64) -> Self {
        Self::leaf(Kind::Random { per_row, seed })
    }

    pub fn neighborhood(shape: Vec<u64>, window: Vec<u64>) -> Result<Self> {
        Ok(Self::leaf(Kind::Neighborhood(Neighborhood::new(shape, window)?)))
    }

    pub fn union(operands: &[Rule]) -> Result<Self> {
        Self::branch(Kind::Union(flatten(operands, |kind| matches!(kind, Kind::Union(_)))))
    }

    pub fn intersection(operands: &[Rule]) -> Result<Self> {
        Self::branch(Kind::Intersection(flatten(operands, |kind| matches!(kind, Kind::Intersection(_)))))
    }

    pub fn difference(operands: [Rule; 2]) -> Result<Self> {
        Self::branch(Kind::Difference(operands))
    }

    pub fn complement(&self) -> Result<Self> {
        Self::branch(Kind::Complement(self.clone()))
    }

    /// Two lists of pairs give a list of pairs; anything else stays an expression.
    pub fn combine(&self, operator: Operator, other: &Self) -> Result<Self> {
        if let (Kind::Pairs(left), Kind::Pairs(right)) = (self.kind(), other.kind()) {
            return Ok(Self::leaf(Kind::Pairs(left.combine(operator, right)?)));
        }
        let operands = [self.clone(), other.clone()];
        match operator {
            Operator::Union => Self::union(&operands),
            Operator::Intersection => Self::intersection(&operands),
            Operator::Difference => Self::difference(operands),
        }
    }

    /// The definition of every rule. `select` gives the same answers a row at a time.
    pub fn contains(&self, row: u64, col: u64) -> bool {
        let on = |rule: &Rule| rule.contains(row, col);
        match self.kind() {
            Kind::Dense => col <= row,
            Kind::Pairs(pairs) => pairs.contains([row, col]),
            Kind::Full {} => true,
            Kind::Window { before, after } => {
                (row.saturating_sub(*before)..=row.saturating_add(*after)).contains(&col)
            }
            Kind::Columns(columns) => columns.contains(col),
            Kind::Rows(rows) => rows.contains(row),
            Kind::Strided { stride, offset } => col % stride == *offset,
            Kind::Segments { size } => row / size == col / size,
            Kind::Random { per_row, seed } => col <= row && Shuffle::new(*seed, row).place_of(col) < *per_row,
            Kind::Neighborhood(grid) => grid.contains(row, col),
            Kind::Union(operands) => operands.iter().any(on),
            Kind::Intersection(operands) => operands.iter().all(on),
            Kind::Difference([kept, removed]) => on(kept) && !on(removed),
            Kind::Complement(operand) => !on(operand),
        }
    }

    pub(crate) fn largest_index(&self) -> Option<u64> {
        match self.kind() {
            Kind::Pairs(pairs) => pairs.items().as_flattened().iter().max().copied(),
            Kind::Columns(indices) | Kind::Rows(indices) => indices.items().last().copied(),
            Kind::Neighborhood(grid) => Some(grid.cells - 1),
            kind => kind.operands().iter().filter_map(Rule::largest_index).max(),
        }
    }

    pub(crate) fn kind(&self) -> &Kind {
        &self.0.kind
    }

    pub(crate) fn cost(&self) -> Cost {
        self.0.cost
    }

    fn leaf(kind: Kind) -> Self {
        let (entries, scattered) = match &kind {
            Kind::Pairs(pairs) => (pairs.items().len(), false),
            Kind::Rows(rows) => (rows.items().len(), false),
            Kind::Columns(columns) => (columns.items().len(), true),
            Kind::Neighborhood(grid) => (grid.shape.len(), true),
            Kind::Strided { .. } | Kind::Random { .. } => (0, true),
            _ => (0, false),
        };
        Self(Arc::new(Node { kind, cost: Cost { depth: 0, rules: 1, entries: entries as u64, scattered } }))
    }

    fn branch(kind: Kind) -> Result<Self> {
        let cost = kind.operands().iter().try_fold(Cost::default(), Cost::with_operand)?;
        match cost.depth {
            0 => Err(Error::NoOperands),
            1..=MAX_DEPTH => Ok(Self(Arc::new(Node { kind, cost }))),
            _ => Err(Error::TooDeep),
        }
    }
}

impl Kind {
    pub fn operands(&self) -> &[Rule] {
        match self {
            Kind::Union(operands) | Kind::Intersection(operands) => operands,
            Kind::Difference(operands) => operands,
            Kind::Complement(operand) => std::slice::from_ref(operand),
            _ => &[],
        }
    }
}

fn flatten(operands: &[Rule], is_alike: fn(&Kind) -> bool) -> Vec<Rule> {
    let mut flat = Vec::new();
    for operand in operands {
        if is_alike(operand.kind()) {
            flat.extend_from_slice(operand.kind().operands());
        } else {
            flat.push(operand.clone());
        }
    }
    flat
}

impl Serialize for Rule {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.kind().serialize(serializer)
    }
}
