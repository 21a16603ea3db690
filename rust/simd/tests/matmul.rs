//! Every instruction set against a plain triple loop, at sizes below, at and above each tile edge.

use blocksparse_simd::{
    InstructionSet, Matrix, MatrixMut, Packed, Real, Scratch, Write, matmul, matmul_packed,
};

/// Small integers, whose products are exact in any order.
fn integers<T: Real>(len: usize, seed: usize) -> Vec<T> {
    (0..len).map(|index| T::from_f64(((index * index + seed * index) % 11) as f64 - 5.0)).collect()
}

/// Row-major, column-major, padded, gapped, and expanded along either axis.
fn layouts([rows, cols]: [usize; 2]) -> [[usize; 2]; 6] {
    [[cols, 1], [1, rows], [cols + 3, 1], [2 * cols, 2], [0, 1], [1, 0]]
}

fn check<T: Real>([m, k, n]: [usize; 3], case: usize) {
    let (a_data, b_data) = (integers::<T>(2 * m * (k + 3) + k, 1), integers::<T>(2 * k * (n + 3) + n, 2));
    let mut scratch = Scratch::default();
    for (a_layout, b_layout) in [(0, 0), (0, 1), (1, 0), (case % 6, case / 6 % 6)] {
        let a = Matrix::new(&a_data, [m, k], layouts([m, k])[a_layout]);
        let b = Matrix::new(&b_data, [k, n], layouts([k, n])[b_layout]);
        let stride = n + case % 2;
        for (write, before) in [(Write::Overwrite, T::nan()), (Write::Accumulate, T::ONE)] {
            let mut results = [vec![before; m * stride], vec![before; m * stride]];
            matmul(a, b, MatrixMut::new(&mut results[0], [m, n], stride), write, &mut scratch);
            matmul_packed(a, &Packed::new(b), MatrixMut::new(&mut results[1], [m, n], stride), write);
            for (i, j) in (0..m).flat_map(|i| (0..stride).map(move |j| (i, j))) {
                let start = if write == Write::Accumulate || j == n { before } else { T::ZERO };
                let depth = if j == n { 0 } else { k };
                let expected = (0..depth).fold(start, |sum, l| sum + a.get(i, l) * b.get(l, j));
                for got in results.iter().map(|result| result[i * stride + j]) {
                    let agrees = got == expected || (got.is_nan() && expected.is_nan());
                    assert!(
                        agrees,
                        "{m} x {k} x {n}, layouts {a_layout} {b_layout}, at {i} {j}: {got}, not {expected}"
                    );
                }
            }
        }
    }
}

#[test]
fn products_equal_the_triple_loop() {
    let small = (0..=15).flat_map(|m| {
        [0, 1, 7, 8, 19].into_iter().flat_map(move |k| [0, 1, 3, 8, 9, 16, 23, 32, 47, 65].map(|n| [m, k, n]))
    });
    let blocked = [[1, 300, 290], [13, 257, 130], [40, 520, 1], [14, 20, 1100], [70, 3, 1], [512, 64, 257]];
    let ragged = (1..=33).flat_map(|n| [[5, 35 - n, n], [21, 2 + n, n]]);
    for set in InstructionSet::available() {
        set.select();
        for (case, shape) in small.clone().chain(blocked).chain(ragged.clone()).enumerate() {
            check::<f32>(shape, case);
            check::<f64>(shape, case + 1);
        }
    }
}

#[test]
#[should_panic(expected = "overruns")]
fn a_view_past_its_slice_is_refused() {
    Matrix::new(&[0.0f32; 6], [2, 3], [4, 1]);
}

#[test]
#[should_panic(expected = "overruns")]
fn strides_that_overflow_are_refused() {
    Matrix::new(&[0.0f32; 6], [3, 3], [usize::MAX / 2 + 1, 1]);
}
