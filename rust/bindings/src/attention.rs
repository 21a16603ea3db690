//! Attention: layouts, and the forward and backward kernels over NumPy views of tensors.

use blocksparse_attention::{
    self as kernel, Dropout, Geometry, Gradients, Keys, Normalize, Outputs, Plan, PlanError, Problem, Saved,
    Tensor,
};
use blocksparse_patterns::{Pattern2d, json};
use blocksparse_simd::Real;
use numpy::ndarray::Dimension;
use numpy::{
    Element, PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray, PyReadonlyArray1, PyReadonlyArray2,
    PyReadonlyArray3, PyReadonlyArray4, PyReadwriteArray4, PyUntypedArrayMethods,
};
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyValueError};
use pyo3::prelude::*;

use crate::runtime::{executor, strided, without_gil};

/// A pattern, read once from the JSON that an operator takes in its place.
#[pyclass(frozen, module = "blocksparse._native.attention")]
struct Pattern(Pattern2d);

#[pymethods]
impl Pattern {
    #[new]
    fn new(text: &str) -> PyResult<Self> {
        json::read_2d(text).map(Self).map_err(|error| PyValueError::new_err(error.to_string()))
    }
}

#[pyclass(frozen, module = "blocksparse._native.attention")]
struct Layout(kernel::Layout);

type Table<'py> = Bound<'py, PyArray2<i64>>;

#[pymethods]
impl Layout {
    /// A plan for each pair of offsets with each pattern, the patterns varying fastest.
    #[new]
    fn new(
        py: Python<'_>,
        patterns: Vec<Py<Pattern>>,
        offsets: Vec<(i64, i64)>,
        lengths: (usize, usize),
        distances: (i64, i64),
        of_batch: Vec<usize>,
        of_head: Vec<usize>,
    ) -> PyResult<Self> {
        let ((queries, keys), distances) = (lengths, distances.0..=distances.1);
        let plans = offsets.iter().flat_map(|&(q_offset, kv_offset)| {
            let geometry = Geometry { queries, keys, q_offset, kv_offset, distances: distances.clone() };
            patterns.iter().map(move |pattern| Plan::new(&pattern.get().0, geometry.clone()))
        });
        let plans = without_gil(py, || plans.collect::<Result<_, _>>())?.map_err(|error| match error {
            PlanError::OutOfMemory(_) => PyMemoryError::new_err(error.to_string()),
            _ => PyValueError::new_err(error.to_string()),
        })?;
        let of_batch = of_batch.into_iter().map(|index| index.saturating_mul(patterns.len())).collect();
        Ok(Self(kernel::Layout { plans, of_batch, of_head }))
    }

    /// The number of tiles and spans, as a measure of the memory held.
    fn size(&self) -> usize {
        self.0.plans.iter().map(|plan| plan.tiles.len() + plan.spans.len()).sum()
    }

    /// One plan's tiles as rows of (first query, queries, first span, spans, keys), and its spans as rows of
    /// (first key, keys, lanes).
    fn tables<'py>(&self, py: Python<'py>, plan: usize) -> PyResult<(Table<'py>, Table<'py>)> {
        let Plan { tiles, spans, .. } = self.0.plans.get(plan).ok_or_else(|| PyIndexError::new_err(plan))?;
        let of_tiles = tiles.iter().flat_map(|tile| {
            [tile.queries.start, tile.queries.len(), tile.spans.start, tile.spans.len(), tile.keys]
                .map(|n| n as i64)
        });
        let of_spans =
            spans.iter().flat_map(|span| [span.keys.start as i64, span.keys.len() as i64, span.lanes as i64]);
        Ok((
            PyArray1::from_iter(py, of_tiles).reshape([tiles.len(), 5])?,
            PyArray1::from_iter(py, of_spans).reshape([spans.len(), 3])?,
        ))
    }
}

/// The layout, q, k, v, the bias, the slopes of ALiBi, the key mask, the document ids and the settings.
#[derive(FromPyObject)]
struct Inputs<'py, T: Element>(
    Bound<'py, Layout>,
    PyReadonlyArray4<'py, T>,
    KeyArray<'py, T>,
    KeyArray<'py, T>,
    Option<PyReadonlyArray4<'py, T>>,
    Option<PyReadonlyArray1<'py, T>>,
    Option<PyReadonlyArray2<'py, u8>>,
    Option<PyReadonlyArray2<'py, i64>>,
    Settings,
);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    scale: f64,
    normalize: String,
    is_bfloat16: bool,
    dropout: Option<(f64, [u32; 2])>,
}

enum KeyArray<'py, T: Element> {
    Real(PyReadonlyArray4<'py, T>),
    Bits(PyReadonlyArray4<'py, i16>),
}

impl<'py, T: Element> FromPyObject<'_, 'py> for KeyArray<'py, T> {
    type Error = PyErr;

    fn extract(array: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        array.extract().map(Self::Real).or_else(|_| array.extract().map(Self::Bits))
    }
}

impl<T: Real + Element> KeyArray<'_, T> {
    fn keys(&self, is_bfloat16: bool) -> PyResult<Keys<'_, T>> {
        match self {
            Self::Real(array) => tensor(array).map(Keys::Real),
            Self::Bits(array) if is_bfloat16 => tensor(array).map(Keys::BFloat16),
            Self::Bits(array) => tensor(array).map(Keys::Float16),
        }
    }
}

fn tensor<'a, T: Element>(array: &'a PyReadonlyArray4<'_, T>) -> PyResult<Tensor<'a, T>> {
    let (data, strides) = strided(array)?;
    let four = |values: &[usize]| std::array::from_fn(|axis| values[axis]);
    Ok(Tensor { data, shape: four(array.shape()), strides: four(&strides) })
}

fn slice<'a, T: Element, D: Dimension>(
    array: &'a Option<PyReadonlyArray<'_, T, D>>,
) -> PyResult<Option<&'a [T]>> {
    Ok(array.as_ref().map(PyReadonlyArray::as_slice).transpose()?)
}

impl<T: Real + Element> Inputs<'_, T> {
    fn problem(&self) -> PyResult<Problem<'_, T>> {
        let Self(layout, q, k, v, bias, alibi, key_mask, document_ids, settings) = self;
        let normalize = match settings.normalize.as_str() {
            "softmax" => Normalize::Softmax,
            "none" => Normalize::None,
            "l1" => Normalize::L1,
            other => return Err(PyValueError::new_err(format!("normalize={other:?} is unknown"))),
        };
        Ok(Problem {
            q: tensor(q)?,
            k: k.keys(settings.is_bfloat16)?,
            v: v.keys(settings.is_bfloat16)?,
            layout: &layout.get().0,
            scale: T::from_f64(settings.scale),
            normalize,
            key_mask: slice(key_mask)?,
            document_ids: slice(document_ids)?,
            alibi: slice(alibi)?,
            bias: bias.as_ref().map(tensor).transpose()?,
            dropout: settings.dropout.map(|(probability, seeds)| Dropout { probability, seeds }),
        })
    }
}

fn is_double(out: &Bound<'_, PyAny>) -> bool {
    out.is_instance_of::<numpy::PyArray4<f64>>()
}

/// Fills `out`, and `statistics`, which holds the shifts and then the totals.
#[pyfunction]
fn forward<'py>(
    inputs: &Bound<'py, PyAny>,
    out: &Bound<'py, PyAny>,
    statistics: &Bound<'py, PyAny>,
) -> PyResult<()> {
    if is_double(out) {
        forward_as::<f64>(inputs.extract()?, out.extract()?, statistics.extract()?)
    } else {
        forward_as::<f32>(inputs.extract()?, out.extract()?, statistics.extract()?)
    }
}

fn forward_as<T: Real + Element>(
    inputs: Inputs<'_, T>,
    mut out: PyReadwriteArray4<'_, T>,
    mut statistics: PyReadwriteArray4<'_, T>,
) -> PyResult<()> {
    let (py, problem) = (inputs.0.py(), inputs.problem()?);
    let statistics = statistics.as_slice_mut()?;
    let (shift, total) = statistics.split_at_mut(statistics.len() / 2);
    let outputs = Outputs { out: out.as_slice_mut()?, shift, total };
    without_gil(py, || kernel::forward(&problem, outputs, executor()))
}

/// `out`, `statistics`, and the gradients of `out` and of the totals.
type SavedArrays<'py, T> = (
    PyReadonlyArray4<'py, T>,
    PyReadonlyArray4<'py, T>,
    PyReadonlyArray4<'py, T>,
    Option<PyReadonlyArray3<'py, T>>,
);

/// Fills those of `gradients` that are given: of q, k, v and the bias, and each query's term of ALiBi's.
#[pyfunction]
fn backward<'py>(
    inputs: &Bound<'py, PyAny>,
    saved: &Bound<'py, PyAny>,
    gradients: &Bound<'py, PyAny>,
) -> PyResult<()> {
    if is_double(&saved.get_item(0)?) {
        backward_as::<f64>(inputs.extract()?, saved.extract()?, gradients.extract()?)
    } else {
        backward_as::<f32>(inputs.extract()?, saved.extract()?, gradients.extract()?)
    }
}

fn backward_as<T: Real + Element>(
    inputs: Inputs<'_, T>,
    (out, statistics, grad_out, grad_total): SavedArrays<'_, T>,
    mut gradients: [Option<PyReadwriteArray4<'_, T>>; 5],
) -> PyResult<()> {
    let (py, problem) = (inputs.0.py(), inputs.problem()?);
    let (shift, total) = statistics.as_slice()?.split_at(statistics.len() / 2);
    let (out, grad_out, grad_total) = (out.as_slice()?, tensor(&grad_out)?, slice(&grad_total)?);
    let saved = Saved { out, shift, total, grad_out, grad_total };

    let bias_shape = gradients[3].as_ref().map(|array| std::array::from_fn(|axis| array.shape()[axis]));
    let [q, k, v, bias, alibi] =
        gradients.each_mut().map(|array| array.as_mut().map(|array| array.as_slice_mut()).transpose());
    let gradients = Gradients { q: q?, k: k?, v: v?, bias: bias?.zip(bias_shape), alibi: alibi? };
    without_gil(py, || kernel::backward(&problem, &saved, gradients, executor()))?.map_err(|_| {
        PyMemoryError::new_err("not enough memory for each thread's share of attention's gradients")
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Layout>()?;
    module.add_class::<Pattern>()?;
    module.add_function(wrap_pyfunction!(backward, module)?)?;
    module.add_function(wrap_pyfunction!(forward, module)?)
}
