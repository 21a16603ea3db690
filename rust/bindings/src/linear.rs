//! The kernels of `BlockSparseLinear`. Python checks the shapes and allocates the results.

use std::sync::{Arc, Mutex, PoisonError};

use blocksparse_linear::{Layout, LayoutCache};
use blocksparse_simd::{Matrix, Real};
use numpy::{Element, PyArray2, PyArray3, PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArray3};
use numpy::{PyReadwriteArray2, PyReadwriteArray3, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::runtime::{guarded, strided};
use crate::signals::interruptibly;

type Any<'py> = Bound<'py, PyAny>;

/// Locked only with the GIL held, so a fork never leaves it locked.
static LAYOUTS: Mutex<LayoutCache> = Mutex::new(LayoutCache::new());

fn read_layout(tiles: &PyReadonlyArray2<'_, i64>, block: usize, shape: [usize; 2]) -> PyResult<Arc<Layout>> {
    let tiles = tiles.as_slice()?.as_chunks().0;
    let layout = guarded(|| LAYOUTS.lock().unwrap_or_else(PoisonError::into_inner).get(tiles, block, shape))?;
    layout.map_err(|error| PyValueError::new_err(error.to_string()))
}

fn matrix<'a, T: Real + Element>(array: &'a PyReadonlyArray2<'_, T>) -> PyResult<Matrix<'a, T>> {
    let (data, strides) = strided(array)?;
    Ok(Matrix::new(data, [array.shape()[0], array.shape()[1]], [strides[0], strides[1]]))
}

/// Raises `ValueError` unless `layout` is that of a weight of this shape.
#[pyfunction]
fn check_layout(layout: PyReadonlyArray2<'_, i64>, block: usize, shape: [usize; 2]) -> PyResult<()> {
    read_layout(&layout, block, shape).map(drop)
}

/// Writes `x · Wᵀ + bias` to `out`, or `x · W` if `transposed`.
#[pyfunction]
fn multiply(
    x: &Any<'_>,
    weight: &Any<'_>,
    bias: Option<&Any<'_>>,
    layout: PyReadonlyArray2<'_, i64>,
    transposed: bool,
    out: &Any<'_>,
) -> PyResult<()> {
    let run = if out.is_instance_of::<PyArray2<f32>>() { multiply_as::<f32> } else { multiply_as::<f64> };
    run(x, weight, bias, &layout, transposed, out)
}

fn multiply_as<T: Real + Element>(
    x: &Any<'_>,
    weight: &Any<'_>,
    bias: Option<&Any<'_>>,
    layout: &PyReadonlyArray2<'_, i64>,
    transposed: bool,
    out: &Any<'_>,
) -> PyResult<()> {
    let py = x.py();
    let (x, weight): (PyReadonlyArray2<'_, T>, PyReadonlyArray3<'_, T>) = (x.extract()?, weight.extract()?);
    let bias: Option<PyReadonlyArray1<'_, T>> = bias.map(|bias| bias.extract()).transpose()?;
    let mut out: PyReadwriteArray2<'_, T> = out.extract()?;
    let (sources, targets) = (x.shape()[1], out.shape()[1]);
    let shape = if transposed { [sources, targets] } else { [targets, sources] };
    let layout = read_layout(layout, weight.shape()[1], shape)?;
    let (x, weight, out) = (matrix(&x)?, weight.as_slice()?, out.as_slice_mut()?);
    let bias = bias.as_ref().map(|bias| bias.as_slice()).transpose()?;
    interruptibly(py, |executor| match transposed {
        false => blocksparse_linear::forward(&layout, x, weight, bias, out, executor),
        true => blocksparse_linear::grad_input(&layout, x, weight, out, executor),
    })
}

/// Writes the layout's tiles of `gradᵀ · x` to `out`.
#[pyfunction]
fn grad_weight(
    grad: &Any<'_>,
    x: &Any<'_>,
    layout: PyReadonlyArray2<'_, i64>,
    out: &Any<'_>,
) -> PyResult<()> {
    let run =
        if out.is_instance_of::<PyArray3<f32>>() { grad_weight_as::<f32> } else { grad_weight_as::<f64> };
    run(grad, x, &layout, out)
}

fn grad_weight_as<T: Real + Element>(
    grad: &Any<'_>,
    x: &Any<'_>,
    layout: &PyReadonlyArray2<'_, i64>,
    out: &Any<'_>,
) -> PyResult<()> {
    let py = x.py();
    let (grad, x): (PyReadonlyArray2<'_, T>, PyReadonlyArray2<'_, T>) = (grad.extract()?, x.extract()?);
    let mut out: PyReadwriteArray3<'_, T> = out.extract()?;
    let layout = read_layout(layout, out.shape()[1], [grad.shape()[1], x.shape()[1]])?;
    let (grad, x, out) = (matrix(&grad)?, matrix(&x)?, out.as_slice_mut()?);
    interruptibly(py, |executor| blocksparse_linear::grad_weight(&layout, grad, x, out, executor))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(check_layout, module)?)?;
    module.add_function(wrap_pyfunction!(grad_weight, module)?)?;
    module.add_function(wrap_pyfunction!(multiply, module)?)
}
