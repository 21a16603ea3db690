use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// Why a kernel ended early. It travels by unwinding, as a panic does but without a message, so that the inner
/// loops and the thread pools between an allocation and the caller need no error path of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    OutOfMemory { bytes: usize },
    Interrupted,
}

impl Stop {
    #[cold]
    pub fn raise(self) -> ! {
        resume_unwind(Box::new(self))
    }

    /// Runs `kernel`, whose outputs hold anything if it stops. A real panic passes through.
    pub fn catch<R>(kernel: impl FnOnce() -> R) -> Result<R, Self> {
        catch_unwind(AssertUnwindSafe(kernel))
            .map_err(|payload| *payload.downcast().unwrap_or_else(|panic| resume_unwind(panic)))
    }
}
