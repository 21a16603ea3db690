//! The settings of blocks chosen by content. The attention kernel does the choosing.

use serde::Serialize;

use crate::{Error, Pattern2d, Result, Rule};

/// Each query sees its own block, those of `always`, and `k` more. The derived serialization is the file format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct TopK {
    block_size: u64,
    active_pairs: Named,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
struct Named {
    top_k: Choice,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Choice {
    pub k: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub always: Option<Rule>,
}

/// What attention takes, and so what a config's `time` holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TimePattern {
    Fixed(Pattern2d),
    Chosen(TopK),
}

impl TopK {
    /// A block size of 0 becomes 1.
    pub fn new(block_size: u64, k: u64, always: Option<&Pattern2d>) -> Result<Self> {
        match always.map(Pattern2d::block_size) {
            Some(other) if other != block_size.max(1) => Err(Error::BlockSizesDiffer(block_size, other)),
            _ => Ok(Self::of(block_size, Choice { k, always: always.map(|pattern| pattern.rule.clone()) })),
        }
    }

    pub(crate) fn of(block_size: u64, top_k: Choice) -> Self {
        Self { block_size: block_size.max(1), active_pairs: Named { top_k } }
    }

    pub fn block_size(&self) -> u64 {
        self.block_size
    }

    pub fn k(&self) -> u64 {
        self.active_pairs.top_k.k
    }

    pub fn always(&self) -> Option<Pattern2d> {
        self.active_pairs.top_k.always.clone().map(|rule| Pattern2d::new(self.block_size, rule))
    }
}
