//! The back end for processors: tiles of rows, their arenas and kernels, and the run.

mod array;
mod engine;
mod idle;
mod jit;
mod kernel;
pub mod noise;
mod pieces;
mod plan;
mod run;
mod sequence;
mod target;
mod two_passes;

pub use array::{Array, ArrayMut};
pub use engine::Plan;
pub use kernel::CallOut;
pub use run::{Arguments, Segments};
pub use sequence::KernelCounts;
use target::Target;
