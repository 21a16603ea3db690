//! GFLOP/s of the small matrix product on one core: `cargo run --release --example matmul_speed`.

use std::hint::black_box;
use std::time::Instant;

use blocksparse_simd::{Matrix, MatrixMut, Packed, Scratch, Write, matmul, matmul_packed};

fn gflops([m, k, n]: [usize; 3], mut run: impl FnMut()) -> f64 {
    let repeats = 20_000_000 / (m * k * n + 1000) + 1;
    let mut round = || {
        let start = Instant::now();
        (0..repeats).for_each(|_| run());
        start.elapsed().as_secs_f64()
    };
    (2 * m * k * n * repeats) as f64 / (0..7).map(|_| round()).fold(f64::INFINITY, f64::min) / 1e9
}

fn main() {
    println!("   m    k    n   packed      a b    a b'    a' b");
    let shapes = [1, 2, 3, 4, 8, 16, 64].into_iter().flat_map(|m| [[m, 128, 384], [m, 32, 32]]);
    for shape @ [m, k, n] in shapes.chain([[128, 512, 384], [1024, 256, 256], [16, 50, 50], [64, 64, 1]]) {
        let (a, b, mut c) = (vec![1.0f32; m * k], vec![1.0f32; k * n], vec![0.0f32; m * n]);
        let (a_rows, a_cols) = (Matrix::row_major(&a, [m, k]), Matrix::new(&a, [m, k], [1, m]));
        let (b_rows, b_cols) = (Matrix::row_major(&b, [k, n]), Matrix::new(&b, [k, n], [1, k]));
        let (packed, mut scratch) = (Packed::new(b_rows), Scratch::default());
        let speed = gflops(shape, || {
            matmul_packed(black_box(a_rows), &packed, MatrixMut::row_major(&mut c, [m, n]), Write::Overwrite);
        });
        print!("{m:4} {k:4} {n:4} {speed:8.1}");
        for (a, b) in [(a_rows, b_rows), (a_rows, b_cols), (a_cols, b_rows)] {
            let speed = gflops(shape, || {
                matmul(
                    black_box(a),
                    b,
                    MatrixMut::row_major(&mut c, [m, n]),
                    Write::Accumulate,
                    &mut scratch,
                );
            });
            print!("{speed:8.1}");
        }
        println!();
    }
}
