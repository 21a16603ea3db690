//! A plan in words, for `explain`.

use super::tile::Layout;
use super::{Plan, Stage};
use crate::cpu::Target;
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

impl Plan {
    /// One line for each kernel, under the stage that it runs in. `segment` is the length of a replay.
    pub fn describe(&self, threads: usize, segment: usize) -> Result<String> {
        let tiling = self.tiling(threads.max(1), self.is_replaying().then_some(segment.clamp(1, 1 << 32)))?;
        let (rows, tile) = &tiling.tiles[0];
        let mut lines = vec![match (tiling.split.count, tile.layout) {
            (1, _) => "no independent rows: one thread".to_owned(),
            (count, Layout::Natural) => format!("{count} independent rows, in tiles of {}", rows.len()),
            (count, Layout::RowsInLanes) => {
                format!("{count} independent rows, in tiles of {} across the vector lanes", rows.len())
            }
        }];
        for stage in Stage::ALL {
            let all = self.once.instructions.iter().chain(&tile.schedule.instructions);
            let kernels: Vec<String> =
                all.filter(|(of, _)| *of == stage).map(|(_, kernel)| format!("  {kernel}")).collect();
            if !kernels.is_empty() {
                lines.push(format!("{}:", heading(stage, tile.schedule.sequences(stage)[0].0)));
            }
            for alike in kernels.chunk_by(|a, b| a == b) {
                let times = if alike.len() > 1 { format!(" ({} times)", alike.len()) } else { String::new() };
                lines.push(format!("{}{times}", alike[0]));
            }
        }
        lines.push(format!("loops are {}", Target::current()));
        Ok(lines.join("\n"))
    }
}
