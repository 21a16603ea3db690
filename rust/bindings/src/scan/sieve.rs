//! Lets the torch functions through that `capture/functions.py` has no reason to look at, which is nearly all.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyEllipsis, PyFrozenSet, PyInt, PySlice, PyTuple};

/// A torch function mode. Its subclass provides `watch`.
#[pyclass(frozen, subclass, module = "blocksparse._native.scan")]
pub struct Sieve {
    /// Functions of any other type are shown.
    function_types: Py<PyFrozenSet>,
    watched: Py<PyFrozenSet>,
    /// It is shown unless its index is basic.
    get_item: Py<PyAny>,
}

fn is_position(part: &Bound<PyAny>) -> bool {
    part.is_none() || part.is_exact_instance_of::<PyInt>()
}

/// Whether one part of an index is an integer, a slice of integers, `None` or `...`.
#[pyfunction]
pub fn is_basic_index(part: &Bound<PyAny>) -> bool {
    let py = part.py();
    if part.is_exact_instance_of::<PySlice>() {
        let ends = [intern!(py, "start"), intern!(py, "stop"), intern!(py, "step")];
        return ends.into_iter().all(|name| part.getattr(name).is_ok_and(|end| is_position(&end)));
    }
    is_position(part) || part.is(PyEllipsis::get(py))
}

impl Sieve {
    fn lets_through(&self, func: &Bound<PyAny>, args: &Bound<PyTuple>) -> PyResult<bool> {
        let py = func.py();
        if func.is(&self.get_item) {
            let index = args.get_item(1)?;
            return Ok(match index.cast_exact::<PyTuple>() {
                Ok(parts) => parts.iter().all(|part| is_basic_index(&part)),
                Err(_) => is_basic_index(&index),
            });
        }
        Ok(self.function_types.bind(py).contains(func.get_type())?
            && !self.watched.bind(py).contains(func)?)
    }
}

#[pymethods]
impl Sieve {
    #[new]
    fn new(function_types: Py<PyFrozenSet>, watched: Py<PyFrozenSet>, get_item: Py<PyAny>) -> Self {
        Self { function_types, watched, get_item }
    }

    #[pyo3(signature = (func, types, args = None, kwargs = None))]
    fn __torch_function__<'py>(
        this: &Bound<'py, Self>,
        func: &Bound<'py, PyAny>,
        #[allow(unused_variables)] types: &Bound<'py, PyAny>,
        args: Option<Bound<'py, PyTuple>>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let args = args.unwrap_or_else(|| PyTuple::empty(this.py()));
        if this.get().lets_through(func, &args)? {
            return func.call(args, kwargs);
        }
        this.call_method1(intern!(this.py(), "watch"), (func, args, kwargs))
    }
}
