//! Takes tiles of rows through time, a chunk of steps after another.

use std::ops::Range;
use std::sync::Arc;

use blocksparse_simd::Executor;
use bytemuck::cast_slice;

use super::arguments::{Arguments, Segments};
use super::totals::Earlier;
use crate::cpu::array::{Array, ArrayMut, Cursor, Destination, Transfer};
use crate::cpu::idle::Arena;
use crate::cpu::kernel::{Memory, Packs, Scratch, Tables};
use crate::cpu::plan::{LoopPlan, Port, Stage, TileSchedule};
use crate::error::Result;
use crate::ir::DType;

/// A copy between one port of a tile and one of the caller's arrays.
struct Binding {
    transfer: Transfer,
    /// Of the tile's rows at index 0 of the array's leading axis, and the stride of that axis.
    array: Cursor,
    arena: Cursor,
}

impl Binding {
    /// `strides` may have one more axis than the port, in front.
    fn new(port: &Port, origin: isize, strides: &[isize], first_row: usize, inward: bool) -> Self {
        let (leading, own) = strides.split_at(strides.len() - port.window.rank);
        let (offset, axes) = port.window.onto(own, first_row);
        let array = (origin + offset, leading.first().copied().unwrap_or(0));
        Self {
            transfer: Transfer::new(port.dtype, &axes, inward),
            array,
            arena: (port.place.offset, port.place.step),
        }
    }

    fn input(port: &Port, array: &Array, first_row: usize) -> Self {
        Self::new(port, array.origin, &array.strides, first_row, true)
    }

    /// An output that has no rows is the same in every tile, and is left to the first.
    fn output(port: &Port, array: &ArrayMut, first_row: usize) -> Option<Self> {
        let is_own = first_row == 0 || port.window.is_split();
        is_own.then(|| Self::new(port, array.origin, &array.strides, first_row, false))
    }

    /// Both outputs in one pass, if they alternate in one array.
    fn with_twin(&self, twin: &Self) -> Option<Self> {
        let is_twin = twin.array == (self.array.0 + 1, self.array.1) && twin.arena.1 == self.arena.1;
        let distances = is_twin.then_some([twin.arena.0 - self.arena.0, 1])?;
        Some(Self { transfer: self.transfer.with_twin(&twin.transfer, distances)?, ..*self })
    }

    fn cursors(&self, (index, direction): (isize, isize), slot: usize) -> (Cursor, Cursor) {
        let array = (self.array.0 + index * self.array.1, direction * self.array.1);
        (array, (self.arena.0 + slot as isize * self.arena.1, self.arena.1))
    }

    fn read(&self, bytes: &[u8], time: (isize, isize), arena: &mut [u8], slots: Range<usize>) {
        let (from, to) = self.cursors(time, slots.start);
        self.transfer.run(bytes, from, &Destination::from(arena), to, slots.len());
    }

    fn write(&self, array: &ArrayMut, time: (isize, isize), arena: &[u8], slots: Range<usize>) {
        let (to, from) = self.cursors(time, slots.start);
        self.transfer.run(arena, from, &array.bytes, to, slots.len());
    }
}

/// What the workers of one run share.
pub struct Job<'a> {
    pub plan: &'a LoopPlan,
    pub arguments: &'a Arguments<'a>,
    pub executor: &'a dyn Executor,
    /// Whether the executor's threads have no tiles, and can help with large instructions.
    pub has_helpers: bool,
    /// The arena outside the loop.
    pub shared: &'a [u8],
    pub tables: &'a [&'a [u8]],
    /// For each total that is complete after one tile, where its rows go.
    pub totals: &'a [Option<ArrayMut<'a>>],
}

/// An arena, and the tiles of one schedule that go through it one after another.
pub struct Worker<'a> {
    job: &'a Job<'a>,
    tiles: &'a [(Range<usize>, Arc<TileSchedule>)],
    pub tile: &'a TileSchedule,
    packs: &'a Packs,
    pub arena: Arena,
    earlier: Vec<Earlier>,
    /// Of the tile that is in the arena.
    first_row: usize,
    /// The next step of that tile.
    pub step: usize,
}

/// Runs `stage` for `slots`, as many at once as it can.
fn run_stage(tile: &TileSchedule, memory: &mut Memory, stage: Stage, mut slots: Range<usize>) -> Result<()> {
    for (steps, sequence) in tile.schedule.sequences(stage) {
        if *steps == 1 && !slots.is_empty() {
            let descending = stage == Stage::Replay;
            let first = if descending { slots.end - 1 } else { slots.start };
            return sequence.run(memory, first, slots.len(), descending);
        }
        while slots.len() >= *steps {
            sequence.run(memory, slots.start, 1, false)?;
            slots.start += steps;
        }
    }
    Ok(())
}

fn is_all_zero(port: &Port, arena: &[u8]) -> bool {
    let bytes = &arena[port.range()];
    match port.dtype {
        DType::F32 => cast_slice::<u8, f32>(bytes).iter().all(|&value| value == 0.0),
        DType::F64 => cast_slice::<u8, f64>(bytes).iter().all(|&value| value == 0.0),
        DType::I64 => cast_slice::<u8, i64>(bytes).iter().all(|&value| value == 0),
    }
}

/// Runs the main loop for `count` slots, or up to the first from `least` on after which it stops.
fn run_main(tile: &TileSchedule, memory: &mut Memory, count: usize, least: usize) -> Result<Option<usize>> {
    let Some(goes_on) = &tile.goes_on else {
        return run_stage(tile, memory, Stage::Main, 0..count).map(|()| None);
    };
    let mut done = 0;
    for end in least.clamp(1, count)..=count {
        run_stage(tile, memory, Stage::Main, done..end)?;
        done = end;
        if done >= least && is_all_zero(goes_on, memory.local) {
            return Ok(Some(done));
        }
    }
    Ok(None)
}

impl<'a> Worker<'a> {
    pub fn new(job: &'a Job<'a>, tiles: &'a [(Range<usize>, Arc<TileSchedule>)], packs: &'a Packs) -> Self {
        let tile = &*tiles[0].1;
        let (arena, earlier) = (Arena::of(tile.schedule.bytes), vec![Earlier::default(); tile.totals.len()]);
        Self { job, tiles, tile, packs, arena, earlier, first_row: 0, step: 0 }
    }

    fn main_carries(&self) -> impl Iterator<Item = &'a Port> + use<'a> {
        let ports = self.tile.carries.iter().zip(&self.job.plan.body.carries);
        ports.filter(|(_, carry)| !carry.replayed).map(|(port, _)| port)
    }

    /// Takes each tile to its end. In a loop that may stop there is one tile, which waits to be finished.
    pub fn run(&mut self) -> Result<()> {
        self.tile.totals.iter().for_each(|(port, _)| self.arena[port.range()].fill(0));
        for (rows, _) in self.tiles {
            self.load(rows.start);
            self.advance(0)?;
            if self.tile.goes_on.is_none() {
                self.finish();
            }
        }
        Ok(())
    }

    fn load(&mut self, first_row: usize) {
        let Job { plan, arguments, shared, .. } = *self.job;
        (self.first_row, self.step) = (first_row, arguments.steps.start);
        for (port, source) in &self.tile.excerpts {
            let origin = plan.once.places[source.node].offset + source.access.offset;
            Binding::new(port, origin, &source.access.strides, first_row, true).read(
                shared,
                (0, 0),
                &mut self.arena,
                0..1,
            );
        }
        let starts = arguments.carries.iter().zip(&plan.body.carries).filter(|(_, carry)| !carry.replayed);
        for (port, (array, _)) in self.main_carries().zip(starts) {
            Binding::input(port, array, first_row).read(array.bytes, (0, 0), &mut self.arena, 0..1);
        }
    }

    /// Hands over the tile's last carries and the totals that are its own, and clears those for the next tile.
    pub fn finish(&mut self) {
        let store = |port: &Port, array: &ArrayMut, arena: &[u8]| {
            if let Some(binding) = Binding::output(port, array, self.first_row) {
                binding.write(array, (0, 0), arena, 0..1);
            }
        };
        self.main_carries()
            .zip(&self.job.arguments.finals)
            .for_each(|(port, array)| store(port, array, &self.arena));
        let is_last = self.tiles.last().is_some_and(|(rows, _)| rows.start == self.first_row);
        for (((port, _), earlier), whole) in
            self.tile.totals.iter().zip(&mut self.earlier).zip(self.job.totals)
        {
            if whole.is_some() || is_last {
                earlier.settle(port, &mut self.arena);
            }
            if let Some(whole) = whole {
                store(port, whole, &self.arena);
                self.arena[port.range()].fill(0);
            }
        }
    }

    /// Runs to the end of the steps, or until `least` are done and the tile's part of `goes_on` is all zero.
    pub fn advance(&mut self, least: usize) -> Result<()> {
        let (Job { plan, arguments, executor, has_helpers, shared, tables, .. }, tile) =
            (self.job, self.tile);
        let first_row = self.first_row;
        let seeds = tile.carries.iter().zip(&arguments.carries).zip(&plan.body.carries);
        let seeds: Vec<_> = seeds
            .filter(|(_, carry)| carry.replayed)
            .map(|((port, array), _)| (Binding::input(port, array, first_row), array))
            .collect();
        // Each piece of each slice, with the steps that it holds.
        let mut inputs = Vec::new();
        for (port, pieces) in tile.slices.iter().zip(&arguments.slices) {
            let (Some(port), mut start) = (port, 0) else { continue };
            for piece in pieces {
                let (end, length) = (start + piece.shape[0], arguments.length);
                let held = if arguments.reverse { length - end..length - start } else { start..end };
                inputs.push((Binding::input(port, piece, first_row), piece, start as isize, held));
                start = end;
            }
        }
        let bind = |(port, array)| Some((Binding::output(port, array, first_row)?, array));
        let mut stacks: Vec<_> = tile.stacks.iter().zip(&arguments.stacks).filter_map(bind).collect();
        stacks.dedup_by(|(second, other), (first, array)| {
            let both = array.bytes.is(&other.bytes).then(|| first.with_twin(second)).flatten();
            both.map(|both| *first = both).is_some()
        });
        let snapshots: Vec<_> = self.main_carries().zip(&arguments.snapshots).filter_map(bind).collect();
        let stepped: Vec<&Port> = self.main_carries().filter(|port| port.place.step != 0).collect();

        let (mut scratch, helpers) = (Scratch::lend(), has_helpers.then_some(*executor));
        let (local, packs, call_out) = (&mut self.arena[..], self.packs, arguments.call_out);
        let tables = Tables { arrays: tables, first_row };
        let memory = &mut Memory { local, shared, tables, packs, scratch: &mut scratch, call_out, helpers };
        let segments =
            arguments.segments.unwrap_or(Segments { first: arguments.length, every: arguments.length });
        let last_segment = segments.containing(arguments.length - 1);
        let mut stop = None;
        while self.step < arguments.steps.end && stop.is_none() {
            executor.stop_if_interrupted();
            let (step, segment) = (self.step, segments.containing(self.step));
            let whole = segments.range(segment, arguments.length);
            // A replay starts from the far end of its segment, even if the main loop is to stop short of that.
            let replayed = (whole.end - step).min(tile.schedule.capacity);
            let count = replayed.min(arguments.steps.end - step);
            for (binding, array) in snapshots.iter().filter(|_| step == whole.start) {
                binding.write(array, (segment as isize, 0), memory.local, 0..1);
            }
            for (binding, piece, start, held) in &inputs {
                let (from, to) = (held.start.max(step), held.end.min(step + replayed));
                if from < to {
                    let (time, direction) = arguments.time_of(from);
                    binding.read(
                        piece.bytes,
                        (time - start, direction),
                        memory.local,
                        from - step..to - step,
                    );
                }
            }
            for (binding, array) in &seeds {
                binding.read(
                    array.bytes,
                    ((last_segment - segment) as isize, 0),
                    memory.local,
                    replayed - 1..replayed,
                );
            }
            for (earlier, total) in self.earlier.iter_mut().zip(&tile.totals) {
                earlier.make_room(total, memory.local, count);
            }
            run_stage(tile, memory, Stage::Prepare, 0..replayed)?;
            run_stage(tile, memory, Stage::Replay, 0..replayed)?;
            run_stage(tile, memory, Stage::Derive, 0..count)?;
            stop = run_main(tile, memory, count, least.saturating_sub(step))?;
            let count = stop.unwrap_or(count);
            run_stage(tile, memory, Stage::Collect, 0..count)?;
            for (binding, array) in &stacks {
                binding.write(array, arguments.time_of(step), memory.local, 0..count);
            }
            // The next chunk expects each carry in slot 0.
            for port in &stepped {
                let last = port.range().start + count * port.bytes;
                memory.local.copy_within(last..last + port.bytes, port.range().start);
            }
            self.step += count;
        }
        Ok(())
    }
}
