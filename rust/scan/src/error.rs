/// Why a program was refused, or stopped.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A bug in whatever made the program.
    #[error("internal error in blocksparse: invalid program: {0}")]
    Program(String),
    /// The program is sound, but larger than the engine takes.
    #[error("{0}")]
    Limit(String),
    #[error("the arrays do not fit the program: {0}")]
    Arguments(String),
    /// The data made an operation fail, as it would in torch.
    #[error("{0}")]
    Fault(&'static str),
    #[error("cannot allocate {0} bytes")]
    Memory(usize),
    /// The function behind a call-out failed, and has kept the reason.
    #[error("a call-out failed")]
    CallOut,
}

pub type Result<T> = std::result::Result<T, Error>;
