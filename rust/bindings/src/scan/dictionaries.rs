//! Compares dictionaries with copies of them. A scan does so at each call, for all that the step can reach.

use std::ptr::null_mut;

use pyo3::ffi::{PyDict_Next, PyObject};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

/// Counting a reference to each key and value, as an iterator does, would fetch them all into the cache.
#[allow(unsafe_code)]
fn addresses(dictionary: &Bound<PyDict>) -> impl Iterator<Item = [*mut PyObject; 2]> {
    let mut position = 0;
    std::iter::from_fn(move || {
        let (mut key, mut value) = (null_mut(), null_mut());
        // SAFETY: it is a dictionary, and the GIL is held. The pointers that come back are never followed.
        let is_found = unsafe { PyDict_Next(dictionary.as_ptr(), &mut position, &mut key, &mut value) } != 0;
        is_found.then_some([key, value])
    })
}

/// Whether each dictionary has the very keys and values of its copy, in the same order.
#[pyfunction]
pub fn match_copies(dictionaries: &Bound<PyList>, copies: &Bound<PyList>) -> PyResult<bool> {
    for (dictionary, copy) in dictionaries.iter().zip(copies) {
        // A class shows its attributes through a view, which only a copy turns into a dictionary.
        let is_view = !dictionary.is_instance_of::<PyDict>();
        let dictionary =
            if is_view { dictionary.call_method0(intern!(copy.py(), "copy"))? } else { dictionary };
        if !addresses(dictionary.cast()?).eq(addresses(copy.cast()?)) {
            return Ok(false);
        }
    }
    Ok(dictionaries.len() == copies.len())
}
