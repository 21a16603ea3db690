//! What the callers of this back end see: a plan that runs its steps in order, or in pieces where it can.

use std::sync::OnceLock;

use blocksparse_simd::Executor;

use super::Target;
use super::pieces::{Cut, Pieces};
use super::plan::LoopPlan;
use super::run::Arguments;
use super::sequence::KernelCounts;
use crate::error::Result;
use crate::ir::Program;

/// A program, ready to run for any number of steps on any number of threads.
pub struct Plan {
    in_order: LoopPlan,
    /// Made for the first run that is long enough, if the step allows it.
    pieces: OnceLock<Option<Box<Pieces>>>,
}

impl Plan {
    pub fn new(program: Program) -> Result<Self> {
        Ok(Self { in_order: LoopPlan::new(program)?, pieces: OnceLock::new() })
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
        self.in_order.run(arguments, executor)
    }

    /// A rough estimate of the seconds that one step of a long run takes, apart from its call-outs.
    pub fn step_seconds(&self, threads: usize) -> f64 {
        self.in_order.step_seconds(threads)
    }

    /// How the instructions run, in the loop and outside it. `segment` is the length of a replay.
    pub fn kernels(&self, threads: usize, segment: usize) -> Result<KernelCounts> {
        self.in_order.kernels(threads, segment)
    }

    /// One line for each kernel, under the stage that it runs in. `call_outs` has a name for each call-out.
    pub fn describe(&self, threads: usize, segment: usize, call_outs: &[String]) -> Result<String> {
        let mut lines = self.in_order.describe(threads, segment, call_outs)?;
        lines.extend(self.pieces().map(|_| Pieces::describe()));
        lines.push(format!("loops are {}", Target::current()));
        Ok(lines.join("\n"))
    }
}
