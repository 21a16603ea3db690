//! Runs a program on row-major arrays of the shapes that it asks for.

use std::sync::{Mutex, PoisonError};

use blocksparse_scan::{Arguments, Array, ArrayMut, DType, Error, Plan, Program, Segments};
use blocksparse_simd::{InstructionSet, ScopedThreads};
use serde_json::Value;

pub fn numbers(list: &Value) -> Vec<usize> {
    list.as_array().unwrap().iter().map(|each| each.as_u64().unwrap() as usize).collect()
}

pub fn dense(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

enum Data {
    F32(Vec<f32>),
    F64(Vec<f64>),
    I64(Vec<i64>),
}

struct Tensor(Data, Vec<usize>);

impl Tensor {
    fn new(node: &Value, leading: Option<usize>, value: impl Fn(usize) -> f64) -> Self {
        let shape: Vec<usize> = leading.into_iter().chain(numbers(&node["shape"])).collect();
        let values = (0..shape.iter().product()).map(value);
        let data = match node["kind"].as_str().unwrap() {
            "f32" => Data::F32(values.map(|value| value as f32).collect()),
            "f64" => Data::F64(values.collect()),
            _ => Data::I64(values.map(|value| value as i64).collect()),
        };
        Self(data, shape)
    }

    fn input(&self) -> Array<'_> {
        match &self.0 {
            Data::F32(data) => Array::new(DType::F32, data, &self.1, &dense(&self.1)),
            Data::F64(data) => Array::new(DType::F64, data, &self.1, &dense(&self.1)),
            Data::I64(data) => Array::new(DType::I64, data, &self.1, &dense(&self.1)),
        }
    }

    fn output(&mut self) -> ArrayMut<'_> {
        match &mut self.0 {
            Data::F32(data) => ArrayMut::new(DType::F32, data, &self.1),
            Data::F64(data) => ArrayMut::new(DType::F64, data, &self.1),
            Data::I64(data) => ArrayMut::new(DType::I64, data, &self.1),
        }
    }

    fn values(&self) -> Vec<f64> {
        match &self.0 {
            Data::F32(data) => data.iter().map(|&value| value.into()).collect(),
            Data::F64(data) => data.clone(),
            Data::I64(data) => data.iter().map(|&value| value as f64).collect(),
        }
    }
}

/// The final carries, the stacks and the sums. `input` gives an element of an input node, counted over all steps.
pub fn run(
    program: &Value,
    length: usize,
    set: InstructionSet,
    input: &dyn Fn(usize, usize) -> f64,
) -> Result<Vec<Vec<f64>>, Error> {
    static INSTRUCTION_SET: Mutex<()> = Mutex::new(());
    let _choosing = INSTRUCTION_SET.lock().unwrap_or_else(PoisonError::into_inner);
    set.select();
    let plan = Plan::new(Program::from_json(&program.to_string())?)?;
    let nodes = program["nodes"].as_array().unwrap();
    let too_large = |node: &Value| numbers(&node["shape"]).iter().product::<usize>() > 1 << 17;
    let mut writes = nodes.iter().filter_map(|node| node["writes"].as_array()).flatten();
    if nodes.iter().any(too_large)
        || writes.any(|write| numbers(&write["domain"]).iter().product::<usize>() > 1 << 22)
    {
        plan.describe(2, 4, &[])?;
        return Err(Error::Memory(0));
    }

    let given =
        |id: usize, leading: Option<usize>| Tensor::new(&nodes[id], leading, |index| input(id, index));
    let blank = |id: usize, leading: Option<usize>| Tensor::new(&nodes[id], leading, |_| f64::NAN);
    let (mut carries, mut finals) = (Vec::new(), Vec::new());
    for carry in program["carries"].as_array().unwrap() {
        let (id, replayed) = (carry["node"].as_u64().unwrap() as usize, carry["replayed"] == true);
        carries.push(given(id, replayed.then_some(length.div_ceil(4))));
        finals.extend((!replayed).then(|| blank(id, None)));
    }
    let each = |name: &str, make: &dyn Fn(usize) -> Tensor| {
        numbers(&program[name]).into_iter().map(make).collect::<Vec<_>>()
    };
    let (slices, constants) =
        (each("slices", &|id| given(id, Some(length))), each("constants", &|id| given(id, None)));
    let (mut stacks, mut sums) =
        (each("stacks", &|id| blank(id, Some(length))), each("sums", &|id| blank(id, None)));
    let mut arguments = Arguments {
        length,
        steps: 0..length,
        reverse: false,
        segments: (carries.len() > finals.len()).then_some(Segments { first: 4, every: 4 }),
        carries: carries.iter().map(Tensor::input).collect(),
        slices: slices.iter().map(|slice| vec![slice.input()]).collect(),
        constants: constants.iter().map(Tensor::input).collect(),
        finals: finals.iter_mut().map(Tensor::output).collect(),
        snapshots: Vec::new(),
        stacks: stacks.iter_mut().map(Tensor::output).collect(),
        sums: sums.iter_mut().map(Tensor::output).collect(),
        call_out: None,
    };
    plan.run(&mut arguments, &ScopedThreads(2))?;
    Ok(finals.iter().chain(&stacks).chain(&sums).map(Tensor::values).collect())
}
