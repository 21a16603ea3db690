//! The work outside the loop: a launch for each pass, and the caller's library for matrix products.

use super::partition::prefers_library;
use super::pass::{Pass, Steps, Team, Work};
use super::writer::{Place, Writer};
use super::{BufferId, Kernel, Launch, Plan, Repeat, Selection, Unsupported, View};
use crate::analysis::fuse::{Staged, fuse};
use crate::analysis::instruction::{Action, Instruction};
use crate::analysis::stage::Stage;
use crate::ir::{NodeId, Op};

const BLOCK: usize = 256;

/// `buffers` has one for each node. A batched `stage` does all the steps in them at once.
pub fn render(
    plan: &mut Plan,
    Selection { nodes, kept }: &Selection,
    buffers: &[BufferId],
    totals: &[NodeId],
    stage: Stage,
) -> Result<Vec<Launch>, Unsupported> {
    let place = |id: NodeId| nodes[id].literal.map_or_else(|| Place::global(buffers[id], 0), Place::Literal);
    let places: Vec<Place> = (0..nodes.len()).map(place).collect();
    let stages = vec![stage; nodes.len()];
    let mut launches = Vec::new();
    for (_, mut instruction) in
        fuse(&Staged { nodes, stages: &stages, kept, totals, prefers_product: prefers_library })
    {
        for operand in &mut instruction.operands {
            let buffer = &plan.buffers[buffers[operand.node]];
            operand.step = if buffer.repeat == Repeat::EachStep { buffer.len as isize } else { 0 };
        }
        let mut passes = Pass::all(&instruction, Team::Grid)?;
        if let Some(product) = as_product(&instruction, &passes, buffers) {
            launches.push(product);
            continue;
        }
        for pass in &mut passes {
            // A total must be added to at every step, even if what is added is always the same.
            if stage.is_batched() && pass.steps == Steps::One {
                pass.steps = Steps::Serial;
            }
            let mut writer = Writer::new(Team::Grid, places.clone());
            writer.passes(std::slice::from_ref(pass), false);
            let kernel = writer.finish(plan, &["steps"], BLOCK)?;
            launches.push(Launch::Kernel(match pass.steps {
                Steps::Parallel => Kernel { threads_per_step: pass.threads(), ..kernel },
                Steps::One | Steps::Serial => Kernel { threads: pass.threads(), ..kernel },
            }));
        }
    }
    Ok(launches)
}

/// Torch's views have no negative strides, and cannot be written where they overlap.
fn as_product(instruction: &Instruction, passes: &[Pass], buffers: &[BufferId]) -> Option<Launch> {
    let Action::Alone(Op::Dot { onto }) = instruction.action else { return None };
    let is_plain = matches!(passes, [Pass { work: Work::Nest { in_registers: true, .. }, .. }])
        && instruction.operands.iter().all(|operand| operand.strides.iter().all(|&stride| stride >= 0));
    let views = instruction.operands.iter().map(|operand| View {
        buffer: buffers[operand.node],
        offset: operand.offset,
        strides: operand.strides.clone(),
    });
    is_plain.then(|| Launch::Product { domain: instruction.domain.clone(), views: views.collect(), onto })
}
