//! The back end for processors: tiles of rows, their arenas and kernels, and the run.

mod array;
mod idle;
mod jit;
mod kernel;
mod pieces;
mod plan;
mod run;
mod target;

pub use array::{Array, ArrayMut};
pub use kernel::{CallOut, KernelCounts};
pub use plan::Plan;
pub use run::{Arguments, Segments};
use target::Target;
