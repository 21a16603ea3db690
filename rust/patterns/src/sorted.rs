//! Sets kept as ascending lists without repeats.

use serde::Serialize;

use crate::limits::{self, MAX_ENTRIES};
use crate::{Operator, Result};

/// Strictly ascending, and at most `MAX_ENTRIES` long.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Sorted<T>(Vec<T>);

impl<T: Copy + Ord> Sorted<T> {
    pub fn new(mut items: Vec<T>) -> Result<Self> {
        // The stable sort merges runs that are in order already, which makes a union linear.
        items.sort();
        items.dedup();
        limits::check("listed blocks", items.len() as u64, MAX_ENTRIES)?;
        Ok(Self(items))
    }

    pub fn items(&self) -> &[T] {
        &self.0
    }

    pub fn contains(&self, item: T) -> bool {
        self.0.binary_search(&item).is_ok()
    }

    /// The items from `start` up to, but without, `end`.
    pub fn between(&self, start: T, end: T) -> &[T] {
        let rest = &self.0[self.0.partition_point(|&item| item < start)..];
        &rest[..rest.partition_point(|&item| item < end)]
    }

    pub fn combine(&self, operator: Operator, other: &Self) -> Result<Self> {
        let keep = |shared| self.0.iter().copied().filter(|&item| other.contains(item) == shared).collect();
        match operator {
            Operator::Union => Self::new([self.items(), other.items()].concat()),
            Operator::Intersection => Ok(Self(keep(true))),
            Operator::Difference => Ok(Self(keep(false))),
        }
    }
}
