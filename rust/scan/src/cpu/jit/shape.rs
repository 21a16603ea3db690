//! Chooses which points of a nest one turn of its innermost loop covers.

use smallvec::smallvec;

use crate::ir::access::{Axis, points};

/// One vector of points: every operand's offset, and how many lanes are in use.
#[derive(Clone)]
pub struct Vector {
    pub offsets: Vec<isize>,
    pub lanes: usize,
}

/// How many vectors a body may cover.
#[derive(Clone, Copy)]
pub struct Budget {
    /// To do away with a loop.
    pub whole: usize,
    /// To keep the vector axis whole, so that a fold along another can stay in registers.
    pub row: usize,
    /// In each turn of a loop that stays.
    pub turn: usize,
}

pub struct Shape {
    /// Its extent is the number of repeats, and its strides those of one repeat.
    pub repeat: Axis,
    pub body: Vec<Vector>,
    pub leftover: Vec<Vector>,
}

/// The vectors of `turns` turns of `axis`, each of which covers `inner`.
fn repeated(inner: &[Vector], axis: &Axis, turns: usize) -> Vec<Vector> {
    let moves = points(&[Axis { extent: turns, ..axis.clone() }], axis.strides.len());
    let moved = |by: &Vec<isize>, vector: &Vector| Vector {
        offsets: vector.offsets.iter().zip(by).map(|(offset, by)| offset + by).collect(),
        lanes: vector.lanes,
    };
    moves.iter().flat_map(|by| inner.iter().map(move |vector| moved(by, vector))).collect()
}

/// The vectors of the first `extent` points of the vector axis.
fn across(axis: &Axis, extent: usize, width: usize) -> Vec<Vector> {
    let vector = |first: usize| Vector {
        offsets: axis.strides.iter().map(|stride| stride * first as isize).collect(),
        lanes: width.min(extent - first),
    };
    (0..extent).step_by(width).map(vector).collect()
}

/// The loop that takes `by` turns of `axis` at a time.
fn scaled(axis: &Axis, by: usize) -> Axis {
    Axis {
        extent: axis.extent / by,
        strides: axis.strides.iter().map(|stride| stride * by as isize).collect(),
    }
}

impl Shape {
    /// Takes from the end of `axes` what the body covers.
    pub fn choose(axes: &mut Vec<Axis>, vector_axis: &Axis, width: usize, budget: Budget) -> Self {
        if vector_axis.extent > width * budget.row {
            let span = width * budget.turn;
            let [body, leftover] =
                [span, vector_axis.extent % span].map(|extent| across(vector_axis, extent, width));
            return Self { repeat: scaled(vector_axis, span), body, leftover };
        }
        let mut inner = across(vector_axis, vector_axis.extent, width);
        while let Some(axis) = axes.pop() {
            if inner.len() * axis.extent > budget.whole {
                let turns = 1 << (budget.turn / inner.len()).clamp(1, axis.extent).ilog2();
                let [body, leftover] =
                    [turns, axis.extent % turns].map(|turns| repeated(&inner, &axis, turns));
                return Self { repeat: scaled(&axis, turns), body, leftover };
            }
            inner = repeated(&inner, &axis, axis.extent);
        }
        let repeat = Axis { extent: 0, strides: smallvec![0; vector_axis.strides.len()] };
        Self { repeat, body: Vec::new(), leftover: inner }
    }
}
