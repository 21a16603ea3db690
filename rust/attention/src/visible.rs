//! The rules that a plan leaves to the kernel: masked keys, other documents, and a bias of minus infinity.

use std::ops::Range;

use blocksparse_simd::Real;

use crate::documents::Documents;
use crate::layout::mask::narrow_by;
use crate::schedule::Tile;
use crate::span::{lane_mask, push_span};
use crate::{Normalize, Problem, Span};

/// One thread's room for a tile's spans.
#[derive(Default)]
pub struct Visible {
    by_tokens: Vec<Span>,
    by_bias: Vec<Span>,
    /// The documents of the tile's queries, each with its lanes.
    own: Vec<(usize, u64)>,
}

impl Visible {
    /// The tile's spans, less what these rules hide, with a bit for every lane.
    pub fn spans<'a, T: Real>(&'a mut self, problem: &Problem<'_, T>, tile: &Tile<'a>) -> &'a [Span] {
        let mut spans = tile.spans;
        let documents = tile.sequence.documents.as_ref();
        if !spans.is_empty() && (documents.is_some() || problem.key_mask.is_some() || tile.heads > 1) {
            self.by_tokens.clear();
            match documents {
                Some(documents) => self.keep_own_documents(problem, tile, documents),
                None => spans
                    .iter()
                    .for_each(|span| push(problem, tile, span.keys.clone(), span.lanes, &mut self.by_tokens)),
            }
            spans = &self.by_tokens;
        }
        if let Some(bias) = problem.bias.filter(|_| problem.normalize == Normalize::Softmax) {
            self.by_bias.clear();
            let shows = |term: T| term != T::neg_infinity();
            narrow_by(bias.plane(tile.batch, tile.head), shows, tile.queries, spans, &mut self.by_bias);
            spans = &self.by_bias;
        }
        spans
    }

    fn keep_own_documents<T>(&mut self, problem: &Problem<'_, T>, tile: &Tile<'_>, documents: &Documents) {
        self.own.clear();
        let (mut end, mut at) = (0, 0);
        for (lane, query) in tile.queries.iter().enumerate() {
            let slot = tile.sequence.own_slot(query);
            if slot >= end {
                let document;
                (end, document) = documents.run_at(slot);
                at = self.own.iter().position(|&(other, _)| other == document).unwrap_or_else(|| {
                    self.own.push((document, 0));
                    self.own.len() - 1
                });
            }
            self.own[at].1 |= 1 << lane;
        }
        // Spans ascend, and on the diagonal each is one key. So a document is looked up only where its run ends.
        let (mut end, mut lanes) = (0, 0);
        for span in tile.spans {
            let mut start = span.keys.start;
            while start < span.keys.end {
                if start >= end {
                    let document;
                    (end, document) = documents.run_at(start);
                    lanes =
                        self.own.iter().find(|(other, _)| *other == document).map_or(0, |&(_, lanes)| lanes);
                }
                let keys = start..end.min(span.keys.end);
                start = keys.end;
                if span.lanes & lanes != 0 {
                    push(problem, tile, keys, span.lanes & lanes, &mut self.by_tokens);
                }
            }
        }
    }
}

/// Adds those of `keys` that are not masked.
fn push<T>(problem: &Problem<'_, T>, tile: &Tile<'_>, keys: Range<usize>, lanes: u64, spans: &mut Vec<Span>) {
    let lanes = lanes * lane_mask(0..tile.heads);
    let mask = problem.key_mask.map(|mask| &mask[tile.batch * tile.sequence.keys..][keys.clone()]);
    let Some(mask) = mask.filter(|mask| mask.contains(&0)) else {
        return push_span(spans, keys, lanes);
    };
    let mut start = keys.start;
    for shown in mask.split(|&flag| flag == 0) {
        push_span(spans, start..start + shown.len(), lanes);
        start += shown.len() + 1;
    }
}
