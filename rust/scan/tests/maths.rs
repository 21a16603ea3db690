//! Holds each vector function to the error bound that `kernel/maths/` states, against the C library.

mod common;

use blocksparse_simd::InstructionSet;
use serde_json::json;

const POINTS: usize = 20_001;

/// The function `name` of `count` points. The second argument of `atan2` takes them from the other end.
fn apply(
    kind: &str,
    name: &str,
    count: usize,
    set: InstructionSet,
    point: &dyn Fn(usize) -> f64,
) -> Vec<f64> {
    let access = json!({"offset": 0, "strides": [1]});
    let reads = [
        json!({"node": 0, "access": access}),
        json!({"node": 0, "access": {"offset": count - 1, "strides": [-1]}}),
    ];
    let reads = &reads[..if name == "atan2" { 2 } else { 1 }];
    let write = json!({"op": {"map": name}, "domain": [count], "reads": reads, "place": access});
    let nodes =
        json!([{"kind": kind, "shape": [count]}, {"kind": kind, "shape": [count], "writes": [write]}]);
    let program =
        json!({"nodes": nodes, "carries": [], "slices": [0], "constants": [], "stacks": [1], "sums": []});
    common::run(&program, 1, set, &|_, index| point(index)).unwrap().remove(0)
}

/// The largest error on `range`, in units of the last place of the true value, or of `floor` if that is larger.
fn worst_error(
    kind: &str,
    name: &str,
    exact: fn(f64) -> f64,
    range: [f64; 2],
    floor: f64,
    set: InstructionSet,
) -> f64 {
    let (epsilon, tiny) = if kind == "f32" {
        (f32::EPSILON.into(), f32::MIN_POSITIVE.into())
    } else {
        (f64::EPSILON, f64::MIN_POSITIVE)
    };
    let round = |value: f64| if kind == "f32" { (value as f32).into() } else { value };
    let point = |index: usize| {
        let (share, [low, high]) = (index as f64 / (POINTS - 1) as f64, range);
        // A range that keeps its sign is covered evenly in the exponent.
        round(if low > 0.0 {
            (low.ln() + share * (high.ln() - low.ln())).exp()
        } else {
            low + share * (high - low)
        })
    };
    let results = apply(kind, name, POINTS, set, &point);
    let error = |(index, &result): (usize, &f64)| {
        let truth = exact(point(index));
        if result == round(truth) {
            0.0
        } else {
            (result - truth).abs() / (truth.abs().max(floor).max(tiny) * epsilon)
        }
    };
    results.iter().enumerate().map(error).max_by(f64::total_cmp).unwrap()
}

/// A name, the C library's function, ranges to test on, and the size below which the absolute error counts.
type Function = (&'static str, fn(f64) -> f64, &'static [[f64; 2]], f64);

const FUNCTIONS: [Function; 15] = [
    ("exp", f64::exp, &[[-1.0, 1.0], [-110.0, 90.0], [-750.0, 712.0]], 0.0),
    ("expm1", f64::exp_m1, &[[-2.0, 2.0], [1e-30, 1.0], [-50.0, 90.0], [600.0, 712.0]], 0.0),
    ("log", f64::ln, &[[0.5, 2.0], [1e-44, 1e38], [1e-320, 1e308]], 0.0),
    ("log1p", f64::ln_1p, &[[-1.0, 1.0], [1e-30, 1e30]], 0.0),
    ("tanh", f64::tanh, &[[-25.0, 25.0], [1e-30, 2.0]], 0.0),
    ("sinh", f64::sinh, &[[-3.0, 3.0], [1e-30, 2.0], [-91.0, 91.0], [600.0, 712.0]], 0.0),
    ("cosh", f64::cosh, &[[-3.0, 3.0], [-91.0, 91.0], [600.0, 712.0]], 0.0),
    ("asinh", libm::asinh, &[[-4.0, 4.0], [1e-30, 1e38]], 0.0),
    // `libm` gives a number for some large negative arguments.
    (
        "acosh",
        |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) },
        &[[1.0, 1.001], [1.0, 4.0], [1.0, 1e38]],
        0.0,
    ),
    ("erf", libm::erf, &[[-6.0, 6.0], [1e-30, 2.0]], 0.0),
    ("sin", f64::sin, &[[-7.0, 7.0], [1.0, 1e4], [1e3, 1e30]], 0.01),
    ("cos", f64::cos, &[[-7.0, 7.0], [1.0, 1e4], [1e3, 1e30]], 0.01),
    ("atan", f64::atan, &[[-4.0, 4.0], [1e-30, 1e30]], 0.0),
    ("asin", f64::asin, &[[-1.0, 1.0], [1e-30, 1.0], [0.999, 1.0]], 0.0),
    ("acos", f64::acos, &[[-1.0, 1.0], [0.999, 1.0]], 0.0),
];

#[test]
fn functions_are_within_four_units_in_the_last_place() {
    for (name, exact, ranges, floor) in FUNCTIONS {
        for (set, kind) in InstructionSet::available().flat_map(|set| [(set, "f32"), (set, "f64")]) {
            for &range in ranges {
                let error = worst_error(kind, name, exact, range, floor, set);
                assert!(error <= 4.0, "{name} of {kind} on {range:?} with {set:?} is off by {error}");
            }
        }
    }
}

const EDGES: [f64; 12] =
    [-0.0, 0.0, 1.0, -1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, -2.0, 0.375, -1048576.0, 3.0, -0.625];

/// Zeros must agree in their sign too.
fn agree(dtype: &str, found: f64, truth: f64) -> bool {
    let (truth, epsilon) =
        if dtype == "f32" { ((truth as f32).into(), f32::EPSILON.into()) } else { (truth, f64::EPSILON) };
    found.to_bits() == truth.to_bits()
        || found.is_nan() && truth.is_nan()
        || (found / truth - 1.0).abs() <= 4.0 * epsilon
}

#[test]
fn zeros_infinities_and_points_outside_the_domain_are_as_in_the_c_library() {
    for (name, exact, ..) in FUNCTIONS {
        for (set, dtype) in InstructionSet::available().flat_map(|set| [(set, "f32"), (set, "f64")]) {
            // A few numbers and many are compiled differently.
            for count in [2, EDGES.len(), 200] {
                let point = |index: usize| EDGES[index % EDGES.len()];
                for (index, found) in apply(dtype, name, count, set, &point).into_iter().enumerate() {
                    let x = point(index);
                    assert!(
                        agree(dtype, found, exact(x)),
                        "{name}({x:?}) of {dtype} with {set:?} is {found:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn atan2_is_right_in_every_quadrant_and_on_every_axis() {
    let around = (0..2000)
        .map(|turn| f64::from(turn).sin_cos())
        .map(|(y, x)| [y, x].map(|each| f64::from(each as f32)));
    let pairs: Vec<[f64; 2]> = EDGES.into_iter().flat_map(|y| EDGES.map(|x| [y, x])).chain(around).collect();
    let points: Vec<f64> = pairs.iter().map(|[y, _]| *y).chain(pairs.iter().rev().map(|[_, x]| *x)).collect();
    for (set, dtype) in InstructionSet::available().flat_map(|set| [(set, "f32"), (set, "f64")]) {
        for (&[y, x], found) in pairs.iter().zip(apply(dtype, "atan2", points.len(), set, &|at| points[at])) {
            assert!(
                agree(dtype, found, y.atan2(x)),
                "atan2({y:?}, {x:?}) of {dtype} with {set:?} is {found:?}"
            );
        }
    }
}

#[test]
fn the_shortcuts_of_a_small_step_change_no_bit() {
    let point = |index: usize| {
        [1.5706, 1.57, -1.5699, 1.5709][index % 4] * (1 + index / 8) as f64 + 1e-5 * index as f64
    };
    for (set, dtype) in InstructionSet::available().flat_map(|set| [(set, "f32"), (set, "f64")]) {
        let together = apply(dtype, "sin", 400, set, &point);
        for (index, &expected) in together.iter().enumerate().take(40) {
            assert_eq!(apply(dtype, "sin", 1, set, &|_| point(index)), [expected], "{dtype} with {set:?}");
        }
    }
}
