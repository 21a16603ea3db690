//! Cuts a tile's spans into the pieces that one pair of matrix products handles.

use std::ops::Range;

use crate::Span;
use crate::keys::Reading;
use crate::schedule::Tile;
use crate::span::{lane_hull, lane_mask};

/// A multiple of every register tile's height, whose scores stay near the L1 cache.
pub const CHUNK_KEYS: usize = 96;

/// Lanes are left out this many at a time: whole vectors of every kind.
pub const PANEL: usize = 16;

/// With fewer keys than this, a chunk takes on more lanes instead of ending.
const LEAST_KEYS: usize = 16;

#[derive(Debug, Default)]
pub struct Chunk {
    /// The key slots, which are the chunk's rows in order.
    pub runs: Vec<Range<usize>>,
    pub len: usize,
    /// The lanes that may see these keys; it starts at a panel. Near the diagonal this leaves out most masked scores.
    pub lanes: Range<usize>,
    /// Which lanes see which *rows*. Once the chunk is handed out, rows that all of `lanes` see are left out.
    pub masks: Vec<Span>,
}

impl Chunk {
    /// Calls `visit` with each chunk of the spans that a tile sees.
    pub fn for_each(&mut self, spans: &[Span], tile: &Tile<'_>, mut visit: impl FnMut(&Self)) {
        // A listed query's chunks must not depend on which others list the same block.
        let (tile_lanes, follows_lanes) = (tile.len(), tile.adjacent_places().is_some());
        for span in spans {
            let hull = lane_hull(span.lanes);
            let lanes = hull.start / PANEL * PANEL..tile_lanes.min(hull.end.next_multiple_of(PANEL));
            if follows_lanes && lanes != self.lanes && self.len >= LEAST_KEYS {
                self.finish(&mut visit);
            }
            let mut keys = span.keys.clone();
            while !keys.is_empty() {
                let end = keys.end.min(keys.start + CHUNK_KEYS - self.len);
                self.push(keys.start..end, span.lanes, &lanes);
                keys.start = end;
                if self.len == CHUNK_KEYS {
                    self.finish(&mut visit);
                }
            }
        }
        if self.len > 0 {
            self.finish(&mut visit);
        }
    }

    /// Each run of slots with the rows that it fills.
    pub fn pieces(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        self.runs.iter().scan(0, |row, run| {
            *row += run.len();
            Some((run.clone(), *row - run.len()..*row))
        })
    }

    /// How a product that adds to a row for each lane reads the keys or values.
    pub fn reading_for_lanes(&self) -> Reading {
        if self.lanes.len() > PANEL { Reading::VectorsOften } else { Reading::Vectors }
    }

    /// The slot of each row.
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().cloned().flatten()
    }

    #[inline]
    fn push(&mut self, keys: Range<usize>, mask: u64, lanes: &Range<usize>) {
        if self.len == 0 {
            self.lanes = lanes.clone();
        }
        self.lanes = self.lanes.start.min(lanes.start)..self.lanes.end.max(lanes.end);
        self.masks.push(Span { keys: self.len..self.len + keys.len(), lanes: mask });
        self.len += keys.len();
        match self.runs.last_mut() {
            Some(last) if last.end == keys.start => last.end = keys.end,
            _ => self.runs.push(keys),
        }
    }

    #[inline]
    fn finish(&mut self, visit: &mut impl FnMut(&Self)) {
        let all = lane_mask(self.lanes.clone());
        self.masks.retain(|span| span.lanes != all);
        visit(self);
        self.runs.clear();
        self.masks.clear();
        self.len = 0;
    }
}
