//! The back end for processors: tiles of rows, their arenas and kernels, and the run.

mod jit;
mod kernel;
mod plan;
mod run;
mod target;

pub use plan::Plan;
pub use run::{Arguments, Array, ArrayMut, Segments};
use target::Target;
