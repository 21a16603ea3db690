//! What the callers of this back end see: a plan that runs its steps in order, or in pieces where it can.

use std::sync::OnceLock;

use blocksparse_simd::Executor;

use super::Target;
use super::pieces::{Cut, Pieces};
use super::plan::LoopPlan;
use super::run::Arguments;
use super::sequence::KernelCounts;
use super::two_passes::TwoPasses;
use crate::error::Result;
use crate::ir::Program;

/// A program, ready to run for any number of steps on any number of threads.
pub struct Plan {
    in_order: LoopPlan,
    two_passes: Option<TwoPasses>,
    /// Made for the first run that is long enough, if the step allows it.
    pieces: OnceLock<Option<Box<Pieces>>>,
}

impl Plan {
    pub fn new(program: Program) -> Result<Self> {
        let in_order = LoopPlan::new(program)?;
        Ok(Self { two_passes: TwoPasses::new(&in_order), in_order, pieces: OnceLock::new() })
    }

    /// Those of a usual run.
    fn passes(&self) -> Vec<&LoopPlan> {
        self.two_passes.as_ref().map_or(vec![&self.in_order], |two| vec![&two.head, &two.tail])
    }

    fn pieces(&self) -> Option<&Pieces> {
        // Not `get_or_init`, which after a fork would wait for a thread that is gone.
        if self.pieces.get().is_none() {
            let _ = self.pieces.set(Pieces::new(&self.in_order.graph));
        }
        self.pieces.get()?.as_deref()
    }

    /// Returns how many steps it ran: all of them, unless the program stops. After an error the outputs hold anything.
    pub fn run(&self, arguments: &mut Arguments, executor: &dyn Executor) -> Result<usize> {
        arguments.check(&self.in_order.graph)?;
        if let Some(cut) = Cut::new(arguments)
            && let Some(pieces) = self.pieces()
            && pieces.run(&self.in_order, cut, arguments, executor)?
        {
            return Ok(arguments.steps.len());
        }
        match &self.two_passes {
            Some(two) if two.suits(arguments.length) => two.run(arguments, executor),
            _ => self.in_order.run(arguments, executor),
        }
    }

    /// A rough estimate of the seconds that one step of a long run takes, apart from its call-outs.
    pub fn step_seconds(&self, threads: usize) -> f64 {
        self.passes().iter().map(|pass| pass.step_seconds(threads)).sum()
    }

    /// How the instructions run, in the loop and outside it. `segment` is the length of a replay.
    pub fn kernels(&self, threads: usize, segment: usize) -> Result<KernelCounts> {
        self.passes()
            .iter()
            .try_fold(KernelCounts::default(), |counts, pass| pass.kernels(threads, segment, counts))
    }

    /// One line for each kernel, under the stage that it runs in. `call_outs` has a name for each call-out.
    pub fn describe(&self, threads: usize, segment: usize, call_outs: &[String]) -> Result<String> {
        let mut lines = self.passes()[0].describe(threads, segment, call_outs)?;
        if let Some(two) = &self.two_passes {
            lines.push("the outputs that mix rows, in a second pass:".to_owned());
            lines.extend(
                two.tail.describe(threads, segment, call_outs)?[1..].iter().map(|line| format!("  {line}")),
            );
        }
        lines.extend(self.pieces().map(|_| Pieces::describe()));
        lines.push(format!("loops are {}", Target::current()));
        Ok(lines.join("\n"))
    }
}
