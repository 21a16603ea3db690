//! The exponential of a matrix, by scaling and squaring a Taylor polynomial.
//!
//! It works in `f64` for either kind, since each squaring can double the error.

use std::mem::swap;

use blocksparse_simd::{Matrix, MatrixMut, Scratch, Write, matmul};

/// The polynomial is one in the matrix to this power, and its coefficients are polynomials of a lower degree.
const POWERS: usize = 4;
const DEGREE: usize = 4 * POWERS;
/// Up to this 1-norm, the terms past `DEGREE` are below the rounding of an `f64`.
const MOST_NORM: f64 = 0.75;

/// How many matrices the work space holds.
pub const WORK_MATRICES: usize = POWERS + 2;

const INVERSE_FACTORIALS: [f64; DEGREE + 1] = {
    let (mut all, mut degree) = ([1.0; DEGREE + 1], 1);
    while degree <= DEGREE {
        all[degree] = all[degree - 1] / degree as f64;
        degree += 1;
    }
    all
};

/// `None` if it is not finite.
fn one_norm(a: &[f64], n: usize) -> Option<f64> {
    let mut columns = (0..n).map(|column| a[column..].iter().step_by(n).map(|each| each.abs()).sum::<f64>());
    columns.try_fold(0.0, |most: f64, sum| sum.is_finite().then(|| most.max(sum)))
}

/// `target` = the sum of `coefficients[k]` times the matrix to the power of `k`.
fn combine(target: &mut [f64], powers: &[f64], coefficients: &[f64], n: usize) {
    target.fill(0.0);
    for (power, coefficient) in powers.chunks_exact(n * n).zip(&coefficients[1..]).rev() {
        target.iter_mut().zip(power).for_each(|(sum, each)| *sum += coefficient * each);
    }
    target.iter_mut().step_by(n + 1).for_each(|sum| *sum += coefficients[0]);
}

/// The row-major `n x n` matrix comes first in `work`. As in torch, one that is not finite gives only NaN.
pub fn matrix_exp<'a>(work: &'a mut [f64], n: usize, scratch: &mut Scratch<f64>) -> &'a [f64] {
    let size = n * n;
    let (powers, rest) = work[..WORK_MATRICES * size].split_at_mut(POWERS * size);
    let (mut result, mut next) = rest.split_at_mut(size);
    let Some(norm) = one_norm(&powers[..size], n) else {
        result.fill(f64::NAN);
        return result;
    };
    let mut multiply = |a: &[f64], b: &[f64], c: &mut [f64], write| {
        let [a, b] = [a, b].map(|each| Matrix::row_major(each, [n, n]));
        matmul(a, b, MatrixMut::row_major(c, [n, n]), write, scratch);
    };

    let squarings = (norm.log2() - MOST_NORM.log2()).ceil().max(0.0) as i32;
    let scale = 0.5f64.powi(squarings);
    powers[..size].iter_mut().for_each(|each| *each *= scale);
    for count in 1..POWERS {
        let (known, following) = powers.split_at_mut(count * size);
        multiply(&known[..size], &known[(count - 1) * size..], &mut following[..size], Write::Overwrite);
    }

    combine(result, powers, &INVERSE_FACTORIALS[DEGREE - POWERS..], n);
    for coefficients in INVERSE_FACTORIALS[..DEGREE - POWERS].chunks_exact(POWERS).rev() {
        combine(next, powers, coefficients, n);
        multiply(&powers[(POWERS - 1) * size..], result, next, Write::Accumulate);
        swap(&mut result, &mut next);
    }
    for _ in 0..squarings {
        multiply(result, result, next, Write::Overwrite);
        swap(&mut result, &mut next);
    }
    result
}
