//! Block patterns: which blocks of an axis, or which tiles of a matrix, are on.
//!
//! A [`Pattern1d`] is a sorted list. A [`Pattern2d`] is a [`Rule`], an expression that holds for every
//! length. All that is asked of a rule, beyond one tile, goes through one question: which runs of columns
//! are on in this row? For `window(1) | columns([0])`:
//!
//! ```text
//! row 0   #....   [0..1]
//! row 1   ##...   [0..2]
//! row 2   ###..   [0..3]
//! row 3   #.##.   [0..1, 2..4]
//! row 4   #..##   [0..1, 3..5]
//! ```
//!
//! Layouts, masks, densities and lists of pairs are loops over those runs. Indices take the whole range of
//! `u64` and nothing is allocated by the largest of them.

mod display;
mod error;
pub mod json;
mod later;
pub mod limits;
mod neighborhood;
mod pattern1d;
mod pattern2d;
mod rule;
mod runs;
mod select;
mod shuffle;
mod sorted;
mod top_k;

pub use error::{Error, Result};
pub use pattern1d::Pattern1d;
pub use pattern2d::{Layout, Pattern2d};
pub use rule::{Pair, Rule};
pub use runs::Run;
pub use top_k::{TimePattern, TopK};

/// A way to make one set from two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Union,
    Intersection,
    Difference,
}
