//! Keeps sums over many steps accurate. An arena holds the sum of the last few hundred steps only, and the
//! earlier ones are moved to a sum in double precision.

use blocksparse_simd::{Executor, Real, for_each, memory};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::cpu::array::SHARED_COPY_BYTES;
use crate::cpu::plan::Port;
use crate::ir::DType;

/// The earlier part of one total.
#[derive(Clone, Default)]
pub struct Earlier {
    /// Empty until something is moved.
    sum: Vec<f64>,
    steps_in_arena: usize,
}

fn exchange<T: Real>(recent: &mut [u8], earlier: &mut [f64], into_arena: bool) {
    for (recent, earlier) in cast_slice_mut::<u8, T>(recent).iter_mut().zip(earlier) {
        let sum = *earlier + recent.as_f64();
        (*recent, *earlier) = if into_arena { (T::from_f64(sum), 0.0) } else { (T::ZERO, sum) };
    }
}

impl Earlier {
    fn exchange(&mut self, port: &Port, arena: &mut [u8], into_arena: bool) {
        let exchange = if port.dtype == DType::F32 { exchange::<f32> } else { exchange::<f64> };
        exchange(&mut arena[port.range()], &mut self.sum, into_arena);
        self.steps_in_arena = 0;
    }

    /// To be called before `steps` more are added to the arena.
    pub fn make_room(&mut self, (port, most_steps): &(Port, usize), arena: &mut [u8], steps: usize) {
        if self.steps_in_arena >= *most_steps {
            if self.sum.is_empty() {
                self.sum = memory::zeroed(port.bytes / port.dtype.bytes());
            }
            self.exchange(port, arena, false);
        }
        self.steps_in_arena += steps;
    }

    /// Leaves the whole total in the arena.
    pub fn settle(&mut self, port: &Port, arena: &mut [u8]) {
        self.exchange(port, arena, true);
    }
}

/// Adds `parts` to `total`, in their order. The threads share a large one.
pub fn add_up(executor: &dyn Executor, dtype: DType, total: &mut [u8], parts: &[&[u8]]) {
    let add_stretch = |(index, stretch): (usize, &mut [u8])| {
        let range = index * SHARED_COPY_BYTES..index * SHARED_COPY_BYTES + stretch.len();
        parts.iter().for_each(|part| add(dtype, stretch, &part[range.clone()]));
    };
    if parts.is_empty() || total.len() < 2 * SHARED_COPY_BYTES {
        return add_stretch((0, total));
    }
    for_each(executor, total.chunks_mut(SHARED_COPY_BYTES).enumerate(), || (), |(), item| add_stretch(item));
}

/// `total += part`, element by element.
pub fn add(dtype: DType, total: &mut [u8], part: &[u8]) {
    fn add_as<T: Real>(total: &mut [u8], part: &[u8]) {
        let pairs = cast_slice_mut::<u8, T>(total).iter_mut().zip(cast_slice::<u8, T>(part));
        pairs.for_each(|(total, &part)| *total += part);
    }
    if dtype == DType::F32 { add_as::<f32>(total, part) } else { add_as::<f64>(total, part) }
}
