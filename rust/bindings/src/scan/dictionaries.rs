//! Compares dictionaries with copies of them. A module's scan does so at each call, for all that the step can reach.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

/// Whether each dictionary has the very keys and values of its copy, in the same order.
#[pyfunction]
pub fn match_copies(dictionaries: &Bound<PyList>, copies: &Bound<PyList>) -> PyResult<bool> {
    for (dictionary, copy) in dictionaries.iter().zip(copies) {
        // A class shows its attributes through a view, which only a copy turns into a dictionary.
        let is_view = !dictionary.is_instance_of::<PyDict>();
        let dictionary =
            if is_view { dictionary.call_method0(intern!(copy.py(), "copy"))? } else { dictionary };
        let (dictionary, copy) = (dictionary.cast_into::<PyDict>()?, copy.cast_into::<PyDict>()?);
        let mut pairs = dictionary.iter().zip(&copy);
        if dictionary.len() != copy.len() || !pairs.all(|(now, then)| now.0.is(then.0) && now.1.is(then.1)) {
            return Ok(false);
        }
    }
    Ok(dictionaries.len() == copies.len())
}
