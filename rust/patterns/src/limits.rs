//! The sizes past which a call is refused, so that no input exhausts the stack or the memory.

use crate::{Error, Result};

/// Levels of `|`, `&`, `-` and `~`. Every walk over a rule recurses this deep at most.
pub const MAX_DEPTH: usize = 128;

/// Rules in one expression, a shared one counted each time it is used: `p = p | ~p` doubles the count.
pub const MAX_RULES: u64 = 1 << 18;

/// Indices or pairs in one pattern or list, and rows in one listing.
pub const MAX_ENTRIES: u64 = 1 << 24;

/// Runs in one layout.
pub const MAX_RUNS: u64 = 1 << 26;

/// Keys in one JSON object, all of which are kept to find one that is given twice.
pub const MAX_KEYS: u64 = 1 << 16;

pub(crate) fn check(what: &'static str, count: u64, limit: u64) -> Result<()> {
    if count > limit { Err(Error::TooMany { what, limit }) } else { Ok(()) }
}
