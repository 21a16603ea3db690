//! The products against plain loops, on small integers so that every sum is exact.

use super::*;

/// Around the heights of the tiles, and the count from which `b` is copied.
const ROWS: [usize; 9] = [1, 2, 3, 5, 8, 14, 16, 17, 26];

/// Each is a width and a depth. They give one tile, edges, several blocks of columns, and several pieces of depth.
const SIZES: [[usize; 2]; 9] =
    [[1, 1], [7, 17], [16, 96], [24, 5], [40, 33], [64, 96], [131, 96], [300, 16], [20, 2 * DEPTH + 3]];

fn numbers<T: Real>(len: usize, seed: usize) -> Vec<T> {
    (0..len).map(|index| T::from_f64(((index * seed + index / 7) % 11) as f64 - 5.0)).collect()
}

/// Rows `stride` apart, with every third left out if they are scattered.
fn starts(count: usize, stride: usize, is_scattered: bool) -> Vec<usize> {
    (0..).filter(|row| !is_scattered || row % 3 != 1).map(|row| row * stride).take(count).collect()
}

fn check<T: Real>(set: InstructionSet, rows: usize, [width, depth]: [usize; 2], is_scattered: bool) {
    let padded = width.next_multiple_of(set.lanes::<T>());
    let (a, b) = (numbers::<T>(2 * rows * depth, 3), numbers::<T>(2 * depth * padded, 5));
    let [of_a, of_b, of_c] = [(rows, depth), (depth, padded), (rows, width)]
        .map(|(count, stride)| starts(count, stride, is_scattered));
    let before = numbers::<T>(2 * rows * width, 7);
    let expected = |write, term: &dyn Fn(usize, usize, usize) -> T| {
        let mut c = before.clone();
        for (row, col) in (0..rows * width).map(|index| (index / width, index % width)) {
            let to = &mut c[of_c[row] + col];
            let earlier = if write == Write::Accumulate { *to } else { T::ZERO };
            *to = (0..depth).fold(earlier, |sum, k| sum + term(row, k, col));
        }
        c
    };
    let case = format!("{set:?}, {rows} x {depth} x {width}, scattered: {is_scattered}");
    // Waiting requests cut the depth into stretches.
    let busy = || {
        let mut ahead = Ahead::default();
        ahead.push(&b, 0, std::iter::once(0..9), [64; 2]);
        ahead
    };

    for write in [Write::Overwrite, Write::Accumulate] {
        let mut c = before.clone();
        let (left, right) =
            (Rows { data: &a, starts: &of_a }, Strided { data: &b, count: depth, stride: padded });
        multiply(set, left, right, RowsMut { data: &mut c, starts: &of_c, width }, write, &mut busy());
        assert!(c == expected(write, &|row, k, col| a[of_a[row] + k] * b[k * padded + col]), "{case}");
    }

    let (mut c, room) = (before.clone(), &mut AlignedVec::default());
    let (left, right) = (Strided { data: &a, count: depth, stride: rows }, Rows { data: &b, starts: &of_b });
    add_transposed(set, left, right, RowsMut { data: &mut c, starts: &of_c, width }, room, &mut busy());
    assert!(c == expected(Write::Accumulate, &|row, k, col| a[k * rows + row] * b[of_b[k] + col]), "{case}");
}

#[test]
fn products_are_exact_and_leave_other_rows_alone() {
    for set in InstructionSet::available() {
        for (rows, size) in ROWS.into_iter().flat_map(|rows| SIZES.map(|size| (rows, size))) {
            for is_scattered in [false, true] {
                check::<f32>(set, rows, size, is_scattered);
                check::<f64>(set, rows, size, is_scattered);
            }
        }
    }
}
