//! One chunk of a sweep: its tokens attend to each other and to the state, and are then added to the state.

use blocksparse_simd::{
    AlignedVec, Matrix, MatrixMut, Real, Scratch, Simd, Write, copy_matrix, dispatch, matmul,
};

use crate::powers::Powers;
use crate::{Mode, Sweep};

/// Tokens in a chunk. The work among them grows with this, and the passes over the state shrink with it.
pub const CHUNK: usize = 64;

/// One thread's state and scratch memory.
pub struct Worker<T> {
    /// The state, then its derivative by the decay if the mode asks for it.
    states: [AlignedVec<T>; 2],
    /// The weights that go with `states`.
    powers: [Powers; 2],
    /// While this holds the states' contents are arbitrary, and stand for zeros.
    is_zero: [bool; 2],
    scores: AlignedVec<T>,
    values: AlignedVec<T>,
    term: AlignedVec<T>,
    out: AlignedVec<T>,
    scratch: Scratch<T>,
}

impl<T> Default for Worker<T> {
    fn default() -> Self {
        Self {
            states: Default::default(),
            powers: Default::default(),
            is_zero: [true; 2],
            scores: Default::default(),
            values: Default::default(),
            term: Default::default(),
            out: Default::default(),
            scratch: Default::default(),
        }
    }
}

impl<T: Real> Worker<T> {
    pub fn start(
        &mut self,
        sweep: &Sweep<'_, T>,
        decay: T,
        first: Option<Matrix<'_, T>>,
        [depth, width]: [usize; 2],
    ) {
        let tokens = sweep.q.shape[2].min(CHUNK);
        for state in &mut self.states[..=order(sweep.mode)] {
            state.reuse(depth * width);
        }
        for rows in [&mut self.values, &mut self.term, &mut self.out] {
            rows.reuse(tokens * width);
        }
        self.scores.reuse(tokens * tokens);
        let powers = Powers::new(decay);
        let derivatives = powers.derivatives();
        self.powers = [powers, derivatives];
        self.is_zero = [first.is_none(), true];
        if let Some(first) = first {
            let state = MatrixMut::row_major(&mut self.states[0], [depth, width]);
            dispatch!(simd => copy_matrix(simd, first, state));
        }
    }

    /// The results of these tokens.
    pub fn advance(&mut self, sweep: &Sweep<'_, T>, [q, k, v]: [Matrix<'_, T>; 3]) -> &[T] {
        dispatch!(simd => {
            self.attend_within(simd, sweep, q, k, v);
            self.read(sweep, q, v.shape()[1]);
            self.write(sweep, k, v.shape()[1]);
        });
        &self.out[..v.shape()[0] * v.shape()[1]]
    }

    pub fn last(&self, mode: Mode) -> &[T] {
        &self.states[order(mode)]
    }

    #[inline(always)]
    fn attend_within<S: Simd>(
        &mut self,
        simd: S,
        sweep: &Sweep<'_, T>,
        q: Matrix<'_, T>,
        k: Matrix<'_, T>,
        v: Matrix<'_, T>,
    ) {
        let [tokens, width] = v.shape();
        let skip = usize::from(sweep.strict);
        let seen_by = |i: usize| if sweep.mode == Mode::Reverse { i + skip..tokens } else { 0..i + 1 - skip };
        copy_matrix(simd, v, MatrixMut::row_major(&mut self.values, [tokens, width]));
        let mut scores = MatrixMut::row_major(&mut self.scores, [tokens, tokens]);
        matmul(q, k.transposed(), scores.slice(0..tokens, 0..tokens), Write::Overwrite, &mut self.scratch);

        // Entry `tokens - 1 + j - i` is the weight of key j for query i.
        let mut weights = [T::ZERO; 2 * CHUNK];
        for (at, weight) in weights[..2 * tokens].iter_mut().enumerate() {
            *weight = self.powers[order(sweep.mode)].times(at.abs_diff(tokens - 1), sweep.scale);
        }
        for i in 0..tokens {
            let (row, seen) = (scores.row(i), seen_by(i));
            multiply(row, &weights[tokens - 1 - i..]);
            row[..seen.start].fill(T::ZERO);
            row[seen.end..].fill(T::ZERO);
        }

        let scores = Matrix::row_major(&self.scores, [tokens, tokens]);
        let values = Matrix::row_major(&self.values, [tokens, width]);
        let mut out = MatrixMut::row_major(&mut self.out, [tokens, width]);
        // A weight of zero would not hide a NaN, so then each query gets a product with only the keys that it sees.
        let is_finite = self.values[..tokens * width].iter().fold(true, |all, value| all & value.is_finite());
        let band = if is_finite { CHUNK / 2 } else { 1 };
        for first in (0..tokens).step_by(band) {
            let rows = first..tokens.min(first + band);
            let seen = seen_by(first).start..seen_by(rows.end - 1).end;
            let scores = scores.slice_rows(rows.clone()).slice_cols(seen.clone());
            matmul(
                scores,
                values.slice_rows(seen),
                out.slice(rows, 0..width),
                Write::Overwrite,
                &mut self.scratch,
            );
        }
    }

    /// Adds what the queries see of the state. In the derivative, this and `write` follow the product rule.
    #[inline(always)]
    fn read(&mut self, sweep: &Sweep<'_, T>, q: Matrix<'_, T>, width: usize) {
        let ([tokens, depth], order) = (q.shape(), order(sweep.mode));
        for plane in (0..=order).filter(|&plane| !self.is_zero[plane]) {
            let state = Matrix::row_major(&self.states[plane], [depth, width]);
            let term = MatrixMut::row_major(&mut self.term, [tokens, width]);
            matmul(q, state, term, Write::Overwrite, &mut self.scratch);
            let powers = &self.powers[order - plane];
            let rows = self.out.chunks_exact_mut(width).zip(self.term.chunks_exact(width));
            for (i, (out, term)) in rows.take(tokens).enumerate() {
                let weight = match sweep.mode {
                    Mode::Reverse => powers.times(tokens - 1 - i, 1.0),
                    _ => powers.times(i + 1, sweep.scale),
                };
                add_multiple(out, weight, term);
            }
        }
    }

    #[inline(always)]
    fn write(&mut self, sweep: &Sweep<'_, T>, k: Matrix<'_, T>, width: usize) {
        let [tokens, depth] = k.shape();
        // The derivative goes first, since it needs the state as it was.
        for plane in (0..=order(sweep.mode)).rev() {
            let kept: T = self.powers[0].times(tokens, 1.0);
            if !self.is_zero[plane] && kept != T::ONE {
                for value in self.states[plane].iter_mut() {
                    *value *= kept;
                }
            }
            let rows = self.term.chunks_exact_mut(width).zip(self.values.chunks_exact(width));
            for (j, (term, values)) in rows.take(tokens).enumerate() {
                let weight: T = match sweep.mode {
                    Mode::Reverse => self.powers[plane].times(j + 1, sweep.scale),
                    _ => self.powers[plane].times(tokens - 1 - j, 1.0),
                };
                for (term, &value) in term.iter_mut().zip(values) {
                    *term = weight * value;
                }
            }
            let write =
                if std::mem::take(&mut self.is_zero[plane]) { Write::Overwrite } else { Write::Accumulate };
            let state = MatrixMut::row_major(&mut self.states[plane], [depth, width]);
            matmul(
                k.transposed(),
                Matrix::row_major(&self.term, [tokens, width]),
                state,
                write,
                &mut self.scratch,
            );
            if plane == 1 && !self.is_zero[0] {
                let [state, derivative] = &mut self.states;
                add_multiple(derivative, self.powers[1].times(tokens, 1.0), state);
            }
        }
    }
}

/// How many times the result is differentiated by the decay.
fn order(mode: Mode) -> usize {
    usize::from(mode == Mode::Tangent)
}

#[inline(always)]
fn multiply<T: Real>(values: &mut [T], factors: &[T]) {
    for (value, &factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}

#[inline(always)]
fn add_multiple<T: Real>(sums: &mut [T], factor: T, terms: &[T]) {
    for (sum, &term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}
