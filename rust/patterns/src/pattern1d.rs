//! Patterns over one axis.

use serde::Serialize;

use crate::runs::{self, Run};
use crate::sorted::Sorted;
use crate::{Error, Operator, Result};

/// The blocks of a feature axis that are on. The derived serialization is the file format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pattern1d {
    /// At least 1.
    block_size: u64,
    /// `None` is every block.
    pub(crate) active_blocks: Option<Sorted<u64>>,
}

impl Pattern1d {
    /// The listed blocks, or every block for `None`. A block size of 0 becomes 1.
    pub fn new(block_size: u64, blocks: Option<Vec<u64>>) -> Result<Self> {
        Ok(Self { block_size: block_size.max(1), active_blocks: blocks.map(Sorted::new).transpose()? })
    }

    pub fn block_size(&self) -> u64 {
        self.block_size
    }

    pub fn is_sparse(&self) -> bool {
        self.active_blocks.is_some()
    }

    pub fn contains(&self, block: u64) -> bool {
        self.active_blocks.as_ref().is_none_or(|blocks| blocks.contains(block))
    }

    pub fn combine(&self, operator: Operator, other: &Self) -> Result<Self> {
        if self.block_size != other.block_size {
            return Err(Error::BlockSizesDiffer(self.block_size, other.block_size));
        }
        let active_blocks = match (&self.active_blocks, operator, &other.active_blocks) {
            (Some(left), _, Some(right)) => Some(left.combine(operator, right)?),
            (_, Operator::Union, _) => None,
            (None, Operator::Intersection, blocks) | (blocks, Operator::Intersection, None) => blocks.clone(),
            (_, Operator::Difference, None) => Some(Sorted::default()),
            (None, Operator::Difference, Some(_)) => return Err(Error::DenseMinusSparse),
        };
        Ok(Self { block_size: self.block_size, active_blocks })
    }

    /// The largest listed block.
    pub fn largest_index(&self) -> Option<u64> {
        self.active_blocks.as_ref()?.items().last().copied()
    }

    /// The runs of active blocks among the first `blocks`.
    pub fn runs(&self, blocks: u64) -> Vec<Run> {
        let Some(active) = &self.active_blocks else { return Vec::from_iter(runs::first(blocks)) };
        let mut runs = Vec::new();
        runs::push_each(&mut runs, active.between(0, blocks).iter().copied());
        runs
    }

    /// The runs of active elements on an axis of `length` elements.
    pub fn element_runs(&self, length: u64) -> Vec<Run> {
        let blocks = self.runs(length.div_ceil(self.block_size));
        blocks.iter().map(|run| runs::enlarge(run, self.block_size, length)).collect()
    }

    /// Draws each active block as `scale` elements into a cleared `mask`.
    pub fn paint(&self, mask: &mut [bool], scale: u64) {
        runs::paint(&self.runs((mask.len() as u64).div_ceil(scale.max(1))), scale, mask);
    }
}
