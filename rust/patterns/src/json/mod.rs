//! The JSON format, which docs/json.md specifies.

mod error;
mod read;
mod values;
mod write;

pub use error::ReadError;
pub use read::{read_1d, read_2d, read_config, read_time, read_top_k};
pub use write::{compact, indent};
