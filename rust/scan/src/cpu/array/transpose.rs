//! Copies two loops of a transfer that cross, as when rows or pieces of time go into the vector lanes.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use blocksparse_simd::{InstructionSet, Real, Simd, dispatch, lanes, load, store, transposed};

use super::transfer::Loop;

/// A loop that is dense in the source, and one that is dense in the target. Either may run backwards.
#[derive(Clone, Copy)]
pub struct Crossing {
    reading: Loop,
    writing: Loop,
    set: InstructionSet,
}

impl Crossing {
    /// `None` unless the loops cross, and each fills a vector.
    pub fn find<T: Real>(first: Loop, second: Loop) -> Option<Self> {
        let mut orders = [(first, second), (second, first)].into_iter();
        let (reading, writing) =
            orders.find(|(reading, writing)| (reading.1.abs(), writing.2.abs()) == (1, 1))?;
        let fits = |set: &InstructionSet| set.lanes::<T>() <= reading.0.min(writing.0);
        let set = std::iter::successors(Some(InstructionSet::current()), |set| set.narrower()).find(fits)?;
        Some(Self { reading, writing, set })
    }

    /// # Safety
    /// Every element that the loops reach must be valid to read from `source`, and to write to `target`.
    #[allow(unsafe_code)]
    pub unsafe fn copy<T: Real>(mut self, mut source: *const T, mut target: *mut T) {
        let directions = [self.reading.1, self.writing.2];
        for (direction, (extent, from, to)) in
            directions.into_iter().zip([&mut self.reading, &mut self.writing])
        {
            if direction < 0 {
                let last = *extent as isize - 1;
                (source, target) = (source.wrapping_offset(last * *from), target.wrapping_offset(last * *to));
                (*from, *to) = (-*from, -*to);
            }
        }
        // SAFETY: the loops still reach the same elements.
        dispatch!(self.set, simd => unsafe { self.copy_squares(simd, source, target) });
    }

    /// The last squares may overlap those before. Its safety is that of [`Self::copy`], for loops that run forwards.
    #[allow(unsafe_code)]
    #[inline(always)]
    unsafe fn copy_squares<T: Real, S: Simd>(self, simd: S, source: *const T, target: *mut T) {
        let (Self { reading, writing, .. }, lanes) = (self, lanes::<T, S>());
        let corners =
            |extent: usize| (0..extent).step_by(lanes).map(move |at| at.min(extent - lanes) as isize);
        let (outer, inner) = if reading.0 < writing.0 { (reading, writing) } else { (writing, reading) };
        for down in corners(outer.0) {
            for across in corners(inner.0) {
                let source = source.wrapping_offset(down * outer.1 + across * inner.1);
                let target = target.wrapping_offset(down * outer.2 + across * inner.2);
                let vectors = transposed::<T, S>(
                    simd,
                    #[inline(always)]
                    |row| {
                        // SAFETY: the square lies within both loops, and this row of it is dense in the source.
                        load(simd, unsafe { from_raw_parts(source.offset(row as isize * writing.1), lanes) })
                    },
                );
                for (column, &vector) in vectors[..lanes].iter().enumerate() {
                    // SAFETY: likewise for a column in the target, whose elements no other thread touches.
                    let to = unsafe { from_raw_parts_mut(target.offset(column as isize * reading.2), lanes) };
                    store::<T, S>(vector, to);
                }
            }
        }
    }
}
