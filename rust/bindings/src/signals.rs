//! Ctrl-C during a kernel.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use blocksparse_simd::Executor;
use pyo3::prelude::*;

use crate::runtime::{executor, without_gil};

const INTERVAL: Duration = Duration::from_millis(50);

thread_local!(static THREAD: ThreadId = thread::current().id());

/// On cache lines of its own, since the caller writes to it at every check while other threads read what is beside it.
#[repr(align(128))]
struct Apart<T>(T);

/// Torch's threads, with Python's signal handlers run now and then, which only the calling thread can do.
struct Signals {
    threads: usize,
    caller: ThreadId,
    /// When they last ran, and what one of them raised.
    state: Apart<Mutex<(Instant, Option<PyErr>)>>,
    raised: AtomicBool,
}

impl Executor for Signals {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        executor().run(tasks, task);
    }

    fn is_interrupted(&self) -> bool {
        if THREAD.with(|thread| *thread == self.caller)
            && let Ok(mut state) = self.state.0.lock()
            && state.1.is_none()
            && state.0.elapsed() >= INTERVAL
        {
            *state = (Instant::now(), Python::attach(|py| py.check_signals()).err());
            self.raised.store(state.1.is_some(), Ordering::Relaxed);
        }
        self.raised.load(Ordering::Relaxed)
    }
}

/// [`without_gil`] for a kernel that asks its executor whether to stop. What a signal handler raises is the result.
pub fn interruptibly<R: Send>(py: Python<'_>, kernel: impl FnOnce(&dyn Executor) -> R + Send) -> PyResult<R> {
    let signals = Signals {
        threads: executor().threads(),
        caller: THREAD.with(|thread| *thread),
        state: Apart(Mutex::new((Instant::now(), None))),
        raised: AtomicBool::new(false),
    };
    let outcome = without_gil(py, || kernel(&signals));
    signals.state.0.into_inner().unwrap_or_else(PoisonError::into_inner).1.map_or(outcome, Err)
}
