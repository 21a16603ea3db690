//! Patterns. The Python classes check the types of their arguments and wrap these.

use blocksparse_patterns::{self as core, Operator, Rule, Run, json, limits};
use numpy::ndarray::Array2;
use numpy::{IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyReadwriteArray1, PyReadwriteArray2};
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;

pyo3::import_exception!(blocksparse, PatternError);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MAX_ENTRIES", limits::MAX_ENTRIES)?;
    module.add_class::<Pattern1d>()?;
    module.add_class::<Pattern2d>()?;
    module.add_class::<TopK>()?;
    module.add_function(wrap_pyfunction!(read_time, module)?)?;
    module.add_function(wrap_pyfunction!(read_config, module)?)?;
    module.add_function(wrap_pyfunction!(indent, module)?)
}

/// Lets `?` carry both the core's errors and Python's.
struct Failure(PyErr);

type Result<T> = std::result::Result<T, Failure>;

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl From<core::Error> for Failure {
    fn from(error: core::Error) -> Self {
        match error {
            core::Error::OutOfMemory(_) => Self(PyMemoryError::new_err(error.to_string())),
            _ => Self(PatternError::new_err(error.to_string())),
        }
    }
}

impl From<json::ReadError> for Failure {
    fn from(error: json::ReadError) -> Self {
        Self(PatternError::new_err((error.message, None::<&str>, error.field, error.line, error.column)))
    }
}

impl From<numpy::AsSliceError> for Failure {
    fn from(error: numpy::AsSliceError) -> Self {
        Self(error.into())
    }
}

fn operator(symbol: char) -> Result<Operator> {
    match symbol {
        '|' => Ok(Operator::Union),
        '&' => Ok(Operator::Intersection),
        '-' => Ok(Operator::Difference),
        _ => Err(Failure(PyValueError::new_err(format!("{symbol:?} is not one of |, & and -")))),
    }
}

fn describe(pattern: &impl std::fmt::Display, most_items: Option<u16>) -> String {
    most_items.map_or_else(|| pattern.to_string(), |most| format!("{pattern:.*}", usize::from(most)))
}

fn run_table(py: Python<'_>, runs: Vec<Run>) -> Bound<'_, PyArray2<u64>> {
    Array2::from(Vec::from_iter(runs.into_iter().map(|run| [run.start, run.end]))).into_pyarray(py)
}

fn copy<T: Copy>(items: &[T]) -> core::Result<Vec<T>> {
    let mut owned = Vec::new();
    owned.try_reserve_exact(items.len())?;
    owned.extend_from_slice(items);
    Ok(owned)
}

#[pyclass(frozen, module = "blocksparse._native.patterns")]
struct Pattern1d(core::Pattern1d);

#[pymethods]
impl Pattern1d {
    #[staticmethod]
    fn from_blocks(block_size: u64, blocks: Option<PyReadonlyArray1<'_, u64>>) -> Result<Self> {
        let blocks = match blocks {
            Some(blocks) => Some(copy(blocks.as_slice()?)?),
            None => None,
        };
        Ok(Self(core::Pattern1d::new(block_size, blocks)?))
    }

    #[staticmethod]
    fn from_json(text: &str) -> Result<Self> {
        Ok(Self(json::read_1d(text)?))
    }

    fn to_json(&self) -> String {
        json::compact(&self.0)
    }

    fn describe(&self, most_items: Option<u16>) -> String {
        describe(&self.0, most_items)
    }

    fn block_size(&self) -> u64 {
        self.0.block_size()
    }

    fn is_sparse(&self) -> bool {
        self.0.is_sparse()
    }

    fn is_list(&self) -> bool {
        self.0.is_sparse()
    }

    fn largest_index(&self) -> Option<u64> {
        self.0.largest_index()
    }

    fn contains(&self, block: u64) -> bool {
        self.0.contains(block)
    }

    fn combine(&self, symbol: char, other: &Self) -> Result<Self> {
        Ok(Self(self.0.combine(operator(symbol)?, &other.0)?))
    }

    fn element_runs<'py>(&self, py: Python<'py>, length: u64) -> Bound<'py, PyArray2<u64>> {
        run_table(py, self.0.element_runs(length))
    }

    fn block_runs<'py>(&self, py: Python<'py>, blocks: u64) -> Bound<'py, PyArray2<u64>> {
        run_table(py, self.0.runs(blocks))
    }

    fn paint(&self, mut mask: PyReadwriteArray1<'_, bool>, scale: u64) -> Result<()> {
        self.0.paint(mask.as_slice_mut()?, scale);
        Ok(())
    }
}

#[pyclass(frozen, module = "blocksparse._native.patterns")]
struct Pattern2d(core::Pattern2d);

impl Pattern2d {
    fn new(block_size: u64, rule: Rule) -> Self {
        Self(core::Pattern2d::new(block_size, rule))
    }
}

type Layout<'py> = (Bound<'py, PyArray1<u64>>, Bound<'py, PyArray2<u64>>);

#[pymethods]
impl Pattern2d {
    #[staticmethod]
    fn dense(block_size: u64) -> Self {
        Self::new(block_size, Rule::dense())
    }

    /// `flat` holds a row, a column, a row, and so on.
    #[staticmethod]
    fn from_pairs(block_size: u64, flat: PyReadonlyArray1<'_, u64>) -> Result<Self> {
        Ok(Self::new(block_size, Rule::pairs(copy(flat.as_slice()?.as_chunks().0)?)?))
    }

    #[staticmethod]
    fn full(block_size: u64) -> Self {
        Self::new(block_size, Rule::full())
    }

    #[staticmethod]
    fn window(block_size: u64, before: u64, after: u64) -> Self {
        Self::new(block_size, Rule::window(before, after))
    }

    #[staticmethod]
    fn columns(block_size: u64, indices: PyReadonlyArray1<'_, u64>) -> Result<Self> {
        Ok(Self::new(block_size, Rule::columns(copy(indices.as_slice()?)?)?))
    }

    #[staticmethod]
    fn rows(block_size: u64, indices: PyReadonlyArray1<'_, u64>) -> Result<Self> {
        Ok(Self::new(block_size, Rule::rows(copy(indices.as_slice()?)?)?))
    }

    #[staticmethod]
    fn strided(block_size: u64, stride: u64, offset: u64) -> Result<Self> {
        Ok(Self::new(block_size, Rule::strided(stride, offset)?))
    }

    #[staticmethod]
    fn segments(block_size: u64, size: u64) -> Result<Self> {
        Ok(Self::new(block_size, Rule::segments(size)?))
    }

    #[staticmethod]
    fn random(block_size: u64, per_row: u64, seed: u64) -> Self {
        Self::new(block_size, Rule::random(per_row, seed))
    }

    #[staticmethod]
    fn neighborhood(
        block_size: u64,
        shape: PyReadonlyArray1<'_, u64>,
        window: PyReadonlyArray1<'_, u64>,
    ) -> Result<Self> {
        Ok(Self::new(block_size, Rule::neighborhood(copy(shape.as_slice()?)?, copy(window.as_slice()?)?)?))
    }

    #[staticmethod]
    fn from_json(text: &str) -> Result<Self> {
        Ok(Self(json::read_2d(text)?))
    }

    fn to_json(&self) -> String {
        json::compact(&self.0)
    }

    fn describe(&self, most_items: Option<u16>) -> String {
        describe(&self.0, most_items)
    }

    fn block_size(&self) -> u64 {
        self.0.block_size()
    }

    fn is_sparse(&self) -> bool {
        self.0.is_sparse()
    }

    fn is_list(&self) -> bool {
        self.0.is_list()
    }

    fn largest_index(&self) -> Option<u64> {
        self.0.largest_index()
    }

    fn contains(&self, row: u64, col: u64) -> bool {
        self.0.contains(row, col)
    }

    fn combine(&self, symbol: char, other: &Self) -> Result<Self> {
        Ok(Self(self.0.combine(operator(symbol)?, &other.0)?))
    }

    fn complement(&self) -> Result<Self> {
        Ok(Self(self.0.complement()?))
    }

    fn row<'py>(&self, py: Python<'py>, row: u64, cols: u64) -> Result<Bound<'py, PyArray1<u64>>> {
        Ok(self.0.columns(row, cols)?.into_pyarray(py))
    }

    fn layout<'py>(&self, py: Python<'py>, first_row: u64, end_row: u64, cols: u64) -> Result<Layout<'py>> {
        let layout = self.0.layout(first_row..end_row, cols)?;
        Ok((layout.offsets.into_pyarray(py), Array2::from(layout.runs).into_pyarray(py)))
    }

    fn later_runs(&self, row: u64, first_col: u64, end_col: u64) -> Result<Vec<(u64, u64)>> {
        Ok(self.0.later_runs(row, first_col..end_col)?.into_iter().map(|run| (run.start, run.end)).collect())
    }

    fn count(&self, py: Python<'_>, side: u64) -> Result<u64> {
        self.0.count(side, || py.check_signals().map_err(Failure))
    }

    fn materialize(&self, py: Python<'_>, side: u64) -> Result<Self> {
        Ok(Self(py.detach(|| self.0.materialize(side))?))
    }

    fn paint(&self, py: Python<'_>, mut mask: PyReadwriteArray2<'_, bool>, scale: u64) -> Result<()> {
        let width = mask.as_array().ncols();
        let mask = mask.as_slice_mut()?;
        Ok(py.detach(|| self.0.paint(mask, width, scale))?)
    }
}

#[pyclass(frozen, module = "blocksparse._native.patterns")]
struct TopK(core::TopK);

#[pymethods]
impl TopK {
    #[new]
    fn new(block_size: u64, k: u64, always: Option<&Pattern2d>) -> Result<Self> {
        Ok(Self(core::TopK::new(block_size, k, always.map(|pattern| &pattern.0))?))
    }

    #[staticmethod]
    fn from_json(text: &str) -> Result<Self> {
        Ok(Self(json::read_top_k(text)?))
    }

    fn to_json(&self) -> String {
        json::compact(&self.0)
    }

    fn block_size(&self) -> u64 {
        self.0.block_size()
    }

    fn k(&self) -> u64 {
        self.0.k()
    }

    fn always(&self) -> Option<Pattern2d> {
        self.0.always().map(Pattern2d)
    }
}

#[derive(IntoPyObject)]
enum TimePattern {
    Fixed(Pattern2d),
    Chosen(TopK),
}

impl From<core::TimePattern> for TimePattern {
    fn from(time: core::TimePattern) -> Self {
        match time {
            core::TimePattern::Fixed(pattern) => Self::Fixed(Pattern2d(pattern)),
            core::TimePattern::Chosen(top) => Self::Chosen(TopK(top)),
        }
    }
}

#[pyfunction]
fn read_time(text: &str) -> Result<TimePattern> {
    Ok(json::read_time(text)?.into())
}

#[pyfunction]
fn read_config(text: &str) -> Result<(Pattern1d, TimePattern)> {
    let (latent, time) = json::read_config(text)?;
    Ok((Pattern1d(latent), time.into()))
}

#[pyfunction]
fn indent(compact: &str) -> String {
    json::indent(compact)
}
