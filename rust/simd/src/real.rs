use fearless_simd::prelude::*;

use crate::matmul::{self, Product};

/// The most lanes in a vector.
pub const MAX_LANES: usize = 16;

/// The widest vector of `T` that the instruction set `S` has.
pub type Vector<T, S> = <T as SimdFloatElement>::Native<S>;

/// `f32` or `f64`.
pub trait Real: SimdFloatElement + num_traits::Float + bytemuck::Pod + Send + Sync {
    const ZERO: Self;
    const ONE: Self;

    /// The nearest value.
    fn from_f64(value: f64) -> Self;

    fn as_f64(self) -> f64;

    /// The same bits as 32-bit words.
    fn to_words<S: Simd>(vector: Vector<Self, S>) -> S::u32s;

    fn from_words<S: Simd>(words: S::u32s) -> Vector<Self, S>;

    /// Not generic, so that the many tile shapes are compiled in this crate and not again in each caller's.
    #[doc(hidden)]
    fn multiply(product: Product<'_, Self>);
}

macro_rules! impl_real {
    ($($float:ty),*) => {$(
        impl Real for $float {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn as_f64(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn to_words<S: Simd>(vector: Vector<Self, S>) -> S::u32s {
                vector.bitcast()
            }

            #[inline(always)]
            fn from_words<S: Simd>(words: S::u32s) -> Vector<Self, S> {
                words.bitcast()
            }

            #[inline(never)]
            fn multiply(product: Product<'_, Self>) {
                matmul::multiply(product);
            }
        }
    )*};
}

impl_real!(f32, f64);

/// Elements in one vector: a power of two from 2 to 16.
#[inline(always)]
pub const fn lanes<T: Real, S: Simd>() -> usize {
    Vector::<T, S>::LEN
}

/// Whether the set whose vectors hold `lanes` of `T` has 32 registers, as AVX-512 and NEON do. The others have 16.
#[inline(always)]
pub const fn has_32_registers<T>(lanes: usize) -> bool {
    lanes * size_of::<T>() == 64 || cfg!(target_arch = "aarch64")
}

#[inline(always)]
pub fn splat<T: Real, S: Simd>(simd: S, value: T) -> Vector<T, S> {
    Vector::<T, S>::splat(simd, value)
}

/// The vector at the start of `values`.
#[inline(always)]
pub fn load<T: Real, S: Simd>(simd: S, values: &[T]) -> Vector<T, S> {
    Vector::<T, S>::from_slice(simd, &values[..lanes::<T, S>()])
}

/// Writes `vector` at the start of `values`.
#[inline(always)]
pub fn store<T: Real, S: Simd>(vector: Vector<T, S>, values: &mut [T]) {
    vector.store_slice(&mut values[..lanes::<T, S>()]);
}

/// [`store`], for a vector in which some lanes were selected from what `values` holds. Seeing that, the compiler
/// would write only the others, with a masked store that takes AMD's AVX2 processors tens of cycles.
#[inline(always)]
pub fn store_selected<T: Real, S: Simd>(vector: Vector<T, S>, values: &mut [T]) {
    store::<T, S>(vector, std::hint::black_box(values));
}
