//! `blocksparse._native.scan_devices`: what the back ends that run on other devices need to know of a program.

use std::fmt::Display;

use blocksparse_scan::{Program, cuda};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::runtime::without_gil;

fn refusal(error: impl Display) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// The JSON of the program's CUDA source, buffers and launches. The error says what the kernels cannot do.
#[pyfunction]
fn cuda_plan(py: Python<'_>, program: &str, shared_bytes: usize) -> PyResult<String> {
    without_gil(py, || {
        let program = Program::from_json(program).map_err(refusal)?;
        Ok(cuda::Plan::new(&program, shared_bytes).map_err(refusal)?.to_json())
    })?
}

/// The JSON of the program's nodes, hoisted, and of its linear recurrences.
#[pyfunction]
fn outline(py: Python<'_>, program: &str) -> PyResult<String> {
    without_gil(py, || Ok(blocksparse_scan::outline(&Program::from_json(program).map_err(refusal)?)))?
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(cuda_plan, module)?)?;
    module.add_function(wrap_pyfunction!(outline, module)?)
}
