//! The engine's instruction set as a Python class, so that it has one definition.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde_json::{Value, json};

#[pyclass(frozen, eq, hash, module = "blocksparse._native.scan")]
#[derive(PartialEq, Hash)]
pub struct Op {
    op: blocksparse_scan::Op,
    /// The name of the variant, as in a program's JSON.
    #[pyo3(get)]
    name: String,
    /// The function of a `map`, `fold` or `running`.
    #[pyo3(get)]
    function: Option<String>,
    #[pyo3(get)]
    onto: bool,
    #[pyo3(get)]
    json: String,
}

fn unknown(error: serde_json::Error) -> PyErr {
    PyValueError::new_err(format!("the engine has no such operation: {error}"))
}

impl Op {
    fn from_value(value: Value) -> PyResult<Self> {
        let op = serde_json::from_value(value).map_err(unknown)?;
        let value = json!(op);
        let variant = value.as_object().and_then(|fields| fields.iter().next());
        let (name, contents) =
            variant.map_or((value.as_str(), &Value::Null), |(name, contents)| (Some(name), contents));
        Ok(Self {
            op,
            name: name.unwrap_or_default().to_owned(),
            function: contents.as_str().or(contents["fold"].as_str()).map(str::to_owned),
            onto: contents["onto"] == true,
            json: value.to_string(),
        })
    }
}

#[pymethods]
impl Op {
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        Self::from_value(serde_json::from_str(json).map_err(unknown)?)
    }

    #[staticmethod]
    fn map(function: &str) -> PyResult<Self> {
        Self::from_value(json!({ "map": function }))
    }

    #[staticmethod]
    #[pyo3(signature = (function, onto = false))]
    fn fold(function: &str, onto: bool) -> PyResult<Self> {
        Self::from_value(json!({ "fold": { "fold": function, "onto": onto } }))
    }

    #[staticmethod]
    #[pyo3(signature = (onto = false))]
    fn dot(onto: bool) -> PyResult<Self> {
        Self::from_value(json!({ "dot": { "onto": onto } }))
    }

    #[staticmethod]
    fn cast() -> PyResult<Self> {
        Self::from_value(json!("cast"))
    }

    #[staticmethod]
    fn gather() -> PyResult<Self> {
        Self::from_value(json!("gather"))
    }

    #[staticmethod]
    fn scatter(onto: bool) -> PyResult<Self> {
        Self::from_value(json!({ "scatter": { "onto": onto } }))
    }

    #[staticmethod]
    fn running(function: &str, wide: bool) -> PyResult<Self> {
        Self::from_value(json!({ "running": { "fold": function, "wide": wide } }))
    }

    #[staticmethod]
    fn lu() -> PyResult<Self> {
        Self::from_value(json!("lu"))
    }

    #[staticmethod]
    fn lu_solve(transposed: bool) -> PyResult<Self> {
        Self::from_value(json!({ "lu_solve": { "transposed": transposed } }))
    }

    #[staticmethod]
    fn lower_solve(unit: bool) -> PyResult<Self> {
        Self::from_value(json!({ "lower_solve": { "unit": unit } }))
    }

    #[staticmethod]
    fn cholesky() -> PyResult<Self> {
        Self::from_value(json!("cholesky"))
    }

    #[staticmethod]
    fn matrix_exp() -> PyResult<Self> {
        Self::from_value(json!("matrix_exp"))
    }

    #[staticmethod]
    fn call_out(index: usize, linear: usize) -> PyResult<Self> {
        Self::from_value(json!({ "call_out": { "index": index, "linear": linear } }))
    }

    /// How many operands it takes, unless any number will do.
    #[getter]
    fn arity(&self) -> Option<usize> {
        self.op.arity()
    }

    /// Whether some data make it end the run, when it computes a node of this kind.
    fn may_fault(&self, kind: &str) -> PyResult<bool> {
        Ok(self.op.may_fault(serde_json::from_value(json!(kind)).map_err(unknown)?))
    }

    /// The number of a call-out.
    #[getter]
    fn index(&self) -> Option<usize> {
        if let blocksparse_scan::Op::CallOut { index, .. } = self.op { Some(index) } else { None }
    }

    fn __getnewargs__(&self) -> (&str,) {
        (&self.json,)
    }

    fn __repr__(&self) -> String {
        format!("Op('{}')", self.json)
    }
}
