//! A sum that several threads add to without locks, and with the same rounding every time.
//!
//! The sum is made of planes, such as the heads of the keys' gradient, and each part of the work touches a range of
//! them. The first part to touch a plane adds to it directly. Later ones add to a private copy, and the copies are
//! added in order at the end. Parts follow the order of the heads, so most planes need no copy.

use std::ops::Range;

use blocksparse_simd::memory::{self, Grow};
use blocksparse_simd::{Executor, Real, dispatch, for_each};

use crate::rows::add;
use crate::schedule::take;

/// A part's copy of planes that an earlier part touches too.
pub struct Spill<T> {
    planes: Range<usize>,
    values: Vec<T>,
}

/// One part's access to the sum.
pub struct Share<'a, T> {
    plane_len: usize,
    spill: &'a mut Spill<T>,
    first_owned: usize,
    owned: &'a mut [T],
}

impl<T: Real> Share<'_, T> {
    /// Must come first. Each thread clears its own planes, so that it takes their page faults too.
    pub fn clear(&mut self) {
        self.owned.fill(T::ZERO);
        self.spill.values.resize(self.spill.planes.len() * self.plane_len, T::ZERO);
    }

    pub fn plane(&mut self, plane: usize) -> &mut [T] {
        let (values, first) = if plane >= self.first_owned {
            (&mut *self.owned, self.first_owned)
        } else {
            (&mut self.spill.values[..], self.spill.planes.start)
        };
        &mut values[(plane - first) * self.plane_len..][..self.plane_len]
    }
}

pub struct SharedSum<'a, T> {
    sum: &'a mut [T],
    plane_len: usize,
    /// For each part, its spill and the planes that it owns. The owned ranges follow one another from 0.
    parts: Vec<(Spill<T>, Range<usize>)>,
}

impl<'a, T: Real> SharedSum<'a, T> {
    /// `touched` has each part's range of planes.
    pub fn new(sum: &'a mut [T], plane_len: usize, touched: impl Iterator<Item = Range<usize>>) -> Self {
        let (mut parts, mut next) = (Vec::new(), 0);
        for planes in touched {
            let shared = planes.start.min(next)..planes.end.min(next);
            let spill = Spill { values: memory::with_capacity(shared.len() * plane_len), planes: shared };
            parts.add((spill, next..next.max(planes.end)));
            next = next.max(planes.end);
        }
        sum[next * plane_len..].fill(T::ZERO);
        Self { sum, plane_len, parts }
    }

    /// A share for each part, in order.
    pub fn shares(&mut self) -> impl Iterator<Item = Share<'_, T>> {
        let (mut rest, plane_len) = (&mut *self.sum, self.plane_len);
        self.parts.iter_mut().map(move |(spill, owned)| Share {
            plane_len,
            spill,
            first_owned: owned.start,
            owned: take(&mut rest, owned.len() * plane_len),
        })
    }

    pub fn add_spills(self, executor: &dyn Executor) {
        const PIECE: usize = 1 << 15;
        for (spill, _) in &self.parts {
            let target = &mut self.sum[spill.planes.start * self.plane_len..][..spill.values.len()];
            let pieces = target.chunks_mut(PIECE).zip(spill.values.chunks(PIECE));
            for_each(executor, pieces, || (), |(), (sums, terms)| dispatch!(simd => add(simd, sums, terms)));
        }
    }
}
