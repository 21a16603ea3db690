//! A plan in words, for `explain`.

use std::sync::Arc;

use super::tile::Layout;
use super::{Chunking, LoopPlan, Stage, Tiling};
use crate::cpu::kernel::Instruction;
use crate::cpu::sequence::{KernelCounts, Method};
use crate::error::Result;

fn heading(stage: Stage, chunk: usize) -> String {
    match stage {
        Stage::Before => "before the loop, once".to_owned(),
        Stage::Prepare => format!("before the replay, {chunk} steps at a time"),
        Stage::Replay => "replay of the forward loop, step by step".to_owned(),
        Stage::Derive => format!("before the loop, {chunk} steps at a time"),
        Stage::Main => "inside the loop, step by step".to_owned(),
        Stage::Collect => format!("after the loop, {chunk} steps at a time"),
        Stage::After => "after the loop, once".to_owned(),
    }
}

impl LoopPlan {
    fn typical_tiling(&self, threads: usize, segment: usize) -> Result<Arc<Tiling>> {
        let replay = self.is_replaying().then_some(segment.clamp(1, 1 << 32));
        self.tiling(threads.max(1), Chunking { replay, is_time_dense: false })
    }

    /// The instructions of `stage`, each with how it runs.
    fn methods<'a>(
        &'a self,
        tiling: &'a Tiling,
        stage: Stage,
    ) -> impl Iterator<Item = (&'a Instruction, Method)> {
        [&self.once, &tiling.tiles[0].1.schedule].into_iter().flat_map(move |schedule| {
            let own = schedule.instructions.iter().filter(move |(of, _)| *of == stage).map(|(_, each)| each);
            own.zip(schedule.sequences(stage)[0].1.methods.iter().copied())
        })
    }

    /// `counts`, with its own added.
    pub fn kernels(&self, threads: usize, segment: usize, mut counts: KernelCounts) -> Result<KernelCounts> {
        let tiling = self.typical_tiling(threads, segment)?;
        for (_, method) in Stage::ALL.into_iter().flat_map(|stage| self.methods(&tiling, stage)) {
            *match method {
                Method::Compiled | Method::Shared => &mut counts.compiled,
                Method::Interpreted => &mut counts.interpreted,
                Method::Product => &mut counts.product,
                Method::CallOut(_) => &mut counts.call_out,
                Method::Builtin => &mut counts.builtin,
            } += 1;
        }
        Ok(counts)
    }

    pub fn describe(&self, threads: usize, segment: usize, call_outs: &[String]) -> Result<Vec<String>> {
        let tiling = self.typical_tiling(threads, segment)?;
        let (rows, tile) = &tiling.tiles[0];
        let mut methods = Stage::ALL.into_iter().flat_map(|stage| self.methods(&tiling, stage));
        let has_shares = methods.any(|(_, method)| method == Method::Shared);
        let mut lines = vec![match (tiling.rows, tile.layout) {
            (1, _) if super::cost::has_only_large_products(&self.body) => {
                "one tile, whose products the threads share".to_owned()
            }
            (1, _) if has_shares => "one tile, whose large loops the threads share".to_owned(),
            (1, _) => "no independent rows: one thread".to_owned(),
            (count, Layout::Natural) => format!("{count} independent rows, in tiles of {}", rows.len()),
            (count, Layout::RowsInLanes) => {
                format!("{count} independent rows, in tiles of {} across the vector lanes", rows.len())
            }
        }];
        let line = |(instruction, method): (&Instruction, Method)| match method {
            Method::Shared => format!("  {instruction}, on several threads"),
            Method::Interpreted => format!("  {instruction}, interpreted"),
            Method::CallOut(index) if index < call_outs.len() => {
                format!("  {}, left to torch", call_outs[index])
            }
            Method::CallOut(_) => format!("  {instruction}, left to torch"),
            _ => format!("  {instruction}"),
        };
        for stage in Stage::ALL {
            let kernels: Vec<String> = self.methods(&tiling, stage).map(line).collect();
            if !kernels.is_empty() {
                lines.push(format!("{}:", heading(stage, tile.schedule.sequences(stage)[0].0)));
            }
            for alike in kernels.chunk_by(|a, b| a == b) {
                let times = if alike.len() > 1 { format!(" ({} times)", alike.len()) } else { String::new() };
                lines.push(format!("{}{times}", alike[0]));
            }
        }
        Ok(lines)
    }
}
