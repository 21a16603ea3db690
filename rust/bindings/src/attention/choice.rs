//! Choosing blocks by their content, and the tables with which the torch kernel does the same.

use std::sync::Arc;

use blocksparse_attention as kernel;
use blocksparse_simd::Real;
use pyo3::prelude::*;

use super::keys;
use super::layout::{Pattern, Tokens, to_python};
use crate::capsule::{Element, Output, View, slice};
use crate::runtime::{guarded, without_gil};
use crate::signals::interruptibly;

#[pyclass(frozen, module = "blocksparse._native.attention")]
pub struct Candidates(kernel::Candidates);

#[pymethods]
impl Candidates {
    #[new]
    fn new(tokens: &Tokens, fixed: &Pattern, key_mask: Option<View<'_>>) -> PyResult<Self> {
        let key_mask = slice(&key_mask)?;
        guarded(|| Self(kernel::Candidates::new(&tokens.0, Arc::clone(&fixed.0), key_mask)))
    }

    /// The most candidates that a batch row has.
    fn count(&self) -> usize {
        self.0.most()
    }

    /// Brings `table`, `[batch, candidate, 3]`, up to date with each one's block and its first and last tokens, or -1.
    /// `changed`, `[batch, candidate]`, marks those that it did not hold, and those that reach token `first_new`.
    fn update_blocks(&self, mut table: Output<'_>, mut changed: Output<'_>, first_new: i64) -> PyResult<()> {
        let (table, changed, count) = (table.slice_mut::<i64>()?, changed.slice_mut::<u8>()?, self.0.most());
        guarded(|| {
            let rows = table
                .as_chunks_mut()
                .0
                .chunks_exact_mut(count.max(1))
                .zip(changed.chunks_exact_mut(count.max(1)));
            for (batch, (table, changed)) in rows.enumerate() {
                let row = self.0.row(batch);
                let token = |position| position - row.sequence.kv_offset;
                for (index, (entry, changed)) in table.iter_mut().zip(changed).enumerate() {
                    let block = row.blocks.get(index);
                    let now = block.map_or([-1; 3], |block| {
                        [block.number as i64, token(block.first), token(block.last)]
                    });
                    *changed = u8::from(block.is_some() && (*entry != now || now[2] >= first_new));
                    *entry = now;
                }
            }
        })
    }

    /// Fills a row of `table` for each (batch row, candidate) of `pairs` with the slots of its keys, and then -1.
    fn write_slots(&self, py: Python<'_>, pairs: View<'_>, mut table: Output<'_>) -> PyResult<()> {
        let (pairs, places, table) = (pairs.slice::<i64>()?, table.0.shape[3], table.slice_mut::<i64>()?);
        without_gil(py, || {
            table.fill(-1);
            for (pair, table) in pairs.chunks_exact(2).zip(table.chunks_exact_mut(places)) {
                let row = self.0.row(pair[0] as usize);
                let slots = row.runs_of(&row.blocks[pair[1] as usize]).flatten();
                table.iter_mut().zip(slots).for_each(|(to, slot)| *to = slot as i64);
            }
        })
    }

    /// Fills `[batch, query, candidate]`, for the queries from `first` on, with who may choose what.
    fn write_eligible(&self, py: Python<'_>, first: usize, mut table: Output<'_>) -> PyResult<()> {
        let ([.., queries, count], table) = (table.0.shape, table.slice_mut()?);
        let outcome = without_gil(py, || {
            let mut rows = table.chunks_exact_mut((queries * count).max(1)).enumerate();
            rows.try_for_each(|(batch, table)| {
                kernel::paint_eligible(&self.0, batch, first..first + queries, table)
            })
        });
        outcome?.map_err(to_python)
    }

    /// Fills `[batch, key head, candidate, width]`, where `wanted`, `[batch, candidate]`, is true.
    fn write_means(&self, py: Python<'_>, k: View<'_>, wanted: View<'_>, means: Output<'_>) -> PyResult<()> {
        let run = if means.0.holds::<f64>() { means_as::<f64> } else { means_as::<f32> };
        run(py, &self.0, &k, wanted.slice()?, means)
    }

    /// Fills `[batch, head, query, places]` with the best blocks.
    fn choose(&self, py: Python<'_>, q: View<'_>, means: View<'_>, chosen: Output<'_>) -> PyResult<()> {
        let run = if q.holds::<f64>() { choose_as::<f64> } else { choose_as::<f32> };
        run(py, &self.0, &q, &means, chosen)
    }
}

fn means_as<T: Real + Element>(
    py: Python<'_>,
    candidates: &kernel::Candidates,
    k: &View<'_>,
    wanted: &[u8],
    mut means: Output<'_>,
) -> PyResult<()> {
    let (k, means) = (keys::<T>(k)?, means.slice_mut()?);
    interruptibly(py, |executor| kernel::find_means(candidates, &k, wanted, means, executor))
}

fn choose_as<T: Real + Element>(
    py: Python<'_>,
    candidates: &kernel::Candidates,
    q: &View<'_>,
    means: &View<'_>,
    mut chosen: Output<'_>,
) -> PyResult<()> {
    let (q, means, places, chosen) =
        (q.tensor::<T>()?, means.tensor()?, chosen.0.shape[3], chosen.slice_mut()?);
    interruptibly(py, |executor| kernel::choose(candidates, &q, &means, places, chosen, executor))?
        .map_err(to_python)
}
