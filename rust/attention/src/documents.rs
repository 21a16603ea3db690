//! One batch row's document ids, as runs of equal ids.

use std::collections::HashMap;
use std::ops::Range;

use blocksparse_simd::Stop;
use blocksparse_simd::memory::Grow;

#[derive(Debug)]
pub struct Documents {
    /// The slot after each run's last, and the run's index into `extents`.
    runs: Vec<(usize, usize)>,
    /// From each document's first slot to its last. Others may lie between, since an id may come back.
    pub extents: Vec<Range<usize>>,
}

impl Documents {
    /// The slots before `first` are padding, and no document starts there.
    pub fn new(ids: &[i64], first: usize) -> Self {
        let (mut runs, mut extents, mut indices) = (Vec::new(), Vec::<Range<usize>>::new(), HashMap::new());
        let mut end = first;
        for run in ids[first..].chunk_by(i64::eq) {
            if indices.try_reserve(1).is_err() {
                Stop::OutOfMemory { bytes: 2 * indices.len() * size_of::<(i64, usize)>() }.raise();
            }
            let index = *indices.entry(run[0]).or_insert_with(|| {
                extents.add(end..end);
                extents.len() - 1
            });
            end += run.len();
            extents[index].end = end;
            runs.add((end, index));
        }
        Self { runs, extents }
    }

    /// The parts of `slots` that lie in one run each, with their documents.
    pub fn split(&self, slots: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        let first = self.runs.partition_point(|&(end, _)| end <= slots.start);
        self.runs[first..].iter().scan(slots.start, move |start, &(end, document)| {
            let part = *start..end.min(slots.end);
            *start = part.end;
            (!part.is_empty()).then_some((part, document))
        })
    }

    /// The end of the run that holds `slot`, and its document.
    pub fn run_at(&self, slot: usize) -> (usize, usize) {
        self.runs[self.runs.partition_point(|&(end, _)| end <= slot)]
    }
}
