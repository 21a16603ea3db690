/// Why a program was refused, or stopped.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("invalid program: {0}")]
    Program(String),
    #[error("the arrays do not fit the program: {0}")]
    Arguments(String),
    /// The data made an operation fail, as it would in torch.
    #[error("{0}")]
    Fault(&'static str),
    #[error("cannot allocate {0} bytes")]
    Memory(usize),
    #[error("interrupted")]
    Interrupted,
}

pub type Result<T> = std::result::Result<T, Error>;
