//! The code that runs instructions.

mod call_out;
mod interpret;
pub mod lane;
mod lookup;
pub mod maths;
mod matrices;
mod memory;
mod nest;
mod product;
mod scalar;
mod sequence;

pub use call_out::CallOut;
pub use memory::{Bounds, Memory, Scratch};
pub use nest::vector_axis;
pub use product::{LARGE_PRODUCT, Packing, Packs, STREAMING_ROWS, prefers_product};
pub(super) use scalar::only_for_floats;
pub use scalar::{exact, exact_integer};
pub use sequence::{KernelCounts, Method, Sequence};

pub use crate::analysis::instruction::{Action, Instruction, Nest, Operand, Space, Store, Term, axes_of};
