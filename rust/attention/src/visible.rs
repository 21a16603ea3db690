//! The rules that change from call to call: masked keys and packed documents.

use std::collections::HashMap;
use std::ops::Range;

use blocksparse_simd::Real;

use crate::plan::{lane_mask, push_span};
use crate::schedule::Tile;
use crate::{Problem, Span};

/// One batch row's document ids, as runs of equal ids.
struct Documents {
    /// The slot after each run's last, and the run's index into `extents`.
    runs: Vec<(usize, usize)>,
    /// From each document's first slot to its last. Others may lie between, since an id may come back.
    extents: Vec<Range<usize>>,
}

impl Documents {
    fn new(ids: &[i64]) -> Self {
        let (mut runs, mut extents, mut indices) = (Vec::new(), Vec::<Range<usize>>::new(), HashMap::new());
        let mut end = 0;
        for run in ids.chunk_by(i64::eq) {
            let index = *indices.entry(run[0]).or_insert_with(|| {
                extents.push(end..end);
                extents.len() - 1
            });
            end += run.len();
            extents[index].end = end;
            runs.push((end, index));
        }
        Self { runs, extents }
    }

    /// The parts of `slots` that lie in one run each, with their documents.
    fn split(&self, slots: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        let first = self.runs.partition_point(|&(end, _)| end <= slots.start);
        self.runs[first..].iter().scan(slots.start, move |start, &(end, document)| {
            let part = *start..end.min(slots.end);
            *start = part.end;
            (!part.is_empty()).then_some((part, document))
        })
    }

    /// The documents of a tile's queries, each with its lanes.
    fn of_tile(&self, tile: &Tile<'_>) -> Vec<(usize, u64)> {
        let first = (tile.query as i64 + tile.geometry.q_offset - tile.geometry.kv_offset) as usize;
        let queries = if tile.across_heads { 1 } else { tile.len() };
        let mut found: Vec<(usize, u64)> = Vec::new();
        for (slots, document) in self.split(first..first + queries) {
            let lanes = lane_mask(slots.start - first..slots.end - first);
            match found.iter_mut().find(|(other, _)| *other == document) {
                Some((_, earlier)) => *earlier |= lanes,
                None => found.push((document, lanes)),
            }
        }
        found
    }
}

pub struct Visibility<'a> {
    key_mask: Option<&'a [u8]>,
    /// One for each batch row, or none.
    documents: Vec<Documents>,
}

impl<'a> Visibility<'a> {
    pub fn new<T: Real>(problem: &Problem<'a, T>) -> Self {
        let rows = problem.document_ids.unwrap_or_default().chunks(problem.k.shape()[2].max(1));
        Self { key_mask: problem.key_mask, documents: rows.map(Documents::new).collect() }
    }

    /// The tile's spans, less what these rules hide, with a bit for every lane.
    pub fn spans<'b>(&self, tile: &Tile<'b>, buffer: &'b mut Vec<Span>) -> &'b [Span] {
        let documents = self.documents.get(tile.batch);
        if tile.spans.is_empty() || (documents.is_none() && self.key_mask.is_none() && !tile.across_heads) {
            return tile.spans;
        }
        buffer.clear();
        let Some(documents) = documents else {
            tile.spans.iter().for_each(|span| self.push(tile, span.keys.clone(), span.lanes, buffer));
            return buffer;
        };
        let own = documents.of_tile(tile);
        let extents = own.iter().map(|&(document, _)| documents.extents[document].clone());
        let reach = extents.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
        let first = tile.spans.partition_point(|span| span.keys.end <= reach.start);
        for span in tile.spans[first..].iter().take_while(|span| span.keys.start < reach.end) {
            for (keys, document) in
                documents.split(span.keys.start.max(reach.start)..span.keys.end.min(reach.end))
            {
                if let Some((_, lanes)) = own.iter().find(|(other, _)| *other == document) {
                    self.push(tile, keys, span.lanes & lanes, buffer);
                }
            }
        }
        buffer
    }

    /// Adds those of `keys` that are not masked.
    fn push(&self, tile: &Tile<'_>, keys: Range<usize>, lanes: u64, spans: &mut Vec<Span>) {
        let lanes = if tile.across_heads { lanes * lane_mask(0..tile.len()) } else { lanes };
        let mask = self.key_mask.map(|mask| &mask[tile.batch * tile.geometry.keys..][keys.clone()]);
        let Some(mask) = mask.filter(|mask| mask.contains(&0)) else {
            return push_span(spans, keys, lanes);
        };
        let mut start = keys.start;
        for shown in mask.split(|&flag| flag == 0) {
            push_span(spans, start..start + shown.len(), lanes);
            start += shown.len() + 1;
        }
    }
}
