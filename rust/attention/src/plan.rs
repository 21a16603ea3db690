//! From a pattern to tiles of queries, each with the spans of keys that it sees.

use std::collections::TryReserveError;
use std::ops::{Range, RangeInclusive};

use blocksparse_patterns::Pattern2d;

/// The most queries in a tile: one for each bit of a mask.
pub const TILE_QUERIES: usize = 64;

/// 1.5 GiB of them.
const MAX_SPANS: usize = 1 << 26;

/// Lengths and offsets up to this size cannot overflow a position or a distance.
const MAX_POSITION: u64 = 1 << 60;

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error("the pattern cannot be listed at this length: {0}")]
    Pattern(#[from] blocksparse_patterns::Error),
    #[error("the pattern has over {MAX_SPANS} separate runs of keys; use larger blocks or a shorter length")]
    TooManySpans,
    #[error("a length or an offset is past the limit of 2**60")]
    TooFar,
    #[error("not enough memory to list the pattern's blocks; use larger blocks or a shorter length")]
    OutOfMemory(#[from] TryReserveError),
}

/// Where queries and keys sit, and which distances between them are allowed.
#[derive(Clone, Debug)]
pub struct Geometry {
    pub queries: usize,
    pub keys: usize,
    pub q_offset: i64,
    pub kv_offset: i64,
    /// The allowed values of a query's position minus a key's: causality and the window together.
    pub distances: RangeInclusive<i64>,
}

/// Adjacent key slots that the same lanes see. Invariant: neither `keys` nor `lanes` is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub keys: Range<usize>,
    pub lanes: u64,
}

#[derive(Debug)]
pub struct PlannedTile {
    pub queries: Range<usize>,
    /// Into `Plan::spans`; they ascend and do not overlap.
    pub spans: Range<usize>,
    /// How many keys the spans hold.
    pub keys: usize,
}

/// What one head of one batch row sees. Invariant: the tiles cover the queries, in order.
#[derive(Debug)]
pub struct Plan {
    pub geometry: Geometry,
    pub tiles: Vec<PlannedTile>,
    pub spans: Vec<Span>,
}

/// The plans of a whole call: row `b` and head `h` use `plans[of_batch[b] + of_head[h]]`. A list of one entry
/// holds for every row, or every head.
#[derive(Debug)]
pub struct Layout {
    pub plans: Vec<Plan>,
    pub of_batch: Vec<usize>,
    pub of_head: Vec<usize>,
}

impl Layout {
    pub(crate) fn plan(&self, batch: usize, head: usize) -> &Plan {
        let pick = |list: &[usize], index: usize| if let &[only] = list { only } else { list[index] };
        &self.plans[pick(&self.of_batch, batch) + pick(&self.of_head, head)]
    }
}

/// The mask of a range of lanes.
#[inline]
pub(crate) fn lane_mask(lanes: Range<usize>) -> u64 {
    if lanes.is_empty() { 0 } else { u64::MAX >> (TILE_QUERIES - lanes.len()) << lanes.start }
}

/// The smallest range of lanes that holds a mask, which must not be empty.
#[inline]
pub(crate) fn lane_hull(mask: u64) -> Range<usize> {
    mask.trailing_zeros() as usize..TILE_QUERIES - mask.leading_zeros() as usize
}

/// Appends keys after the last span, joining the two where possible and dropping what nobody sees.
#[inline]
pub(crate) fn push_span(spans: &mut Vec<Span>, keys: Range<usize>, lanes: u64) {
    match spans.last_mut() {
        _ if keys.is_empty() || lanes == 0 => {}
        Some(last) if last.keys.end == keys.start && last.lanes == lanes => last.keys.end = keys.end,
        _ => spans.push(Span { keys, lanes }),
    }
}

/// Queries that may become a tile. Bit 0 of a span's mask is the first query.
struct Candidate {
    queries: Range<usize>,
    spans: Vec<Span>,
}

impl Plan {
    pub fn new(pattern: &Pattern2d, geometry: Geometry) -> Result<Self, PlanError> {
        let Geometry { queries, keys, q_offset, kv_offset, .. } = geometry;
        let sizes = [queries as u64, keys as u64, q_offset.unsigned_abs(), kv_offset.unsigned_abs()];
        if sizes.iter().any(|&size| size > MAX_POSITION) {
            return Err(PlanError::TooFar);
        }
        let mut plan = Self { geometry, tiles: Vec::new(), spans: Vec::new() };
        let padding = (-q_offset).clamp(0, queries as i64) as usize;
        for start in (0..padding).step_by(TILE_QUERIES) {
            plan.push(Candidate { queries: start..padding.min(start + TILE_QUERIES), spans: Vec::new() })?;
        }
        let mut next = padding;
        while next < queries {
            let rows = plan.geometry.block_rows(pattern, next)?;
            next = rows[rows.len() - 1].queries.end;
            for tile in group(rows).tiles {
                plan.push(tile)?;
            }
        }
        Ok(plan)
    }

    /// Adds a tile, hiding from each lane the keys at a distance that is not allowed.
    fn push(&mut self, Candidate { queries, spans }: Candidate) -> Result<(), PlanError> {
        let by_all = self.geometry.reach(queries.end - 1, queries.start);
        let mut exact = Vec::with_capacity(spans.len());
        for Span { keys, lanes } in spans {
            let mut key = keys.start;
            while key < keys.end {
                let end = if by_all.contains(&key) { by_all.end.min(keys.end) } else { key + 1 };
                push_span(&mut exact, key..end, lanes & self.geometry.lanes_in_reach(&queries, key));
                key = end;
            }
        }
        let spans = self.spans.len()..self.spans.len() + exact.len();
        if spans.end > MAX_SPANS {
            return Err(PlanError::TooManySpans);
        }
        self.tiles.try_reserve(1)?;
        self.spans.try_reserve(exact.len())?;
        self.tiles.push(PlannedTile { queries, spans, keys: exact.iter().map(|span| span.keys.len()).sum() });
        self.spans.append(&mut exact);
        Ok(())
    }
}

impl Geometry {
    /// The slots that hold these positions, without the padding.
    fn slots(&self, positions: Range<i64>) -> Range<usize> {
        let slot = |position: i64| position.max(0).saturating_sub(self.kv_offset).clamp(0, self.keys as i64);
        slot(positions.start) as usize..slot(positions.end) as usize
    }

    /// The slots from the oldest that query `from` may see to the newest that query `to` may see.
    fn reach(&self, from: usize, to: usize) -> Range<usize> {
        let oldest = (from as i64 + self.q_offset).saturating_sub(*self.distances.end());
        self.slots(oldest..(to as i64 + self.q_offset + 1).saturating_sub(*self.distances.start()))
    }

    fn lanes_in_reach(&self, queries: &Range<usize>, key: usize) -> u64 {
        let level = key as i64 + self.kv_offset - self.q_offset - queries.start as i64;
        let lane = |lane: i64| lane.clamp(0, queries.len() as i64) as usize;
        let (nearest, farthest) = (*self.distances.start(), *self.distances.end());
        lane_mask(lane(level.saturating_add(nearest))..lane((level + 1).saturating_add(farthest)))
    }

    /// From query `first` on, as many block rows as fit one tile, or one tile's worth of a taller block row.
    fn block_rows(&self, pattern: &Pattern2d, first: usize) -> Result<Vec<Candidate>, PlanError> {
        let block = pattern.block_size().min(4 * MAX_POSITION) as i64;
        let position = first as i64 + self.q_offset;
        let first_row = position / block;
        let end = ((first_row + (TILE_QUERIES as i64 / block).max(1)) * block)
            .min(position + TILE_QUERIES as i64)
            .min(self.queries as i64 + self.q_offset);
        let query_at = |at: i64| (at.clamp(position, end) - self.q_offset) as usize;
        let newest = (self.reach(first, query_at(end) - 1).end as i64 + self.kv_offset).max(0) as u64;
        let rows = first_row as u64..(end as u64).div_ceil(block as u64);
        let listed = pattern.layout(rows, newest.div_ceil(block as u64))?;

        let candidate = |(row, runs): (i64, &[u64])| {
            let queries = query_at(row * block)..query_at((row + 1) * block);
            let reach = self.reach(queries.start, queries.end - 1);
            let mut spans = Vec::new();
            for &[start, end] in &listed.runs[runs[0] as usize..runs[1] as usize] {
                let keys = self.slots(start as i64 * block..end as i64 * block);
                let keys = keys.start.max(reach.start)..keys.end.min(reach.end);
                push_span(&mut spans, keys, lane_mask(0..queries.len()));
            }
            Candidate { queries, spans }
        };
        Ok((first_row..).zip(listed.offsets.windows(2)).map(candidate).collect())
    }
}

impl Candidate {
    /// An estimate of the time, in units of one lane's share of one key at full speed.
    fn cost(&self) -> u64 {
        // Fetching a key and updating its gradient cost about as much as this many lanes.
        const PER_KEY: usize = 4;
        let per_key = |lanes: usize| if lanes <= 4 { 2 * lanes } else { lanes.next_multiple_of(8).max(12) };
        let of_span = |span: &Span| {
            // A long span gets a chunk of its own, which leaves out whole panels of lanes that do not see it.
            let hull = lane_hull(span.lanes);
            let panels = hull.end.next_multiple_of(16).min(self.queries.len()) - hull.start / 16 * 16;
            let lanes = if span.keys.len() >= 16 { panels } else { self.queries.len() };
            (span.keys.len() as u64).saturating_mul((per_key(lanes) + PER_KEY) as u64)
        };
        self.spans.iter().map(of_span).fold(0, u64::saturating_add)
    }

    /// The two as one candidate; `next` holds the queries that follow.
    fn join(&self, next: &Self) -> Self {
        let mut sides = [(&self.spans[..], 0), (&next.spans[..], self.queries.len())];
        let (mut spans, mut start) = (Vec::with_capacity(self.spans.len() + next.spans.len()), 0);
        while sides.iter().any(|(rest, _)| !rest.is_empty()) {
            let (mut end, mut lanes) = (usize::MAX, 0);
            for (span, shift) in sides.iter().filter_map(|(rest, shift)| Some((rest.first()?, shift))) {
                let has_begun = span.keys.start <= start;
                end = end.min(if has_begun { span.keys.end } else { span.keys.start });
                lanes |= if has_begun { span.lanes << shift } else { 0 };
            }
            push_span(&mut spans, start..end, lanes);
            start = end;
            for (rest, _) in &mut sides {
                if rest.first().is_some_and(|span| span.keys.end == end) {
                    *rest = &rest[1..];
                }
            }
        }
        Self { queries: self.queries.start..next.queries.end, spans }
    }
}

struct Grouping {
    tiles: Vec<Candidate>,
    cost: u64,
    /// All the rows as one candidate, when `tiles` is not that.
    joined: Option<Candidate>,
}

/// Chooses between one tile for all these block rows and the best tiles for each half of them. Rows with the same
/// columns are joined, to fill the vectors; rows with different ones stay apart, to compute no masked scores.
fn group(mut rows: Vec<Candidate>) -> Grouping {
    if let [row] = &rows[..] {
        return Grouping { cost: row.cost(), tiles: rows, joined: None };
    }
    let second = group(rows.split_off(rows.len().next_power_of_two() / 2));
    let mut first = group(rows);
    let [one, other] = [&first, &second].map(|half| half.joined.as_ref().unwrap_or(&half.tiles[0]));
    let joined = one.join(other);
    let (together, apart) = (joined.cost(), first.cost.saturating_add(second.cost));
    if together <= apart {
        return Grouping { tiles: vec![joined], cost: together, joined: None };
    }
    first.tiles.extend(second.tiles);
    Grouping { tiles: first.tiles, cost: apart, joined: Some(joined) }
}
