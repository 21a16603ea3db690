//! Picks a kernel for each instruction of a stage, and runs them in order.

use super::interpret::Interpreted;
use super::lookup::Lookup;
use super::matrices::Matrices;
use super::product::{Packing, Product};
use super::{Action, Bounds, Instruction, Memory, Nest};
use crate::cpu::Target;
use crate::cpu::jit::Compiled;
use crate::error::Result;
use crate::ir::Op;

enum Kernel {
    /// Any number of neighbouring nests.
    Compiled(Compiled),
    Interpreted(Interpreted),
    Product(Product),
    Lookup(Lookup),
    Matrices(Matrices),
}

#[derive(Default)]
pub struct Sequence(Vec<Kernel>);

impl Sequence {
    pub fn new(
        instructions: Vec<Instruction>,
        bounds: Bounds,
        packing: &mut Packing,
        target: Target,
    ) -> Result<Self> {
        let mut sequence = Self::default();
        let mut nests = Vec::new();
        for mut instruction in instructions.into_iter().filter(|each| !each.operands.is_empty()) {
            bounds.check(&instruction)?;
            let kernel = match instruction.action {
                Action::Alone(Op::Dot { onto }) => {
                    instruction.action = Action::Nest(Nest::dot(onto));
                    Product::new(&instruction, onto, packing).map(Kernel::Product)
                }
                Action::Alone(op) if op.core_axes() <= 1 => {
                    Some(Kernel::Lookup(Lookup::new(op, &instruction)))
                }
                Action::Alone(op) => Some(Kernel::Matrices(Matrices::new(op, &instruction))),
                Action::Nest(_) => None,
            };
            if kernel.is_none() && target.is_compiled() {
                nests.push(instruction);
                continue;
            }
            sequence.compile(&std::mem::take(&mut nests), bounds, target)?;
            match kernel {
                Some(kernel) => sequence.0.push(kernel),
                None => sequence.interpret(&instruction),
            }
        }
        sequence.compile(&nests, bounds, target)?;
        Ok(sequence)
    }

    fn compile(&mut self, nests: &[Instruction], bounds: Bounds, target: Target) -> Result<()> {
        if !nests.is_empty() {
            self.0.push(Kernel::Compiled(Compiled::new(nests, bounds, target)?));
        }
        Ok(())
    }

    fn interpret(&mut self, instruction: &Instruction) {
        let Action::Nest(nest) = &instruction.action else { unreachable!("only nests are interpreted") };
        nest.stores
            .iter()
            .filter_map(|store| store.initial_fill(instruction))
            .for_each(|fill| self.interpret(&fill));
        self.0.push(Kernel::Interpreted(Interpreted::new(nest, instruction)));
    }

    #[cfg(test)]
    pub fn is_one_function(&self) -> bool {
        matches!(self.0[..], [Kernel::Compiled(_)])
    }

    /// Runs `count` times, from slot `first` up, or down if `descending`.
    pub fn run(&self, memory: &mut Memory, first: usize, count: usize, descending: bool) -> Result<()> {
        match &self.0[..] {
            [] => return Ok(()),
            [Kernel::Compiled(compiled)] if compiled.is_descending() == descending => {
                return compiled.run(memory, first, count);
            }
            _ => {}
        }
        for done in 0..count {
            let slot = if descending { first - done } else { first + done };
            for kernel in &self.0 {
                match kernel {
                    Kernel::Compiled(compiled) => compiled.run(memory, slot, 1)?,
                    Kernel::Product(product) => product.run(memory, slot),
                    Kernel::Interpreted(nest) => nest.run(memory, slot)?,
                    Kernel::Lookup(lookup) => lookup.run(memory, slot)?,
                    Kernel::Matrices(matrices) => matrices.run(memory, slot)?,
                }
            }
        }
        Ok(())
    }
}
