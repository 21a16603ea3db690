//! The scan engine: a program in JSON becomes a plan, which runs on NumPy arrays or DLPack capsules.

mod dictionaries;
mod noise;
mod op;
mod sieve;
mod tape;
mod taps;
mod view;

use std::collections::HashMap;
use std::sync::OnceLock;

use blocksparse_scan::{Arguments, Array, ArrayMut, DType, Error, KernelCounts, Program, Segments};
use blocksparse_simd::memory;
use numpy::PyArray1;
use pyo3::exceptions::{PyArithmeticError, PyMemoryError, PyOverflowError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyList;

use self::taps::{Outputs, Taps, read};
use self::view::{View, check_apart};
use crate::runtime::{executor, without_gil};
use crate::signals::interruptibly;

fn to_python(error: Error) -> PyErr {
    match error {
        Error::Program(_) | Error::CallOut => PyRuntimeError::new_err(error.to_string()),
        Error::Limit(_) => PyOverflowError::new_err(error.to_string()),
        Error::Arguments(_) => PyValueError::new_err(error.to_string()),
        Error::Fault(_) => PyArithmeticError::new_err(error.to_string()),
        Error::Memory(_) => PyMemoryError::new_err(error.to_string()),
    }
}

/// A copy that Python owns, since the arena's memory is soon used again.
fn to_numpy<'py>(py: Python<'py>, array: &Array) -> PyResult<Bound<'py, PyAny>> {
    fn copy<'py, T: numpy::Element + bytemuck::Pod>(
        py: Python<'py>,
        array: &Array,
    ) -> PyResult<Bound<'py, PyAny>> {
        let copy = view::zeros::<T>(py, array.shape())?;
        View::new(&copy)?.output()?.copy_from(array).map_err(to_python)?;
        Ok(copy)
    }
    match array.dtype() {
        DType::F32 => copy::<f32>(py, array),
        DType::F64 => copy::<f64>(py, array),
        DType::I64 => copy::<i64>(py, array),
    }
}

fn call_python(
    function: &Bound<PyAny>,
    index: usize,
    operands: &[Array],
    result: &mut ArrayMut,
) -> PyResult<()> {
    let py = function.py();
    let operands: Vec<_> = operands.iter().map(|operand| to_numpy(py, operand)).collect::<PyResult<_>>()?;
    let returned = function.call1((index, PyList::new(py, operands)?))?;
    result.copy_from(&View::new(&returned)?.input()).map_err(to_python)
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

    #[pyo3(signature = (segment = 1, call_outs = Vec::new()))]
    fn describe(&self, py: Python<'_>, segment: usize, call_outs: Vec<String>) -> PyResult<String> {
        without_gil(py, || self.0.describe(executor().threads(), segment, &call_outs))?.map_err(to_python)
    }

    #[pyo3(signature = (segment = 1))]
    fn kernels(&self, py: Python<'_>, segment: usize) -> PyResult<HashMap<&'static str, usize>> {
        let KernelCounts { compiled, interpreted, product, call_out, builtin } =
            without_gil(py, || self.0.kernels(executor().threads(), segment))?.map_err(to_python)?;
        Ok(HashMap::from([
            ("compiled", compiled),
            ("interpreted", interpreted),
            ("product", product),
            ("call_out", call_out),
            ("builtin", builtin),
        ]))
    }

    fn step_seconds(&self, py: Python<'_>) -> PyResult<f64> {
        without_gil(py, || self.0.step_seconds(executor().threads()))
    }

    /// `export` is called on each of the arrays first, and turns a tensor into its capsule.
    #[pyo3(signature = (
        length, inputs, outputs, taps, steps = None, reverse = false, segments = None, call_out = None, export = None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn run<'py>(
        &self,
        py: Python<'py>,
        length: usize,
        inputs: Bound<'py, PyList>,
        outputs: Bound<'py, PyList>,
        taps: &Taps,
        steps: Option<(usize, usize)>,
        reverse: bool,
        segments: Option<(usize, usize)>,
        call_out: Option<Py<PyAny>>,
        export: Option<Bound<'py, PyAny>>,
    ) -> PyResult<usize> {
        let view = |object: Bound<'py, PyAny>| match &export {
            Some(export) => View::new(&export.call1((object,))?),
            None => View::new(&object),
        };
        let views = |objects: Bound<'py, PyList>| objects.iter().map(view).collect::<PyResult<Vec<_>>>();
        let (inputs, mut outputs) = (views(inputs)?, views(outputs)?);
        check_apart(&inputs, &outputs)?;
        let raised = OnceLock::new();
        let ask_python = call_out.as_ref().map(|function| {
            |index: usize, operands: &[Array], result: &mut ArrayMut| {
                Python::attach(|py| call_python(function.bind(py), index, operands, result)).map_err(
                    |error| {
                        raised.get_or_init(|| error);
                        Error::CallOut
                    },
                )
            }
        });
        let (start, end) = steps.unwrap_or((0, length));
        let mut outputs = Outputs::new(&mut outputs)?;
        let mut arguments = || {
            Ok(Arguments {
                length,
                steps: start..end,
                reverse,
                segments: segments.map(|(first, every)| Segments { first, every }),
                carries: read(&inputs, &taps.carries)?,
                slices: taps.slices.iter().map(|pieces| read(&inputs, pieces)).collect::<Result<_, _>>()?,
                constants: read(&inputs, &taps.constants)?,
                finals: outputs.take(&taps.finals)?,
                snapshots: outputs.take(&taps.snapshots)?,
                stacks: outputs.take(&taps.stacks)?,
                sums: outputs.take(&taps.sums)?,
                call_out: ask_python.as_ref().map(|function| function as _),
            })
        };
        let mut arguments = arguments().map_err(to_python)?;
        let outcome = interruptibly(py, |executor| self.0.run(&mut arguments, executor))?;
        outcome.map_err(|error| raised.get().map_or_else(|| to_python(error), |raised| raised.clone_ref(py)))
    }
}

/// The group of each element of the carries, if the step is linear in them.
#[pyfunction]
fn linear_groups<'py>(py: Python<'py>, program: &str) -> PyResult<Option<Bound<'py, PyArray1<i64>>>> {
    let groups = without_gil(py, || {
        let groups = blocksparse_scan::linear_groups(&Program::from_json(program)?);
        Ok(groups.map(|groups| memory::collect(groups.into_iter().map(i64::from))))
    })?;
    Ok(groups.map_err(to_python)?.map(|groups| PyArray1::from_vec(py, groups)))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<op::Op>()?;
    module.add_class::<Plan>()?;
    module.add_class::<sieve::Sieve>()?;
    module.add_class::<tape::Tape>()?;
    module.add_class::<tape::Vocabulary>()?;
    module.add_class::<Taps>()?;
    module.add_function(wrap_pyfunction!(sieve::is_basic_index, module)?)?;
    module.add_function(wrap_pyfunction!(dictionaries::match_copies, module)?)?;
    module.add_function(wrap_pyfunction!(noise::fill_with_noise, module)?)?;
    module.add_function(wrap_pyfunction!(noise::skip_words, module)?)?;
    module.add_function(wrap_pyfunction!(noise::words_between, module)?)?;
    module.add_function(wrap_pyfunction!(linear_groups, module)?)
}
