//! What every binding needs to run a kernel: torch's threads, a released GIL, and arrays as slices.

use std::any::Any;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use blocksparse_simd::{Executor, InstructionSet, ScopedThreads, Stop, memory};
use numpy::ndarray::Dimension;
use numpy::{Element, PyArrayMethods, PyReadonlyArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::reserve;

type Panic = Box<dyn Any + Send>;

// From torch/csrc/stable/c/shim.h. Both return 0 on success.
type ParallelFor =
    unsafe extern "C" fn(i64, i64, i64, extern "C" fn(i64, i64, *mut c_void), *mut c_void) -> i32;
type GetNumThreads = unsafe extern "C" fn(*mut u32) -> i32;

/// Torch's own threads. They keep spinning for a while after each torch operation, so a second pool would have to
/// share the cores with them.
struct TorchPool {
    parallel_for: ParallelFor,
    get_num_threads: GetNumThreads,
}

static TORCH_POOL: OnceLock<TorchPool> = OnceLock::new();
static SCOPED_THREADS: OnceLock<ScopedThreads> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

/// Torch's pool, or scoped threads on a torch that does not export it.
pub fn executor() -> &'static dyn Executor {
    match TORCH_POOL.get() {
        Some(pool) => pool,
        None => SCOPED_THREADS
            .get_or_init(|| ScopedThreads(std::thread::available_parallelism().map_or(1, usize::from))),
    }
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    next: AtomicUsize,
    panic: Mutex<Option<Panic>>,
}

/// Torch splits a range statically, so each thread ignores its share and draws tasks from a counter.
#[allow(unsafe_code)]
extern "C" fn work(_begin: i64, _end: i64, job: *mut c_void) {
    // SAFETY: `run` passes a `Job`, which is `Sync` and outlives the parallel region.
    let job = unsafe { &*job.cast::<Job<'_>>() };
    let drawn = std::iter::repeat_with(|| job.next.fetch_add(1, Ordering::Relaxed));
    let outcome = catch_unwind(AssertUnwindSafe(|| drawn.take_while(|&i| i < job.tasks).for_each(job.task)));
    if let Err(panic) = outcome {
        job.next.store(job.tasks, Ordering::Relaxed);
        *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
    }
}

#[allow(unsafe_code)]
impl Executor for TorchPool {
    fn threads(&self) -> usize {
        let mut threads = 1;
        // SAFETY: the function only writes a `u32` through the pointer.
        unsafe { (self.get_num_threads)(&mut threads) };
        threads.max(1) as usize
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let threads = if tasks <= 1 { 1 } else { self.threads().min(tasks) };
        if threads == 1 || FORKED.load(Ordering::Relaxed) {
            return ScopedThreads(threads).run(tasks, task);
        }
        let job = Job { task, tasks, next: AtomicUsize::new(0), panic: Mutex::new(None) };
        let context = (&raw const job).cast_mut().cast();
        // SAFETY: `work` never unwinds, and torch returns only after every call of it has.
        let status = unsafe { (self.parallel_for)(0, threads as i64, 1, work, context) };
        if let Some(panic) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
        assert!(status == 0, "torch_parallel_for failed");
    }
}

/// Runs `kernel` with the GIL released. Its errors are those of [`guarded`].
pub fn without_gil<R: Send>(py: Python<'_>, kernel: impl FnOnce() -> R + Send) -> PyResult<R> {
    py.detach(|| guarded(kernel))
}

/// A failed allocation in `work` becomes a `MemoryError`, and a panic a `RuntimeError`.
pub fn guarded<R>(work: impl FnOnce() -> R) -> PyResult<R> {
    reserve::refill();
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| match panic.downcast_ref() {
        Some(Stop::OutOfMemory { bytes }) => PyMemoryError::new_err(format!(
            "blocksparse could not allocate {bytes} bytes; use a smaller input"
        )),
        Some(Stop::Interrupted) => PyKeyboardInterrupt::new_err(()),
        None => {
            let text =
                panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let text = text.unwrap_or("a kernel panicked");
            PyRuntimeError::new_err(format!("internal error in blocksparse: {text}"))
        }
    })
}

/// An array of any layout as the slice from its first element to its last, and its strides in elements.
#[allow(unsafe_code)]
pub fn strided<'a, T: Element, D: Dimension>(
    array: &'a PyReadonlyArray<'_, T, D>,
) -> PyResult<(&'a [T], Vec<usize>)> {
    if array.is_empty() {
        return Ok((&[], vec![0; array.ndim()]));
    }
    let in_elements = |(&bytes, &len): (&isize, &usize)| match usize::try_from(bytes) {
        _ if len == 1 => Some(0),
        Ok(bytes) if bytes.is_multiple_of(size_of::<T>()) => Some(bytes / size_of::<T>()),
        _ => None,
    };
    let strides: Option<Vec<usize>> = array.strides().iter().zip(array.shape()).map(in_elements).collect();
    let Some(strides) = strides.filter(|_| array.data().is_aligned()) else {
        return Err(PyValueError::new_err("the array is misaligned or has a negative stride; pass a copy"));
    };
    let last: usize = strides.iter().zip(array.shape()).map(|(stride, len)| stride * (len - 1)).sum();
    // SAFETY: the pointer is aligned, the first and the last element lie in one allocation, and the borrow keeps
    // that allocation alive.
    Ok((unsafe { std::slice::from_raw_parts(array.data(), last + 1) }, strides))
}

#[pyfunction]
fn advise_huge_pages(address: usize, bytes: usize) {
    memory::advise_huge_pages(address, bytes);
}

#[pyfunction]
fn best_alignment(bytes: usize) -> usize {
    memory::best_alignment(bytes)
}

/// Takes the addresses of `torch_parallel_for` and `torch_get_num_threads`.
#[pyfunction]
#[allow(unsafe_code)]
fn use_torch_pool(parallel_for: std::num::NonZeroUsize, get_num_threads: std::num::NonZeroUsize) {
    // SAFETY: the one caller, `_runtime.py`, looks these symbols up in torch's library, which is never unloaded,
    // and torch's stable ABI fixes their signatures.
    TORCH_POOL.get_or_init(|| unsafe {
        TorchPool {
            parallel_for: std::mem::transmute::<usize, ParallelFor>(parallel_for.get()),
            get_num_threads: std::mem::transmute::<usize, GetNumThreads>(get_num_threads.get()),
        }
    });
}

/// OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever.
#[pyfunction]
fn note_fork() {
    FORKED.store(true, Ordering::Relaxed);
}

#[pyfunction]
fn threads() -> usize {
    executor().threads()
}

/// Calls `task` with each of `0..tasks` on the kernels' threads. That pays only if it spends its time without the GIL.
#[pyfunction]
fn on_threads(py: Python<'_>, tasks: usize, task: Py<PyAny>) -> PyResult<()> {
    let raised = OnceLock::new();
    let call = |index: usize| {
        Python::attach(|py| {
            if let Err(error) = task.call1(py, (index,)) {
                raised.get_or_init(|| error);
            }
        })
    };
    without_gil(py, || executor().run(tasks, &call))?;
    raised.into_inner().map_or(Ok(()), Err)
}

/// The instruction sets that this machine has, narrowest first.
#[pyfunction]
fn instruction_sets() -> Vec<&'static str> {
    InstructionSet::available().map(InstructionSet::name).collect()
}

/// Makes every kernel use the named set, and returns the name of the set that they used before. For tests.
#[pyfunction]
fn select_instruction_set(name: &str) -> PyResult<&'static str> {
    let before = InstructionSet::current();
    let set = InstructionSet::available().find(|set| set.name() == name).ok_or_else(|| {
        PyValueError::new_err(format!("name={name:?} is not available; use one of {:?}", instruction_sets()))
    })?;
    set.select();
    Ok(before.name())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    reserve::refill();
    module.add_function(wrap_pyfunction!(advise_huge_pages, module)?)?;
    module.add_function(wrap_pyfunction!(best_alignment, module)?)?;
    module.add_function(wrap_pyfunction!(instruction_sets, module)?)?;
    module.add_function(wrap_pyfunction!(note_fork, module)?)?;
    module.add_function(wrap_pyfunction!(on_threads, module)?)?;
    module.add_function(wrap_pyfunction!(select_instruction_set, module)?)?;
    module.add_function(wrap_pyfunction!(threads, module)?)?;
    module.add_function(wrap_pyfunction!(use_torch_pool, module)?)
}
