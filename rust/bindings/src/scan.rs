//! The scan engine: a program in JSON becomes a plan, which runs on NumPy arrays.

use blocksparse_scan::{Arguments, Array, ArrayMut, DType, Error, Program, Segments};
use numpy::{PyReadonlyArrayDyn, PyReadwriteArrayDyn, PyUntypedArrayMethods};
use pyo3::exceptions::{PyArithmeticError, PyKeyboardInterrupt, PyMemoryError, PyValueError};
use pyo3::prelude::*;

use crate::runtime::{executor, strided, without_gil};
use crate::signals::interruptibly;

fn to_python(error: Error) -> PyErr {
    match error {
        Error::Program(_) | Error::Arguments(_) => PyValueError::new_err(error.to_string()),
        Error::Fault(_) => PyArithmeticError::new_err(error.to_string()),
        Error::Memory(_) => PyMemoryError::new_err(error.to_string()),
        Error::Interrupted => PyKeyboardInterrupt::new_err(()),
    }
}

#[derive(FromPyObject)]
enum Input<'py> {
    F32(PyReadonlyArrayDyn<'py, f32>),
    F64(PyReadonlyArrayDyn<'py, f64>),
    I64(PyReadonlyArrayDyn<'py, i64>),
}

#[derive(FromPyObject)]
enum Output<'py> {
    F32(PyReadwriteArrayDyn<'py, f32>),
    F64(PyReadwriteArrayDyn<'py, f64>),
    I64(PyReadwriteArrayDyn<'py, i64>),
}

fn input<'a, T: numpy::Element + bytemuck::Pod>(
    dtype: DType,
    array: &'a PyReadonlyArrayDyn<T>,
) -> PyResult<Array<'a>> {
    strided(array).map(|(data, strides)| Array::new(dtype, data, array.shape(), &strides))
}

fn output<'a, T: numpy::Element + bytemuck::Pod>(
    dtype: DType,
    array: &'a mut PyReadwriteArrayDyn<T>,
    time: usize,
) -> PyResult<ArrayMut<'a>> {
    let shape = array.shape().to_vec();
    if !array.is_c_contiguous() {
        return Err(PyValueError::new_err("an output of the scan engine must be row-major"));
    }
    Ok(ArrayMut::new(dtype, array.as_slice_mut()?, &shape, time))
}

fn inputs<'a>(arrays: &'a [Input]) -> PyResult<Vec<Array<'a>>> {
    let convert = |array: &'a Input| match array {
        Input::F32(array) => input(DType::F32, array),
        Input::F64(array) => input(DType::F64, array),
        Input::I64(array) => input(DType::I64, array),
    };
    arrays.iter().map(convert).collect()
}

/// `times` holds the time axis of the first arrays; that of the others is 0.
fn outputs<'a>(arrays: &'a mut [Output], times: &[usize]) -> PyResult<Vec<ArrayMut<'a>>> {
    let convert = |(array, &time): (&'a mut Output, &usize)| match array {
        Output::F32(array) => output(DType::F32, array, time),
        Output::F64(array) => output(DType::F64, array, time),
        Output::I64(array) => output(DType::I64, array, time),
    };
    arrays.iter_mut().zip(times.iter().chain(std::iter::repeat(&0))).map(convert).collect()
}

#[pyclass(frozen, module = "blocksparse._native.scan")]
struct Plan(blocksparse_scan::Plan);

#[pymethods]
impl Plan {
    #[new]
    fn new(py: Python<'_>, program: &str) -> PyResult<Self> {
        without_gil(py, || Program::from_json(program).and_then(blocksparse_scan::Plan::new))?
            .map(Self)
            .map_err(to_python)
    }

    fn describe(&self, py: Python<'_>, segment: usize) -> PyResult<String> {
        without_gil(py, || self.0.describe(executor().threads(), segment))?.map_err(to_python)
    }

    #[pyo3(signature = (*, length, steps, reverse, segments, carries, slices, constants, finals, snapshots, stacks, stack_axes, sums))]
    #[allow(clippy::too_many_arguments)]
    fn run(
        &self,
        py: Python<'_>,
        length: usize,
        steps: (usize, usize),
        reverse: bool,
        segments: Option<(usize, usize)>,
        carries: Vec<Input>,
        slices: Vec<Vec<Input>>,
        constants: Vec<Input>,
        mut finals: Vec<Output>,
        mut snapshots: Vec<Output>,
        mut stacks: Vec<Output>,
        stack_axes: Vec<usize>,
        mut sums: Vec<Output>,
    ) -> PyResult<()> {
        let arguments = Arguments {
            length,
            steps: steps.0..steps.1,
            reverse,
            segments: segments.map(|(first, every)| Segments { first, every }),
            carries: inputs(&carries)?,
            slices: slices.iter().map(|pieces| inputs(pieces)).collect::<PyResult<_>>()?,
            constants: inputs(&constants)?,
            finals: outputs(&mut finals, &[])?,
            snapshots: outputs(&mut snapshots, &[])?,
            stacks: outputs(&mut stacks, &stack_axes)?,
            sums: outputs(&mut sums, &[])?,
            is_interrupted: &|| false,
        };
        interruptibly(py, |executor| {
            self.0
                .run(&mut Arguments { is_interrupted: &|| executor.is_interrupted(), ..arguments }, executor)
        })?
        .map_err(to_python)
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Plan>()
}
