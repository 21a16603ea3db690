//! The code that runs instructions.

mod interpret;
mod lookup;
pub mod maths;
mod matrices;
mod memory;
mod nest;
mod product;
mod scalar;
mod sequence;

pub use memory::{Bounds, Memory, Scratch};
pub use nest::vector_axis;
pub use product::{Packing, Packs, prefers_product};
pub use scalar::exact;
pub use sequence::Sequence;

pub use crate::analysis::instruction::{Action, Instruction, Nest, Operand, Space, Store, Term, axes_of};
