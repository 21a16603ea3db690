//! The runs of one row of a rule.
//!
//! Each rule is asked only about the columns that can still matter. `strided(2) & window(3)` asks the window
//! first and the stride about those four columns, so a row costs the same at any length.

use crate::Result;
use crate::limits::MAX_ENTRIES;
use crate::rule::{Kind, Rule};
use crate::runs::{self, Run, clip};
use crate::shuffle::Shuffle;

impl Rule {
    /// Adds the runs of `row` that lie inside the runs `within` to `out`, which starts empty.
    pub(crate) fn select(&self, row: u64, within: &[Run], out: &mut Vec<Run>) -> Result<()> {
        let past_diagonal = row.saturating_add(1);
        match *self.kind() {
            Kind::Dense => clip(0..past_diagonal, within, out),
            Kind::Full {} | Kind::Strided { stride: 1, .. } => out.extend_from_slice(within),
            Kind::Window { before, after } => {
                clip(row.saturating_sub(before)..past_diagonal.saturating_add(after), within, out);
            }
            Kind::Segments { size } => {
                let start = row - row % size;
                clip(start..start.saturating_add(size), within, out);
            }
            Kind::Rows(ref rows) => {
                if rows.contains(row) {
                    out.extend_from_slice(within);
                }
            }
            Kind::Columns(ref columns) => {
                for span in within {
                    runs::push_each(out, columns.between(span.start, span.end).iter().copied());
                }
            }
            Kind::Pairs(ref pairs) => {
                for span in within {
                    let tiles = pairs.between([row, span.start], [row, span.end]);
                    runs::push_each(out, tiles.iter().map(|&[_, col]| col));
                }
            }
            Kind::Strided { stride, offset } => {
                for span in within {
                    let steps =
                        steps_below(span.start, stride, offset)..steps_below(span.end, stride, offset);
                    runs::reserve(out, steps.end - steps.start)?;
                    out.extend(steps.map(|step| offset + step * stride).map(|col| col..col + 1));
                }
            }
            Kind::Random { per_row, .. } if per_row > row => clip(0..past_diagonal, within, out),
            Kind::Random { per_row, seed } => {
                let mut candidates = Vec::new();
                clip(0..past_diagonal, within, &mut candidates);
                draw(&Shuffle::new(seed, row), per_row, &candidates, out)?;
            }
            Kind::Neighborhood(ref grid) => grid.select(row, within, out)?,
            Kind::Union(ref operands) => unite(operands, row, within, out)?,
            Kind::Intersection(ref operands) => {
                out.extend_from_slice(within);
                for operand in narrow_first(operands) {
                    *out = operand.selected(row, out)?;
                }
            }
            Kind::Difference([ref kept, ref removed]) => {
                *out = if kept.cost().scattered && !removed.cost().scattered {
                    kept.selected(row, &removed.rejected(row, within)?)?
                } else {
                    removed.rejected(row, &kept.selected(row, within)?)?
                };
            }
            Kind::Complement(ref operand) => *out = operand.rejected(row, within)?,
        }
        Ok(())
    }

    /// How many of the first `cols` columns are on in `row`.
    pub(crate) fn count(&self, row: u64, cols: u64) -> Result<u64> {
        match *self.kind() {
            Kind::Strided { stride, offset } => Ok(steps_below(cols, stride, offset)),
            Kind::Columns(ref columns) => Ok(columns.between(0, cols).len() as u64),
            Kind::Random { per_row, .. } if row < cols => Ok(per_row.min(row + 1)),
            _ => Ok(runs::count(&self.selected(row, runs::first(cols).as_slice())?)),
        }
    }

    /// The least and the most that [`Self::count`] can be, without drawing the columns of a `random` operand.
    pub(crate) fn count_bounds(&self, row: u64, cols: u64) -> Result<(u64, u64)> {
        let of = |rule: &Rule| rule.count_bounds(row, cols);
        match self.kind() {
            Kind::Union(operands) => operands.iter().try_fold((0, 0u64), |(least, most), rule| {
                of(rule).map(|(low, high)| (low.max(least), most.saturating_add(high).min(cols)))
            }),
            Kind::Intersection(operands) => operands.iter().try_fold((cols, cols), |(least, most), rule| {
                of(rule).map(|(low, high)| (least.saturating_sub(cols - low), high.min(most)))
            }),
            Kind::Difference([kept, removed]) => {
                let (least, most) = of(kept)?;
                Ok((least.saturating_sub(of(removed)?.1), most))
            }
            Kind::Complement(operand) => of(operand).map(|(least, most)| (cols - most, cols - least)),
            _ => self.count(row, cols).map(|count| (count, count)),
        }
    }

    pub(crate) fn selected(&self, row: u64, within: &[Run]) -> Result<Vec<Run>> {
        let mut out = Vec::new();
        self.select(row, within, &mut out)?;
        Ok(out)
    }

    fn rejected(&self, row: u64, within: &[Run]) -> Result<Vec<Run>> {
        Ok(runs::subtract(within, &self.selected(row, within)?))
    }
}

/// The operands of an intersection, with those that have few runs before the others.
pub(crate) fn narrow_first(operands: &[Rule]) -> impl Iterator<Item = &Rule> {
    let of_kind = |scattered| operands.iter().filter(move |rule| rule.cost().scattered == scattered);
    of_kind(false).chain(of_kind(true))
}

/// How many of `offset`, `offset + stride`, ... are below `end`.
fn steps_below(end: u64, stride: u64, offset: u64) -> u64 {
    end.saturating_sub(offset).div_ceil(stride)
}

/// Tests every candidate or draws every column, whichever are fewer.
fn draw(shuffle: &Shuffle, per_row: u64, candidates: &[Run], out: &mut Vec<Run>) -> Result<()> {
    let width = runs::count(candidates);
    runs::reserve(out, width.min(per_row))?;
    if width <= per_row {
        runs::push_each(
            out,
            candidates.iter().cloned().flatten().filter(|&col| shuffle.place_of(col) < per_row),
        );
    } else {
        let mut columns: Vec<_> = (0..per_row).map(|place| shuffle.column_at(place)).collect();
        columns.sort_unstable();
        columns.into_iter().for_each(|col| clip(col..col.saturating_add(1), candidates, out));
    }
    Ok(())
}

fn unite(operands: &[Rule], row: u64, within: &[Run], out: &mut Vec<Run>) -> Result<()> {
    let mut part = Vec::new();
    for operand in operands {
        operand.select(row, within, &mut part)?;
        if (out.len() + part.len()) as u64 > MAX_ENTRIES {
            // Overlaps do not count against the limit.
            runs::merge(out);
        }
        runs::reserve(out, part.len() as u64)?;
        out.append(&mut part);
    }
    runs::merge(out);
    Ok(())
}
