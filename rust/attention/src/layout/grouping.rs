//! Which adjacent queries share a tile.

use std::ops::Range;

use crate::chunk::{LEAST_KEYS, PANEL, panels};
use crate::span::{Span, TILE_QUERIES, lane_mask, push_span, unite};

/// What starting a chunk costs, in the units of [`key_cost`].
const PER_CHUNK: u64 = 100;

/// Queries that may become a tile. Bit 0 of a span's mask is the first query.
pub struct Candidate {
    pub queries: Range<usize>,
    pub spans: Vec<Span>,
}

/// An estimate of the time for one key, in units of one lane's share at full speed.
fn key_cost(lanes: usize) -> u64 {
    // Fetching a key and updating its gradient cost about as much as this many lanes.
    const PER_KEY: usize = 4;
    (PER_KEY + if lanes <= 4 { 2 * lanes } else { lanes.next_multiple_of(8).max(12) }) as u64
}

impl Candidate {
    fn cost(&self) -> u64 {
        // Follows `Chunk::for_each`: a chunk leaves out the panels of lanes that see none of its keys.
        let (mut cost, mut keys, mut lanes) = (0u64, 0, 0);
        let of_chunk = |keys: usize, lanes: u64| {
            let lanes = panels(lanes);
            (keys as u64)
                .saturating_mul(key_cost(lanes.end.min(self.queries.len()) - lanes.start))
                .saturating_add(PER_CHUNK)
        };
        for span in &self.spans {
            if keys >= LEAST_KEYS && panels(span.lanes) != panels(lanes) {
                (cost, keys, lanes) = (cost.saturating_add(of_chunk(keys, lanes)), 0, 0);
            }
            (keys, lanes) = (keys + span.keys.len(), lanes | span.lanes);
        }
        if keys == 0 { cost } else { cost.saturating_add(of_chunk(keys, lanes)) }
    }

    /// The two as one candidate; `next` holds the queries that follow.
    fn join(&self, next: &Self) -> Self {
        let spans = unite(&self.spans, &next.spans, self.queries.len());
        Self { queries: self.queries.start..next.queries.end, spans }
    }

    /// Itself, or several tiles if its parts see different keys.
    pub fn cut(self) -> Vec<Self> {
        let parts = || {
            (0..self.queries.len()).step_by(PANEL).map(|first| first..self.queries.len().min(first + PANEL))
        };
        let apart = self.spans.iter().map(|span| {
            let seeing = parts().filter(|lanes| span.lanes & lane_mask(lanes.clone()) != 0).count();
            (span.keys.len() as u64).saturating_mul(seeing as u64 * key_cost(PANEL))
        });
        if apart.fold(0, u64::saturating_add) >= self.cost() {
            return vec![self];
        }
        let part = |lanes: Range<usize>| {
            let (mut spans, mask) = (Vec::new(), lane_mask(0..lanes.len()));
            for span in &self.spans {
                push_span(&mut spans, span.keys.clone(), span.lanes >> lanes.start & mask);
            }
            Self { queries: self.queries.start + lanes.start..self.queries.start + lanes.end, spans }
        };
        group(parts().map(part).collect())
    }
}

struct Grouping {
    tiles: Vec<Candidate>,
    cost: u64,
    /// All the rows as one candidate, when `tiles` is not that.
    joined: Option<Candidate>,
}

/// The best tiles for rows of queries that follow one another and together fit one tile. Rows with the same columns
/// are joined, to fill the vectors; rows with different ones stay apart, to compute no masked scores.
pub fn group(rows: Vec<Candidate>) -> Vec<Candidate> {
    debug_assert!(rows.iter().map(|row| row.queries.len()).sum::<usize>() <= TILE_QUERIES);
    if rows.len() == 1 { rows } else { best(rows).tiles }
}

/// Chooses between one tile for all these rows and the best tiles for each half of them.
fn best(mut rows: Vec<Candidate>) -> Grouping {
    if let [row] = &rows[..] {
        return Grouping { cost: row.cost(), tiles: rows, joined: None };
    }
    let second = best(rows.split_off(rows.len().next_power_of_two() / 2));
    let mut first = best(rows);
    let [one, other] = [&first, &second].map(|half| half.joined.as_ref().unwrap_or(&half.tiles[0]));
    let joined = one.join(other);
    let (together, apart) = (joined.cost(), first.cost.saturating_add(second.cost));
    if together <= apart {
        return Grouping { tiles: vec![joined], cost: together, joined: None };
    }
    first.tiles.extend(second.tiles);
    Grouping { tiles: first.tiles, cost: apart, joined: Some(joined) }
}
