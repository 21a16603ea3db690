//! Blocks that a table lists for each row of queries.
//!
//! When each query has its own blocks, neighbours share few keys, and a tile of adjacent queries would be mostly
//! masked. So a block that few of them list is set aside, to be visited later by a tile of the queries that list
//! it, wherever they are.
//!
//! Blocks that were chosen by content are all set aside. A query then meets its keys in an order that no other
//! query's choice can change, so a later token cannot alter an earlier result even by rounding.

use std::ops::Range;

use blocksparse_simd::Matrix;
use blocksparse_simd::memory::{self, Grow};

use crate::span::{Span, lane_mask, overlap, push_span};
use crate::tokens::Blocks;
use crate::{Error, Tensor};

/// Rows this tall fill a vector by themselves.
const TALL_ROW: usize = 16;

/// Gathering a query and its result costs about as much as meeting this many keys.
const GATHER_KEYS: u64 = 8;

/// Query `i` sees the key blocks in row `i / query_block_size`. -1 is an unused place.
#[derive(Clone, Copy)]
pub struct Indices<'a> {
    /// `[batch or 1, groups of heads, rows, places]`.
    pub table: Tensor<'a, i64>,
    pub block_size: u64,
    pub query_block_size: usize,
}

impl<'a> Indices<'a> {
    pub(super) fn plane(&self, batch: usize, head: usize, are_chosen: bool) -> Lister<'a> {
        let Self { block_size, query_block_size: height, .. } = *self;
        let sets_all_aside = are_chosen && self.table.shape[2] > 1;
        Lister {
            table: self.table.plane(batch, head),
            plane: [batch, head],
            block_size,
            height,
            sets_all_aside,
            sets_aside: sets_all_aside || height < TALL_ROW && block_size >= GATHER_KEYS * height as u64,
            lanes: Vec::new(),
            found: Vec::new(),
            aside: Vec::new(),
        }
    }
}

/// A block's slots, and the lanes that list it among the queries from `first_query` on.
pub struct Aside {
    pub slots: Range<usize>,
    pub first_query: usize,
    pub lanes: u64,
}

/// Reads one plane of the table.
pub struct Lister<'a> {
    table: Matrix<'a, i64>,
    plane: [usize; 2],
    pub block_size: u64,
    height: usize,
    sets_aside: bool,
    sets_all_aside: bool,
    /// A hash table of blocks with their lanes. It is empty, with no lanes, between calls.
    lanes: Vec<(u64, u64)>,
    found: Vec<(u64, u64)>,
    pub aside: Vec<Aside>,
}

impl Lister<'_> {
    pub fn check(&self) -> Result<(), Error> {
        let ([rows, places], [batch, head]) = (self.table.shape(), self.plane);
        for row in 0..rows {
            if let Some(place) = (0..places).find(|&place| self.table.get(row, place) < -1) {
                return Err(Error::NegativeIndex {
                    at: [batch, head, row, place],
                    value: self.table.get(row, place),
                });
            }
        }
        Ok(())
    }

    /// The queries of this query's row, unless rows are so short that [`Self::spans`] is to be given many at once.
    pub fn row_of(&self, query: usize) -> Option<Range<usize>> {
        (!self.sets_aside).then(|| query - query % self.height..self.row_end(query / self.height))
    }

    fn row_end(&self, row: usize) -> usize {
        (row + 1).saturating_mul(self.height)
    }

    /// The blocks in `reach` that many of these queries list. The others are set aside.
    pub fn spans(&mut self, queries: &Range<usize>, blocks: Blocks<'_>, reach: &Range<usize>) -> Vec<Span> {
        self.find(queries, blocks.holding(reach));
        self.found.retain(|&(block, lanes)| {
            let is_common = !self.sets_all_aside && 2 * lanes.count_ones() as usize > queries.len();
            if !is_common {
                self.aside.add(Aside {
                    slots: blocks.slots(block..block + 1),
                    first_query: queries.start,
                    lanes,
                });
            }
            is_common
        });
        self.found.sort_unstable();
        let mut spans = memory::with_capacity(self.found.len());
        for &(block, lanes) in &self.found {
            push_span(&mut spans, overlap(&blocks.slots(block..block + 1), reach), lanes);
        }
        spans
    }

    /// Leaves in `found` each of `wanted` that some query lists, with its lanes.
    fn find(&mut self, queries: &Range<usize>, wanted: Range<u64>) {
        let (rows, places) =
            (queries.start / self.height..(queries.end - 1) / self.height + 1, self.table.shape()[1]);
        let most = (rows.len() * places).min((wanted.end - wanted.start) as usize);
        let size = (2 * most).next_power_of_two();
        if self.lanes.len() < size {
            self.lanes = memory::zeroed(size);
        }
        // Blocks that all have a place of their own need no scrambling.
        let factor = if wanted.end - wanted.start <= size as u64 { 1 << 32 } else { 0x9e37_79b9_7f4a_7c15 };
        self.found.clear();
        self.found.add_all(std::iter::repeat_n((0, 0), most + 1));
        let mut count = 0;
        for row in rows {
            let own = overlap(&(row * self.height..self.row_end(row)), queries);
            let mask = lane_mask(own.start - queries.start..own.end - queries.start);
            let listed = (0..places).map(|place| self.table.get(row, place) as u64);
            for block in listed.filter(|block| wanted.contains(block)) {
                let mut at = (block.wrapping_mul(factor) >> 32) as usize & (size - 1);
                // Whether a block is new cannot be predicted, so nothing branches on it.
                while (self.lanes[at].1 != 0) & (self.lanes[at].0 != block) {
                    at = (at + 1) & (size - 1);
                }
                self.found[count].0 = at as u64;
                count += usize::from(self.lanes[at].1 == 0);
                self.lanes[at] = (block, self.lanes[at].1 | mask);
            }
        }
        self.found.truncate(count);
        self.found.iter_mut().for_each(|entry| *entry = std::mem::take(&mut self.lanes[entry.0 as usize]));
    }
}
