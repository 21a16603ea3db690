//! Where there is no compiler for the machine, every nest is interpreted.

use crate::cpu::kernel::{Bounds, Instruction, Memory};

pub enum Compiled {}

impl Compiled {
    pub fn new(_nests: &[Instruction], _bounds: Bounds) -> Option<Self> {
        None
    }

    pub fn run(&self, _memory: &mut Memory, _first: usize, _count: usize, _descending: bool) {
        match *self {}
    }
}
