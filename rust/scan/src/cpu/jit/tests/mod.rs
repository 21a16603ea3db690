//! One table for every instruction set: each must do what the interpreter does, and touch nothing else.

mod case;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use self::case::Case;
use crate::cpu::Target;
use crate::cpu::kernel::Operand;
use crate::error::Error;
use crate::ir::Elementwise::{self, *};
use crate::ir::{DType, Reduction};

const DTYPES: [DType; 3] = [DType::F32, DType::F64, DType::I64];

/// Below, at and above each width from 2 to 16 lanes; then long enough for a loop, with and without a remainder.
const LENGTHS: [usize; 16] = [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 31, 33, 384, 423];

/// Formulas with a multiply-add in them, which may round once or twice.
const APPROXIMATE: [Elementwise; 17] =
    [Pow, Exp, Expm1, Log, Log1p, Tanh, Sin, Cos, Atan, Erf, Asin, Acos, Atan2, Sinh, Cosh, Asinh, Acosh];

#[rustfmt::skip]
const EXACT: [Elementwise; 32] = [
    Copy, Neg, Abs, Add, Sub, Mul, Div, Fmod, Max, Min, Eq, Ne, Lt, Le, Select, Sqrt, Floor, Ceil, Trunc, Round, Copysign,
    Erfc, Lgamma, Digamma, RoundHalf, RoundBfloat,
    And, Or, Xor, Shl, Shr, Index,
];

#[rustfmt::skip]
const FLOATS: [f64; 23] = [
    0.3, -0.0, 1.0, f64::NAN, -2.5, 1e-40, f64::INFINITY, 0.0, 1.5, -1.0, 1e9, -0.7, 88.0, f64::NEG_INFINITY, 3.0, -95.0,
    0.5, 1e-310, 65520.0, -1e30, 7.25, 1.569, 1e300,
];

const INTEGERS: [i64; 13] =
    [3, -1, 0, 1, i64::MAX, 63, -7, 1 << 32, i64::MIN, 64, 0x1234_5678_9abc_def1, 2, -(1 << 31)];

/// Awkward values. With a different `pace` for each argument, a long run pairs most with most.
fn awkward(dtype: DType, pace: usize) -> impl Fn(usize) -> u64 {
    move |at| match dtype {
        DType::I64 => INTEGERS[(at + pace * (1 + at / INTEGERS.len())) % INTEGERS.len()].cast_unsigned(),
        _ => dtype.bits(FLOATS[(at + pace * (1 + at / FLOATS.len())) % FLOATS.len()]),
    }
}

#[test]
fn operations_agree_on_awkward_values() {
    for (map, dtype) in EXACT.into_iter().chain(APPROXIMATE).flat_map(|map| DTYPES.map(|dtype| (map, dtype)))
    {
        for length in LENGTHS.into_iter().filter(|_| map.suits(dtype)) {
            let mut case = Case::new(dtype);
            let result = case.over(&[length]).small_numbers(&[1], 0);
            let terms = [0, 1, 2].map(|position| {
                let bits = awkward(dtype, position);
                let without_faults = |at: usize| match (dtype, map, position) {
                    (DType::I64, Div | Fmod, 1) => bits(at).max(1),
                    (_, Index, 0) => bits(at) % 5,
                    (_, Index, 1) => 5,
                    _ => bits(at + length),
                };
                let argument = case.buffer(&[1], 0, without_faults);
                case.load(&argument)
            });
            let value = case.apply(map, &terms);
            case.store(&result, value);
            let (name, epsilon) =
                (format!("{map:?} of {length}"), if dtype == DType::F32 { 1e-6 } else { 2e-15 });
            let is_close = |a: f64, b: f64| {
                a.is_sign_negative() == b.is_sign_negative()
                    && (a - b).abs() <= epsilon * a.abs().min(b.abs())
            };
            match map {
                Max | Min => case.check_values(&name),
                _ if APPROXIMATE.contains(&map) => case.check_with(&name, is_close),
                _ => case.check(&name),
            }
        }
    }
}

#[test]
fn quotients_and_remainders_are_exact() {
    let mut rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for (dtype, map) in DTYPES.into_iter().flat_map(|dtype| [(dtype, Div), (dtype, Fmod)]) {
        // Dividends next to a multiple of the divisor, where a rounded quotient is one too large.
        let mut pair = |at: u64| {
            let [divisor, times] = [(); 2].map(|()| (rng.next_u64() >> (10 + rng.next_u32() % 54)) + 1);
            let tenth = divisor as f64 / 10.0;
            match dtype {
                DType::I64 => [divisor.wrapping_mul(times).wrapping_add(at % 3).wrapping_sub(1), divisor],
                _ => [dtype.bits(tenth * times as f64) + at % 3 - 1, dtype.bits(tenth)],
            }
        };
        let (pairs, mut case): (Vec<[u64; 2]>, _) = ((0..20_000).map(&mut pair).collect(), Case::new(dtype));
        let result = case.over(&[pairs.len()]).small_numbers(&[1], 0);
        let terms = [0, 1].map(|position| {
            let argument = case.buffer(&[1], 0, |at| pairs[at][position]);
            case.load(&argument)
        });
        let value = case.apply(map, &terms);
        case.store(&result, value);
        case.check(&format!("{map:?}"));
    }
}

#[test]
fn strided_loads_and_stores_touch_only_their_elements() {
    for (dtype, length) in DTYPES.into_iter().flat_map(|dtype| LENGTHS.map(|length| (dtype, length))) {
        for (from, to) in [(0, 1), (1, 3), (2, 1), (-1, 1), (1, -1), (-3, 2), (1100, 1)] {
            let mut case = Case::new(dtype);
            let source = case.over(&[length]).buffer(&[from], 0, |at| dtype.bits(at as f64 + 10.0));
            let (target, value) = (case.small_numbers(&[to], 0), case.load(&source));
            case.store(&target, value);
            case.check(&format!("{length} elements from stride {from} to stride {to}"));
        }
    }
}

#[test]
fn folds_agree_along_and_across_the_lanes() {
    let folds = [Reduction::Sum, Reduction::Prod, Reduction::Max, Reduction::Min];
    for (dtype, length) in DTYPES.into_iter().flat_map(|dtype| LENGTHS.map(|length| (dtype, length))) {
        let row = length as isize;
        for (number, rows) in [1, 2, 3, 7, 16, 37].into_iter().enumerate() {
            for (layout, kept) in [[0, 0, 0], [0, 0, 1], [0, 1, 0], [1, 2, 0], [row, 0, 1]].iter().enumerate()
            {
                let (mut case, choice) = (Case::new(dtype), number + layout + length);
                let source =
                    case.over(&[2, rows, length]).small_numbers(&[rows as isize * row + 1, row, 1], 0);
                let (weights, mut value) = (case.small_numbers(&[0, 0, 1], 0), case.load(&source));
                let (fold, factor) = (folds[choice % 4], case.load(&weights));
                if fold == Reduction::Prod {
                    // Signs, whose product cannot overflow.
                    let signs = [case.apply(Lt, &[value, factor]), case.literal(-1.0), case.literal(1.0)];
                    value = case.apply(Select, &signs);
                }
                let [total, dot] = [(); 2].map(|()| case.small_numbers(kept, 0));
                case.fold(&total, fold, value, None, choice % 3 == 0);
                case.fold(&dot, Reduction::Sum, value, Some(factor), choice % 3 == 1);
                case.check_values(&format!("{fold:?} of {rows} rows of {length} to strides {kept:?}"));
            }
        }
    }
}

#[test]
fn a_nan_wins_a_fold_wherever_it_is() {
    for (dtype, fold) in [(DType::F32, Reduction::Max), (DType::F64, Reduction::Min)] {
        for (length, at) in
            LENGTHS.into_iter().flat_map(|length| [0, length / 2, length - 1].map(|at| (length, at)))
        {
            let mut case = Case::new(dtype);
            let source = case
                .over(&[length])
                .buffer(&[1], 0, |each| dtype.bits(if each == at { f64::NAN } else { 1.0 }));
            let (total, value) = (case.small_numbers(&[0], 0), case.load(&source));
            case.fold(&total, fold, value, None, false);
            case.check(&format!("NaN at {at} of {length}"));
        }
    }
}

/// The slots that a step reads and writes of a carry.
fn carry(case: &mut Case, step: isize) -> (Operand, Operand) {
    let first = case.small_numbers(&[1], step);
    let second = Operand { offset: first.offset + step, ..first.clone() };
    if case.descending { (second, first) } else { (first, second) }
}

#[test]
fn carries_pass_from_step_to_step() {
    for (dtype, length) in DTYPES.into_iter().flat_map(|dtype| LENGTHS.map(|length| (dtype, length))) {
        for (descending, step) in [(false, 0), (false, length), (true, 0), (true, length)] {
            let mut case = Case { slots: 7, descending, ..Case::new(dtype) };
            let input = case.over(&[length]).small_numbers(&[1], length as isize);
            let carries = [(); 3].map(|()| carry(&mut case, step as isize));
            let [a, b, c] = carries.each_ref().map(|(old, _)| case.load(old));
            let (x, temporary) = (case.load(&input), case.small_numbers(&[1], 0));
            let sum = case.apply(Add, &[c, x]);
            // The first two change places, and the third comes by way of another nest.
            [(&carries[0].1, b), (&carries[1].1, a), (&temporary, sum)]
                .into_iter()
                .for_each(|(to, value)| case.store(to, value));
            let terms = [case.over(&[length]).load(&temporary), case.load(&carries[0].1)];
            let value = case.apply(Sub, &terms);
            case.store(&carries[2].1, value);
            case.check(&format!("carries of {length}, {step} apart, descending: {descending}"));
        }
    }
}

#[test]
fn a_store_to_part_of_a_value_is_seen_by_later_loads() {
    for (length, step) in LENGTHS.into_iter().flat_map(|length| [(length, 0), (length, length as isize)]) {
        let mut case = Case { slots: 5, ..Case::new(DType::F32) };
        let (old, new) = carry(case.over(&[length]), step);
        let terms = [case.load(&old), case.literal(1.0)];
        let value = case.apply(Add, &terms);
        case.store(&new, value);
        // The second moves at another pace, and meets the carry only in some slots.
        for (pace, offset) in [(step, length as isize / 2), (step / 2, step)] {
            let value = case.over(&[1]).literal(9.0);
            case.store(
                &Operand { offset: new.offset + offset, step: pace, strides: vec![0], ..new.clone() },
                value,
            );
        }
        let (copy, value) = (case.over(&[length]).small_numbers(&[1], length as isize), case.load(&new));
        case.store(&copy, value);
        case.check(&format!("a carry of {length}, {step} apart"));
    }
}

/// Random arithmetic whose values all stay alive to the end, on operands that each need a pointer.
fn crowded(rng: &mut TestRng, dtype: DType, length: usize, terms: usize) -> Case {
    let mut case = Case { slots: 2, ..Case::new(dtype) };
    case.over(&[3, length]);
    let (mut values, mut pick) = (vec![case.literal(2.0)], |end: usize| rng.next_u32() as usize % end);
    let maps =
        [Add, Sub, Mul, Lt, Le, Eq, Ne, Select, Select, Max, Min, Neg, Abs, Floor, Erfc, Fmod, Shr, Xor];
    while values.len() < terms {
        let (map, row) = (maps[pick(maps.len())], (length + pick(3)) as isize);
        if pick(4) == 0 {
            let source = case.small_numbers(&[row, pick(5).min(1) as isize], pick(40) as isize);
            values.push(case.load(&source));
        } else if map.suits(dtype) && (map, dtype) != (Fmod, DType::I64) {
            let arguments = [(); 3].map(|()| values[pick(values.len())]);
            values.push(case.apply(map, &arguments));
        }
    }
    let last = values[terms - 1];
    for value in values {
        let (result, both) = (case.small_numbers(&[length as isize, 1], 0), case.apply(Sub, &[value, last]));
        case.store(&result, both);
    }
    case
}

#[test]
fn values_and_pointers_may_outnumber_the_registers() {
    let mut rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for (dtype, length) in DTYPES.into_iter().flat_map(|dtype| LENGTHS.map(|length| (dtype, length))) {
        for terms in [3, 6, 12, 40, if length == 17 { 1500 } else { 150 }] {
            crowded(&mut rng, dtype, length, terms).check_values(&format!("{terms} terms over {length}"));
        }
    }
}

#[test]
fn integer_faults_come_from_exactly_the_lanes_in_use() {
    for (length, map) in LENGTHS.into_iter().flat_map(|length| [Div, Fmod, Index].map(|map| (length, map))) {
        for bad in [0, length - 1, length] {
            let mut case = Case::new(DType::I64);
            let first = case.over(&[length]).buffer(&[1], 1, |_| 3);
            let second = case.buffer(&[1], 1, |at| if at == bad { 0 } else { 4 });
            let terms = [case.load(&first), case.load(&second)];
            // Nothing uses the result.
            case.apply(map, &terms);
            let result = case.small_numbers(&[1], 0);
            case.store(&result, terms[0]);
            for target in Target::available() {
                let is_fault = matches!(case.run(target), Err(Error::Fault(_)));
                assert_eq!(is_fault, bad < length, "{map:?} of {length}, bad at {bad}, {target}");
            }
        }
    }
}

#[test]
#[cfg(target_pointer_width = "64")]
fn an_arena_may_be_larger_than_a_displacement_reaches() {
    const FAR: isize = (1 << 28) + 1001;
    for (domain, strides) in [([2, 19], [FAR, 1]), ([1, 2], [0, FAR]), ([2, 400], [FAR, 1])] {
        let mut case = Case::new(DType::I64);
        let near = case.over(&domain).small_numbers(&[400, 1], 0);
        let far = Operand { offset: 1000, strides: strides.to_vec(), ..near.clone() };
        let beyond = Operand { offset: FAR + 2000, ..near.clone() };
        let value = case.load(&near);
        case.store(&far, value);
        let value = case.over(&domain).load(&far);
        case.store(&beyond, value);
        let ends = Target::available().map(|target| {
            // Only the pages that are touched take memory.
            let mut arena = memmap2::MmapMut::map_anon(8 * (FAR as usize + 3000)).unwrap();
            bytemuck::cast_slice_mut(&mut arena)[..case.arena.len()].copy_from_slice(&case.arena);
            case.run_in(&mut arena, target).unwrap();
            [&arena[..8 * 3000], &arena[8 * FAR as usize..]].concat()
        });
        let ends: Vec<Vec<u8>> = ends.collect();
        assert!(ends.iter().all(|each| *each == ends[0]), "{domain:?} with strides {strides:?}");
    }
}
