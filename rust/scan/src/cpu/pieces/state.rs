//! The carries of a small step as plain numbers, and the arithmetic that joins pieces of time.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::cpu::idle::Arena;
use crate::cpu::{Array, ArrayMut};
use crate::ir::{DType, Node};

/// How many units in the last place a start may be off: about what rounding does within a piece.
const SEAM_ULPS: f64 = 256.0;

/// Row-major arrays for some ports, all with the same axes in front of their nodes' own.
pub struct Buffers(Vec<(DType, Vec<usize>, Arena)>);

impl Buffers {
    pub fn new<'a>(nodes: impl Iterator<Item = &'a Node>, leading: &[usize]) -> Self {
        let copies: usize = leading.iter().product();
        Self(
            nodes
                .map(|node| (node.dtype, [leading, &node.shape].concat(), Arena::of(copies * node.bytes())))
                .collect(),
        )
    }

    pub fn inputs(&self) -> Vec<Array<'_>> {
        self.0.iter().map(|(dtype, shape, bytes)| Array::dense(*dtype, bytes, shape)).collect()
    }

    pub fn outputs(&mut self) -> Vec<ArrayMut<'_>> {
        self.0.iter_mut().map(|(dtype, shape, bytes)| ArrayMut::new(*dtype, &mut bytes[..], shape)).collect()
    }

    pub fn add(&mut self, other: &Self) {
        for ((dtype, _, total), (_, _, part)) in self.0.iter_mut().zip(&other.0) {
            crate::cpu::run::totals::add(*dtype, total, part);
        }
    }

    /// For each of the `copies` that the leading axes hold, the elements of all ports in a row.
    pub fn states(&self, copies: usize) -> Vec<Vec<f64>> {
        let mut states = vec![Vec::new(); copies];
        for (dtype, _, bytes) in &self.0 {
            for (state, own) in states.iter_mut().zip(bytes.chunks((bytes.len() / copies).max(1))) {
                match dtype {
                    DType::F32 => state.extend(cast_slice::<u8, f32>(own).iter().copied().map(f64::from)),
                    _ => state.extend(cast_slice::<u8, f64>(own)),
                }
            }
        }
        states
    }

    /// Fills the arrays with `value(copy, element)`, in the numbering of [`Self::states`].
    pub fn filled(mut self, copies: usize, value: impl Fn(usize, usize) -> f64) -> Self {
        let mut first = 0;
        for (dtype, _, bytes) in &mut self.0 {
            let len = bytes.len() / dtype.bytes() / copies;
            for at in 0..len * copies {
                let value = value(at / len, first + at % len);
                match dtype {
                    DType::F32 => cast_slice_mut(bytes)[at] = value as f32,
                    _ => cast_slice_mut(bytes)[at] = value,
                }
            }
            first += len;
        }
        self
    }
}

/// Which elements of the state depend on one another.
pub struct Groups {
    /// For each element, all those of its group.
    members: Vec<Vec<usize>>,
    /// The precision of the least precise carry.
    pub epsilon: f64,
}

impl Groups {
    pub fn new(groups: &[u32], epsilon: f64) -> Self {
        let members = |group: &u32| (0..groups.len()).filter(|&other| groups[other] == *group).collect();
        Self { members: groups.iter().map(members).collect(), epsilon }
    }

    pub fn largest(&self) -> usize {
        self.members.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// An element of the state that has a 1 at the `column`-th member of every group.
    pub fn unit(&self, column: usize, element: usize) -> f64 {
        f64::from(self.members[element].get(column) == Some(&element))
    }

    /// `entry(A) · state`, where `columns` are the responses of `A` to the unit states.
    fn multiply(&self, columns: &[Vec<f64>], entry: fn(f64) -> f64, state: &[f64]) -> Vec<f64> {
        let row = |(element, members): (usize, &Vec<usize>)| {
            members.iter().zip(columns).map(|(&member, column)| entry(column[element]) * state[member]).sum()
        };
        self.members.iter().enumerate().map(row).collect()
    }

    /// The state at the start of each piece, given the `b` and the columns of `A` of every piece.
    ///
    /// `None` if the steps amplify errors. The small ones at the seams would then grow, and a product of many
    /// steps' `A` may overflow where the states themselves do not.
    pub fn starts(
        &self,
        first: Vec<f64>,
        offsets: &[Vec<f64>],
        columns: &[Vec<f64>],
    ) -> Option<Vec<Vec<f64>>> {
        let (mut errors, mut starts) = (vec![0.0; first.len()], vec![first]);
        let most_error = 4.0 * offsets.len() as f64;
        for (piece, (offset, columns)) in offsets.iter().zip(columns.chunks(self.largest())).enumerate() {
            errors.iter_mut().for_each(|error| *error += 1.0);
            errors = self.multiply(columns, f64::abs, &errors);
            let mut next = self.multiply(columns, std::convert::identity, &starts[piece]);
            next.iter_mut().zip(offset).for_each(|(next, offset)| *next += offset);
            if !(errors.iter().all(|&error| error <= most_error) && next.iter().all(|next| next.is_finite()))
            {
                return None;
            }
            starts.push(next);
        }
        starts.pop();
        Some(starts)
    }

    /// Whether each piece started where the steps in order would have been, up to rounding. The difference is
    /// the gap at its own seam, and what is left of the gaps before.
    pub fn seams_hold(&self, starts: &[Vec<f64>], ends: &[Vec<f64>], columns: &[Vec<f64>]) -> bool {
        let mut drift = vec![0.0; self.members.len()];
        (1..starts.len()).zip(columns.chunks(self.largest())).all(|(piece, columns)| {
            drift = self.multiply(columns, std::convert::identity, &drift);
            for ((drift, end), start) in drift.iter_mut().zip(&ends[piece - 1]).zip(&starts[piece]) {
                *drift += end - start;
            }
            self.members.iter().enumerate().all(|(element, members)| {
                let size =
                    |state: &[f64]| members.iter().map(|&member| state[member].abs()).fold(0.0, f64::max);
                // A state that passes through zero at the seam is measured by its neighbours.
                let scale = size(&starts[piece]).max(size(&starts[piece - 1]).min(size(&ends[piece])));
                drift[element].abs() <= SEAM_ULPS * self.epsilon * scale
            })
        })
    }
}
