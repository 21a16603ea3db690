//! Seeded random programs. Sound ones must equal a naive evaluation; damaged ones must be refused or run harmlessly.
//!
//! For a long run: `PROPTEST_CASES=200000 cargo test -p blocksparse-scan --test programs`.

mod common;

use blocksparse_scan::{Error, Program};
use blocksparse_simd::InstructionSet;
use common::{dense, numbers, run};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRng};
use serde_json::{Value, json};

const EXTENTS: [usize; 12] = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 70];

/// Builds programs whose values stay small whole numbers, so that every order of summation gives the same result.
struct Builder {
    rng: TestRng,
    kind: &'static str,
    nodes: Vec<Value>,
    /// The nodes whose elements lie in -2..=2.
    small: Vec<usize>,
}

impl Builder {
    fn below(&mut self, end: usize) -> usize {
        self.rng.next_u64() as usize % end
    }

    fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    fn add(&mut self, shape: &[usize], writes: Value) -> usize {
        self.nodes.push(json!({"kind": self.kind, "shape": shape, "writes": writes}));
        self.nodes.len() - 1
    }

    /// Mostly the node's own axes, where their extents fit; otherwise any strides that stay inside it.
    fn read(&mut self, node: usize, domain: &[usize]) -> Value {
        let shape = numbers(&self.nodes[node]["shape"]);
        let (mut own, mut room): (Vec<_>, _) =
            (shape.iter().copied().zip(dense(&shape)).collect(), shape.iter().product::<usize>() - 1);
        let (mut offset, mut strides, is_wild) = (0, Vec::new(), self.below(8) == 0);
        for &extent in domain {
            let matching =
                own.iter().position(|&(length, _)| length == extent).map(|axis| own.remove(axis).1);
            let stride = if is_wild { self.below(room / extent + 1) } else { matching.unwrap_or(0) };
            room -= stride * (extent - 1);
            let is_flipped = self.below(20) == 0;
            offset += if is_flipped { stride * (extent - 1) } else { 0 };
            strides.push(if is_flipped { -(stride as isize) } else { stride as isize });
        }
        json!({"node": node, "access": {"offset": offset + if is_wild { self.below(room + 1) } else { 0 }, "strides": strides}})
    }

    fn compute(&mut self, op: Value, domain: &[usize], shape: &[usize], operands: &[usize]) -> usize {
        let reads: Vec<Value> = operands.iter().map(|&node| self.read(node, domain)).collect();
        let strides: Vec<usize> = dense(shape)
            .into_iter()
            .zip(shape)
            .map(|(stride, &extent)| if extent == 1 { 0 } else { stride })
            .collect();
        self.add(
            shape,
            json!([{"op": op, "domain": domain, "reads": reads, "place": {"offset": 0, "strides": strides}}]),
        )
    }

    fn small_node(&mut self) -> usize {
        let small = self.small.clone();
        self.pick(&small)
    }

    fn grow(&mut self, domain: &[usize]) {
        let [a, b, c] = [(); 3].map(|()| self.small_node());
        let folded: Vec<usize> =
            domain.iter().map(|&extent| if self.below(2) == 0 { 1 } else { extent }).collect();
        let (name, fold) = (self.pick(&["add", "sub", "mul", "max"]), self.pick(&["sum", "max", "min"]));
        let large = match self.below(5) {
            0 => self.compute(json!({"fold": {"fold": fold, "onto": false}}), domain, &folded, &[a]),
            1 | 2 => self.compute(json!({"dot": {"onto": false}}), domain, &folded, &[a, b]),
            3 => self.compute(json!({"map": "select"}), domain, domain, &[a, b, c]),
            _ => self.compute(json!({"map": name}), domain, domain, &[a, b]),
        };
        let shape = numbers(&self.nodes[large]["shape"]);
        let bounded = self.compute(json!({"map": "fmod"}), &shape, &shape, &[large, 0]);
        self.small.push(bounded);
    }

    fn program(rng: TestRng) -> Value {
        let mut builder = Self { rng, kind: "f32", nodes: Vec::new(), small: Vec::new() };
        let three = builder.pick(&[("f32", u64::from(3f32.to_bits())), ("f64", 3f64.to_bits()), ("i64", 3)]);
        builder.kind = three.0;
        builder.nodes.push(json!({"kind": three.0, "shape": [], "literal": three.1}));
        let [rows, width, depth] = [12, 12, 9].map(|choices| builder.pick(&EXTENTS[..choices]));
        let domains = [
            vec![rows, width],
            vec![rows, depth],
            vec![rows, width, depth],
            vec![rows, depth, width],
            vec![rows],
        ];
        let shapes =
            [builder.pick(&domains), builder.pick(&domains), builder.pick(&domains), vec![depth, width]];
        builder.small = shapes.iter().map(|shape| builder.add(shape, json!([]))).collect();
        for _ in 0..1 + builder.below(6) {
            let domain = builder.pick(&domains);
            builder.grow(&domain);
        }
        let carries = [1, 2].map(|node| {
            let source = builder.small_node();
            let next =
                builder.compute(json!({"map": "copy"}), &shapes[node - 1], &shapes[node - 1], &[source]);
            json!({"node": node, "next": next, "replayed": false})
        });
        let [stack, sum] = [(); 2].map(|()| 1 + builder.below(builder.nodes.len() - 1));
        let sums = if builder.kind == "i64" { vec![] } else { vec![sum] };
        json!({"nodes": builder.nodes, "carries": carries, "slices": [3], "constants": [4], "stacks": [stack], "sums": sums})
    }
}

fn input(node: usize, index: usize) -> f64 {
    ((index * index + 7 * node + index / 3) % 5) as f64 - 2.0
}

fn evaluate(node: &Value, values: &[Vec<f64>]) -> Vec<f64> {
    let (write, mut results) = (&node["writes"][0], vec![f64::NAN; numbers(&node["shape"]).iter().product()]);
    let domain = numbers(&write["domain"]);
    let elements = |access: &Value| {
        let axes = domain.iter().zip(access["strides"].as_array().unwrap());
        axes.fold(vec![access["offset"].as_i64().unwrap()], |starts, (&extent, stride)| {
            starts
                .iter()
                .flat_map(|start| (0..extent as i64).map(move |at| start + at * stride.as_i64().unwrap()))
                .collect()
        })
    };
    let operand = |read: &Value| {
        elements(&read["access"])
            .iter()
            .map(|&at| values[read["node"].as_u64().unwrap() as usize][at as usize])
            .collect()
    };
    let operands: Vec<Vec<f64>> = write["reads"].as_array().unwrap().iter().map(operand).collect();
    let (map, fold) = (write["op"]["map"].as_str(), write["op"]["fold"]["fold"].as_str());
    for (point, place) in elements(&write["place"]).into_iter().enumerate() {
        let [a, b, c] = [0, 1, 2].map(|at| operands.get(at).map_or(1.0, |operand| operand[point]));
        let result = &mut results[place as usize];
        *result = match (map, fold) {
            (Some("add"), _) => a + b,
            (Some("sub"), _) => a - b,
            (Some("max"), _) => a.max(b),
            (Some("fmod"), _) => a % b,
            (Some("select"), _) => [b, c][usize::from(a == 0.0)],
            (Some(_), _) => a * b,
            (_, Some("max")) => result.max(a),
            (_, Some("min")) => result.min(a),
            _ => a * b + if result.is_nan() { 0.0 } else { *result },
        };
    }
    results
}

fn run_naively(program: &Value, length: usize) -> Vec<Vec<f64>> {
    let nodes = program["nodes"].as_array().unwrap();
    let given = |id: usize, step: usize| {
        let len: usize = numbers(&nodes[id]["shape"]).iter().product();
        (step * len..(step + 1) * len).map(|index| input(id, index)).collect::<Vec<_>>()
    };
    let (mut carries, mut stack, mut sums) = ([given(1, 0), given(2, 0)], Vec::new(), Vec::<Vec<f64>>::new());
    for step in 0..length {
        let mut values = [vec![vec![3.0]], carries.to_vec(), vec![given(3, step), given(4, 0)]].concat();
        for node in &nodes[values.len()..] {
            values.push(evaluate(node, &values));
        }
        carries = [0, 1].map(|at| values[program["carries"][at]["next"].as_u64().unwrap() as usize].clone());
        stack.extend(&values[numbers(&program["stacks"])[0]]);
        for id in numbers(&program["sums"]) {
            sums.resize(1, vec![0.0; values[id].len()]);
            sums[0].iter_mut().zip(&values[id]).for_each(|(total, value)| *total += value);
        }
    }
    [carries.to_vec(), vec![stack], sums].concat()
}

/// Changes one thing somewhere in `value`.
fn damage(value: &mut Value, rng: &mut TestRng) {
    let (choice, at) = (rng.next_u64() as usize, rng.next_u64() as usize);
    let ops = json!(["cast", "gather", "lu", "cholesky", "matrix_exp", {"scatter": {"onto": false}}, {"scatter": {"onto": true}},
        {"running": {"fold": "prod", "wide": true}},
        {"lower_solve": {"unit": true}}, {"lu_solve": {"transposed": true}}, {"map": "index"}, {"map": "div"}, {"map": "pow"},
        {"map": "shl"}, {"map": "sin"}, {"dot": {"onto": true}}, {"fold": {"fold": "prod", "onto": true}}]);
    match value {
        Value::Object(fields) if fields.contains_key("op") && choice % 4 == 0 => {
            fields["op"] = ops[at % 17].clone()
        }
        Value::Object(fields) if fields.contains_key("nodes") && choice % 5 > 0 => {
            damage(&mut fields["nodes"], rng)
        }
        Value::Object(fields) if fields.contains_key("writes") && choice % 5 > 0 => {
            damage(&mut fields["writes"], rng)
        }
        Value::Object(fields) => {
            let count = fields.len();
            damage(fields.values_mut().nth(at % count).unwrap(), rng);
        }
        Value::Array(items) if !items.is_empty() => match (choice % 12, at % items.len()) {
            (0, at) => drop(items.remove(at)),
            (1, at) => items.push(items[at].clone()),
            (_, at) => damage(&mut items[at], rng),
        },
        Value::Number(number) => {
            let old = number.as_i64().unwrap_or(0);
            let near =
                [0, 0, 1, 1, 2, -1, old.wrapping_sub(1), old.wrapping_add(1), old / 2, old.wrapping_neg()];
            *value = json!([&near[..], &[1 << 20, 1 << 31, 1 << 40, i64::MAX, i64::MIN]].concat()[at % 15]);
        }
        Value::Bool(flag) => *flag = !*flag,
        _ => *value = json!(["f32", "f64", "i64"][at % 3]),
    }
}

fn random_numbers() -> impl Strategy<Value = TestRng> {
    Just(()).prop_perturb(|(), rng| rng)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn sound_programs_equal_a_naive_evaluation(rng in random_numbers(), length in 1..24usize) {
        let program = Builder::program(rng);
        let expected = run_naively(&program, length);
        for set in InstructionSet::available() {
            prop_assert!(run(&program, length, set, &input).as_ref() == Ok(&expected), "{set:?} {program}");
        }
    }

    #[test]
    fn damaged_programs_are_refused_or_run_in_bounds(rng in random_numbers(), mut more in random_numbers()) {
        let mut program = Builder::program(rng);
        for _ in 0..30 {
            let mut damaged = program.clone();
            damage(&mut damaged, &mut more);
            if Program::from_json(&damaged.to_string()).is_ok() {
                program = damaged;
            }
        }
        for set in InstructionSet::available() {
            let outcome = run(&program, 6, set, &input);
            prop_assert!(matches!(outcome, Ok(_) | Err(Error::Fault(_) | Error::Memory(_))), "{outcome:?} {program}");
        }
    }
}

#[test]
fn each_kind_of_damage_is_named() {
    let access = json!({"offset": 0, "strides": [1]});
    let write = json!({"op": {"map": "neg"}, "domain": [4], "reads": [{"node": 0, "access": access}], "place": access});
    let nodes = json!([{"kind": "f32", "shape": [4]}, {"kind": "f32", "shape": [4], "writes": [write]}]);
    let carries = json!([{"node": 0, "next": 1, "replayed": false}]);
    let sound =
        json!({"nodes": nodes, "carries": carries, "slices": [], "constants": [], "stacks": [], "sums": []});
    assert!(Program::from_json(&sound.to_string()).is_ok());
    for (pointer, value, message) in [
        ("/nodes/1/writes/0/reads/0/access/offset", json!(1), "out of bounds"),
        ("/nodes/1/writes/0/reads/0/access/strides/0", json!(-1), "out of bounds"),
        ("/nodes/1/writes/0/place/strides/0", json!(i64::MAX), "out of bounds"),
        ("/nodes/1/writes/0/place/strides", json!([]), "number of strides"),
        ("/nodes/1/writes/0/reads/0/node", json!(1), "later node"),
        ("/nodes/1/writes/0/op", json!({"map": "add"}), "number of operands"),
        ("/nodes/1/writes/0/op", json!("cholesky"), "core axes"),
        ("/nodes/0/kind", json!("f64"), "wrong kind"),
        ("/nodes/0/shape", json!([1u64 << 40, 1u64 << 40]), "past the limit"),
        ("/carries/0/next", json!(2), "names no node"),
        ("/carries", json!([]), "no value"),
        ("/slices", json!([0]), "used twice"),
    ] {
        let mut damaged = sound.clone();
        *damaged.pointer_mut(pointer).unwrap() = value;
        let error = Program::from_json(&damaged.to_string()).unwrap_err().to_string();
        assert!(error.contains(message), "{pointer}: {error}");
    }
}
