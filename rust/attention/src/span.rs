//! Runs of key slots, each with the lanes that see it.

use std::ops::Range;

use blocksparse_simd::memory::{self, Grow};

/// The most queries in a tile: one for each bit of a mask.
pub const TILE_QUERIES: usize = 64;

/// Adjacent key slots that the same lanes see. Invariant: neither `keys` nor `lanes` is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub keys: Range<usize>,
    pub lanes: u64,
}

/// The mask of a range of lanes.
#[inline]
pub fn lane_mask(lanes: Range<usize>) -> u64 {
    if lanes.is_empty() { 0 } else { u64::MAX >> (TILE_QUERIES - lanes.len()) << lanes.start }
}

/// The smallest range of lanes that holds a mask, which must not be empty.
#[inline]
pub fn lane_hull(mask: u64) -> Range<usize> {
    mask.trailing_zeros() as usize..TILE_QUERIES - mask.leading_zeros() as usize
}

/// The lanes of a mask, ascending.
#[inline]
pub fn lanes_of(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[inline]
pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Appends keys after the last span, joining the two where possible and dropping what nobody sees.
#[inline]
pub fn push_span(spans: &mut Vec<Span>, keys: Range<usize>, lanes: u64) {
    match spans.last_mut() {
        _ if keys.is_empty() || lanes == 0 => {}
        Some(last) if last.keys.end == keys.start && last.lanes == lanes => last.keys.end = keys.end,
        _ => spans.add(Span { keys, lanes }),
    }
}

/// What either list shows, with the lanes of `second` moved up by `shift`.
pub fn unite(first: &[Span], second: &[Span], shift: usize) -> Vec<Span> {
    let mut sides = [(first, 0), (second, shift)];
    let (mut spans, mut start) = (memory::with_capacity(first.len() + second.len()), 0);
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
    spans
}

/// The queries in a tile's lanes, which ascend.
#[derive(Clone, Copy, Debug)]
pub enum Queries<'a> {
    Adjacent { first: usize, len: usize },
    Listed(&'a [usize]),
}

impl Queries<'_> {
    pub fn adjacent(queries: &Range<usize>) -> Self {
        Self::Adjacent { first: queries.start, len: queries.len() }
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Adjacent { len, .. } => len,
            Self::Listed(queries) => queries.len(),
        }
    }

    #[inline]
    pub fn get(self, lane: usize) -> usize {
        match self {
            Self::Adjacent { first, .. } => first + lane,
            Self::Listed(queries) => queries[lane],
        }
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..self.len()).map(move |lane| self.get(lane))
    }

    /// How many lanes hold a query below this one, which need not exist.
    #[inline]
    pub(crate) fn count_below(self, query: i64) -> usize {
        match self {
            Self::Adjacent { first, len } => query.saturating_sub(first as i64).clamp(0, len as i64) as usize,
            Self::Listed(queries) => queries.partition_point(|&listed| (listed as i64) < query),
        }
    }
}
