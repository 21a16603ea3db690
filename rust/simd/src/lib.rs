//! What every kernel stands on: vectors of `f32` and `f64`, a choice of instructions made at run time, a small
//! matrix product, and the interface to a thread pool.
//!
//! A kernel is written once, generic over `T: Real` and `S: Simd`, and entered through [`dispatch!`]. All that it
//! calls with vectors must be `#[inline(always)]`, closures included: code that is not inlined is compiled without
//! the wide instructions, and runs many times slower.
//!
//! ```
//! use blocksparse_simd::{Real, Simd, dispatch, lanes, load, prelude::*, store};
//!
//! #[inline(always)]
//! fn square<T: Real, S: Simd>(simd: S, values: &mut [T]) {
//!     for chunk in values.chunks_exact_mut(lanes::<T, S>()) {
//!         let x = load(simd, chunk);
//!         store::<T, S>(x * x, chunk);
//!     }
//! }
//!
//! let mut values = [3.0f32; 32];
//! dispatch!(simd => square(simd, &mut values));
//! assert_eq!(values, [9.0; 32]);
//! ```

mod aligned;
mod executor;
mod instruction_set;
mod matmul;
mod matrix;
pub mod memory;
mod pack;
mod ranges;
mod real;
mod stop;
mod tile;
mod write;

pub use aligned::{AlignedVec, CACHE_LINE};
pub use executor::{Executor, ScopedThreads, for_each};
pub use fearless_simd::{self, Simd, prelude};
pub use instruction_set::InstructionSet;
pub use matmul::{Scratch, matmul, matmul_packed, matmul_packed_from};
pub use matrix::{Matrix, MatrixMut};
pub use pack::{PANEL_VECTORS, Packed, Panels, copy_matrix, pack, transpose_square, transposed};
pub use ranges::pieces;
pub use real::{MAX_LANES, Real, Vector, has_32_registers, lanes, load, splat, store, store_selected};
pub use stop::Stop;
pub use tile::{accumulate_tile, prefetch};
pub use write::Write;
