//! One head's tiles of queries, each with the spans of keys that it sees.

use std::ops::Range;
use std::sync::Arc;

use blocksparse_patterns::Pattern2d;
use blocksparse_simd::Executor;
use blocksparse_simd::memory::{self, Grow};

use super::grouping::{Candidate, group};
use super::indices::Lister;
use super::mask::MaskPlane;
use crate::span::{Queries, Span, TILE_QUERIES, lane_mask, lanes_of, overlap, push_span, unite};
use crate::tokens::{Blocks, Segment, block_length};
use crate::{Error, Sequence};

/// 1.5 GiB of them.
const MAX_SPANS: usize = 1 << 26;

/// A band with blocks set aside has at least this many queries, which with their results fit the L2 cache. It grows
/// until the blocks in its reach have a few tiles of visitors each, but no further than the second number.
const BAND_QUERIES: [usize; 2] = [1024, 16384];
const VISITORS: usize = 2 * TILE_QUERIES;

#[derive(Debug)]
pub struct PlannedTile {
    /// The queries, or their places in `Plan::listed`.
    pub queries: Range<usize>,
    pub is_listed: bool,
    /// Into `Plan::spans`; they ascend and do not overlap.
    pub spans: Range<usize>,
    /// How many keys the spans hold.
    pub keys: usize,
}

/// Adjacent queries, and the tiles that finish them. Tiles of adjacent queries come first and cover them in order.
/// Any tiles of listed queries then add the blocks that were set aside.
#[derive(Debug)]
pub struct Band {
    pub queries: Range<usize>,
    pub tiles: Range<usize>,
}

/// What one head of one batch row sees. Invariant: the bands cover the queries, in order.
#[derive(Debug)]
pub struct Plan {
    pub sequence: Arc<Sequence>,
    pub bands: Vec<Band>,
    pub tiles: Vec<PlannedTile>,
    pub spans: Vec<Span>,
    listed: Vec<usize>,
}

impl Plan {
    pub fn queries(&self, tile: &PlannedTile) -> Queries<'_> {
        if tile.is_listed {
            Queries::Listed(&self.listed[tile.queries.clone()])
        } else {
            Queries::adjacent(&tile.queries)
        }
    }

    fn push(&mut self, queries: Range<usize>, is_listed: bool, shown: &[Span]) -> Result<(), Error> {
        let spans = self.spans.len()..self.spans.len() + shown.len();
        if spans.end > MAX_SPANS {
            return Err(Error::TooManySpans(MAX_SPANS));
        }
        self.tiles.add(PlannedTile {
            queries,
            is_listed,
            spans,
            keys: shown.iter().map(|span| span.keys.len()).sum(),
        });
        self.spans.add_all(shown.iter().cloned());
        Ok(())
    }

    /// Makes a band of the tiles that are in none yet, which reach up to query `end`.
    fn close_band(&mut self, end: usize) {
        let (query, tile) = self.bands.last().map_or((0, 0), |last| (last.queries.end, last.tiles.end));
        self.bands.add(Band { queries: query..end, tiles: tile..self.tiles.len() });
    }

    fn open_queries(&self, end: usize) -> Range<usize> {
        self.bands.last().map_or(0, |last| last.queries.end)..end
    }
}

pub struct Planner<'a> {
    pub sequence: Arc<Sequence>,
    pub pattern: Option<&'a Pattern2d>,
    pub indices: Option<Lister<'a>>,
    pub mask: Option<MaskPlane<'a>>,
}

impl Planner<'_> {
    pub fn plan(mut self, executor: &dyn Executor) -> Result<Plan, Error> {
        self.indices.as_ref().map_or(Ok(()), Lister::check)?;
        let sequence = Arc::clone(&self.sequence);
        let (queries, padding) = (sequence.queries, sequence.padding());
        let mut plan =
            Plan { sequence, bands: Vec::new(), tiles: Vec::new(), spans: Vec::new(), listed: Vec::new() };
        for start in (0..padding).step_by(TILE_QUERIES) {
            let end = padding.min(start + TILE_QUERIES);
            plan.push(start..end, false, &[])?;
            plan.close_band(end);
        }
        let (mut next, mut visitors) = (padding, 0);
        while next < queries {
            executor.stop_if_interrupted();
            let earlier = self.aside();
            let rows = self.rows(next)?;
            next = rows[rows.len() - 1].queries.end;
            for Candidate { queries, spans } in group(rows) {
                let spans = self.exact(Queries::adjacent(&queries), &spans);
                let tile = Candidate { queries, spans };
                for Candidate { queries, spans } in if self.mask.is_some() { tile.cut() } else { vec![tile] }
                {
                    plan.push(queries.clone(), false, &spans)?;
                    if self.aside() == 0 {
                        plan.close_band(queries.end);
                    }
                }
            }
            if let Some(indices) = self.indices.as_ref().filter(|indices| !indices.aside.is_empty()) {
                visitors += indices.aside[earlier..]
                    .iter()
                    .map(|block| block.lanes.count_ones() as usize)
                    .sum::<usize>();
                let band = plan.open_queries(next);
                let blocks = self.sequence.reach(band.start, next - 1).len()
                    / block_length(indices.block_size) as usize;
                let is_full = band.len() >= BAND_QUERIES[usize::from(visitors / VISITORS < blocks)];
                if is_full || next == queries {
                    self.visit_aside(&mut plan)?;
                    plan.close_band(next);
                    visitors = 0;
                }
            }
        }
        Ok(plan)
    }

    fn aside(&self) -> usize {
        self.indices.as_ref().map_or(0, |indices| indices.aside.len())
    }

    /// From query `first` on, as many rows as fit one tile. The queries of a row have the same blocks, or have
    /// their own blocks and need no others to fill a tile.
    fn rows(&mut self, first: usize) -> Result<Vec<Candidate>, Error> {
        let (mut rows, mut start) = (Vec::new(), first);
        while start < self.sequence.queries {
            let segment = self.sequence.segment(start);
            let end = self.end_of_row(&segment);
            if end - first > TILE_QUERIES {
                break;
            }
            rows.push(self.row(start..end, &segment)?);
            start = end;
        }
        Ok(rows)
    }

    fn end_of_row(&self, segment: &Segment) -> usize {
        let start = segment.queries.start;
        // A tall row is cut into tiles from its top, so that a document's start does not shift the later ones.
        let cut = |place: usize, end: usize| end.min(start + TILE_QUERIES - place % TILE_QUERIES);
        let place = start as i64 + self.sequence.q_offset - segment.origin;
        let by_pattern = self.pattern.map(|pattern| {
            let size = block_length(pattern.block_size());
            cut((place % size) as usize, start.saturating_add((size - place % size) as usize))
        });
        let by_indices = self.indices.as_ref().map(|indices| match indices.row_of(start) {
            Some(row) => cut(start - row.start, row.end),
            None => cut(place as usize, usize::MAX),
        });
        let ends = [by_pattern, by_indices, Some(start + TILE_QUERIES)];
        ends.into_iter().flatten().fold(segment.queries.end, usize::min)
    }

    fn row(&mut self, queries: Range<usize>, segment: &Segment) -> Result<Candidate, Error> {
        let sequence = &*self.sequence;
        let reach = overlap(&sequence.reach(queries.start, queries.end - 1), &segment.extent);
        let mut spans = Vec::new();
        if let Some(pattern) = self.pattern {
            let blocks = Blocks::new(sequence, segment.origin, pattern.block_size());
            for run in pattern.runs(blocks.of_query(queries.start).0, blocks.holding(&reach))? {
                push_span(&mut spans, overlap(&blocks.slots(run), &reach), lane_mask(0..queries.len()));
            }
        }
        if let Some(indices) = &mut self.indices {
            let listed =
                indices.spans(&queries, Blocks::new(sequence, segment.origin, indices.block_size), &reach);
            spans = if spans.is_empty() { listed } else { unite(&spans, &listed, 0) };
        }
        Ok(Candidate { queries, spans })
    }

    /// Hides from each lane the keys at a distance that is not allowed, and those that the mask hides.
    fn exact(&self, queries: Queries<'_>, spans: &[Span]) -> Vec<Span> {
        let sequence = &*self.sequence;
        let (first, last) = (queries.get(0), queries.get(queries.len() - 1));
        let (by_some, by_all) = (sequence.reach(first, last), sequence.reach(last, first));
        let mut near = memory::with_capacity(spans.len());
        for span in spans {
            let mut keys = overlap(&span.keys, &by_some);
            while !keys.is_empty() {
                let end =
                    if by_all.contains(&keys.start) { by_all.end.min(keys.end) } else { keys.start + 1 };
                let position = sequence.position(keys.start);
                push_span(
                    &mut near,
                    keys.start..end,
                    span.lanes & sequence.lanes_in_reach(queries, position, position),
                );
                keys.start = end;
            }
        }
        let Some(mask) = &self.mask else { return near };
        let mut shown = Vec::new();
        mask.narrow(queries, &near, &mut shown);
        shown
    }

    /// Adds tiles of the queries that list each block that was set aside.
    fn visit_aside(&mut self, plan: &mut Plan) -> Result<(), Error> {
        let mut aside =
            self.indices.as_mut().map(|indices| std::mem::take(&mut indices.aside)).unwrap_or_default();
        aside.sort_unstable_by_key(|block| (block.slots.start as u128) << 64 | block.first_query as u128);
        for alike in aside.chunk_by(|a, b| a.slots == b.slots) {
            let mut start = plan.listed.len();
            for block in alike {
                plan.listed.add_all(lanes_of(block.lanes).map(|lane| block.first_query + lane));
            }
            while start < plan.listed.len() {
                let places = start..plan.listed.len().min(start + TILE_QUERIES);
                let whole = Span { keys: alike[0].slots.clone(), lanes: lane_mask(0..places.len()) };
                start = places.end;
                plan.push(
                    places.clone(),
                    true,
                    &self.exact(Queries::Listed(&plan.listed[places]), &[whole]),
                )?;
            }
        }
        Ok(())
    }
}
