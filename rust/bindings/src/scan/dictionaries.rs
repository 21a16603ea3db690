//! Compares dictionaries with copies of them. A module's scan does so at each call, for all that the step can reach.

use std::ptr::null_mut;

use pyo3::ffi::PyDict_Next;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

/// Of each key and value. Taking references instead would bring every one of them into the cache.
#[allow(unsafe_code)]
fn addresses(dictionary: &Bound<PyDict>) -> impl Iterator<Item = [usize; 2]> {
    let (mut position, mut key, mut value) = (0, null_mut(), null_mut());
    std::iter::from_fn(move || {
        // SAFETY: the dictionary is alive and the GIL is held. The borrowed pointers are never followed.
        let has_more = unsafe { PyDict_Next(dictionary.as_ptr(), &mut position, &mut key, &mut value) } != 0;
        has_more.then(|| [key.addr(), value.addr()])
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
        let (dictionary, copy) = (dictionary.cast_into::<PyDict>()?, copy.cast_into::<PyDict>()?);
        if dictionary.len() != copy.len() || !addresses(&dictionary).eq(addresses(&copy)) {
            return Ok(false);
        }
    }
    Ok(dictionaries.len() == copies.len())
}
