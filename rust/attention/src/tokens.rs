//! Where a call's queries and keys sit, and which documents they belong to.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use blocksparse_simd::memory::{self, Grow};

use crate::Error;
use crate::documents::Documents;
use crate::span::{Queries, lane_mask, overlap};

/// Lengths and offsets up to this size cannot overflow a position or a distance.
const MAX_POSITION: u64 = 1 << 60;

/// Query `i` sits at position `i + q_offset`, and token `t` at `t + kv_offset`. Key slot `n` holds token `n`, unless
/// a cache has dropped some.
#[derive(Clone, Debug)]
pub struct TokenRules<'a> {
    pub queries: usize,
    pub keys: usize,
    /// `(q_offset, kv_offset)`, for all batch rows or for each.
    pub offsets: &'a [(i64, i64)],
    /// The allowed values of a query's position minus a key's: causality and the window together.
    pub distances: RangeInclusive<i64>,
    /// The runs of tokens that the slots hold, or nothing if none was dropped.
    pub held: &'a [Range<usize>],
    /// `[batch, keys]`. Every query that is not padding must sit at a key's position.
    pub document_ids: Option<&'a [i64]>,
    /// Whether blocks count from each document's first token.
    pub per_document: bool,
    /// `[batch, queries]`: the position of that token, where it may have been dropped.
    pub document_starts: Option<&'a [i64]>,
}

/// The distinct sequences of a batch.
#[derive(Debug)]
pub struct Tokens {
    pub sequences: Vec<Arc<Sequence>>,
    /// An index into `sequences`, for all batch rows or for each.
    pub of_batch: Vec<usize>,
}

/// The entry for `index` in a list that has one for each, or one for all.
pub(crate) fn pick<T: Copy>(list: &[T], index: usize) -> T {
    if let &[only] = list { only } else { list[index] }
}

/// The distinct items, and each item's index among them; a single index if they are all equal.
pub(crate) fn distinct<T: Copy + Ord>(items: &[T]) -> (Vec<T>, Vec<usize>) {
    let mut sorted = memory::collect(items.iter().copied());
    sorted.sort_unstable();
    sorted.dedup();
    let listed = if sorted.len() == 1 { &items[..1] } else { items };
    let indices = memory::collect(listed.iter().map(|item| sorted.partition_point(|other| other < item)));
    (sorted, indices)
}

impl Tokens {
    pub fn new(rules: &TokenRules<'_>) -> Result<Self, Error> {
        let TokenRules { queries, keys, offsets, held, .. } = *rules;
        let lengths = [queries, keys, held.last().map_or(0, |run| run.end)].map(|length| length as u64);
        let shifts = offsets.iter().flat_map(|&(a, b)| [a, b]).map(i64::unsigned_abs);
        if shifts.chain(lengths).any(|size| size > MAX_POSITION) {
            return Err(Error::TooFar);
        }
        let held = Arc::new(held_runs(held, keys)?);
        let sequence = |(q_offset, kv_offset)| Sequence {
            queries,
            keys,
            q_offset,
            kv_offset,
            distances: rules.distances.clone(),
            held: Arc::clone(&held),
            documents: None,
            per_document: false,
            starts: Vec::new(),
        };
        let Some(ids) = rules.document_ids.filter(|ids| !ids.is_empty()) else {
            let (offsets, of_batch) = distinct(offsets);
            return Ok(Self {
                sequences: memory::collect(offsets.into_iter().map(sequence).map(Arc::new)),
                of_batch,
            });
        };
        let sequences = memory::collect(ids.chunks_exact(keys).enumerate().map(|(batch, ids)| {
            let plain = sequence(pick(offsets, batch));
            let starts = rules.document_starts.map(|starts| &starts[batch * queries..][..queries]);
            Arc::new(Sequence {
                documents: Some(Documents::new(ids, plain.slot_at(0))),
                per_document: rules.per_document,
                starts: memory::collect(starts.unwrap_or_default().iter().copied()),
                ..plain
            })
        }));
        Ok(Self { of_batch: memory::collect(0..sequences.len()), sequences })
    }

    pub fn sequence(&self, batch: usize) -> &Arc<Sequence> {
        &self.sequences[pick(&self.of_batch, batch)]
    }
}

/// Adjacent slots that hold adjacent tokens.
#[derive(Debug)]
struct HeldRun {
    token: i64,
    slots: Range<usize>,
}

fn held_runs(held: &[Range<usize>], keys: usize) -> Result<Vec<HeldRun>, Error> {
    let (mut runs, mut token, mut slot) = (Vec::new(), 0, 0);
    for tokens in held {
        if tokens.start < token || tokens.end < tokens.start {
            return Err(Error::Held(keys));
        }
        runs.add(HeldRun { token: tokens.start as i64, slots: slot..slot + tokens.len() });
        (token, slot) = (tokens.end, slot + tokens.len());
    }
    if held.is_empty() || slot == keys { Ok(runs) } else { Err(Error::Held(keys)) }
}

/// The tokens of one batch row.
#[derive(Debug)]
pub struct Sequence {
    pub queries: usize,
    pub keys: usize,
    pub q_offset: i64,
    pub kv_offset: i64,
    pub distances: RangeInclusive<i64>,
    held: Arc<Vec<HeldRun>>,
    pub(crate) documents: Option<Documents>,
    per_document: bool,
    starts: Vec<i64>,
}

/// Adjacent queries of one document, none of them padding.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub queries: Range<usize>,
    pub document: usize,
    /// The position at which block 0 starts.
    pub origin: i64,
    /// The slots outside these hold other documents.
    pub extent: Range<usize>,
}

/// A block size as a difference of positions. Any larger size would put every position in block 0 too.
pub(crate) fn block_length(block_size: u64) -> i64 {
    block_size.clamp(1, 4 * MAX_POSITION) as i64
}

impl Sequence {
    /// How many slots lie before this position or are padding.
    #[inline]
    pub(crate) fn slot_at(&self, position: i64) -> usize {
        let token = position.max(0).saturating_sub(self.kv_offset);
        if self.held.is_empty() {
            return token.clamp(0, self.keys as i64) as usize;
        }
        let run = &self.held[self.held.partition_point(|run| run.token <= token).saturating_sub(1)];
        run.slots.start + token.saturating_sub(run.token).clamp(0, run.slots.len() as i64) as usize
    }

    /// The position of the key in a slot.
    #[inline]
    pub fn position(&self, slot: usize) -> i64 {
        let run = self.held.get(self.held.partition_point(|run| run.slots.end <= slot));
        self.kv_offset + run.map_or(slot as i64, |run| run.token + (slot - run.slots.start) as i64)
    }

    /// The slot at a query's own position.
    pub(crate) fn own_slot(&self, query: usize) -> usize {
        self.slot_at(query as i64 + self.q_offset)
    }

    /// The slots from the oldest that query `from` may see to the newest that query `to` may see.
    pub(crate) fn reach(&self, from: usize, to: usize) -> Range<usize> {
        let oldest = (from as i64 + self.q_offset).saturating_sub(*self.distances.end());
        let past_newest = (to as i64 + self.q_offset + 1).saturating_sub(*self.distances.start());
        self.slot_at(oldest)..self.slot_at(past_newest)
    }

    /// The lanes that have some position from `first` to `last` at an allowed distance.
    #[inline]
    pub(crate) fn lanes_in_reach(&self, queries: Queries<'_>, first: i64, last: i64) -> u64 {
        let start = (first - self.q_offset).saturating_add(*self.distances.start());
        let end = (last + 1 - self.q_offset).saturating_add(*self.distances.end());
        lane_mask(queries.count_below(start)..queries.count_below(end))
    }

    /// How many queries have a negative position.
    pub(crate) fn padding(&self) -> usize {
        (-self.q_offset).clamp(0, self.queries as i64) as usize
    }

    /// The longest segment that starts at `query`.
    pub(crate) fn segment(&self, query: usize) -> Segment {
        let Some(documents) = &self.documents else {
            return Segment { queries: query..self.queries, document: 0, origin: 0, extent: 0..self.keys };
        };
        let slot = self.own_slot(query);
        let (end, document) = documents.run_at(slot);
        let extent = documents.extents[document].clone();
        let origin = match self.starts.get(query) {
            _ if !self.per_document => 0,
            Some(&start) => start.clamp(0, query as i64 + self.q_offset),
            None => self.position(extent.start),
        };
        Segment { queries: query..self.queries.min(query + end - slot), document, origin, extent }
    }

    pub(crate) fn segments(&self) -> impl Iterator<Item = Segment> {
        let from = |query| (query < self.queries).then(|| self.segment(query));
        std::iter::successors(from(self.padding()), move |last| from(last.queries.end))
    }

    /// For each query, the position at which its block 0 starts.
    pub fn write_origins(&self, origins: &mut [i64]) {
        origins.fill(0);
        self.segments().for_each(|segment| origins[segment.queries].fill(segment.origin));
    }
}

/// A segment's positions, cut into blocks.
#[derive(Clone, Copy)]
pub(crate) struct Blocks<'a> {
    sequence: &'a Sequence,
    origin: i64,
    size: i64,
}

impl<'a> Blocks<'a> {
    pub fn new(sequence: &'a Sequence, origin: i64, block_size: u64) -> Self {
        Self { sequence, origin, size: block_length(block_size) }
    }

    /// The block of a query, and the first query after that block.
    pub fn of_query(&self, query: usize) -> (u64, usize) {
        let place = query as i64 + self.sequence.q_offset - self.origin;
        ((place / self.size) as u64, query.saturating_add((self.size - place % self.size) as usize))
    }

    /// The blocks from that of the first slot to that of the last.
    pub fn holding(&self, slots: &Range<usize>) -> Range<u64> {
        let slots = overlap(slots, &(self.sequence.slot_at(self.origin)..usize::MAX));
        let block = |slot| ((self.sequence.position(slot) - self.origin) / self.size) as u64;
        if slots.is_empty() { 0..0 } else { block(slots.start)..block(slots.end - 1) + 1 }
    }

    /// The slots of some blocks, which must lie within what [`Self::holding`] gave.
    #[inline]
    pub fn slots(&self, blocks: Range<u64>) -> Range<usize> {
        let slot = |block: u64| self.sequence.slot_at(self.origin + block as i64 * self.size);
        slot(blocks.start)..slot(blocks.end)
    }
}
