//! Patterns over a matrix, and the ways to list their tiles.

use std::ops::Range;

use serde::Serialize;

use crate::later::Bound;
use crate::limits::{self, MAX_ENTRIES, MAX_RUNS};
use crate::rule::{Kind, Pair, Rule};
use crate::runs::{self, Run};
use crate::{Error, Operator, Result};

/// The tiles of a matrix that are on. The derived serialization is the file format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pattern2d {
    /// At least 1.
    block_size: u64,
    #[serde(rename = "active_pairs")]
    pub(crate) rule: Rule,
}

/// Some rows of a pattern in compressed form: row `i` has the runs `offsets[i]..offsets[i + 1]`.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    pub offsets: Vec<u64>,
    /// The start and the end of each run.
    pub runs: Vec<[u64; 2]>,
}

impl Pattern2d {
    /// A block size of 0 becomes 1.
    pub fn new(block_size: u64, rule: Rule) -> Self {
        Self { block_size: block_size.max(1), rule }
    }

    pub fn block_size(&self) -> u64 {
        self.block_size
    }

    pub fn is_sparse(&self) -> bool {
        !matches!(self.rule.kind(), Kind::Dense)
    }

    /// Whether this is an explicit list of pairs.
    pub fn is_list(&self) -> bool {
        matches!(self.rule.kind(), Kind::Pairs(_))
    }

    /// The largest row or column that the pattern lists anywhere.
    pub fn largest_index(&self) -> Option<u64> {
        self.rule.largest_index()
    }

    pub fn contains(&self, row: u64, col: u64) -> bool {
        self.rule.contains(row, col)
    }

    pub fn combine(&self, operator: Operator, other: &Self) -> Result<Self> {
        if self.block_size != other.block_size {
            return Err(Error::BlockSizesDiffer(self.block_size, other.block_size));
        }
        Ok(Self::new(self.block_size, self.rule.combine(operator, &other.rule)?))
    }

    pub fn complement(&self) -> Result<Self> {
        Ok(Self::new(self.block_size, self.rule.complement()?))
    }

    /// The active columns of `row` below `cols`, ascending.
    pub fn columns(&self, row: u64, cols: u64) -> Result<Vec<u64>> {
        let runs = self.rule.selected(row, runs::first(cols).as_slice())?;
        let count = runs::count(&runs);
        limits::check("blocks in one row", count, MAX_ENTRIES)?;
        let mut columns = Vec::new();
        columns.try_reserve_exact(count as usize)?;
        columns.extend(runs.into_iter().flatten());
        Ok(columns)
    }

    /// The runs of active columns of `row` within `cols`, ascending. No other column costs anything.
    pub fn runs(&self, row: u64, cols: Range<u64>) -> Result<Vec<Range<u64>>> {
        self.rule.selected(row, (!cols.is_empty()).then_some(cols).as_slice())
    }

    /// Runs within `cols` that hold every column which is on in `row` or any later row, and perhaps more.
    pub fn later_runs(&self, row: u64, cols: Range<u64>) -> Result<Vec<Run>> {
        self.rule.later(Bound::Sometimes, row, (!cols.is_empty()).then_some(cols).as_slice())
    }

    pub fn layout(&self, rows: Range<u64>, cols: u64) -> Result<Layout> {
        let mut layout = Layout { offsets: vec![0], runs: Vec::new() };
        self.for_each_row(rows, cols, |_, runs| {
            limits::check("runs of blocks", (layout.runs.len() + runs.len()) as u64, MAX_RUNS)?;
            layout.runs.try_reserve(runs.len())?;
            layout.runs.extend(runs.iter().map(|run| [run.start, run.end]));
            layout.offsets.try_reserve(1)?;
            layout.offsets.push(layout.runs.len() as u64);
            Ok(())
        })?;
        Ok(layout)
    }

    /// The number of active tiles in a square. `proceed` is called between rows, to give the caller a way out.
    pub fn count<E: From<Error>>(
        &self,
        side: u64,
        mut proceed: impl FnMut() -> std::result::Result<(), E>,
    ) -> std::result::Result<u64, E> {
        if let Some(pairs) = self.listed_inside(side) {
            return Ok(pairs.count() as u64);
        }
        limits::check("rows of blocks", side, MAX_ENTRIES)?;
        (0..side).try_fold(0, |count, row| {
            proceed()?;
            Ok(count + self.rule.count(row, side)?)
        })
    }

    /// The active tiles of a square as a list of pairs.
    pub fn materialize(&self, side: u64) -> Result<Self> {
        if let Some(pairs) = self.listed_inside(side) {
            return Ok(Self::new(self.block_size, Rule::pairs(pairs.collect())?));
        }
        // Counting comes first so that too large a square is refused before it takes any memory.
        limits::check("rows of blocks", side, MAX_ENTRIES)?;
        let total = |of_row: &dyn Fn(u64) -> Result<u64>| {
            (0..side).try_fold(0, |count, row| {
                let count = count + of_row(row)?;
                limits::check("listed blocks", count, MAX_ENTRIES).map(|()| count)
            })
        };
        // The lower bound refuses most of them ten times as soon.
        total(&|row| Ok(self.rule.count_bounds(row, side)?.0))?;
        let count = total(&|row| self.rule.count(row, side))?;
        let mut pairs = Vec::new();
        pairs.try_reserve_exact(count as usize)?;
        self.for_each_row(0..side, side, |row, runs| {
            pairs.extend(runs.iter().cloned().flatten().map(|col| [row, col]));
            Ok(())
        })?;
        Ok(Self::new(self.block_size, Rule::pairs(pairs)?))
    }

    /// Draws each active tile as a square of `scale` elements into a cleared, row-major `mask` of `width` columns.
    pub fn paint(&self, mask: &mut [bool], width: usize, scale: u64) -> Result<()> {
        let Some(height) = mask.len().checked_div(width) else { return Ok(()) };
        let (height, scale) = (height as u64, scale.max(1));
        self.for_each_row(0..height.div_ceil(scale), (width as u64).div_ceil(scale), |row, runs| {
            let lines = runs::enlarge(&(row..row + 1), scale, height);
            let band = &mut mask[lines.start as usize * width..lines.end as usize * width];
            band.chunks_exact_mut(width).for_each(|line| runs::paint(runs, scale, line));
            Ok(())
        })
    }

    fn for_each_row(
        &self,
        rows: Range<u64>,
        cols: u64,
        mut visit: impl FnMut(u64, &[Run]) -> Result<()>,
    ) -> Result<()> {
        limits::check("rows of blocks", rows.end.saturating_sub(rows.start), MAX_ENTRIES)?;
        let mut runs = Vec::new();
        for row in rows {
            runs.clear();
            self.rule.select(row, runs::first(cols).as_slice(), &mut runs)?;
            visit(row, &runs)?;
        }
        Ok(())
    }

    /// The pairs inside a square, if the pattern is a list: no loop over the rows is needed then.
    fn listed_inside(&self, side: u64) -> Option<impl Iterator<Item = Pair>> {
        let Kind::Pairs(pairs) = self.rule.kind() else { return None };
        Some(pairs.between([0, 0], [side, 0]).iter().copied().filter(move |&[_, col]| col < side))
    }
}
