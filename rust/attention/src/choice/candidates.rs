//! The blocks that a call's queries can choose from. A block that two documents share is a candidate for each.

use std::ops::Range;
use std::sync::Arc;

use blocksparse_patterns::Pattern2d;
use blocksparse_simd::memory::{self, Grow};

use crate::span::{Queries, lane_mask, overlap};
use crate::tokens::{Blocks, Segment, block_length, pick};
use crate::{Error, Sequence, Tokens};

/// The keys of one block and one document that are neither padding nor masked; there is at least one.
#[derive(Debug)]
pub struct Block {
    document: usize,
    pub number: u64,
    /// The positions of the first and the last.
    pub first: i64,
    pub last: i64,
    /// Into `Row::runs`.
    runs: Range<usize>,
}

/// Adjacent keys of one candidate.
#[derive(Debug)]
struct Run {
    document: usize,
    block: u64,
    slots: Range<usize>,
}

/// One batch row's candidates, by document and then by position.
#[derive(Debug)]
pub struct Row {
    pub sequence: Arc<Sequence>,
    pub blocks: Vec<Block>,
    runs: Vec<Run>,
}

#[derive(Debug)]
pub struct Candidates {
    /// The blocks that a query sees anyway, its own among them.
    fixed: Arc<Pattern2d>,
    rows: Vec<Row>,
    of_batch: Vec<usize>,
}

impl Candidates {
    /// `key_mask` is `[batch, keys]`, and 0 hides a key.
    pub fn new(tokens: &Tokens, fixed: Arc<Pattern2d>, key_mask: Option<&[u8]>) -> Self {
        let size = fixed.block_size();
        let Some(mask) = key_mask.filter(|mask| !mask.is_empty()) else {
            let rows =
                memory::collect(tokens.sequences.iter().map(|sequence| Row::new(sequence, size, None)));
            return Self { fixed, rows, of_batch: memory::collect(tokens.of_batch.iter().copied()) };
        };
        let masks = mask.chunks_exact(tokens.sequences[0].keys).enumerate();
        let rows =
            memory::collect(masks.map(|(batch, mask)| Row::new(tokens.sequence(batch), size, Some(mask))));
        Self { fixed, of_batch: memory::collect(0..rows.len()), rows }
    }

    pub(super) fn fixed(&self) -> &Pattern2d {
        &self.fixed
    }

    pub fn row(&self, batch: usize) -> &Row {
        &self.rows[pick(&self.of_batch, batch)]
    }

    /// The most candidates that a batch row has.
    pub fn most(&self) -> usize {
        self.rows.iter().map(|row| row.blocks.len()).max().unwrap_or(0)
    }
}

impl Row {
    fn new(sequence: &Arc<Sequence>, block_size: u64, mask: Option<&[u8]>) -> Self {
        let documents = sequence.documents.as_ref();
        // For each document that has queries: its origin, and the slots of the blocks that they can reach.
        let mut wanted = memory::filled(None, documents.map_or(1, |documents| documents.extents.len()));
        for Segment { queries, document, origin, extent } in sequence.segments() {
            let blocks = Blocks::new(sequence, origin, block_size);
            let reached = blocks.holding(&overlap(&sequence.reach(queries.start, queries.end - 1), &extent));
            if !reached.is_empty() {
                let slots = blocks.slots(reached);
                wanted[document].get_or_insert((origin, slots.clone())).1.end = slots.end;
            }
        }
        let mut runs = Vec::new();
        let mut add = |slots: Range<usize>, document: usize| {
            let Some((origin, reached)) = &wanted[document] else { return };
            let (blocks, mut rest) = (Blocks::new(sequence, *origin, block_size), overlap(&slots, reached));
            while !rest.is_empty() {
                let block = ((sequence.position(rest.start) - origin) / block_length(block_size)) as u64;
                let slots = rest.start..blocks.slots(block..block + 1).end.min(rest.end);
                rest.start = slots.end;
                let Some(flags) = mask.map(|mask| &mask[slots.clone()]).filter(|flags| flags.contains(&0))
                else {
                    runs.add(Run { document, block, slots });
                    continue;
                };
                let mut start = slots.start;
                for shown in flags.split(|&flag| flag == 0) {
                    runs.add_all((!shown.is_empty()).then(|| Run {
                        document,
                        block,
                        slots: start..start + shown.len(),
                    }));
                    start += shown.len() + 1;
                }
            }
        };
        match documents {
            Some(documents) => documents
                .split(sequence.slot_at(0)..sequence.keys)
                .for_each(|(slots, document)| add(slots, document)),
            None => add(0..sequence.keys, 0),
        }
        runs.sort_unstable_by_key(|run| (run.document, run.slots.start));
        let mut end = 0;
        let blocks = memory::collect(
            runs.chunk_by(|a, b| (a.document, a.block) == (b.document, b.block)).map(|alike| {
                end += alike.len();
                Block {
                    document: alike[0].document,
                    number: alike[0].block,
                    first: sequence.position(alike[0].slots.start),
                    last: sequence.position(alike[alike.len() - 1].slots.end - 1),
                    runs: end - alike.len()..end,
                }
            }),
        );
        Self { sequence: Arc::clone(sequence), blocks, runs }
    }

    /// The slots of a candidate's keys.
    pub fn runs_of(&self, block: &Block) -> impl Iterator<Item = Range<usize>> {
        self.runs[block.runs.clone()].iter().map(|run| run.slots.clone())
    }

    /// The candidates in reach of a segment that fits a tile. `lanes` gets, for each, the lanes that may choose it.
    ///
    /// A block other than a query's own lies wholly on one side of it, so its ends tell whether any key is in reach.
    pub(super) fn eligible(
        &self,
        fixed: &Pattern2d,
        segment: &Segment,
        lanes: &mut Vec<u64>,
    ) -> Result<Range<usize>, Error> {
        let (sequence, Segment { queries, document, .. }) = (&*self.sequence, segment);
        let blocks = Blocks::new(sequence, segment.origin, fixed.block_size());
        let numbers = blocks.holding(&sequence.reach(queries.start, queries.end - 1));
        let index = |number| {
            self.blocks.partition_point(|block| (block.document, block.number) < (*document, number))
        };
        let near = index(numbers.start)..index(numbers.end);
        lanes.clear();
        lanes.add_all(
            self.blocks[near.clone()]
                .iter()
                .map(|block| sequence.lanes_in_reach(Queries::adjacent(queries), block.first, block.last)),
        );
        let mut start = queries.start;
        while start < queries.end && !near.is_empty() {
            let (row, end) = blocks.of_query(start);
            let others = !lane_mask(start - queries.start..end.min(queries.end) - queries.start);
            for run in
                fixed.runs(row, self.blocks[near.start].number..self.blocks[near.end - 1].number + 1)?
            {
                lanes[index(run.start) - near.start..index(run.end) - near.start]
                    .iter_mut()
                    .for_each(|mask| *mask &= others);
            }
            start = end;
        }
        Ok(near)
    }
}

/// Calls `visit` with each run of queries that have the same row of `pattern`, and with that row's runs of blocks
/// from the first that they can reach to the last, or to their own.
pub fn fixed_blocks(
    sequence: &Sequence,
    pattern: &Pattern2d,
    mut visit: impl FnMut(Range<usize>, &[Range<u64>]),
) -> Result<(), Error> {
    for Segment { queries: mut rest, origin, extent, .. } in sequence.segments() {
        let blocks = Blocks::new(sequence, origin, pattern.block_size());
        while !rest.is_empty() {
            let (row, end) = blocks.of_query(rest.start);
            let queries = rest.start..end.min(rest.end);
            let near = blocks.holding(&overlap(&sequence.reach(queries.start, queries.end - 1), &extent));
            let mut runs = pattern.runs(row, near.clone())?;
            runs.add_all((!near.contains(&row) && pattern.contains(row, row)).then(|| row..row + 1));
            rest.start = queries.end;
            visit(queries, &runs);
        }
    }
    Ok(())
}
