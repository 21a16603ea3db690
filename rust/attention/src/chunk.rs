//! Cuts a tile's spans into the pieces that one pair of matrix products handles.

use std::ops::Range;

use crate::Span;
use crate::span::{lane_hull, lane_mask};

/// A multiple of the microkernel's 6 rows, whose scores stay near the L1 cache.
pub const CHUNK_KEYS: usize = 96;

/// A run of keys this long is read in place. Shorter ones are gathered, since a shallow product is slow.
const LONG_RUN: usize = 16;

/// With fewer keys than this, a chunk takes on more lanes instead of ending.
const LEAST_KEYS: usize = 8;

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
    /// Calls `visit` with each chunk of a tile that has `tile_lanes` lanes, in panels of `panel` lanes.
    pub fn for_each(
        &mut self,
        spans: &[Span],
        tile_lanes: usize,
        panel: usize,
        mut visit: impl FnMut(&Self),
    ) {
        for span in spans {
            let hull = lane_hull(span.lanes);
            let lanes = hull.start & !(panel - 1)..tile_lanes.min((hull.end + panel - 1) & !(panel - 1));
            if self.ends_before(&span.keys, &lanes) {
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

    /// The slot of each row.
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().cloned().flatten()
    }

    #[inline]
    fn ends_before(&self, keys: &Range<usize>, lanes: &Range<usize>) -> bool {
        let Some(last) = self.runs.last() else { return false };
        let breaks_a_long_run = last.end != keys.start && last.len().max(keys.len()) >= LONG_RUN;
        breaks_a_long_run || (*lanes != self.lanes && self.len >= LEAST_KEYS)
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
