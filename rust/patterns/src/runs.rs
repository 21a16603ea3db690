//! Sets of columns kept as runs. A list of runs is ascending, and no run is empty or touches the next.

use std::ops::Range;

use crate::Result;
use crate::limits::{self, MAX_ENTRIES};

pub type Run = Range<u64>;

/// Adds a run that starts no earlier than the last one, joining the two where they touch.
pub fn push(runs: &mut Vec<Run>, run: Run) {
    match runs.last_mut() {
        _ if run.is_empty() => {}
        Some(last) if run.start <= last.end => last.end = last.end.max(run.end),
        _ => runs.push(run),
    }
}

/// Adds single columns, which come from inside a run and so are not `u64::MAX`.
pub fn push_each(runs: &mut Vec<Run>, ascending: impl Iterator<Item = u64>) {
    ascending.for_each(|col| push(runs, col..col + 1));
}

/// Adds the parts of `run` that lie inside `within`.
pub fn clip(run: Run, within: &[Run], out: &mut Vec<Run>) {
    let first = within.partition_point(|span| span.end <= run.start);
    for span in within[first..].iter().take_while(|span| span.start < run.end) {
        push(out, span.start.max(run.start)..span.end.min(run.end));
    }
}

/// Makes room for `more` runs in a row, or refuses before any of them is made.
pub fn reserve(runs: &mut Vec<Run>, more: u64) -> Result<()> {
    limits::check("blocks in one row", more.saturating_add(runs.len() as u64), MAX_ENTRIES)?;
    Ok(runs.try_reserve(more as usize)?)
}

/// Turns runs in any order, overlapping or not, into a list of runs.
pub fn merge(runs: &mut Vec<Run>) {
    runs.sort_by_key(|run| run.start);
    runs.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
}

/// The columns of `whole` that are not in `part`, which lies inside it.
pub fn subtract(whole: &[Run], part: &[Run]) -> Vec<Run> {
    let mut rest = Vec::new();
    let mut holes = part.iter().peekable();
    for run in whole {
        let mut start = run.start;
        while let Some(hole) = holes.next_if(|hole| hole.start < run.end) {
            push(&mut rest, start..hole.start);
            start = hole.end;
        }
        push(&mut rest, start..run.end);
    }
    rest
}

pub fn count(runs: &[Run]) -> u64 {
    runs.iter().map(|run| run.end - run.start).sum()
}

/// The elements that a run of blocks covers, on an axis of `length` elements.
pub fn enlarge(run: &Run, block_size: u64, length: u64) -> Run {
    let element = |block: u64| block.saturating_mul(block_size).min(length);
    element(run.start)..element(run.end)
}

/// Sets the elements of `line` that the runs of blocks cover.
pub fn paint(runs: &[Run], block_size: u64, line: &mut [bool]) {
    for run in runs {
        let Run { start, end } = enlarge(run, block_size, line.len() as u64);
        line[start as usize..end as usize].fill(true);
    }
}

/// The first `cols` columns, as a list of one run or none.
pub fn first(cols: u64) -> Option<Run> {
    (cols > 0).then_some(0..cols)
}
