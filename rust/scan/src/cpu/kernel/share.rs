//! Cuts the work of one instruction into shares, for threads that have no rows of their own.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use blocksparse_simd::Executor;

use super::{Action, Instruction, Line, Operand};
use crate::ir::access::volume;

/// The vector instructions that take about five times as long as handing work to another thread.
const LEAST_SHARE: usize = 1 << 15;
/// Light nests all count as this much. A copy that stayed on one thread would fetch its data from the other caches.
const LEAST_COST: usize = 24;

/// Whether points that differ along `axis` write different elements of `operand`.
fn separates(domain: &[usize], operand: &Operand, axis: usize) -> bool {
    let step = operand.strides[axis].unsigned_abs();
    let mut within = 0;
    for (other, (&extent, stride)) in domain.iter().zip(&operand.strides).enumerate() {
        let stride = stride.unsigned_abs();
        if other != axis && stride < step * domain[axis] {
            within += stride * (extent - 1);
        } else if other != axis && !stride.is_multiple_of(step * domain[axis]) {
            return false;
        }
    }
    within < step
}

/// The parts of a nest that up to `threads` can run side by side, if it is large enough for two.
pub fn shares_of(instruction: &Instruction, threads: usize, lanes: usize) -> Option<Vec<Instruction>> {
    let Instruction { domain, operands, action: Action::Nest(nest) } = instruction else { return None };
    let cost = (nest.cost() + operands.len()).max(LEAST_COST);
    let shares = threads.min(volume(domain) / lanes * cost / LEAST_SHARE);
    let written = || operands.iter().filter(|operand| operand.written);
    let first = written().next().filter(|_| shares > 1)?;
    let axes = (0..domain.len())
        .filter(|&axis| domain[axis] > 1 && written().all(|each| separates(domain, each, axis)));
    // All nests should give a thread the same part of a value, so the outermost axis is best, but for that of time.
    let axis = axes.max_by_key(|&axis| {
        let is_even = domain[axis].is_multiple_of(shares) || domain[axis] >= 4 * shares;
        (is_even, first.strides[axis] != first.step, first.strides[axis].abs())
    })?;
    // Shares of a dense axis end where a cache line does.
    let grain = size_of::<Line>().div_ceil(first.strides[axis].unsigned_abs() * first.dtype.bytes());
    let each = domain[axis].div_ceil(shares).next_multiple_of(grain);
    let share = |start: usize| {
        let mut share = instruction.clone();
        share.domain[axis] = each.min(domain[axis] - start);
        share
            .operands
            .iter_mut()
            .for_each(|operand| operand.offset += start as isize * operand.strides[axis]);
        share
    };
    (each < domain[axis]).then(|| (0..domain[axis]).step_by(each).map(share).collect())
}

/// Runs each of `0..shares` once. A thread takes the share that it had last if it can, whose data its cache holds.
pub fn share_out(executor: &dyn Executor, shares: usize, task: &(dyn Fn(usize) + Sync)) {
    thread_local!(static LAST: Cell<usize> = const { Cell::new(0) });
    let taken: Vec<AtomicBool> = (0..shares).map(|_| AtomicBool::new(false)).collect();
    executor.run(shares, &|_| {
        let mut choices = (0..shares).map(|next| (LAST.get() + next) % shares);
        let share = choices.find(|&share| !taken[share].swap(true, Ordering::Relaxed)).expect("one is left");
        LAST.set(share);
        task(share);
    });
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::cpu::kernel::Space;
    use crate::ir::DType;

    #[test]
    fn an_axis_separates_only_if_no_element_is_written_from_two_places_along_it() {
        let (domain, mut found) = ([2, 3, 4], 0);
        for code in 0..17isize.pow(3) {
            let strides = vec![code % 17 - 4, code / 17 % 17 - 4, code / 289 - 4];
            let (dtype, space) = (DType::F32, Space::Local);
            let operand = Operand { node: 0, dtype, written: true, space, offset: 0, step: 0, strides };
            for axis in (0..3).filter(|&axis| separates(&domain, &operand, axis)) {
                let mut writers = HashMap::new();
                for point in (0..24).map(|at| [at / 12, at / 4 % 3, at % 4]) {
                    let element: isize =
                        point.iter().zip(&operand.strides).map(|(at, stride)| at * stride).sum();
                    assert_eq!(*writers.entry(element).or_insert(point[axis]), point[axis], "{operand:?}");
                }
                found += 1;
            }
        }
        assert!(found > 100);
    }
}
