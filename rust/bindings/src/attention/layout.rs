//! Patterns, tokens and layouts, and the tables that the torch kernel works from.

use std::sync::Arc;

use blocksparse_attention::{self as kernel, Error, Indices, Mask, Plan, Sight, TokenRules};
use blocksparse_patterns::{Pattern2d, json};
use blocksparse_simd::memory;
use numpy::{PyArray1, PyArray2, PyArrayMethods};
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyValueError};
use pyo3::prelude::*;

use crate::capsule::{Output, View, slice};
use crate::runtime::{guarded, without_gil};
use crate::signals::interruptibly;

pub fn to_python(error: Error) -> PyErr {
    match error {
        Error::Pattern(blocksparse_patterns::Error::OutOfMemory(_)) => {
            PyMemoryError::new_err(error.to_string())
        }
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// A pattern, read once from the JSON that an operator takes in its place.
#[pyclass(frozen, module = "blocksparse._native.attention")]
pub struct Pattern(pub Arc<Pattern2d>);

#[pymethods]
impl Pattern {
    #[new]
    fn new(text: &str) -> PyResult<Self> {
        json::read_2d(text).map(Arc::new).map(Self).map_err(|error| PyValueError::new_err(error.to_string()))
    }
}

#[pyclass(frozen, module = "blocksparse._native.attention")]
pub struct Tokens(pub kernel::Tokens);

#[pymethods]
impl Tokens {
    /// `held` has the start and then the stop of each run.
    #[new]
    fn new(
        offsets: Vec<(i64, i64)>,
        lengths: (usize, usize),
        distances: (i64, i64),
        held: Vec<usize>,
        document_ids: Option<View<'_>>,
        per_document: bool,
        document_starts: Option<View<'_>>,
    ) -> PyResult<Self> {
        let (document_ids, document_starts) = (slice(&document_ids)?, slice(&document_starts)?);
        let tokens = guarded(|| {
            kernel::Tokens::new(&TokenRules {
                queries: lengths.0,
                keys: lengths.1,
                offsets: &offsets,
                distances: distances.0..=distances.1,
                held: &memory::collect(held.chunks_exact(2).map(|run| run[0]..run[1])),
                document_ids,
                per_document,
                document_starts,
            })
        });
        tokens?.map(Self).map_err(to_python)
    }

    /// Fills `[batch, query]` with the position at which each query's block 0 starts.
    fn write_origins(&self, py: Python<'_>, mut origins: Output<'_>) -> PyResult<()> {
        let (queries, origins) = (origins.0.shape[3], origins.slice_mut()?);
        without_gil(py, || {
            for (batch, origins) in origins.chunks_exact_mut(queries.max(1)).enumerate() {
                self.0.sequence(batch).write_origins(origins);
            }
        })
    }

    /// The most blocks that `write_blocks` gives a query.
    fn count_blocks(&self, py: Python<'_>, pattern: &Pattern) -> PyResult<u64> {
        let mut most = 0;
        let outcome = without_gil(py, || {
            self.0.sequences.iter().try_for_each(|sequence| {
                kernel::fixed_blocks(sequence, &pattern.0, |_, runs| {
                    most = most.max(runs.iter().map(|run| run.end - run.start).sum());
                })
            })
        });
        outcome?.map(|()| most).map_err(to_python)
    }

    /// Fills `[batch, query, places]` with the pattern's blocks that are in each query's reach, and then -1.
    fn write_blocks(&self, py: Python<'_>, pattern: &Pattern, mut blocks: Output<'_>) -> PyResult<()> {
        let ([.., queries, places], blocks) = (blocks.0.shape, blocks.slice_mut::<i64>()?);
        let outcome = without_gil(py, || {
            blocks.fill(-1);
            blocks.chunks_exact_mut((queries * places).max(1)).enumerate().try_for_each(|(batch, blocks)| {
                kernel::fixed_blocks(self.0.sequence(batch), &pattern.0, |queries, runs| {
                    for row in blocks[queries.start * places..queries.end * places].chunks_exact_mut(places) {
                        row.iter_mut()
                            .zip(runs.iter().cloned().flatten())
                            .for_each(|(to, block)| *to = block as i64);
                    }
                })
            })
        });
        outcome?.map_err(to_python)
    }
}

#[pyclass(frozen, module = "blocksparse._native.attention")]
pub struct Layout(pub kernel::Layout);

type Table<'py> = Bound<'py, PyArray2<i64>>;

#[pymethods]
impl Layout {
    /// `planes` are the batch rows and the heads. `indices` come with the block sizes of keys and of queries, and
    /// `mask` with its grid, if it is made of patches.
    #[new]
    fn new(
        tokens: &Bound<'_, Tokens>,
        planes: (usize, usize),
        patterns: Vec<Py<Pattern>>,
        pattern_of_head: Vec<usize>,
        indices: Option<(View<'_>, u64, usize)>,
        mask: Option<(View<'_>, Option<View<'_>>)>,
    ) -> PyResult<Self> {
        let patterns: Vec<_> = patterns.iter().map(|pattern| &*pattern.get().0).collect();
        let indices = match &indices {
            &Some((ref table, block_size, query_block_size)) => {
                Some(Indices { table: table.tensor()?, block_size, query_block_size })
            }
            None => None,
        };
        let mask = match &mask {
            Some((values, None)) => Some(Mask::Whole(values.tensor()?)),
            Some((patches, Some(grid))) => {
                Some(Mask::Patched { grid: grid.tensor()?, patches: patches.tensor()? })
            }
            None => None,
        };
        let sight = Sight { patterns: &patterns, pattern_of_head: &pattern_of_head, indices, mask };
        let (py, tokens) = (tokens.py(), &tokens.get().0);
        interruptibly(py, |executor| kernel::Layout::new(tokens, &sight, planes.into(), executor))?
            .map(Self)
            .map_err(to_python)
    }

    /// The number of tiles and spans, as a measure of the memory held.
    fn size(&self) -> usize {
        self.0.plans.iter().map(|plan| 2 * plan.tiles.len() + plan.spans.len()).sum()
    }

    /// The class of each batch row and of each head, or one for all. The plans are by class, heads varying fastest.
    fn classes(&self) -> (&[usize], &[usize]) {
        (&self.0.of_batch, &self.0.of_head)
    }

    /// For a plan made without indices: its tiles as rows of (first query, queries, first span, spans, keys), and its
    /// spans as rows of (first key, keys, lanes).
    fn tables<'py>(&self, py: Python<'py>, plan: usize) -> PyResult<(Table<'py>, Table<'py>)> {
        let Plan { tiles, spans, .. } = self.0.plans.get(plan).ok_or_else(|| PyIndexError::new_err(plan))?;
        let of_tiles = tiles.iter().flat_map(|tile| {
            [tile.queries.start, tile.queries.len(), tile.spans.start, tile.spans.len(), tile.keys]
                .map(|n| n as i64)
        });
        let of_spans =
            spans.iter().flat_map(|span| [span.keys.start as i64, span.keys.len() as i64, span.lanes as i64]);
        let (of_tiles, of_spans) = guarded(|| (memory::collect(of_tiles), memory::collect(of_spans)))?;
        Ok((
            PyArray1::from_vec(py, of_tiles).reshape([tiles.len(), 5])?,
            PyArray1::from_vec(py, of_spans).reshape([spans.len(), 3])?,
        ))
    }

    /// Sets those of `cells`, squares of `side` queries and slots, in which some query sees a key.
    fn paint(&self, py: Python<'_>, mut cells: Output<'_>, side: usize) -> PyResult<()> {
        let cells = cells.slice_mut()?;
        without_gil(py, || self.0.paint(cells, side))
    }
}
