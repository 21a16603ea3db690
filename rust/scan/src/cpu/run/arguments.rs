//! The arrays and options of one run, and the check that they fit the program.

use std::ops::Range;

use crate::cpu::{Array, ArrayMut, CallOut};
use crate::error::{Error, Result};
use crate::ir::access::Few;
use crate::ir::{DType, Graph, NodeId};

/// Cuts the steps, in the order that they run, into a segment of `first` steps and then segments of `every`.
#[derive(Clone, Copy, Debug)]
pub struct Segments {
    pub first: usize,
    pub every: usize,
}

impl Segments {
    pub(crate) fn containing(self, step: usize) -> usize {
        if step < self.first { 0 } else { (step - self.first) / self.every + 1 }
    }

    pub(crate) fn range(self, segment: usize, length: usize) -> Range<usize> {
        let end = |segment: usize| self.first.saturating_add(segment.saturating_mul(self.every)).min(length);
        segment.checked_sub(1).map_or(0, end)..end(segment)
    }
}

/// Arrays with a value for each step have time on their first axis.
pub struct Arguments<'a> {
    pub length: usize,
    /// Which steps to run, counted in the order that they run.
    pub steps: Range<usize>,
    /// Whether the first step to run is the last in the arrays.
    pub reverse: bool,
    pub segments: Option<Segments>,
    /// The first value of each carry. A replayed carry has one for each segment, with the last to run first.
    pub carries: Vec<Array<'a>>,
    /// Each may come in pieces, which follow one another in time.
    pub slices: Vec<Vec<Array<'a>>>,
    pub constants: Vec<Array<'a>>,
    /// For the last value of each carry that is not replayed.
    pub finals: Vec<ArrayMut<'a>>,
    /// For the value of those carries at the start of each segment; or none.
    pub snapshots: Vec<ArrayMut<'a>>,
    pub stacks: Vec<ArrayMut<'a>>,
    pub sums: Vec<ArrayMut<'a>>,
    pub call_out: Option<&'a CallOut<'a>>,
}

/// The kind and shape of an array.
type Given<'a> = (DType, &'a [usize]);
/// The node that an array belongs to, and the extent of the axis that it has in front of the node's.
type Wanted = (NodeId, Option<usize>);

fn refuse<T>(problem: impl Into<String>) -> Result<T> {
    Err(Error::Arguments(problem.into()))
}

impl Arguments<'_> {
    /// The same steps, slices, constants and call-outs, and nothing else.
    pub(crate) fn without_outputs(&self) -> Self {
        Self {
            length: self.length,
            steps: self.steps.clone(),
            reverse: self.reverse,
            segments: None,
            carries: Vec::new(),
            slices: self.slices.clone(),
            constants: self.constants.clone(),
            finals: Vec::new(),
            snapshots: Vec::new(),
            stacks: Vec::new(),
            sums: Vec::new(),
            call_out: self.call_out,
        }
    }

    /// The index into the arrays of the step that runs `step`-th, and the distance to that of the next.
    pub(crate) fn time_of(&self, step: usize) -> (isize, isize) {
        if self.reverse { ((self.length - 1 - step) as isize, -1) } else { (step as isize, 1) }
    }

    /// Whether time is the innermost of several axes in any array, perhaps around the parts of complex numbers.
    pub(crate) fn is_time_dense(&self) -> bool {
        let read = self.slices.iter().flatten().map(|array| &array.strides);
        let mut all = read.chain(self.stacks.iter().map(|array| &array.strides));
        all.any(
            |strides| matches!(strides[..], [1 | 2, ref rest @ ..] if rest.iter().any(|&stride| stride > 2)),
        )
    }

    pub(crate) fn check(&self, graph: &Graph) -> Result<()> {
        if self.steps.is_empty() || self.steps.end > self.length || self.length > 1 << 40 {
            return refuse(format!("cannot run steps {:?} of {}", self.steps, self.length));
        }
        let segments = match self.segments {
            Some(segments) if (1..=segments.every).contains(&segments.first) => {
                Some(segments.containing(self.length - 1) + 1)
            }
            Some(_) => return refuse("the first segment is empty, or longer than the others"),
            None if self.snapshots.is_empty() && graph.carries.iter().all(|carry| !carry.replayed) => None,
            None => return refuse("snapshots need segments"),
        };
        let fits = |name: &str, given: Few<Given>, wanted: Few<Wanted>| {
            let is_right = |(&(dtype, shape), &(id, leading)): (&Given, &Wanted)| {
                dtype == graph.nodes[id].dtype
                    && shape.iter().eq(leading.iter().chain(&graph.nodes[id].shape))
            };
            match given.len() == wanted.len() && given.iter().zip(&wanted).all(is_right) {
                true => Ok(()),
                false => refuse(format!("{name} are {given:?}")),
            }
        };
        fn read<'b>(arrays: &'b [Array]) -> Few<Given<'b>> {
            arrays.iter().map(|array| (array.dtype, &array.shape[..])).collect()
        }
        fn written<'b>(arrays: &'b [ArrayMut]) -> Few<Given<'b>> {
            arrays.iter().map(|array| (array.dtype, &array.shape[..])).collect()
        }
        let each = |ids: &[NodeId], leading: Option<usize>| ids.iter().map(|&id| (id, leading)).collect();
        let main: Few<NodeId> =
            graph.carries.iter().filter(|carry| !carry.replayed).map(|carry| carry.node).collect();
        let starts = graph.carries.iter().map(|carry| (carry.node, segments.filter(|_| carry.replayed)));
        fits("the carries", read(&self.carries), starts.collect())?;
        fits("the constants", read(&self.constants), each(&graph.constants, None))?;
        fits("the final carries", written(&self.finals), each(&main, None))?;
        fits("the stacks", written(&self.stacks), each(&graph.stacks, Some(self.length)))?;
        fits("the sums", written(&self.sums), each(&graph.sums, None))?;
        if !self.snapshots.is_empty() {
            fits("the snapshots", written(&self.snapshots), each(&main, segments))?;
        }
        if self.slices.len() != graph.slices.len() {
            return refuse(format!("there are {} slices", self.slices.len()));
        }
        for (pieces, &id) in self.slices.iter().zip(&graph.slices) {
            let lengths = pieces.iter().map(|piece| piece.shape.first().copied().unwrap_or(0));
            fits(
                "the pieces of a slice",
                read(pieces),
                lengths.clone().map(|length| (id, Some(length))).collect(),
            )?;
            if lengths.fold(0, usize::saturating_add) != self.length {
                return refuse("a slice has the wrong length");
            }
        }
        Ok(())
    }
}
