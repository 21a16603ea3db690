//! Runs a plan: what comes before the loop, the tiles on their threads, and what comes after.

mod arguments;
mod table;
pub(super) mod totals;
mod worker;

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use blocksparse_simd::Executor;
use bytemuck::cast_slice;

pub use self::arguments::{Arguments, Segments};
use self::table::Table;
use self::worker::{Job, Worker};
use crate::cpu::array::{Array, ArrayMut};
use crate::cpu::idle::Arena;
use crate::cpu::kernel::{Memory, Scratch, Tables};
use crate::cpu::plan::{Chunking, LoopPlan, Stage, Tiling};
use crate::error::Result;
use crate::ir::{DType, Node, NodeId};

/// For a shorter run, waking other threads costs more than it saves.
const PARALLEL_SECONDS: f64 = 30e-6;

/// Gives each share of the workers a thread. The error is that of the first share that has one.
fn on_threads(
    executor: &dyn Executor,
    shares: &mut [Vec<Worker>],
    work: impl Fn(&mut Worker) -> Result<()> + Sync,
) -> Result<()> {
    if let [only] = shares {
        return only.iter_mut().try_for_each(work);
    }
    let shares: Vec<_> = shares.iter_mut().map(|share| Mutex::new((share, Ok(())))).collect();
    executor.run(shares.len(), &|index| {
        let (share, outcome) = &mut *shares[index].lock().unwrap_or_else(PoisonError::into_inner);
        *outcome = share.iter_mut().try_for_each(&work);
    });
    shares.into_iter().try_for_each(|share| share.into_inner().unwrap_or_else(PoisonError::into_inner).1)
}

/// Brings every tile to the first step at which all of them stop.
///
/// Each has run until it would stop by itself. The loop cannot end before the last of those steps, so the others
/// go on to that one, and further if they no longer stop there. No tile ever runs a step that the loop would not.
fn agree_on_stop(executor: &dyn Executor, shares: &mut [Vec<Worker>]) -> Result<()> {
    loop {
        let steps = || shares.iter().flatten().map(|worker| worker.step);
        let furthest = steps().max().unwrap_or(0);
        if steps().all(|step| step == furthest) {
            shares.iter_mut().flatten().for_each(Worker::finish);
            return Ok(());
        }
        on_threads(
            executor,
            shares,
            |worker| if worker.step < furthest { worker.advance(furthest) } else { Ok(()) },
        )?;
    }
}

impl LoopPlan {
    fn outer_bytes(&self, id: NodeId) -> Range<usize> {
        let node = &self.outer.nodes[id];
        let start = self.once.places[id].offset as usize * node.dtype.bytes();
        start..start + node.bytes()
    }

    fn run_once(
        &self,
        stage: Stage,
        local: &mut [u8],
        arguments: &Arguments,
        executor: &dyn Executor,
    ) -> Result<()> {
        let sequence = &self.once.sequences(stage)[0].1;
        if sequence.methods.is_empty() {
            return Ok(());
        }
        let (packs, scratch) = (&self.once.packing.for_one_call(), &mut *Scratch::lend());
        let (shared, helpers) = (cast_slice::<u64, u8>(&[]), (executor.threads() > 1).then_some(executor));
        sequence.run(
            &mut Memory {
                local,
                shared,
                tables: Tables::default(),
                packs,
                scratch,
                call_out: arguments.call_out,
                helpers,
            },
            0,
            1,
            false,
        )
    }

    fn before_loop(&self, arguments: &Arguments, executor: &dyn Executor) -> Result<Arena> {
        let mut arena = Arena::of(self.once.bytes);
        for (id, node) in self.outer.nodes.iter().enumerate() {
            match (node.literal, node.dtype) {
                (Some(bits), DType::F32) => {
                    arena[self.outer_bytes(id)].copy_from_slice(&(bits as u32).to_ne_bytes())
                }
                (Some(bits), _) => arena[self.outer_bytes(id)].copy_from_slice(&bits.to_ne_bytes()),
                (None, _) => {}
            }
        }
        for (id, array) in self.outer.constants.iter().zip(&arguments.constants) {
            if let Some(id) = id.filter(|&id| !self.directs.has(id)) {
                ArrayMut::new(array.dtype, &mut arena[self.outer_bytes(id)], &array.shape)
                    .copy_on(executor, array)?;
            }
        }
        self.run_once(Stage::Before, &mut arena, arguments, executor)?;
        Ok(arena)
    }

    /// Runs the tiles, and returns the step that they ended at. It leaves the totals in `arena`, or in their own sums.
    fn run_loop(
        &self,
        tiling: &Tiling,
        threads: usize,
        arena: &mut [u8],
        arguments: &Arguments,
        executor: &dyn Executor,
    ) -> Result<usize> {
        let node_of = |total: usize| &self.outer.nodes[self.outer.totals[total]];
        let own_sum = |total: usize| {
            self.directs.sums[total].map(|sum| arguments.sums[sum.port].shared().turned_if(sum.is_turned))
        };
        // The tiles fill these while they read `arena`.
        let buffers = tiling.is_partial.iter().enumerate().map(|(total, is_partial)| {
            (!is_partial && self.directs.sums[total].is_none()).then(|| Arena::of(node_of(total).bytes()))
        });
        let mut buffers: Vec<Option<Arena>> = buffers.collect();
        let totals = buffers.iter_mut().enumerate().map(|(total, buffer)| match buffer {
            Some(buffer) => Some(ArrayMut::new(node_of(total).dtype, &mut buffer[..], &node_of(total).shape)),
            None => own_sum(total).filter(|_| !tiling.is_partial[total]),
        });
        let totals: Vec<Option<ArrayMut>> = totals.collect();
        let tables =
            self.directs.tables.iter().map(|table| Table::new(table, &arguments.constants, executor));
        let tables = tables.collect::<Result<Vec<_>>>()?;
        let tables: Vec<&[u8]> = tables.iter().map(Table::bytes).collect();
        let has_helpers = tiling.tiles.len() == 1 && threads > 1;
        let job = Job {
            plan: self,
            arguments,
            executor,
            has_helpers,
            shared: arena,
            tables: &tables,
            totals: &totals,
        };

        // All tiles but the last have one schedule.
        let (first, last) = (&tiling.tiles[0].1, &tiling.tiles[tiling.tiles.len() - 1].1);
        let packs = first.schedule.packing.for_one_call();
        let last_packs = (!Arc::ptr_eq(first, last)).then(|| last.schedule.packing.for_one_call());
        let may_stop = self.body.goes_on.is_some();
        let shares = tiling.tiles.chunks(tiling.tiles.len().div_ceil(threads)).map(|share| {
            let alike = share.chunk_by(|a, b| !may_stop && Arc::ptr_eq(&a.1, &b.1));
            let packs_of = |tile| last_packs.as_ref().filter(|_| Arc::ptr_eq(tile, last)).unwrap_or(&packs);
            alike.map(|tiles| Worker::new(&job, tiles, packs_of(&tiles[0].1))).collect()
        });
        let mut shares: Vec<Vec<Worker>> = shares.collect();
        on_threads(executor, &mut shares, |worker| worker.run())?;
        if may_stop {
            agree_on_stop(executor, &mut shares)?;
        }

        let end = shares[0][0].step;
        let parts = shares.into_iter().flatten().map(|worker| {
            (worker.tile.totals.iter().map(|(port, _)| port.range()).collect::<Vec<_>>(), worker.arena)
        });
        let mut parts: Vec<_> = parts.collect();
        for (total, (&id, buffer)) in self.outer.totals.iter().zip(&buffers).enumerate() {
            let Node { dtype, ref shape, .. } = *node_of(total);
            let whole: &[u8] = match (buffer, &mut parts[..]) {
                (Some(whole), _) => whole,
                // Always in the order of the rows, so that results repeat bit for bit.
                (None, [(ranges, first), rest @ ..]) if tiling.is_partial[total] => {
                    let rest: Vec<_> =
                        rest.iter().map(|(ranges, local)| &local[ranges[total].clone()]).collect();
                    let first = &mut first[ranges[total].clone()];
                    totals::add_up(executor, dtype, first, &rest);
                    first
                }
                _ => continue,
            };
            let mut target = match own_sum(total) {
                Some(sum) => sum,
                None => ArrayMut::new(dtype, &mut arena[self.outer_bytes(id)], shape),
            };
            target.copy_on(executor, &Array::dense(dtype, whole, shape))?;
        }
        Ok(end)
    }

    /// Returns how many steps it ran. The arguments must have been checked.
    pub(super) fn run(&self, arguments: &mut Arguments, executor: &dyn Executor) -> Result<usize> {
        let replay = arguments
            .segments
            .filter(|_| self.is_replaying())
            .map(|segments| segments.every.min(arguments.length));
        let is_long = self.serial_seconds * arguments.steps.len() as f64 >= PARALLEL_SECONDS;
        let threads = if is_long { executor.threads() } else { 1 };
        let tiling = self.tiling(threads, Chunking { replay, is_time_dense: arguments.is_time_dense() })?;
        let mut arena = self.before_loop(arguments, executor)?;
        let end = self.run_loop(&tiling, threads, &mut arena, arguments, executor)?;
        self.run_once(Stage::After, &mut arena, arguments, executor)?;
        let sums = self.outer.sums.iter().zip(&mut arguments.sums);
        for (&id, sum) in sums.filter(|&(&id, _)| !self.directs.has(id)) {
            let node = &self.outer.nodes[id];
            sum.copy_on(executor, &Array::dense(node.dtype, &arena[self.outer_bytes(id)], &node.shape))?;
        }
        Ok(end - arguments.steps.start)
    }
}
