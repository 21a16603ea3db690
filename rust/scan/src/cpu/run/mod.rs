//! Runs a plan: what comes before the loop, the tiles on their threads, and what comes after.

mod arguments;
mod array;
mod buffer;
mod lines;
mod worker;

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use blocksparse_simd::{Executor, Real};
use bytemuck::{cast_slice, cast_slice_mut};

pub use self::arguments::{Arguments, Segments};
pub use self::array::{Array, ArrayMut};
use self::array::{Target, Transfer};
use self::buffer::Buffer;
use self::worker::TileRun;
use crate::cpu::kernel::{Memory, Packs, Scratch};
use crate::cpu::plan::{Plan, Split, Stage, TileSchedule, Window};
use crate::error::Result;
use crate::ir::access::Access;
use crate::ir::{DType, NodeId};

/// Below this many points in all, waking other threads takes longer than the work.
const PARALLEL_WORK: usize = 1 << 16;

/// What the threads of one call share.
struct Team<'a> {
    plan: &'a Plan,
    arguments: &'a Arguments<'a>,
    split: &'a Split,
    shared: &'a [u8],
    /// The totals that have rows, or are the same for all rows. Each element is set by one tile.
    totals: Vec<Option<Mutex<Buffer>>>,
}

/// An arena that a thread has finished with. It holds that thread's part of the totals over all rows.
type Finished<'a> = (&'a TileSchedule, Buffer);

fn add<T: Real>(total: &mut [u8], part: &[u8]) {
    cast_slice_mut::<u8, T>(total)
        .iter_mut()
        .zip(cast_slice::<u8, T>(part))
        .for_each(|(total, &part)| *total += part);
}

fn bytes_of(offset: isize, dtype: DType, size: usize) -> Range<usize> {
    let start = offset as usize * dtype.bytes();
    start..start + size
}

impl Team<'_> {
    /// Hands over the totals that are complete after one tile, and clears them for the next.
    fn flush_totals(&self, tile: &TileSchedule, first_row: usize, arena: &mut [u8]) {
        for (&id, total) in self.plan.body.totals.iter().zip(&self.totals) {
            let Some(total) = total else { continue };
            let (node, window, start) =
                (&self.plan.body.nodes[id], &tile.windows[&id], tile.schedule.places[id].offset);
            if first_row == 0 || window.is_split() {
                let (offset, axes) = window.onto(&Access::dense(&node.shape).strides, first_row);
                let mut total = total.lock().unwrap_or_else(PoisonError::into_inner);
                Transfer::new(node.dtype, &axes, false).run(
                    arena,
                    (start, 0),
                    &Target::from(&mut **total),
                    (offset, 0),
                    1,
                );
            }
            arena[bytes_of(start, node.dtype, tile.sizes[id])].fill(0);
        }
    }

    fn work<'t>(
        &self,
        tiles: &'t [(Range<usize>, Arc<TileSchedule>)],
        packs: &[(&TileSchedule, Packs)],
    ) -> Result<Vec<Finished<'t>>> {
        let (mut scratch, mut finished) = (Scratch::default(), Vec::new());
        for alike in tiles.chunk_by(|a, b| Arc::ptr_eq(&a.1, &b.1)) {
            let tile = &*alike[0].1;
            let (_, packs) =
                packs.iter().find(|(of, _)| std::ptr::eq(*of, tile)).expect("each schedule has its packs");
            let mut arena = Buffer::zeroed(tile.schedule.bytes)?;
            for (rows, _) in alike {
                let memory = Memory { local: &mut arena, shared: self.shared, packs, scratch: &mut scratch };
                TileRun { plan: self.plan, arguments: self.arguments, tile, first_row: rows.start, memory }
                    .run()?;
                self.flush_totals(tile, rows.start, &mut arena);
            }
            finished.push((tile, arena));
        }
        Ok(finished)
    }
}

impl Plan {
    fn outer_bytes(&self, id: NodeId) -> Range<usize> {
        bytes_of(self.once.places[id].offset, self.outer.nodes[id].dtype, self.outer.nodes[id].bytes())
    }

    fn run_once(&self, stage: Stage, arena: &mut [u8]) -> Result<()> {
        let (packs, scratch) = (&self.once.packing.for_one_call(), &mut Scratch::default());
        self.once.sequences(stage)[0].1.run(
            &mut Memory { local: arena, shared: cast_slice::<u64, u8>(&[]), packs, scratch },
            0,
            1,
            false,
        )
    }

    fn before_loop(&self, arguments: &Arguments) -> Result<Buffer> {
        let mut arena = Buffer::zeroed(self.once.bytes)?;
        for (id, node) in self.outer.nodes.iter().enumerate() {
            match (node.literal, node.dtype) {
                (Some(bits), DType::F32) => {
                    arena[self.outer_bytes(id)].copy_from_slice(&(bits as u32).to_ne_bytes())
                }
                (Some(bits), _) => arena[self.outer_bytes(id)].copy_from_slice(&bits.to_ne_bytes()),
                (None, _) => {}
            }
        }
        for (id, array) in self
            .outer
            .constants
            .iter()
            .zip(&arguments.constants)
            .filter_map(|(id, array)| Some(((*id)?, array)))
        {
            let (_, axes) = Window::whole(&array.shape).onto(&array.strides, 0);
            let to = (self.once.places[id].offset, 0);
            Transfer::new(array.dtype, &axes, true).run(
                array.bytes,
                (0, 0),
                &Target::from(&mut *arena),
                to,
                1,
            );
        }
        self.run_once(Stage::Before, &mut arena)?;
        Ok(arena)
    }

    fn after_loop(
        &self,
        arguments: &Arguments,
        arena: &mut [u8],
        totals: Vec<Option<Mutex<Buffer>>>,
        finished: &[Finished],
    ) -> Result<()> {
        for ((&inner, &outer), total) in self.body.totals.iter().zip(&self.outer.totals).zip(totals) {
            let (dtype, target) = (self.outer.nodes[outer].dtype, &mut arena[self.outer_bytes(outer)]);
            if let Some(total) = total {
                target.copy_from_slice(&total.into_inner().unwrap_or_else(PoisonError::into_inner));
                continue;
            }
            // Always in the order of the rows, so that results repeat bit for bit.
            for (tile, local) in finished {
                let part = &local[bytes_of(tile.schedule.places[inner].offset, dtype, target.len())];
                if dtype == DType::F32 { add::<f32>(target, part) } else { add::<f64>(target, part) }
            }
        }
        self.run_once(Stage::After, arena)?;
        for (&id, array) in self.outer.sums.iter().zip(&arguments.sums) {
            let (_, axes) = Window::whole(&array.shape).onto(&array.strides, 0);
            Transfer::new(array.dtype, &axes, false).run(
                arena,
                (self.once.places[id].offset, 0),
                &array.bytes,
                (0, 0),
                1,
            );
        }
        Ok(())
    }

    /// After an error the outputs hold anything.
    pub fn run(&self, arguments: &mut Arguments, executor: &dyn Executor) -> Result<()> {
        let arguments = &*arguments;
        arguments.check(&self.graph)?;
        let replay = arguments
            .segments
            .filter(|_| self.is_replaying())
            .map(|segments| segments.every.min(arguments.length));
        let threads = executor.threads();
        let tiling = self.tiling(threads, replay)?;
        let mut arena = self.before_loop(arguments)?;

        let total = |&id: &NodeId| match tiling.split.count == 1 || tiling.split.is_partial(id) {
            true => Ok(None),
            false => Buffer::zeroed(self.body.nodes[id].bytes()).map(|buffer| Some(Mutex::new(buffer))),
        };
        let totals = self.body.totals.iter().map(total).collect::<Result<_>>()?;
        let run = Team { plan: self, arguments, split: tiling.split, shared: &arena, totals };
        let schedules = tiling.tiles.chunk_by(|a, b| Arc::ptr_eq(&a.1, &b.1)).map(|alike| &*alike[0].1);
        let packs: Vec<_> = schedules.map(|tile| (tile, tile.schedule.packing.for_one_call())).collect();
        let is_long = run.split.work(&self.body).0.saturating_mul(arguments.steps.len()) >= PARALLEL_WORK;
        let shares: Vec<_> =
            tiling.tiles.chunks(tiling.tiles.len().div_ceil(if is_long { threads } else { 1 })).collect();
        let results: Vec<Mutex<Result<Vec<Finished>>>> =
            shares.iter().map(|_| Mutex::new(Ok(Vec::new()))).collect();
        executor.run(shares.len(), &|index| {
            *results[index].lock().unwrap_or_else(PoisonError::into_inner) = run.work(shares[index], &packs);
        });

        let mut finished = Vec::new();
        for result in results {
            finished.extend(result.into_inner().unwrap_or_else(PoisonError::into_inner)?);
        }
        let Team { totals, .. } = run;
        self.after_loop(arguments, &mut arena, totals, &finished)
    }
}
