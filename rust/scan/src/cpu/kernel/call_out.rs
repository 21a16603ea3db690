//! Hands whole nodes to the caller's function, and takes one back.

use super::memory::Span;
use super::{Instruction, Memory};
use crate::cpu::{Array, ArrayMut};
use crate::error::{Error, Result};
use crate::ir::{DType, Node};

/// Given the number of a call-out and its operands, fills its result. It is called on the thread that called
/// `Plan::run`, while no other thread works for that run.
pub type CallOut<'a> = dyn Fn(usize, &[Array], &mut ArrayMut) -> Result<()> + Sync + 'a;

pub struct Request {
    index: usize,
    /// The result, then the operands.
    nodes: Vec<(DType, Vec<usize>, Span)>,
}

impl Request {
    pub fn new(index: usize, instruction: &Instruction, nodes: &[Node]) -> Self {
        let nodes = instruction.operands.iter().map(|operand| {
            let node = &nodes[operand.node];
            (node.dtype, node.shape.clone(), Span::dense(operand, node.len()))
        });
        Self { index, nodes: nodes.collect() }
    }

    pub fn run(&self, memory: &mut Memory, slot: usize) -> Result<()> {
        let call_out = memory.call_out.ok_or_else(|| Error::Arguments("call_out is missing".to_owned()))?;
        let (dtype, shape, span) = &self.nodes[0];
        let (result, readable, _) = memory.split::<u8>(span, slot);
        let operand = |(dtype, shape, span): &(DType, Vec<usize>, Span)| {
            Array::dense(*dtype, readable.get(span), shape)
        };
        let operands: Vec<Array> = self.nodes[1..].iter().map(operand).collect();
        call_out(self.index, &operands, &mut ArrayMut::new(*dtype, result, shape))
    }
}
