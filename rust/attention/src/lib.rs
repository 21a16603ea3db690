//! Block-sparse attention, forward and backward.
//!
//! Up to 64 queries make a *tile*, and each query of a tile is a *lane*: a bit in a mask, and a lane of the
//! vectors that hold the scores. With block size 2, `window(1) | columns([0])` and `causal`, queries 6 and 7 become:
//!
//! ```text
//! plan      keys 0..2: 11   4..7: 11   7..8: 01    spans of keys with the lanes that see them; cached
//! visible   keys 0..2: 11   5..7: 11   7..8: 01    less this call's masked keys (4) and other documents
//! chunk     keys 0 1 5 6 7                         as many keys as fit the L1 cache
//!
//! scores         q6  q7                            K Qᵀ, a row for each key
//!            k0   s   s
//!            ..
//!            k7   -   s
//! ```
//!
//! With a key in each row, a query's maximum and sum run down a lane and need no horizontal step, and K and V are
//! read where they lie. A key that no lane sees is in no span, so it is never read. The options are separate passes
//! over a chunk's scores, between matrix products that take nearly all the time.
//!
//! Where each query lists its own blocks, a tile's lanes may also be queries from far apart that list the same block.

mod ahead;
mod alibi;
mod backward;
mod choice;
mod chunk;
mod documents;
mod dots;
mod dropout;
mod error;
mod exp;
mod forward;
mod keys;
mod layout;
mod problem;
mod products;
mod rows;
mod schedule;
mod scorer;
mod scores;
mod shares;
mod softcap;
mod span;
mod tokens;
mod visible;

pub use backward::{Gradients, Saved, backward};
pub use choice::{Candidates, choose, find_means, fixed_blocks, paint_eligible};
pub use dropout::Dropout;
pub use error::Error;
pub use forward::{Outputs, forward};
pub use keys::Keys;
pub use layout::{Band, Indices, Layout, Mask, Plan, PlannedTile, Sight};
pub use problem::{Normalize, Problem, Tensor};
pub use span::{Queries, Span, TILE_QUERIES};
pub use tokens::{Sequence, TokenRules, Tokens};
