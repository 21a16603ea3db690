/// Why a call's layout could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the pattern cannot be listed at this length: {0}")]
    Pattern(#[from] blocksparse_patterns::Error),
    #[error("the pattern has over {0} separate runs of keys; use larger blocks or a shorter length")]
    TooManySpans(usize),
    #[error("a length or an offset is past the limit of 2**60")]
    TooFar,
    #[error("indices{at:?} is {value}; use the number of a key block, or -1 for an unused place")]
    NegativeIndex { at: [usize; 4], value: i64 },
    #[error("the held runs of tokens must ascend, and their lengths must add up to the {0} keys")]
    Held(usize),
}
