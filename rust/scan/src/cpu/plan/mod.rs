//! From a checked program to kernels: hoist, split into rows, stage, fuse, allocate.

mod arena;
mod describe;
mod schedule;
mod tile;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

pub use self::schedule::{Schedule, TileSchedule};
use self::tile::Tile;
pub use self::tile::Window;
use crate::analysis::hoist::{Body, Outer, hoist};
pub use crate::analysis::rows::Split;
pub use crate::analysis::stage::Stage;
use crate::cpu::Target;
use crate::error::Result;
use crate::ir::{DType, Graph, Op, Program};

/// A tile's state should stay in the L1 cache, beside its temporaries.
const TILE_STATE_BYTES: usize = 12 << 10;
/// A row with more state than this misses the L2 cache too, so another axis is worth a look.
const LARGE_ROW_BYTES: usize = 64 << 10;
/// Shared weights are read once a step by every tile, so tiles with products must not be thin.
const PRODUCT_ROWS: usize = 48;
/// Tiles that share a cache line of an output would fight over it.
const LEAST_TILE_BYTES: usize = 64;
const MOST_CACHED_TILES: usize = 8;

/// The split, the rows in a tile, the length of a replay, and the machine.
type TileKey = (usize, usize, Option<usize>, Target);

/// A program, ready to run for any number of steps on any number of threads.
pub struct Plan {
    pub(crate) graph: Graph,
    pub(crate) outer: Outer,
    pub(crate) body: Body,
    pub(crate) once: Schedule,
    /// The last leaves the body whole.
    splits: Vec<Split>,
    tiles: Mutex<HashMap<TileKey, Arc<TileSchedule>>>,
}

/// How one call shares out its rows.
pub(crate) struct Tiling<'a> {
    pub split: &'a Split,
    pub tiles: Vec<(Range<usize>, Arc<TileSchedule>)>,
}

impl Plan {
    pub fn new(Program(graph): Program) -> Result<Self> {
        let (outer, body) = hoist(&graph);
        let once = Schedule::outside_loop(&outer, &body, Target::current())?;
        let mut splits = Split::candidates(&body);
        splits.push(Split::none(&body));
        Ok(Self { graph, outer, body, once, splits, tiles: Mutex::default() })
    }

    pub(crate) fn is_replaying(&self) -> bool {
        self.body.carries.iter().any(|carry| carry.replayed)
    }

    /// The bytes that one row has in all carries, and in the largest port.
    fn row_bytes(&self, split: &Split) -> (usize, usize) {
        let of = |id: usize| split.strides[id].map_or(0, |_| self.body.nodes[id].bytes() / split.count);
        let state = self.body.carries.iter().map(|carry| of(carry.node)).sum();
        (state, self.body.ports().map(of).max().unwrap_or(0))
    }

    fn multiplies_by_weights(&self, split: &Split) -> bool {
        let nodes = &self.body.nodes;
        let mut statements =
            nodes.iter().zip(&split.axes).flat_map(|(node, axes)| node.statements.iter().zip(axes));
        statements.any(|(statement, axis)| {
            let is_weight = |read: &crate::ir::Read| {
                let node = &nodes[read.node];
                node.outer.is_some()
                    && node.len() >= 256
                    && axis.is_some_and(|at| read.access.strides[at] == 0)
            };
            matches!(statement.op, Op::Dot { .. }) && statement.reads.iter().any(is_weight)
        })
    }

    fn rows_per_tile(&self, split: &Split, threads: usize) -> usize {
        let (state, widest) = self.row_bytes(split);
        let mut rows = (TILE_STATE_BYTES / state.max(widest).max(1)).max(1);
        if self.multiplies_by_weights(split) {
            rows = rows.max(PRODUCT_ROWS);
        }
        let (shared, repeated) = split.work(&self.body);
        let tiles = split.count.div_ceil(rows).min(shared / (8 * repeated).max(1)).max(1);
        let rows = split.count.div_ceil(tiles.next_multiple_of(threads));
        let rows = rows.max(LEAST_TILE_BYTES.div_ceil(widest.max(1)));
        // Rows along an inner axis are interleaved, and a tile should take a whole vector of each stretch.
        let stretch = |id: usize| Some(split.strides[id]? * self.body.nodes[id].dtype.bytes());
        let target = Target::current();
        let rows = rows
            .max(target.vector_bytes().div_ceil(self.body.ports().filter_map(stretch).max().unwrap_or(1)));
        // Narrow rows will lie across the vector lanes.
        let rows = if widest < LEAST_TILE_BYTES && rows > 4 {
            rows.next_multiple_of(target.lanes(DType::F32).min(rows.next_power_of_two()))
        } else {
            rows
        };
        rows.min(split.count)
    }

    /// The outermost split that keeps the threads about as busy as any.
    fn choose_split(&self, threads: usize) -> (usize, usize) {
        let options = self.splits.iter().enumerate().map(|(index, split)| {
            let rows = self.rows_per_tile(split, threads);
            let longest_share = (split.count.div_ceil(rows).div_ceil(threads) * rows).min(split.count);
            let is_large = self.row_bytes(split).0 > LARGE_ROW_BYTES;
            let time = longest_share as f64 / split.count as f64 * if is_large { 1.5 } else { 1.0 };
            (time * 1.15f64.powi(index as i32), index, rows)
        });
        options.min_by(|a, b| a.0.total_cmp(&b.0)).map_or((0, 1), |(_, index, rows)| (index, rows))
    }

    pub(crate) fn tiling(&self, threads: usize, segment: Option<usize>) -> Result<Tiling<'_>> {
        let (index, rows) = self.choose_split(threads);
        let split = &self.splits[index];
        let schedule = |rows: usize| {
            let key = (index, rows, segment.map(usize::next_power_of_two), Target::current());
            let cache = || self.tiles.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(known) = cache().get(&key) {
                return Ok(known.clone());
            }
            let tile = Tile::new(&self.body, split, rows, key.3);
            let made = Arc::new(TileSchedule::new(tile, rows, key.2, &self.once, key.3)?);
            let mut cache = cache();
            if cache.len() >= MOST_CACHED_TILES {
                cache.clear();
            }
            cache.insert(key, made.clone());
            Ok(made)
        };
        let full = schedule(rows)?;
        let tile = |start: usize| {
            let own = start..split.count.min(start + rows);
            Ok((own.clone(), if own.len() == rows { full.clone() } else { schedule(own.len())? }))
        };
        Ok(Tiling { split, tiles: (0..split.count).step_by(rows).map(tile).collect::<Result<_>>()? })
    }
}
