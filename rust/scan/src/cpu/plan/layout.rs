//! Weighs the two places for a tile's rows against each other.
//!
//! Costs are in the units of [`vector_axis`]. The weights were fitted to the times of both layouts, for recurrent cells
//! of 3 to 128 units and 8 to 256 rows, forward and backward, with AVX2 and AVX-512.

use super::tile::{Layout, Tile};
use crate::analysis::stage::{Stage, assign, dot_loops};
use crate::cpu::Target;
use crate::cpu::kernel::{ProductShape, axes_of, prefers_product, vector_axis};
use crate::ir::access::{coalesce, volume};
use crate::ir::{NodeId, Op, Statement};

/// A multiply-add of the matrix kernel.
const PRODUCT_VECTOR: f64 = 0.45;
/// What that takes more in a tile one vector wide, which loads a number for each.
const LONE_VECTOR: f64 = 0.25;
/// For each vector of results, where their rows end within one.
const RAGGED_RESULT: f64 = 6.0;
/// A small `Dot` is unrolled, and makes few of the moves that are counted for it.
const FUSED_DOT_SHARE: f64 = 0.2;
/// Turning one number into the lanes or out of them: on average, in squares of vectors, and by itself.
const TURNED: f64 = 2.0;
const TURNED_IN_SQUARES: f64 = 0.35;
const TURNED_ALONE: f64 = 3.5;
/// The side of the smallest square.
const SQUARE_BYTES: usize = 16;

/// Two estimates of one step. Each favours the lanes wrongly for some steps: the first for cells that multiply by
/// weights, the second for rows that hold a matrix each.
#[derive(Default)]
struct Cost {
    /// With every statement as a plain loop.
    as_loops: f64,
    /// With products and copies as their kernels run them.
    as_kernels: f64,
}

pub fn is_faster_in_lanes(natural: &Tile, in_lanes: &Tile, target: Target) -> bool {
    let [natural, in_lanes] = [natural, in_lanes].map(|tile| Cost::of(tile, target));
    in_lanes.as_loops < 0.8 * natural.as_loops && in_lanes.as_kernels < 0.95 * natural.as_kernels
}

impl Cost {
    fn of(tile: &Tile, target: Target) -> Self {
        let (body, mut cost) = (&tile.body, Self::default());
        let stages = assign(body, prefers_product);
        for (id, node) in body.nodes.iter().enumerate() {
            let lanes = target.lanes(node.dtype);
            for statement in node.statements.iter().filter(|statement| statement.op.fuses()) {
                let fused = fused_point(statement, lanes);
                let share = if let Op::Dot { .. } = statement.op { FUSED_DOT_SHARE } else { 1.0 };
                let kernel = product_point(tile, id, statement, stages[id], lanes).unwrap_or(share * fused);
                cost.add(volume(&statement.domain), fused, kernel);
            }
        }
        let streamed = body.slices.iter().flatten().chain(&body.stacks);
        for id in streamed.filter(|_| tile.layout == Layout::RowsInLanes) {
            let (node, [rows, width]) = (&body.nodes[*id], tile.windows[id].outer_and_inner());
            let has_squares = rows.min(width) * node.dtype.bytes() >= SQUARE_BYTES;
            if width > 1 {
                cost.add(node.len(), TURNED, if has_squares { TURNED_IN_SQUARES } else { TURNED_ALONE });
            }
        }
        cost
    }

    fn add(&mut self, points: usize, in_loop: f64, in_kernel: f64) {
        self.as_loops += points as f64 * in_loop;
        self.as_kernels += points as f64 * in_kernel;
    }
}

fn fused_point(statement: &Statement, lanes: usize) -> f64 {
    let strides = [&statement.place].into_iter().chain(statement.reads.iter().map(|read| &read.access));
    let axes = axes_of(&statement.domain, strides.map(|access| &access.strides[..]).collect());
    let arithmetic = if let Op::Elementwise(map) = statement.op { map.cost() } else { 1 };
    vector_axis(&coalesce(axes), lanes, arithmetic, &[0]).1
}

/// One point of a statement that goes to the matrix kernel, which packs its weights however they lie.
fn product_point(tile: &Tile, id: NodeId, statement: &Statement, stage: Stage, lanes: usize) -> Option<f64> {
    let nodes = &tile.body.nodes;
    let (axes, is_fixed) = dot_loops(nodes, id, statement, stage, tile.body.totals.contains(&id))?;
    let [depth, columns] = ProductShape::find(nodes[id].dtype, axes, is_fixed)?.depth_and_columns();
    let vectors = columns.div_ceil(lanes);
    let ragged = if columns.is_multiple_of(lanes) { 0.0 } else { RAGGED_RESULT / depth as f64 };
    Some((vectors as f64 * (PRODUCT_VECTOR + ragged) + (vectors % 2) as f64 * LONE_VECTOR) / columns as f64)
}
