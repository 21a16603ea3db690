//! The columns that later rows can still see, which are what a cache has to keep.

use crate::Result;
use crate::rule::{Kind, Rule};
use crate::runs::{self, Run};

/// Which way an answer may err. The complement of one bound is the other bound of the complement.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bound {
    /// At least the columns that are on in some row from the given one on.
    Sometimes,
    /// At most the columns that are on in all those rows.
    Always,
}

impl Rule {
    /// A bound on the columns inside `within` for the rows from `row` on.
    pub(crate) fn later(&self, bound: Bound, row: u64, within: &[Run]) -> Result<Vec<Run>> {
        let outside = |rule: &Rule, within: &[Run]| {
            let opposite = if bound == Bound::Always { Bound::Sometimes } else { Bound::Always };
            rule.later(opposite, row, within).map(|runs| runs::subtract(within, &runs))
        };
        let mut out = Vec::new();
        let mut from = |first: u64| runs::clip(first..u64::MAX, within, &mut out);
        match (self.kind(), bound) {
            (Kind::Full {} | Kind::Columns(_) | Kind::Strided { .. }, _) | (Kind::Dense, Bound::Always) => {
                out = self.selected(row, within)?;
            }
            (Kind::Union(operands), _) => {
                for operand in operands {
                    let mut part = operand.later(bound, row, within)?;
                    runs::reserve(&mut out, part.len() as u64)?;
                    out.append(&mut part);
                    runs::merge(&mut out);
                }
            }
            (Kind::Intersection(operands), _) => {
                out.extend_from_slice(within);
                for operand in crate::select::narrow_first(operands) {
                    out = operand.later(bound, row, &out)?;
                }
            }
            (Kind::Difference([kept, removed]), _) => {
                out = outside(removed, &kept.later(bound, row, within)?)?
            }
            (Kind::Complement(operand), _) => out = outside(operand, within)?,
            (_, Bound::Always) | (Kind::Random { per_row: 0, .. }, _) => {}
            (Kind::Dense | Kind::Random { .. }, _) => from(0),
            (Kind::Window { before, .. }, _) => from(row.saturating_sub(*before)),
            (Kind::Segments { size }, _) => from(row - row % size),
            (Kind::Neighborhood(grid), _) => runs::clip(grid.later(row), within, &mut out),
            (Kind::Rows(rows), _) => {
                if rows.items().last().is_some_and(|&last| last >= row) {
                    from(0);
                }
            }
            (Kind::Pairs(pairs), _) => {
                let tiles = &pairs.items()[pairs.items().partition_point(|tile| tile[0] < row)..];
                runs::reserve(&mut out, tiles.len() as u64)?;
                tiles.iter().for_each(|&[_, col]| {
                    if within
                        .get(within.partition_point(|span| span.end <= col))
                        .is_some_and(|span| span.start <= col)
                    {
                        out.push(col..col + 1);
                    }
                });
                runs::merge(&mut out);
            }
        }
        Ok(out)
    }
}
