//! Strided copies between an array and an arena.

use std::marker::PhantomData;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use blocksparse_simd::fearless_simd::prelude::*;
use blocksparse_simd::{MAX_LANES, Real, dispatch, lanes, load, store};

use super::lines::Hints;
use super::transpose::Crossing;
use crate::ir::DType;
use crate::ir::access::{Axis, Few, reach};

/// Memory that is written through a shared reference, and never read.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: threads that share a target write different elements of it. Each writes the rows of its own tiles or of its
// own part of a copy, or, for an array that has no rows, only the thread with the first tile writes; and a dense array
// gives each row its own elements.
#[allow(unsafe_code)]
unsafe impl Sync for Destination<'_> {}
// SAFETY: it stands for a `&mut [u8]`.
#[allow(unsafe_code)]
unsafe impl Send for Destination<'_> {}

impl<'a> From<&'a mut [u8]> for Destination<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), borrow: PhantomData }
    }
}

impl Destination<'_> {
    pub fn is(&self, other: &Self) -> bool {
        self.start == other.start
    }
}

/// One loop of a copy: its extent, and its strides in the source and in the target.
pub type Loop = (usize, isize, isize);

/// A strided copy of one step's elements, which can be repeated over steps.
#[derive(Clone, Debug)]
pub struct Transfer {
    element: usize,
    inward: bool,
    /// Outermost first.
    loops: Few<Loop>,
    reaches: [(isize, isize); 2],
}

/// Where one side of a transfer starts, and how far it moves for each step, in elements.
pub type Cursor = (isize, isize);

impl Transfer {
    /// Each axis has the stride of an array and that of an arena. `inward` copies from the first to the second.
    pub fn new(dtype: DType, axes: &[Axis], inward: bool) -> Self {
        let (from, to) = if inward { (0, 1) } else { (1, 0) };
        let mut loops: Few<Loop> =
            axes.iter().map(|axis| (axis.extent, axis.strides[from], axis.strides[to])).collect();
        // The array is the side that misses the cache, so it is walked in order, unless that makes the inner loop tiny.
        loops.sort_by_key(|&(extent, from, to)| {
            let (array, arena) = if inward { (from, to) } else { (to, from) };
            std::cmp::Reverse((
                extent < 8 && (array, arena) != (1, 1),
                if array == 0 { arena } else { array }.abs(),
            ))
        });
        let extents: Few<usize> = axes.iter().map(|axis| axis.extent).collect();
        let reaches = [from, to]
            .map(|side| reach(&extents, &axes.iter().map(|axis| axis.strides[side]).collect::<Few<_>>()));
        Self { element: dtype.bytes(), inward, loops, reaches }
    }

    /// This transfer and an equal one as a single pass, where that one starts so much further on in the source and in
    /// the target.
    pub fn with_twin(&self, twin: &Self, [from, to]: [isize; 2]) -> Option<Self> {
        let mut both = (self.loops == twin.loops).then(|| self.clone())?;
        both.loops.insert(both.loops.len().saturating_sub(1), (2, from, to));
        for ((low, high), distance) in both.reaches.iter_mut().zip([from, to]) {
            (*low, *high) = (*low + distance.min(0), *high + distance.max(0));
        }
        Some(both)
    }

    /// Panics if either side would leave its memory.
    #[allow(unsafe_code)]
    pub fn run(&self, source: &[u8], from: Cursor, target: &Destination, to: Cursor, steps: usize) {
        if steps == 0 || self.loops.iter().any(|&(extent, ..)| extent == 0) {
            return;
        }
        for (((start, step), bytes), (low, high)) in
            [(from, source.len()), (to, target.len)].into_iter().zip(self.reaches)
        {
            let last = step as i128 * (steps as i128 - 1);
            let (low, high) = ((start + low) as i128 + last.min(0), (start + high) as i128 + last.max(0));
            assert!(low >= 0 && high < (bytes / self.element) as i128, "a copy leaves its array");
        }
        assert!(
            (source.as_ptr().addr() | target.start.addr()).is_multiple_of(self.element),
            "an array is misaligned"
        );
        let over_steps = (steps, from.1, to.1);
        let hints = match self.inward {
            true => Hints::inward(from.1.wrapping_mul((steps * self.element) as isize)),
            false => Hints::outward(target.len),
        };
        // SAFETY: every element of both sides was just found to be aligned and within its memory. The source is
        // borrowed shared and the target was borrowed exclusively, so they do not overlap. Integers are moved as floats.
        unsafe {
            let (source, target) = (source.as_ptr(), target.start);
            match self.element {
                4 => copy(
                    over_steps,
                    &self.loops,
                    hints,
                    source.cast::<f32>().offset(from.0),
                    target.cast::<f32>().offset(to.0),
                ),
                _ => copy(
                    over_steps,
                    &self.loops,
                    hints,
                    source.cast::<f64>().offset(from.0),
                    target.cast::<f64>().offset(to.0),
                ),
            }
        }
        hints.finish();
    }
}

/// # Safety
/// Every element that the loops reach must be valid to read from `source`, and to write to `target`, and the hints
/// must be finished afterwards.
#[allow(unsafe_code)]
unsafe fn copy<T: Real>(
    (extent, from, to): Loop,
    inner: &[Loop],
    hints: Hints,
    source: *const T,
    target: *mut T,
) {
    let starts =
        (0..extent as isize).map(|at| (source.wrapping_offset(at * from), target.wrapping_offset(at * to)));
    let is_transposed = |outer: isize, inner: isize| outer.abs() == 1 && inner.abs() >= 256;
    // SAFETY: each branch touches exactly the elements that the loops reach.
    unsafe {
        if let [last] = *inner
            && let Some(crossing) = Crossing::find::<T>((extent, from, to), last)
        {
            return crossing.copy(source, target);
        }
        if let [first, last] = *inner
            && let Some(crossing) = Crossing::find::<T>(first, last)
        {
            return starts.for_each(|(source, target)| crossing.copy(source, target));
        }
        match *inner {
            [] if (from, to) == (1, 1) => target.copy_from_nonoverlapping(source, extent),
            // The real or the imaginary parts of complex numbers.
            [] if (from, to) == (2, 1) && extent > MAX_LANES => {
                dispatch!(simd => copy_alternate(simd, (source, target), extent))
            }
            [(len, 2, 1)] if len > MAX_LANES => dispatch!(simd => for (source, target) in starts {
                hints.prefetch(source.cast(), 2 * len * size_of::<T>());
                copy_alternate(simd, (source, target), len)
            }),
            // Both parts of complex numbers.
            [(2, apart, 1), (len @ MAX_LANES.., 1, 2)] => dispatch!(simd => for (source, target) in starts {
                interleave(simd, [source, source.offset(apart)], target, len, hints)
            }),
            // One number a step, backwards in time. With fixed strides the loop is vectorised.
            [] if (from, to) == (-1, 1) => (0..extent).for_each(|at| *target.add(at) = *source.sub(at)),
            [] if (from, to) == (1, -1) => (0..extent).for_each(|at| *target.sub(at) = *source.add(at)),
            [] => starts.for_each(|(source, target)| *target = *source),
            [(len, 1, 1)] if (from, to) == (len as isize, len as isize) => {
                target.copy_from_nonoverlapping(source, extent * len)
            }
            [(len @ 16.., 1, 1)] => dispatch!(_simd => for (source, target) in starts {
                hints.copy(source.cast(), target.cast(), len * size_of::<T>())
            }),
            [(len @ 8.., 1, 1)] => starts.for_each(|ends| copy_short::<T, 8>(ends, len)),
            [(len @ 4.., 1, 1)] => starts.for_each(|ends| copy_short::<T, 4>(ends, len)),
            [(len @ 2.., 1, 1)] => starts.for_each(|ends| copy_short::<T, 2>(ends, len)),
            [(len, 0, 1)] => {
                starts.for_each(|(source, target)| (0..len).for_each(|at| *target.add(at) = *source))
            }
            // The longer of two short loops goes inside, and so does a dense one around one that jumps from page to page.
            [(len, inner_from, inner_to)]
                if len < extent
                    && (len < 16 || is_transposed(from, inner_from) || is_transposed(to, inner_to)) =>
            {
                for at in 0..len as isize {
                    copy(
                        (extent, from, to),
                        &[],
                        hints,
                        source.offset(at * inner_from),
                        target.offset(at * inner_to),
                    );
                }
            }
            [next, ref rest @ ..] => {
                starts.for_each(|(source, target)| copy(next, rest, hints, source, target))
            }
        }
    }
}

/// Every other element, for a `len` of more than one vector.
///
/// # Safety
/// `2 len - 1` elements must be valid to read from the first pointer, and `len` to write to the second.
#[allow(unsafe_code)]
#[inline(always)]
unsafe fn copy_alternate<T: Real, S: Simd>(simd: S, (source, target): (*const T, *mut T), len: usize) {
    // SAFETY: as promised.
    let (source, target) = unsafe { (from_raw_parts(source, 2 * len - 1), from_raw_parts_mut(target, len)) };
    let lanes = lanes::<T, S>();
    for (pairs, to) in source.chunks_exact(2 * lanes).zip(target.chunks_exact_mut(lanes)) {
        store::<T, S>(load(simd, pairs).deinterleave(load(simd, &pairs[lanes..])).0, to);
    }
    // Nothing may follow the last element, so the last pairs start one early.
    let pairs = &source[source.len() - 2 * lanes..];
    store::<T, S>(load(simd, pairs).deinterleave(load(simd, &pairs[lanes..])).1, &mut target[len - lanes..]);
}

/// An element of each source in turn, for a `len` of a vector or more.
///
/// # Safety
/// `len` elements must be valid to read from each source, and `2 len` to write to the target. The hints must be
/// finished afterwards.
#[allow(unsafe_code)]
#[inline(always)]
unsafe fn interleave<T: Real, S: Simd>(
    simd: S,
    sources: [*const T; 2],
    target: *mut T,
    len: usize,
    hints: Hints,
) {
    let lanes = lanes::<T, S>();
    // SAFETY: as promised.
    let [first, second] = sources.map(|source| unsafe { from_raw_parts(source, len) });
    let mut pairs = [T::ZERO; 2 * MAX_LANES];
    // The last vectors may overlap those before.
    for at in (0..len).step_by(lanes).map(|at| at.min(len - lanes)) {
        let (low, high) = load(simd, &first[at..]).interleave(load(simd, &second[at..]));
        store::<T, S>(low, &mut pairs);
        store::<T, S>(high, &mut pairs[lanes..]);
        // SAFETY: these pairs end within the target.
        unsafe { hints.copy(pairs.as_ptr().cast(), target.add(2 * at).cast(), 2 * lanes * size_of::<T>()) }
    }
}

/// From `N` to `2 N` dense elements in two moves, which may overlap. A call of `memcpy` would take longer.
///
/// # Safety
/// `len` elements, at least `N`, must be valid to read from the first pointer and to write to the second.
#[allow(unsafe_code)]
#[inline(always)]
unsafe fn copy_short<T, const N: usize>((source, target): (*const T, *mut T), len: usize) {
    for at in [0, len - N] {
        // SAFETY: both moves end within `len` elements.
        unsafe { target.add(at).copy_from_nonoverlapping(source.add(at), N) }
    }
}
