//! The back end for processors: tiles of rows, their arenas and kernels, and the run.

#[cfg_attr(not(all(unix, target_arch = "x86_64")), path = "jit/absent.rs")]
mod jit;
mod kernel;
mod plan;
mod run;
mod target;

pub use plan::Plan;
pub use run::{Arguments, Array, ArrayMut, Segments};
use target::Target;
