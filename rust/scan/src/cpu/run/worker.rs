//! Takes one tile of rows through all of time, a chunk of steps after another.

use std::ops::Range;

use super::arguments::{Arguments, Segments};
use super::array::{Array, ArrayMut, Cursor, Target, Transfer};
use crate::cpu::kernel::Memory;
use crate::cpu::plan::{Plan, Stage, TileSchedule};
use crate::error::{Error, Result};
use crate::ir::NodeId;

/// A copy between one node of a tile and one of the caller's arrays.
struct Binding {
    transfer: Transfer,
    /// Of the tile's rows at index 0 of the array's leading axis, and the stride of that axis.
    array: Cursor,
    arena: Cursor,
}

impl Binding {
    fn cursors(&self, (index, direction): (isize, isize), slot: usize) -> (Cursor, Cursor) {
        let array = (self.array.0 + index * self.array.1, direction * self.array.1);
        (array, (self.arena.0 + slot as isize * self.arena.1, self.arena.1))
    }

    fn read(&self, array: &Array, time: (isize, isize), arena: &mut [u8], slots: Range<usize>) {
        let (from, to) = self.cursors(time, slots.start);
        self.transfer.run(array.bytes, from, &Target::from(arena), to, slots.len());
    }

    fn write(&self, array: &ArrayMut, time: (isize, isize), arena: &[u8], slots: Range<usize>) {
        let (to, from) = self.cursors(time, slots.start);
        self.transfer.run(arena, from, &array.bytes, to, slots.len());
    }
}

pub struct TileRun<'a> {
    pub plan: &'a Plan,
    pub arguments: &'a Arguments<'a>,
    pub tile: &'a TileSchedule,
    pub first_row: usize,
    pub memory: Memory<'a>,
}

impl<'a> TileRun<'a> {
    /// `strides` may have one more axis than the node, in front.
    fn binding(&self, node: NodeId, strides: &[isize], inward: bool) -> Binding {
        let described = &self.plan.body.nodes[node];
        let (leading, own) = strides.split_at(strides.len() - described.shape.len());
        let (offset, axes) = self.tile.windows[&node].onto(own, self.first_row);
        let place = self.tile.schedule.places[node];
        let (array, arena) = ((offset, leading.first().copied().unwrap_or(0)), (place.offset, place.step));
        Binding { transfer: Transfer::new(described.dtype, &axes, inward), array, arena }
    }

    /// The outputs that this tile writes. One that has no rows is the same in every tile, and left to the first.
    fn outputs(
        &self,
        nodes: impl Iterator<Item = NodeId>,
        arrays: &'a [ArrayMut<'a>],
    ) -> Vec<(Binding, &'a ArrayMut<'a>)> {
        let own =
            nodes.zip(arrays).filter(|(node, _)| self.first_row == 0 || self.tile.windows[node].is_split());
        own.map(|(node, array)| (self.binding(node, &array.strides, false), array)).collect()
    }

    fn load_excerpts(&mut self) {
        for excerpt in &self.tile.excerpts {
            let (source, dtype) = (&excerpt.source, self.plan.outer.nodes[excerpt.source.node].dtype);
            let (offset, axes) = excerpt.window.onto(&source.access.strides, self.first_row);
            let from = self.plan.once.places[source.node].offset + source.access.offset + offset;
            let (to, target) =
                (self.tile.schedule.places[excerpt.node].offset, Target::from(&mut *self.memory.local));
            Transfer::new(dtype, &axes, true).run(self.memory.shared, (from, 0), &target, (to, 0), 1);
        }
    }

    /// Runs `stage` for `slots`, as many at once as it can.
    fn run_stage(&mut self, stage: Stage, mut slots: Range<usize>) -> Result<()> {
        for (steps, sequence) in self.tile.schedule.sequences(stage) {
            if *steps == 1 && !slots.is_empty() {
                let descending = stage == Stage::Replay;
                let first = if descending { slots.end - 1 } else { slots.start };
                return sequence.run(&mut self.memory, first, slots.len(), descending);
            }
            while slots.len() >= *steps {
                sequence.run(&mut self.memory, slots.start, 1, false)?;
                slots.start += steps;
            }
        }
        Ok(())
    }

    /// Moves each stepped carry from slot `from` to slot 0, where the next chunk expects it.
    fn rewind_carries(&mut self, from: usize) {
        for carry in self.plan.body.carries.iter().filter(|carry| !carry.replayed) {
            let (place, element) =
                (self.tile.schedule.places[carry.node], self.plan.body.nodes[carry.node].dtype.bytes());
            let (start, size) = (place.offset as usize * element, place.step as usize * element);
            self.memory.local.copy_within(start + from * size..start + (from + 1) * size, start);
        }
    }

    pub fn run(mut self) -> Result<()> {
        let (arguments, body) = (self.arguments, &self.plan.body);
        self.load_excerpts();
        let mut seeds = Vec::new();
        for (carry, array) in body.carries.iter().zip(&arguments.carries) {
            let binding = self.binding(carry.node, &array.strides, true);
            match carry.replayed {
                true => seeds.push((binding, array)),
                false => binding.read(array, (0, 0), self.memory.local, 0..1),
            }
        }
        // Each piece of each slice, with the steps that it holds.
        let mut inputs = Vec::new();
        for (node, pieces) in
            body.slices.iter().zip(&arguments.slices).filter_map(|(node, pieces)| Some(((*node)?, pieces)))
        {
            let mut start = 0;
            for piece in pieces {
                let end = start + piece.shape[0];
                let held = if arguments.reverse {
                    arguments.length - end..arguments.length - start
                } else {
                    start..end
                };
                inputs.push((self.binding(node, &piece.strides, true), piece, start as isize, held));
                start = end;
            }
        }
        let main = || body.carries.iter().filter(|carry| !carry.replayed).map(|carry| carry.node);
        let stacks = self.outputs(body.stacks.iter().copied(), &arguments.stacks);
        let snapshots = self.outputs(main(), &arguments.snapshots);

        let segments =
            arguments.segments.unwrap_or(Segments { first: arguments.length, every: arguments.length });
        let last_segment = segments.containing(arguments.length - 1);
        let mut step = arguments.steps.start;
        while step < arguments.steps.end {
            if (arguments.is_interrupted)() {
                return Err(Error::Interrupted);
            }
            let segment = segments.containing(step);
            let whole = segments.range(segment, arguments.length);
            // A replay starts from the far end of its segment, even if the main loop is to stop short of that.
            let replayed = (whole.end - step).min(self.tile.schedule.capacity);
            let count = replayed.min(arguments.steps.end - step);
            for (binding, array) in snapshots.iter().filter(|_| step == whole.start) {
                binding.write(array, (segment as isize, 0), self.memory.local, 0..1);
            }
            for (binding, piece, start, held) in &inputs {
                let (from, to) = (held.start.max(step), held.end.min(step + replayed));
                if from < to {
                    let (time, direction) = arguments.time_of(from);
                    binding.read(piece, (time - start, direction), self.memory.local, from - step..to - step);
                }
            }
            for (binding, array) in &seeds {
                binding.read(
                    array,
                    ((last_segment - segment) as isize, 0),
                    self.memory.local,
                    replayed - 1..replayed,
                );
            }
            [Stage::Prepare, Stage::Replay]
                .into_iter()
                .try_for_each(|stage| self.run_stage(stage, 0..replayed))?;
            [Stage::Derive, Stage::Main, Stage::Collect]
                .into_iter()
                .try_for_each(|stage| self.run_stage(stage, 0..count))?;
            for (binding, array) in &stacks {
                binding.write(array, arguments.time_of(step), self.memory.local, 0..count);
            }
            self.rewind_carries(count);
            step += count;
        }
        for (binding, array) in self.outputs(main(), &arguments.finals) {
            binding.write(array, (0, 0), self.memory.local, 0..1);
        }
        Ok(())
    }
}
