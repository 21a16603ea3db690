//! Every kernel against the dense product, on every instruction set, at sizes around each tile's edge.

use blocksparse_linear::{Layout, LayoutError, forward, grad_input, grad_weight};
use blocksparse_simd::{InstructionSet, Matrix, Real, ScopedThreads};

/// Small whole numbers, whose sums are exact in any order.
fn numbers<T: Real>(len: usize, seed: usize) -> Vec<T> {
    (0..len).map(|index| T::from_f64(((index + seed) * 2_654_435_761 % 1009 % 7) as f64 - 3.0)).collect()
}

fn check<T: Real>(rows: usize, [outputs, inputs]: [usize; 2], block: usize, seed: usize) {
    let case = format!("{rows} rows, {outputs} x {inputs}, block {block}, {:?}", InstructionSet::current());
    let tiles: Vec<[i64; 2]> = (0..outputs.div_ceil(block))
        .flat_map(|row| (0..inputs.div_ceil(block)).map(move |col| [row, col]))
        .filter(|[row, col]| !(row * 7 + col * 3 + seed).is_multiple_of(5) && !(row + seed).is_multiple_of(6))
        .map(|tile| tile.map(|index| index as i64))
        .collect();
    let layout = Layout::new(&tiles, block, [outputs, inputs]).unwrap();
    let (x, grad, bias) = (numbers::<T>(rows * inputs, 1), numbers(rows * outputs, 2), numbers(outputs, 3));
    let view = |data, cols| match seed % 4 {
        0 => Matrix::new(data, [rows, cols], [1, rows]),
        _ => Matrix::row_major(data, [rows, cols]),
    };
    let (x, grad) = (view(&x, inputs), view(&grad, outputs));

    let mut weight = numbers::<T>(layout.weight_len(), 4);
    let mut expected = [bias.repeat(rows), vec![T::ZERO; rows * inputs], vec![T::ZERO; weight.len()]];
    for (place, weight) in weight.iter_mut().enumerate() {
        let [row, col] = tiles[place / (block * block)].map(|index| index as usize * block);
        let (output, input) = (row + place / block % block, col + place % block);
        if output >= outputs || input >= inputs {
            *weight = T::nan();
            continue;
        }
        for row in 0..rows {
            let terms = [
                (row * outputs + output, *weight * x.get(row, input)),
                (row * inputs + input, *weight * grad.get(row, output)),
                (place, grad.get(row, output) * x.get(row, input)),
            ];
            for (sums, (place, term)) in expected.iter_mut().zip(terms) {
                sums[place] += term;
            }
        }
    }

    let threads = ScopedThreads(1 + seed % 3);
    let mut found = expected.clone().map(|result| vec![T::nan(); result.len()]);
    forward(&layout, x, &weight, Some(&bias), &mut found[0], &threads);
    grad_input(&layout, grad, &weight, &mut found[1], &threads);
    grad_weight(&layout, grad, x, &mut found[2], &threads);
    for (name, (found, expected)) in
        ["forward", "grad_input", "grad_weight"].iter().zip(found.iter().zip(&expected))
    {
        assert!(found == expected, "{name} is wrong for {case}");
    }
}

#[test]
fn kernels_equal_the_dense_product() {
    for set in InstructionSet::available() {
        set.select();
        let mut seed = 0;
        for block in [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 32, 48] {
            for rows in [0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 23, 24, 25, 33, 49, 64, 65, 127, 128, 129] {
                seed += 1;
                let shape = [2 * block + seed % 3 - 1, 3 * block + seed / 3 % 3 - 1];
                check::<f32>(rows, shape, block, seed);
                check::<f64>(rows, shape, block, seed);
            }
        }
        // Empty sides, lines longer than a pass, and enough work for threads to share rows, lines and tiles.
        let large = [(2, [700, 650], 32), (30, [300, 310], 8), (1500, [40, 45], 16), (60, [170, 200], 2)];
        for (rows, shape, block) in [(2, [0, 9], 8), (2, [9, 0], 8), (9, [5, 6], 64)].into_iter().chain(large)
        {
            (1..3).for_each(|seed| check::<f32>(rows, shape, block, seed));
        }
    }
}

#[test]
fn a_damaged_layout_is_refused() {
    let error = |tiles: &[[i64; 2]]| Layout::new(tiles, 4, [8, 9]).unwrap_err();
    for tile in [[2, 0], [0, 3], [-1, 0], [0, i64::MIN], [i64::MAX, 0], [0, 1 << 32]] {
        assert_eq!(error(&[tile]), LayoutError::OutOfRange { index: 0, tile, blocks: [2, 3] });
    }
    for tile in [[1, 1], [1, 0], [0, 2]] {
        assert_eq!(error(&[[1, 1], tile]), LayoutError::Unsorted { index: 1, tile });
    }
    assert_eq!(Layout::new(&[], 0, [1, 1]).unwrap_err(), LayoutError::ZeroBlock);
    assert_eq!(Layout::new(&[], 1, [usize::MAX, 1]).unwrap_err(), LayoutError::TooLarge);
}
