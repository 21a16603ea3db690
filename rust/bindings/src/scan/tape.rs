//! The part of the recorder that runs for every operator. Plain `scan` records at each call, mostly with cold caches,
//! where a line of Python takes as long as a small operator. `capture/recorder.py` has the rest, and all decisions.

use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyFrozenSet, PyList, PyTuple};

type Object<'py> = Bound<'py, PyAny>;

/// The names of torch and of the trace that a tape needs, each an attribute of one Python object.
#[derive(FromPyObject)]
struct Names {
    tensor: Py<PyAny>,
    /// The types of the arguments that stand for themselves in a trace.
    plain_types: Py<PyFrozenSet>,
    slot_at: Py<PyAny>,
    number_at: Py<PyAny>,
    /// Makes an `OperatorCall` of a tuple.
    operator_call: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    without_torch_functions: Py<PyAny>,
    user_line: Py<PyAny>,
}

#[pyclass(frozen, module = "blocksparse._native.scan")]
pub struct Vocabulary(Names);

#[pymethods]
impl Vocabulary {
    #[new]
    fn new(names: Names) -> Self {
        Self(names)
    }
}

/// Its subclass provides `dispatch`, `encode_other`, `on_hidden_read`, `on_error`, `values_read` and
/// `pending_index`.
#[pyclass(frozen, subclass, module = "blocksparse._native.scan")]
pub struct Tape {
    vocabulary: Py<Vocabulary>,
    /// By the id of an operator that needs only to be noted: its function, `takes_numbers` and `may_decline`.
    #[pyo3(get)]
    ordinary: Py<PyDict>,
    #[pyo3(get)]
    calls: Py<PyList>,
    /// By slot. Only their geometry is sure to be as it was: later calls may have changed their values.
    #[pyo3(get)]
    tensors: Py<PyList>,
    #[pyo3(get)]
    numbers: Py<PyList>,
    /// By the id of a tensor.
    #[pyo3(get)]
    slots: Py<PyDict>,
    /// By the position of a call that may be declined: the user's code that made it.
    #[pyo3(get)]
    lines: Py<PyDict>,
}

fn id(object: &Object) -> usize {
    object.as_ptr().addr()
}

impl Tape {
    fn names(&self) -> &Names {
        &self.vocabulary.get().0
    }

    /// Whether a tensor was read into Python to be an index, which the next operator may be given as a number.
    fn expects_index(this: &Bound<Self>) -> PyResult<bool> {
        let is_set = |name| this.getattr(name)?.is_truthy();
        Ok(is_set(intern!(this.py(), "values_read"))? || is_set(intern!(this.py(), "pending_index"))?)
    }

    fn encode_one<'py>(
        this: &Bound<'py, Self>,
        argument: Object<'py>,
        takes_numbers: bool,
    ) -> PyResult<Object<'py>> {
        let (py, tape) = (this.py(), this.get());
        if let Some(slot) = tape.slots.bind(py).get_item(id(&argument))? {
            Ok(slot)
        } else if tape.names().plain_types.bind(py).contains(argument.get_type())? {
            Ok(argument)
        } else if takes_numbers && argument.is_instance_of::<PyFloat>() {
            let numbers = tape.numbers.bind(py);
            numbers.append(argument)?;
            tape.names().number_at.bind(py).call1((numbers.len() - 1,))
        } else if argument.is_instance_of::<PyList>() || argument.is_instance_of::<PyTuple>() {
            Ok(Self::encode(this, &argument, takes_numbers)?.into_any())
        } else {
            this.call_method1(intern!(py, "encode_other"), (argument,))
        }
    }

    /// Adds a slot for each tensor in `returned` and `None` for anything else, and keeps the last tensor.
    fn gather<'py>(
        this: &Bound<'py, Self>,
        operator: &Object<'py>,
        returned: &Object<'py>,
        found: &mut (Vec<Option<Object<'py>>>, Option<Object<'py>>),
    ) -> PyResult<()> {
        let (py, tape) = (this.py(), this.get());
        if returned.is_instance_of::<PyList>() || returned.is_instance_of::<PyTuple>() {
            return returned.try_iter()?.try_for_each(|item| Self::gather(this, operator, &item?, found));
        }
        if returned.is_instance(tape.names().tensor.bind(py))? {
            let known = tape.slots.bind(py).get_item(id(returned))?;
            found.0.push(Some(known.map_or_else(|| tape.add(returned), Ok)?));
            found.1 = Some(returned.clone());
            return Ok(());
        }
        found.0.push(None);
        if !returned.is_none() {
            this.call_method1(intern!(py, "on_hidden_read"), (operator.str()?,))?;
        }
        Ok(())
    }

    fn record<'py>(
        this: &Bound<'py, Self>,
        operator: &Object<'py>,
        (function, takes_numbers, may_decline): (Object<'py>, bool, bool),
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let encoded = Self::encode(this, args, takes_numbers)?;
        let named = Self::encode_named(this, kwargs, takes_numbers)?;
        let returned = function.call(args, kwargs)?;
        let (results, dtype) = Self::results(this, operator, &returned)?;
        this.get().append(operator, encoded, named, results, dtype, may_decline)?;
        Ok(returned)
    }

    fn run<'py>(
        this: &Bound<'py, Self>,
        operator: &Object<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let (py, tape) = (this.py(), this.get());
        let handling = match tape.ordinary.bind(py).get_item(id(operator))? {
            Some(handling) if !Self::expects_index(this)? => handling.extract()?,
            _ => return this.call_method1(intern!(py, "dispatch"), (operator, args, kwargs)),
        };
        let guard = tape.names().without_torch_functions.bind(py).call0()?;
        guard.call_method0(intern!(py, "__enter__"))?;
        let returned = Self::record(this, operator, handling, args, kwargs);
        guard.call_method0(intern!(py, "__exit__"))?;
        returned
    }
}

#[pymethods]
impl Tape {
    #[new]
    fn new(py: Python<'_>, vocabulary: Py<Vocabulary>, ordinary: Py<PyDict>) -> Self {
        let (list, dict) = (|| PyList::empty(py).unbind(), || PyDict::new(py).unbind());
        Self {
            vocabulary,
            ordinary,
            calls: list(),
            tensors: list(),
            numbers: list(),
            slots: dict(),
            lines: dict(),
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        [&self.calls, &self.tensors, &self.numbers].into_iter().try_for_each(|list| visit.call(list))?;
        [&self.ordinary, &self.slots, &self.lines].into_iter().try_for_each(|dict| visit.call(dict))
    }

    /// Gives a tensor the next slot.
    fn add<'py>(&self, tensor: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, tensors) = (tensor.py(), self.tensors.bind(tensor.py()));
        let slot = self.names().slot_at.bind(py).call1((tensors.len(),))?;
        self.slots.bind(py).set_item(id(tensor), &slot)?;
        tensors.append(tensor)?;
        Ok(slot)
    }

    /// The arguments as a trace has them.
    fn encode<'py>(
        this: &Bound<'py, Self>,
        arguments: &Object<'py>,
        takes_numbers: bool,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let encoded = arguments.try_iter()?.map(|argument| Self::encode_one(this, argument?, takes_numbers));
        PyTuple::new(this.py(), encoded.collect::<PyResult<Vec<_>>>()?)
    }

    fn encode_named<'py>(
        this: &Bound<'py, Self>,
        arguments: Option<&Bound<'py, PyDict>>,
        takes_numbers: bool,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let pairs = arguments.into_iter().flatten();
        let encoded =
            pairs.map(|(name, argument)| Ok((name, Self::encode_one(this, argument, takes_numbers)?)));
        PyTuple::new(this.py(), encoded.collect::<PyResult<Vec<_>>>()?)
    }

    /// The slots of what an operator returned, and the dtype of the last tensor among it.
    fn results<'py>(
        this: &Bound<'py, Self>,
        operator: &Object<'py>,
        returned: &Object<'py>,
    ) -> PyResult<(Bound<'py, PyTuple>, Option<Object<'py>>)> {
        let mut found = (Vec::new(), None);
        Self::gather(this, operator, returned, &mut found)?;
        let dtype = found.1.map(|last| last.getattr(intern!(this.py(), "dtype"))).transpose()?;
        Ok((PyTuple::new(this.py(), found.0)?, dtype))
    }

    fn append<'py>(
        &self,
        operator: &Object<'py>,
        args: Bound<'py, PyTuple>,
        kwargs: Bound<'py, PyTuple>,
        results: Bound<'py, PyTuple>,
        detail: Option<Object<'py>>,
        notes_line: bool,
    ) -> PyResult<()> {
        let (py, names, calls) = (operator.py(), self.names(), self.calls.bind(operator.py()));
        if notes_line {
            self.lines.bind(py).set_item(calls.len(), names.user_line.call0(py)?)?;
        }
        let fields = (operator, args, kwargs, results, names.is_grad_enabled.call0(py)?, detail);
        calls.append(names.operator_call.call1(py, (fields,))?)
    }

    #[pyo3(signature = (func, types, args = None, kwargs = None))]
    fn __torch_dispatch__<'py>(
        this: &Bound<'py, Self>,
        func: &Object<'py>,
        #[allow(unused_variables)] types: &Object<'py>,
        args: Option<Bound<'py, PyTuple>>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let py = this.py();
        let args = args.unwrap_or_else(|| PyTuple::empty(py));
        let returned = Self::run(this, func, &args, kwargs);
        if let Err(error) = &returned {
            this.call_method1(intern!(py, "on_error"), (func, args, kwargs, error.value(py)))?;
        }
        returned
    }
}
