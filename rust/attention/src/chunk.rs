//! Cuts a tile's spans into the pieces that one pair of matrix products handles.

use std::ops::Range;

use crate::Span;
use crate::schedule::Tile;
use crate::span::{lane_hull, lane_mask};

/// A multiple of every register tile's height, whose scores stay near the L1 cache.
pub const CHUNK_KEYS: usize = 96;

/// Lanes are left out this many at a time: whole vectors of every kind.
pub const PANEL: usize = 16;

/// With fewer keys than this, a chunk takes on more lanes instead of ending.
pub const LEAST_KEYS: usize = 16;

#[derive(Debug)]
pub struct Chunk {
    /// The key slots, which are the chunk's rows in order.
    pub runs: Vec<Range<usize>>,
    pub len: usize,
    /// The lanes that may see these keys; it starts at a panel. Near the diagonal this leaves out most masked scores.
    pub lanes: Range<usize>,
    /// For each row, the lanes that see it.
    pub seers: [u64; CHUNK_KEYS],
    /// Those of `lanes` from which some row is hidden.
    pub hidden: u64,
}

impl Default for Chunk {
    fn default() -> Self {
        Self { runs: Vec::new(), len: 0, lanes: 0..0, seers: [0; CHUNK_KEYS], hidden: 0 }
    }
}

impl Chunk {
    /// Calls `visit` with each chunk of the spans that a tile sees.
    pub fn for_each(&mut self, mut spans: &[Span], tile: &Tile<'_>, mut visit: impl FnMut(&Self)) {
        // A listed query's chunks must not depend on which others list the same block.
        let (tile_lanes, follows_lanes) =
            (tile.len(), tile.adjacent_places().is_some() && tile.len() > PANEL);
        let mut first = 0;
        while let Some(mut span) = spans.first() {
            let (mut len, mut run, mut by_some, mut by_all) = (0, 0..0, 0, u64::MAX);
            self.runs.clear();
            loop {
                first = first.max(span.keys.start);
                let taken = (span.keys.end - first).min(CHUNK_KEYS - len);
                if run.end != first {
                    self.runs.extend(Some(run).filter(|run| !run.is_empty()));
                    run = first..first;
                }
                match &mut self.seers[len..len + taken] {
                    [only] => *only = span.lanes,
                    several => several.fill(span.lanes),
                }
                (len, first, run.end) = (len + taken, first + taken, first + taken);
                (by_some, by_all) = (by_some | span.lanes, by_all & span.lanes);
                if first == span.keys.end {
                    spans = &spans[1..];
                }
                let fits = |next: &&Span| {
                    !follows_lanes || len < LEAST_KEYS || panels(next.lanes) == panels(by_some)
                };
                let Some(next) = spans.first().filter(|_| len < CHUNK_KEYS).filter(fits) else { break };
                span = next;
            }
            self.runs.push(run);
            let lanes = panels(by_some);
            (self.len, self.lanes) = (len, lanes.start..lanes.end.min(tile_lanes));
            self.hidden = lane_mask(self.lanes.clone()) & !by_all;
            visit(self);
        }
    }

    /// Each run of slots with the rows that it fills.
    pub fn pieces(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        self.runs.iter().scan(0, |row, run| {
            *row += run.len();
            Some((run.clone(), *row - run.len()..*row))
        })
    }

    /// Whether the products last long enough to hide the fetching of other rows.
    pub fn has_time_to_prefetch(&self) -> bool {
        self.lanes.len() >= PANEL
    }

    /// The slot of each row.
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().cloned().flatten()
    }
}

/// The whole panels that hold a mask.
#[inline]
pub fn panels(mask: u64) -> Range<usize> {
    let hull = lane_hull(mask);
    hull.start / PANEL * PANEL..hull.end.next_multiple_of(PANEL)
}
