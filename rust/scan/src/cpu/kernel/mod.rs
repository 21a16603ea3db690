//! The code that runs instructions.

mod call_out;
mod convert;
mod interpret;
pub mod lane;
mod lookup;
pub mod maths;
mod matrices;
mod matrix_exp;
mod memory;
mod nest;
mod product;
mod scalar;
mod share;

pub use call_out::{CallOut, Request};
pub use interpret::Interpreted;
pub use lookup::Lookup;
pub use matrices::Matrices;
pub use memory::{Bounds, Line, Memory, Scratch, Tables};
pub use nest::vector_axis;
pub use product::{LARGE_PRODUCT, Packing, Packs, Product, ProductShape, STREAMING_ROWS, prefers_product};
pub(super) use scalar::only_for_floats;
pub use scalar::{exact, exact_integer};
pub use share::{share_out, shares_of};

pub use crate::analysis::instruction::{Action, Instruction, Nest, Operand, Space, Store, Term, axes_of};
