//! The powers of a head's decay.

use blocksparse_simd::Real;

use crate::chunk::CHUNK;

/// `decay ** n` for `n` up to a chunk, or the derivatives of those by the decay.
pub struct Powers([f64; CHUNK + 1]);

impl Default for Powers {
    fn default() -> Self {
        Self([0.0; CHUNK + 1])
    }
}

impl Powers {
    pub fn new<T: Real>(decay: T) -> Self {
        // Smaller weights change no sum of ordinary numbers, and would make subnormal products, which are slow.
        let least = (T::min_positive_value() / T::epsilon()).as_f64();
        let mut powers = [1.0; CHUNK + 1];
        for n in 1..=CHUNK {
            let power = powers[n - 1] * decay.as_f64();
            powers[n] = if power.abs() < least { 0.0 } else { power };
        }
        Self(powers)
    }

    pub fn derivatives(&self) -> Self {
        Self(std::array::from_fn(|n| n as f64 * self.0[n.saturating_sub(1)]))
    }

    #[inline(always)]
    pub fn times<T: Real>(&self, n: usize, factor: f64) -> T {
        T::from_f64(self.0[n] * factor)
    }
}
