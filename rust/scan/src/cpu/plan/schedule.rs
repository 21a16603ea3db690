//! Kernels in the order that they run, with the arena that they work in.

use super::arena::{Needs, Place, Role, locate};
use super::direct::Directs;
use super::tile::{Layout, Tile, Window};
use crate::analysis::blocks::block_long_sums;
use crate::analysis::fuse::{Staged, fuse};
use crate::analysis::hoist::{Body, Outer};
use crate::analysis::stage::{Stage, assign, is_product};
use crate::cpu::Target;
use crate::cpu::kernel::{Action, Bounds, Instruction, Packing, Space, prefers_product};
use crate::cpu::sequence::Sequence;
use crate::error::{Error, Result};
use crate::ir::{DType, Node, NodeId, Op, Read};

/// What a chunk may take of the L2 cache, unless products ask for more depth.
const CHUNK_BYTES: usize = 64 << 10;
const MOST_CHUNK_BYTES: usize = 8 << 20;
const LONGEST_CHUNK: usize = 256;
/// The rows of all the steps in a chunk that make a batched product efficient.
const PRODUCT_DEPTH: usize = 128;
/// Where time is innermost, a shorter chunk would use only a part of each cache line that it fetches.
const DENSE_TIME_STEPS: usize = 32;
/// A total holds the sum of so many steps only. See `run/totals.rs`.
const STEPS_IN_ARENA: usize = 256;
/// A product adds a whole chunk at once, so it gathers error more slowly.
const PRODUCT_STEPS_IN_ARENA: usize = 4096;
/// Moving a total touches all of it, which a step may not. So it is not moved before so many additions for each element.
const LEAST_ADDITIONS: usize = 2;
/// No machine has this much, and offsets below it cannot overflow.
const MOST_ARENA_BYTES: usize = 1 << 46;

/// What a call asks of the length of a chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Chunking {
    /// The most steps that one replay covers, if there is any replay.
    pub replay: Option<usize>,
    /// Whether time is the innermost axis of one of the caller's arrays.
    pub is_time_dense: bool,
}

pub struct Schedule {
    pub places: Vec<Place>,
    pub bytes: usize,
    /// The most steps that the arena has slots for.
    pub capacity: usize,
    pub packing: Packing,
    /// For each stage, kernels that do so many steps at once, most first and ending with 1.
    sequences: Vec<Vec<(usize, Sequence)>>,
    pub instructions: Vec<(Stage, Instruction)>,
}

/// What lies outside the loop, as the body sees it.
struct Shared {
    /// By node of the body.
    places: Vec<Option<(Space, Place)>>,
    bytes: usize,
}

impl Schedule {
    fn new(
        nodes: &[Node],
        needs: &Needs,
        mut instructions: Vec<(Stage, Instruction)>,
        [capacity, batch]: [usize; 2],
        shared: Shared,
        target: Target,
        threads: usize,
    ) -> Result<Self> {
        let (places, bytes) = needs.place(capacity);
        if bytes > MOST_ARENA_BYTES {
            return Err(Error::Memory(bytes));
        }
        instructions.iter_mut().for_each(|(_, each)| locate(each, &places, &shared.places));
        instructions.retain_mut(|(_, each)| each.drop_idle_copies());
        let mut packing = Packing::default();
        let mut compile = |stage: Stage| {
            let longest = if stage.is_batched() { batch.min(capacity) } else { 1 };
            let lengths =
                std::iter::successors(Some(longest), |&steps| (steps > 1).then(|| steps.div_ceil(4)));
            let sequence = |steps: usize| {
                let own =
                    instructions.iter().filter(|(of, _)| *of == stage).map(|(_, each)| each.batched(steps));
                let bounds = Bounds {
                    local: bytes,
                    shared: shared.bytes,
                    slots: capacity + 1 - steps,
                    descending: stage == Stage::Replay,
                };
                Ok((steps, Sequence::new(own.collect(), nodes, bounds, &mut packing, target, threads)?))
            };
            lengths.map(sequence).collect::<Result<Vec<_>>>()
        };
        let sequences = Stage::ALL.into_iter().map(&mut compile).collect::<Result<_>>()?;
        Ok(Self { places, bytes, capacity, packing, sequences, instructions })
    }

    pub fn outside_loop(outer: &Outer, body: &Body, directs: &Directs, target: Target) -> Result<Self> {
        let mut roles = vec![Role::Temporary; outer.nodes.len()];
        let read_by_body = body.nodes.iter().filter_map(|node| node.outer);
        let inputs = (0..outer.nodes.len()).filter(|&id| outer.nodes[id].statements.is_empty());
        read_by_body.chain(inputs).chain(outer.sums.iter().copied()).for_each(|id| roles[id] = Role::Lasting);
        directs.all().for_each(|each| roles[each.node] = Role::Temporary);
        let kept: Vec<bool> = roles.iter().map(|&role| role != Role::Temporary).collect();
        let instructions = fuse(&Staged {
            nodes: &outer.nodes,
            stages: &outer.stages,
            kept: &kept,
            totals: &[],
            prefers_product,
        });
        let needs = Needs::new(&outer.nodes, &roles, &[], &instructions);
        let shared = Shared { places: vec![None; outer.nodes.len()], bytes: 0 };
        Self::new(&outer.nodes, &needs, instructions, [1, 1], shared, target, 1)
    }

    pub fn sequences(&self, stage: Stage) -> &[(usize, Sequence)] {
        &self.sequences[stage as usize]
    }
}

/// A node of a tile that meets memory outside it.
pub struct Port {
    pub dtype: DType,
    pub place: Place,
    pub bytes: usize,
    pub window: Window,
}

impl Port {
    /// Where its first slot lies in the arena.
    pub fn range(&self) -> std::ops::Range<usize> {
        let start = self.place.offset as usize * self.dtype.bytes();
        start..start + self.bytes
    }
}

/// Everything needed to take a tile of rows through time. Its ports are in the order of the body's.
pub struct TileSchedule {
    pub schedule: Schedule,
    pub layout: Layout,
    pub carries: Vec<Port>,
    pub slices: Vec<Option<Port>>,
    pub stacks: Vec<Port>,
    /// Each with how many steps may be added to it before it is moved to double precision.
    pub totals: Vec<(Port, usize)>,
    pub goes_on: Option<Port>,
    /// Each with what it copies from outside the loop.
    pub excerpts: Vec<(Port, Read)>,
}

/// The nodes with their long sums in blocks, but for those that the matrix kernel will take, which has its own.
pub fn in_blocks(nodes: &[Node], stages: &[Stage], totals: &[NodeId]) -> (Vec<Node>, Vec<NodeId>) {
    block_long_sums(nodes, |id, statement| {
        is_product(nodes, id, statement, stages[id], totals.contains(&id), prefers_product)
    })
}

impl TileSchedule {
    /// `threads` work on the tile.
    pub fn new(
        tile: Tile,
        rows: usize,
        chunking: Chunking,
        outer: &Schedule,
        target: Target,
        threads: usize,
    ) -> Result<Self> {
        let Tile { body: whole_sums, layout, windows, excerpts, tables } = tile;
        let (nodes, moved) =
            in_blocks(&whole_sums.nodes, &assign(&whole_sums, prefers_product), &whole_sums.totals);
        let body = whole_sums.renumbered(nodes, &moved);
        let mut roles = vec![Role::Temporary; body.nodes.len()];
        body.ports()
            .chain(excerpts.iter().map(|each| moved[each.node]))
            .for_each(|id| roles[id] = Role::Lasting);
        body.slices.iter().flatten().chain(&body.stacks).for_each(|&id| roles[id] = Role::Streamed);
        let kept: Vec<bool> = roles.iter().map(|&role| role != Role::Temporary).collect();
        let stages = assign(&body, prefers_product);
        let instructions = fuse(&Staged {
            nodes: &body.nodes,
            stages: &stages,
            kept: &kept,
            totals: &body.totals,
            prefers_product,
        });
        let needs = Needs::new(&body.nodes, &roles, &body.carries, &instructions);

        let steps_within = |bytes: usize| bytes / needs.bytes_per_step().max(1);
        let batches_products = instructions
            .iter()
            .any(|(stage, each)| stage.is_batched() && matches!(each.action, Action::Alone(Op::Dot { .. })));
        let for_products = if batches_products { PRODUCT_DEPTH.div_ceil(rows) } else { 1 };
        let wanted = for_products.max(if chunking.is_time_dense { DENSE_TIME_STEPS } else { 1 });
        let batch = steps_within(CHUNK_BYTES).max(wanted.min(steps_within(MOST_CHUNK_BYTES)));
        let batch = 1 << batch.clamp(2, LONGEST_CHUNK).ilog2();

        let mut places: Vec<_> =
            body.nodes.iter().map(|node| Some((Space::Shared, outer.places[node.outer?]))).collect();
        tables.into_iter().for_each(|(id, space)| places[moved[id]] = Some((space, Place::default())));
        let shared = Shared { places, bytes: outer.bytes };
        let lengths = [chunking.replay.unwrap_or(batch), batch];
        let schedule = Schedule::new(&body.nodes, &needs, instructions, lengths, shared, target, threads)?;
        let port_with = |id: NodeId, window: Window| {
            let node = &whole_sums.nodes[id];
            Port { dtype: node.dtype, place: schedule.places[moved[id]], bytes: node.bytes(), window }
        };
        let port = |id: NodeId| port_with(id, windows[&id].clone());
        let total = |&id: &NodeId| {
            let (node, stage) = (&body.nodes[moved[id]], stages[moved[id]]);
            let is_product = |each| is_product(&body.nodes, moved[id], each, stage, true, prefers_product);
            let steps = match stage.is_batched() && node.statements.iter().all(is_product) {
                true => PRODUCT_STEPS_IN_ARENA,
                false => {
                    STEPS_IN_ARENA.max((node.len() / node.work().max(1)).saturating_mul(LEAST_ADDITIONS))
                }
            };
            (port(id), steps)
        };
        Ok(Self {
            layout,
            carries: whole_sums.carries.iter().map(|carry| port(carry.node)).collect(),
            slices: whole_sums.slices.iter().map(|id| id.map(port)).collect(),
            stacks: whole_sums.stacks.iter().copied().map(port).collect(),
            totals: whole_sums.totals.iter().map(total).collect(),
            goes_on: whole_sums.goes_on.map(port),
            excerpts: excerpts
                .into_iter()
                .map(|each| (port_with(each.node, each.window), each.source))
                .collect(),
            schedule,
        })
    }
}
