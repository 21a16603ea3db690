//! From a checked program to kernels: hoist, split into rows, stage, fuse, allocate.

mod arena;
mod cost;
mod describe;
mod direct;
mod layout;
mod schedule;
mod tile;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, RwLock};

pub use self::direct::{Direct, Directs};
use self::schedule::in_blocks;
pub use self::schedule::{Chunking, Port, Schedule, TileSchedule};
use self::tile::Tile;

use crate::analysis::hoist::{Body, Outer, hoist};
pub use crate::analysis::rows::Split;
pub use crate::analysis::stage::Stage;
use crate::analysis::stage::assign;
use crate::cpu::Target;
use crate::cpu::kernel::prefers_product;
use crate::error::Result;
use crate::ir::{DType, Graph, Node, NodeId, Op, Program, Read};

/// A tile's state should stay in the L1 cache, beside its temporaries.
const TILE_STATE_BYTES: usize = 12 << 10;
/// A row with more state than this misses the L2 cache too, so another axis is worth a look.
const LARGE_ROW_BYTES: usize = 64 << 10;
/// Shared weights are read once a step by every tile, so tiles with products must not be thin.
const PRODUCT_ROWS: usize = 48;
/// Tiles that share a cache line of an output would fight over it.
const LEAST_TILE_BYTES: usize = 64;
/// Each tile of a loop that may stop has an arena of its own, so a thread gets at most so many.
const MOST_WAITING_TILES: usize = 4;
/// Weights of this size do not stay in a core's cache from step to step.
const UNCACHED_WEIGHT_BYTES: usize = 1 << 20;
/// A tile then spends its time waiting for them, unless it has a row for every so many bytes, or enough for any size.
const WEIGHT_BYTES_A_ROW_HIDES: usize = 512 << 10;
const ROWS_TO_HIDE_WEIGHTS: usize = 16;
const MOST_CACHED_TILINGS: usize = 8;

type TilingKey = (usize, Chunking, Target);

/// How a program's steps run, one after another.
pub struct LoopPlan {
    pub(crate) graph: Graph,
    pub(crate) outer: Outer,
    pub(crate) body: Body,
    pub(crate) once: Schedule,
    pub(crate) directs: Directs,
    /// The last leaves the body whole.
    splits: Vec<Split>,
    /// Roughly what one step takes on one thread.
    pub(crate) serial_seconds: f64,
    tilings: RwLock<Vec<(TilingKey, Arc<Tiling>)>>,
}

/// How one call shares out its rows.
pub(crate) struct Tiling {
    pub rows: usize,
    /// For each total, whether the tiles' parts of it must be added up.
    pub is_partial: Vec<bool>,
    pub tiles: Vec<(Range<usize>, Arc<TileSchedule>)>,
}

impl LoopPlan {
    pub fn new(Program(graph): Program) -> Result<Self> {
        let (outer, mut body) = hoist(&graph);
        let (nodes, moved) = in_blocks(&outer.nodes, &outer.stages, &[]);
        let mut outer = outer.renumbered(nodes, &moved);
        body.nodes.iter_mut().for_each(|node| node.outer = node.outer.map(|id| moved[id]));
        let serial_seconds = cost::step_seconds(&body, Target::current());
        let directs = Directs::find(&mut outer, &mut body);
        let once = Schedule::outside_loop(&outer, &body, &directs, Target::current())?;
        let mut splits = Split::candidates(&body);
        splits.push(Split::none(&body));
        Ok(Self { graph, outer, body, once, directs, splits, serial_seconds, tilings: RwLock::default() })
    }

    pub(crate) fn has_rows(&self) -> bool {
        self.splits.len() > 1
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

    /// What a step goes through at most. A buffer that is written by index is not copied, and counts for little.
    fn touched_bytes(&self) -> usize {
        let of_node = |node: &Node| {
            let is_buffer = node.statements.last().is_some_and(|last| matches!(last.op, Op::Scatter { .. }));
            let statements = node.statements.iter().skip(is_buffer.into());
            statements
                .map(|each| each.work().saturating_mul(node.dtype.bytes()))
                .fold(0, usize::saturating_add)
        };
        self.body.nodes.iter().map(of_node).fold(0, usize::saturating_add)
    }

    /// The size of the weights that every row multiplies by, in the nodes that `counts`.
    fn weight_bytes(&self, split: &Split, counts: impl Fn(NodeId) -> bool) -> usize {
        let nodes = &self.body.nodes;
        let counted = (0..nodes.len()).filter(|&id| counts(id));
        let statements = counted.flat_map(|id| nodes[id].statements.iter().zip(&split.axes[id]));
        let products = statements.filter(|(statement, _)| matches!(statement.op, Op::Dot { .. }));
        let weights = products.flat_map(|(statement, axis)| {
            let is_weight = |read: &&Read| {
                let node = &nodes[read.node];
                node.outer.is_some()
                    && node.len() >= 256
                    && axis.is_some_and(|at| read.access.strides[at] == 0)
            };
            statement.reads.iter().filter(is_weight).map(|read| read.node)
        });
        weights.collect::<HashSet<_>>().into_iter().map(|id| nodes[id].bytes()).sum()
    }

    /// A product that is done for a chunk of steps at once has rows enough.
    fn waits_for_weights(&self, split: &Split, rows: usize) -> bool {
        let stages = assign(&self.body, prefers_product);
        let each_step = self.weight_bytes(split, |id| !stages[id].is_batched());
        each_step >= UNCACHED_WEIGHT_BYTES.max(rows * WEIGHT_BYTES_A_ROW_HIDES)
    }

    fn rows_per_tile(&self, split: &Split, threads: usize) -> usize {
        let (state, widest) = self.row_bytes(split);
        let mut rows = (TILE_STATE_BYTES / state.max(widest).max(1)).max(1);
        if self.weight_bytes(split, |_| true) > 0 {
            rows = rows.max(PRODUCT_ROWS);
        }
        let (shared, repeated) = split.work(&self.body);
        let tiles = split.count.div_ceil(rows).min(shared / (8 * repeated).max(1)).max(1);
        let tiles = if self.body.goes_on.is_some() { tiles.min(MOST_WAITING_TILES * threads) } else { tiles };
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
        let touched = self.touched_bytes();
        let options = self.splits.iter().enumerate().map(|(index, split)| {
            let rows = self.rows_per_tile(split, threads);
            let longest_share = (split.count.div_ceil(rows).div_ceil(threads) * rows).min(split.count);
            let is_large = self.row_bytes(split).0.min(touched / split.count) > LARGE_ROW_BYTES;
            let time = longest_share as f64 / split.count as f64 * if is_large { 1.5 } else { 1.0 };
            // Left whole, the body has its products cut by their outputs, and each thread reads a part of the weights.
            let starves = rows < ROWS_TO_HIDE_WEIGHTS
                && cost::has_only_large_products(&self.body)
                && self.waits_for_weights(split, rows);
            let time = if starves { f64::INFINITY } else { time };
            (time * 1.15f64.powi(index as i32), index, rows)
        });
        options.min_by(|a, b| a.0.total_cmp(&b.0)).map_or((0, 1), |(_, index, rows)| (index, rows))
    }

    pub(crate) fn tiling(&self, threads: usize, chunking: Chunking) -> Result<Arc<Tiling>> {
        let chunking = Chunking { replay: chunking.replay.map(usize::next_power_of_two), ..chunking };
        let key = (threads, chunking, Target::current());
        // The lock is never waited for: after a fork its holder may be gone.
        let find =
            |known: &[(TilingKey, Arc<Tiling>)]| Some(known.iter().find(|(of, _)| *of == key)?.1.clone());
        if let Some(known) = self.tilings.try_read().ok().and_then(|known| find(&known)) {
            return Ok(known);
        }
        let (index, rows) = self.choose_split(threads);
        let split = &self.splits[index];
        let on_tile = if rows >= split.count { threads } else { 1 };
        let schedule = |rows: usize| {
            TileSchedule::new(
                Tile::new(&self.body, &self.directs.tables, split, rows, key.2),
                rows,
                key.1,
                &self.once,
                key.2,
                on_tile,
            )
            .map(Arc::new)
        };
        let full = schedule(rows)?;
        let tile = |start: usize| {
            let own = start..split.count.min(start + rows);
            Ok((own.clone(), if own.len() == rows { full.clone() } else { schedule(own.len())? }))
        };
        let tiling = Arc::new(Tiling {
            rows: split.count,
            is_partial: self.body.totals.iter().map(|&id| split.count == 1 || split.is_partial(id)).collect(),
            tiles: (0..split.count).step_by(rows).map(tile).collect::<Result<_>>()?,
        });
        if let Ok(mut known) = self.tilings.try_write() {
            known.truncate(MOST_CACHED_TILINGS - 1);
            known.insert(0, (key, tiling.clone()));
        }
        Ok(tiling)
    }

    pub fn step_seconds(&self, threads: usize) -> f64 {
        let (index, rows) = self.choose_split(threads.max(1));
        let tiles = self.splits[index].count.div_ceil(rows);
        let busy = if tiles == 1 && cost::has_only_large_products(&self.body) {
            threads
        } else {
            tiles.min(threads)
        };
        self.serial_seconds / busy.max(1) as f64
    }
}
