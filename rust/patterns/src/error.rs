use std::collections::TryReserveError;

use crate::limits::MAX_DEPTH;

pub type Result<T> = std::result::Result<T, Error>;

/// Why a pattern could not be made or listed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}=0 is not allowed; use 1 or more")]
    Zero(&'static str),
    #[error("offset={offset} must be less than stride={stride}")]
    OffsetPastStride { offset: u64, stride: u64 },
    #[error("shape has {shape} axes and window has {window}; give both the same number, 1 or more")]
    AxesDiffer { shape: usize, window: usize },
    #[error("window[{axis}]={window} must be odd, and at most shape[{axis}]={size}")]
    WindowDoesNotFit { axis: usize, window: u64, size: u64 },
    #[error("shape has 2**64 cells or more; use a smaller grid")]
    GridTooLarge,
    #[error("block_size={0} and block_size={1} differ; make both patterns with one block size")]
    BlockSizesDiffer(u64, u64),
    #[error(
        "dense - sparse has no finite list of blocks; subtract from from_blocks(block_size, range(n)) instead"
    )]
    DenseMinusSparse,
    #[error("a union or an intersection needs at least one operand")]
    NoOperands,
    #[error(
        "rules are nested deeper than the limit of {MAX_DEPTH} levels; write a - (b | c) for a - b - c, or \
         materialize a part"
    )]
    TooDeep,
    #[error("more {what} than the limit of {limit}; use larger blocks, a shorter length or a simpler rule")]
    TooMany { what: &'static str, limit: u64 },
    #[error("not enough memory to hold the pattern's blocks")]
    OutOfMemory(#[from] TryReserveError),
}
