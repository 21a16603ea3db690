//! Picks a kernel for each instruction of a stage, and runs them in order.

use super::Target;
use super::jit::Compiled;
use super::kernel::{
    Action, Bounds, Instruction, Interpreted, Lookup, Matrices, Memory, Nest, Packing, Product, Request,
    shares_of,
};
use crate::error::Result;
use crate::ir::{Node, Op};

enum Kernel {
    /// Any number of neighbouring nests.
    Compiled(Compiled),
    /// One large nest, cut for several threads.
    Shares(Vec<Compiled>),
    Interpreted(Interpreted),
    Product(Product),
    Lookup(Lookup),
    Matrices(Matrices),
    CallOut(Request),
}

/// How many instructions run in each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KernelCounts {
    pub compiled: usize,
    pub interpreted: usize,
    pub product: usize,
    pub call_out: usize,
    /// Casts, gathers, scatters, running folds and factorisations, which have kernels of their own.
    pub builtin: usize,
}

/// How one instruction runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Compiled,
    /// Compiled, and cut for several threads.
    Shared,
    Interpreted,
    Product,
    CallOut(usize),
    Builtin,
}

#[derive(Default)]
pub struct Sequence {
    kernels: Vec<Kernel>,
    /// One for each instruction.
    pub methods: Vec<Method>,
}

impl Sequence {
    /// `threads` is how many may work on one instruction.
    pub fn new(
        instructions: Vec<Instruction>,
        nodes: &[Node],
        bounds: Bounds,
        packing: &mut Packing,
        target: Target,
        threads: usize,
    ) -> Result<Self> {
        let mut sequence = Self::default();
        let mut nests = Vec::new();
        for mut instruction in instructions {
            bounds.check(&instruction)?;
            let mut kernel = match instruction.action {
                Action::Alone(Op::Dot { onto }) => {
                    instruction.action = Action::Nest(Nest::dot(onto));
                    Product::new(&instruction, onto, packing, threads).map(Kernel::Product)
                }
                Action::Alone(Op::CallOut { index, .. }) => {
                    Some(Kernel::CallOut(Request::new(index, &instruction, nodes)))
                }
                Action::Alone(op) if op.core_axes() <= 1 => {
                    Some(Kernel::Lookup(Lookup::new(op, &instruction)))
                }
                Action::Alone(op) => Some(Kernel::Matrices(Matrices::new(op, &instruction))),
                Action::Nest(_) => None,
            };
            if kernel.is_none() && target.is_compiled() {
                let lanes = target.lanes(instruction.operands[0].dtype);
                let Some(shares) = shares_of(&instruction, threads, lanes) else {
                    nests.push(instruction);
                    continue;
                };
                let compiled = shares.into_iter().map(|share| Compiled::new(&[share], bounds, target));
                kernel = Some(Kernel::Shares(compiled.collect::<Result<_>>()?));
            }
            sequence.compile(&std::mem::take(&mut nests), bounds, target)?;
            sequence.methods.push(match (&kernel, &instruction.action) {
                (None, _) => Method::Interpreted,
                (Some(Kernel::Shares(_)), _) => Method::Shared,
                (Some(Kernel::Product(_)), _) => Method::Product,
                (_, &Action::Alone(Op::CallOut { index, .. })) => Method::CallOut(index),
                _ => Method::Builtin,
            });
            match kernel {
                Some(kernel) => sequence.kernels.push(kernel),
                None => sequence.interpret(&instruction),
            }
        }
        sequence.compile(&nests, bounds, target)?;
        Ok(sequence)
    }

    fn compile(&mut self, nests: &[Instruction], bounds: Bounds, target: Target) -> Result<()> {
        if !nests.is_empty() {
            self.methods.extend(nests.iter().map(|_| Method::Compiled));
            self.kernels.push(Kernel::Compiled(Compiled::new(nests, bounds, target)?));
        }
        Ok(())
    }

    fn interpret(&mut self, instruction: &Instruction) {
        let Action::Nest(nest) = &instruction.action else { unreachable!("only nests are interpreted") };
        nest.stores
            .iter()
            .filter_map(|store| store.initial_fill(instruction))
            .for_each(|fill| self.interpret(&fill));
        self.kernels.push(Kernel::Interpreted(Interpreted::new(nest, instruction)));
    }

    #[cfg(test)]
    pub fn is_one_function(&self) -> bool {
        matches!(self.kernels[..], [Kernel::Compiled(_)])
    }

    /// Runs `count` times, from slot `first` up, or down if `descending`.
    pub fn run(&self, memory: &mut Memory, first: usize, count: usize, descending: bool) -> Result<()> {
        match &self.kernels[..] {
            [] => return Ok(()),
            [Kernel::Compiled(compiled)] if compiled.is_descending() == descending => {
                return compiled.run(memory, first, count);
            }
            _ => {}
        }
        for done in 0..count {
            let slot = if descending { first - done } else { first + done };
            for kernel in &self.kernels {
                match kernel {
                    Kernel::Compiled(compiled) => compiled.run(memory, slot, 1)?,
                    Kernel::Shares(shares) => Compiled::run_shares(shares, memory, slot)?,
                    Kernel::Product(product) => product.run(memory, slot),
                    Kernel::Interpreted(nest) => nest.run(memory, slot)?,
                    Kernel::Lookup(lookup) => lookup.run(memory, slot)?,
                    Kernel::Matrices(matrices) => matrices.run(memory, slot)?,
                    Kernel::CallOut(request) => request.run(memory, slot)?,
                }
            }
        }
        Ok(())
    }
}
