//! Brings the folds of a block to an end: combines the lanes of those that run across them, and stores the totals.

use super::block::{Block, Lanes, Step, Value};
use crate::ir::Elementwise;

/// The totals of `rows` places, `stride` apart, in one vector: lane `i` holds a part of row `i % rows`.
#[derive(Clone, Copy)]
struct Rows<'a> {
    value: Value<'a>,
    offset: isize,
    stride: isize,
    rows: usize,
}

/// One fold of a nest, within one block.
pub struct Totals<'a> {
    pub block: &'a Block,
    map: Elementwise,
    pub operand: usize,
    /// Whether a total must be combined with what its place holds.
    reads_memory: bool,
    /// How many lanes make one total, where the fold runs across them: a power of two.
    pub folded_lanes: usize,
    waiting: Vec<Rows<'a>>,
}

impl<'a> Totals<'a> {
    pub fn new(
        block: &'a Block,
        map: Elementwise,
        operand: usize,
        reads_memory: bool,
        folded_lanes: usize,
    ) -> Self {
        Self { block, map, operand, reads_memory, folded_lanes, waiting: Vec::new() }
    }

    pub fn combine(&self, value: Value<'a>, total: Value<'a>) -> Value<'a> {
        self.block.evaluate(self.map, [value, total, total])
    }

    fn swapped(&self, value: Value<'a>, lanes: usize) -> Value<'a> {
        self.block.value(Step::Swap(value.id, lanes * self.block.dtype().bytes()), value.lanes)
    }

    pub fn store(&self, place: Lanes, mut total: Value<'a>) {
        if self.reads_memory {
            total = self.combine(self.block.value(Step::Load(place), place.lanes), total);
        }
        self.block.effect(Step::Store(place, total.id));
    }

    /// Halves the lanes of two vectors at once, into one.
    fn merged(&self, first: Rows<'a>, second: Rows<'a>) -> Option<Rows<'a>> {
        let (rows, distance) = (first.rows, second.offset - first.offset);
        let stride = if rows == 1 { distance } else { first.stride };
        let is_even = rows == 1 || second.stride == stride && distance == stride * rows as isize;
        (rows == second.rows && is_even).then(|| {
            let upper = (0..16).filter(|lane| lane & rows != 0).fold(0, |bits, lane| bits | 1 << lane);
            let mix = |a: Value, b: Value| self.block.value(Step::Mix([a.id, b.id], upper), a.lanes);
            let (kept, crossed) = (mix(first.value, second.value), mix(second.value, first.value));
            Rows { value: self.combine(self.swapped(crossed, rows), kept), stride, rows: 2 * rows, ..first }
        })
    }

    fn store_rows(&self, Rows { mut value, offset, stride, rows }: Rows<'a>) {
        for apart in (rows.ilog2()..self.folded_lanes.ilog2()).rev() {
            value = self.combine(self.swapped(value, 1 << apart), value);
        }
        self.store(Lanes { operand: self.operand, offset, stride, lanes: rows }, value);
    }

    /// Takes a vector whose lanes all belong at `offset`. It waits for its neighbours, to share their shuffles.
    pub fn add_across(&mut self, offset: isize, value: Value<'a>) {
        let mut last = Rows { value, offset, stride: 0, rows: 1 };
        while let Some(merged) = self.waiting.last().and_then(|&earlier| self.merged(earlier, last)) {
            self.waiting.pop();
            last = merged;
        }
        if last.rows == self.folded_lanes { self.store_rows(last) } else { self.waiting.push(last) }
    }

    pub fn finish(self) {
        self.waiting.iter().for_each(|&rows| self.store_rows(rows));
    }
}
