//! The scan engine: runs one recorded step over a whole sequence. docs/scan-engine.md is the longer guide.
//!
//! Each stage has its own type. For the step `h = tanh(x @ w + h) * exp(g)`, with `h` and `x` of `[16, n]`:
//!
//! ```text
//! Program    flat buffers, each filled by strided statements; a view is only an offset and strides
//!              p = dot(x, w)   s = add(p, h)   t = tanh(s)   e = exp(g)   next = mul(t, e)
//!
//! Outer      what does not change from step to step, computed once:  e
//! Body       the rest:                                               p, s, t, next
//!
//! Split      the 16 rows never meet, so each thread takes a tile of 8 through all of time
//!
//! Schedule   instructions in stages, with a place in one arena for each value that is stored
//!              Derive, a chunk of steps at once:   p[chunk] = x[chunk] @ w
//!              Main, step by step:                 h = tanh(p + h) * e
//!
//! Kernel     the product runs on packed weights; the fused loop becomes machine code, or runs in
//!            the interpreter where there is no compiler for the machine
//! ```
//!
//! The backward pass is another [`Program`], run in reverse. Its gradients of captured tensors are `sums`.
//!
//! Kernels touch nothing but their arenas: the caller's arrays are copied in and out a chunk at a time. That is what
//! lets one plan serve any length and any strides, and lets every address be checked before anything runs.

mod analysis;
mod cpu;
pub mod cuda;
mod error;
mod ir;
mod outline;

pub use analysis::linear::linear_groups;
pub use cpu::{Arguments, Array, ArrayMut, CallOut, KernelCounts, Plan, Segments, noise};
pub use error::Error;
pub use ir::access::Few;
pub use ir::{DType, Op, Program};
pub use outline::outline;
