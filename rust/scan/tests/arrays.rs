//! Copies between arrays whose axes lie in different orders.

use blocksparse_scan::{Array, ArrayMut, DType};
use blocksparse_simd::InstructionSet;
use bytemuck::Pod;

/// `bits` are those of signalling NaNs, which a copy by way of floats must keep.
fn check_transposed<T: Pod + PartialEq + std::fmt::Debug>(dtype: DType, bits: impl Fn(usize) -> T) {
    const EXTENTS: [usize; 12] = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 35];
    for (rows, columns) in EXTENTS.into_iter().flat_map(|rows| EXTENTS.map(|columns| (rows, columns))) {
        let (shape, stride) = ([rows, columns], rows + 3);
        let source: Vec<T> = (0..columns * stride).map(&bits).collect();
        let mut copy = vec![T::zeroed(); rows * columns];
        let transposed = Array::new(dtype, &source, &shape, &[1, stride]);
        ArrayMut::new(dtype, &mut copy, &shape).copy_from(&transposed).unwrap();
        let expected: Vec<T> =
            (0..copy.len()).map(|at| source[at / columns + at % columns * stride]).collect();
        assert_eq!(copy, expected, "{shape:?}");
    }
}

/// The source ends at its last element, as that of the imaginary parts of complex numbers does.
fn check_alternate<T: Pod + PartialEq + std::fmt::Debug>(dtype: DType, bits: impl Fn(usize) -> T) {
    for len in 1..70 {
        let source: Vec<T> = (0..2 * len - 1).map(&bits).collect();
        let mut copy = vec![T::zeroed(); len];
        let alternate = Array::new(dtype, &source, &[len], &[2]);
        ArrayMut::new(dtype, &mut copy, &[len]).copy_from(&alternate).unwrap();
        assert_eq!(copy, source.into_iter().step_by(2).collect::<Vec<_>>(), "{len}");
    }
}

#[test]
fn a_copy_keeps_every_bit_at_sizes_around_each_vector_width() {
    for set in InstructionSet::available() {
        set.select();
        let (single, double) = (|at| 0x7f80_0001 + at as u32, |at| 0x7ff0_0000_0000_0001 + at as i64);
        check_transposed(DType::F32, single);
        check_transposed(DType::I64, double);
        check_alternate(DType::F32, single);
        check_alternate(DType::I64, double);
    }
}
