//! Orders the loops of a fused nest for the vector unit.

use smallvec::smallvec;

use super::{Instruction, Nest};
use crate::ir::access::{Axis, coalesce};

impl Nest {
    /// The loops of `instruction`, outermost first. The last is the one to vectorise.
    pub fn loops(&self, instruction: &Instruction, lanes: usize) -> Vec<Axis> {
        let mut axes = coalesce(instruction.axes());
        if axes.is_empty() {
            return vec![Axis { extent: 1, strides: smallvec![0; instruction.operands.len()] }];
        }
        let written: Vec<usize> = self.stores.iter().map(|store| store.operand).collect();
        let inner = axes.remove(vector_axis(&axes, lanes, self.cost(), &written).0);
        // Loops that fold go inside, where the running values can stay in registers.
        axes.sort_by_key(|axis| {
            let folds = written.iter().filter(|&&operand| axis.strides[operand] == 0).count();
            (folds, std::cmp::Reverse(axis.strides.iter().map(|stride| stride.unsigned_abs()).max()))
        });
        axes.push(inner);
        axes
    }
}

/// The best axis to lay across the vector lanes, and then the rough number of machine instructions for each point.
pub fn vector_axis(axes: &[Axis], lanes: usize, arithmetic: usize, written: &[usize]) -> (usize, f64) {
    const HORIZONTAL_FOLD: usize = 6;
    let cost = |axis: &Axis| {
        let lanes = axis.extent.min(lanes);
        let moves: usize =
            axis.strides.iter().map(|&stride| if matches!(stride, 0 | 1) { 1 } else { 2 * lanes }).sum();
        let folds = written.iter().filter(|&&operand| axis.strides[operand] == 0).count();
        (axis.extent.div_ceil(lanes) * (arithmetic + moves) + folds * HORIZONTAL_FOLD) as f64
            / axis.extent as f64
    };
    axes.iter().map(cost).enumerate().rev().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((0, 4.0))
}
