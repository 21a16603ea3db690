//! The kernel of `linear_attention`. Python checks the shapes and allocates the results.

use blocksparse_linear_attention::{Heads, Mode, Sweep};
use blocksparse_simd::Real;
use numpy::{
    Element, PyArray1, PyReadonlyArray1, PyReadonlyArray4, PyReadwriteArray4, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::runtime::strided;
use crate::signals::interruptibly;

type Any<'py> = Bound<'py, PyAny>;

/// q, k, v, the decay and the first state.
type Inputs<'py> = (Any<'py>, Any<'py>, Any<'py>, Any<'py>, Option<Any<'py>>);

fn heads<'a, T: Element>(array: &'a PyReadonlyArray4<'_, T>) -> PyResult<Heads<'a, T>> {
    let (data, strides) = strided(array)?;
    let four = |sizes: &[usize]| std::array::from_fn(|axis| sizes[axis]);
    Ok(Heads { data, shape: four(array.shape()), strides: four(&strides) })
}

/// Writes the result and the last state to `outputs`.
#[pyfunction]
fn sweep(inputs: Inputs<'_>, scale: f64, strict: bool, mode: &str, outputs: [Any<'_>; 2]) -> PyResult<()> {
    let mode = match mode {
        "forward" => Mode::Forward,
        "reverse" => Mode::Reverse,
        "tangent" => Mode::Tangent,
        _ => return Err(PyValueError::new_err(format!("mode={mode:?} is unknown"))),
    };
    let run = if inputs.3.is_instance_of::<PyArray1<f32>>() { sweep_as::<f32> } else { sweep_as::<f64> };
    run(inputs, scale, strict, mode, outputs)
}

fn sweep_as<T: Real + Element>(
    (q, k, v, decay, state): Inputs<'_>,
    scale: f64,
    strict: bool,
    mode: Mode,
    [out, last]: [Any<'_>; 2],
) -> PyResult<()> {
    let py = q.py();
    let [q, k, v]: [PyReadonlyArray4<'_, T>; 3] = [q.extract()?, k.extract()?, v.extract()?];
    let decay: PyReadonlyArray1<'_, T> = decay.extract()?;
    let state: Option<PyReadonlyArray4<'_, T>> = state.map(|state| state.extract()).transpose()?;
    let [mut out, mut last]: [PyReadwriteArray4<'_, T>; 2] = [out.extract()?, last.extract()?];
    let (q, k, v, state) = (heads(&q)?, heads(&k)?, heads(&v)?, state.as_ref().map(heads).transpose()?);
    let sweep = Sweep { q, k, v, state, decay: decay.as_slice()?, scale, strict, mode };
    let (out, last) = (out.as_slice_mut()?, last.as_slice_mut()?);
    interruptibly(py, |executor| sweep.run(out, last, executor))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(sweep, module)?)
}
