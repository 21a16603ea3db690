//! Capped scores: `cap * tanh(score / cap)`.

use blocksparse_simd::prelude::*;
use blocksparse_simd::{Real, dispatch, lanes, load, splat, store};

use crate::chunk::Chunk;
use crate::exp::exp_minus_one;
use crate::scores::Scores;

/// Also leaves each score's derivative in `slopes`, for the backward pass.
pub fn apply<T: Real>(cap: T, chunk: &Chunk, scores: &mut Scores<T>, slopes: Option<&mut Scores<T>>) {
    dispatch!(scores.set, simd => apply_with(simd, cap, chunk, scores, slopes));
}

/// With m = e^(-2|x|) - 1, tanh |x| = -m / (2 + m), which keeps its accuracy near 0.
#[inline(always)]
fn apply_with<T: Real, S: Simd>(
    simd: S,
    cap: T,
    chunk: &Chunk,
    scores: &mut Scores<T>,
    mut slopes: Option<&mut Scores<T>>,
) {
    let (zero, one, two) = (splat(simd, T::ZERO), splat(simd, T::ONE), T::from_f64(2.0));
    for lane in chunk.lanes.clone().step_by(lanes::<T, S>()) {
        let mut slopes = slopes.as_mut().map(|slopes| slopes.rows(0..chunk.len));
        for row in scores.rows(0..chunk.len) {
            let score = load(simd, &row[lane..]);
            let m = exp_minus_one::<T, S>(score.abs() * (-two / cap));
            let magnitude = -m / (m + two);
            store::<T, S>(score.simd_lt(zero).select(-magnitude, magnitude) * cap, &mut row[lane..]);
            if let Some(row) = slopes.as_mut().and_then(Iterator::next) {
                store::<T, S>(one - magnitude * magnitude, &mut row[lane..]);
            }
        }
    }
}

/// Turns the gradients of capped scores into those of the products.
pub fn differentiate<T: Real>(chunk: &Chunk, grads: &mut Scores<T>, slopes: &mut Scores<T>) {
    let lanes = grads.whole_vectors(chunk);
    dispatch!(grads.set, _simd => for (grads, slopes) in grads.rows(0..chunk.len).zip(slopes.rows(0..chunk.len)) {
        grads[lanes.clone()].iter_mut().zip(&slopes[lanes.clone()]).for_each(|(grad, &slope)| *grad *= slope);
    });
}
