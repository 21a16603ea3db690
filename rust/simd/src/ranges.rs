use std::ops::Range;

/// `range` in pieces of `size`, of which the last may be short.
#[inline(always)]
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let piece = move |start: usize| (start < range.end).then(|| start..range.end.min(start + size));
    std::iter::successors(piece(range.start), move |last| piece(last.end))
}
