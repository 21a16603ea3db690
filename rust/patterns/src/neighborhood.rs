//! A box around each cell of a row-major grid, moved inward at the edges.

use serde::Serialize;

use crate::runs::{self, Run};
use crate::{Error, Result};

/// The derived serialization is the file format.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Neighborhood {
    pub shape: Vec<u64>,
    pub window: Vec<u64>,
    #[serde(skip)]
    pub cells: u64,
    /// The axes that the window does not cover whole, outermost first. There are 64 at most.
    #[serde(skip)]
    narrow: Vec<Axis>,
}

#[derive(Debug, PartialEq, Eq)]
struct Axis {
    size: u64,
    window: u64,
    stride: u64,
}

impl Axis {
    fn coordinate(&self, cell: u64) -> u64 {
        cell / self.stride % self.size
    }

    /// The coordinates that `cell` sees.
    fn seen_by(&self, cell: u64) -> Run {
        let start = self.coordinate(cell).saturating_sub(self.window / 2).min(self.size - self.window);
        start..start + self.window
    }

    /// The first cell with `coordinate` on this axis and the outer coordinates of `cell`.
    fn first_at(&self, cell: u64, coordinate: u64) -> u64 {
        cell - cell % (self.stride * self.size) + coordinate * self.stride
    }
}

impl Neighborhood {
    pub fn new(shape: Vec<u64>, window: Vec<u64>) -> Result<Self> {
        if shape.is_empty() || shape.len() != window.len() {
            return Err(Error::AxesDiffer { shape: shape.len(), window: window.len() });
        }
        let (mut cells, mut narrow) = (1_u64, Vec::new());
        for (axis, (&size, &window)) in shape.iter().zip(&window).enumerate().rev() {
            if window % 2 == 0 || window > size {
                return Err(Error::WindowDoesNotFit { axis, window, size });
            }
            if window < size {
                narrow.insert(0, Axis { size, window, stride: cells });
            }
            cells = cells.checked_mul(size).ok_or(Error::GridTooLarge)?;
        }
        Ok(Self { shape, window, cells, narrow })
    }

    pub fn contains(&self, row: u64, col: u64) -> bool {
        row.max(col) < self.cells
            && self.narrow.iter().all(|axis| axis.seen_by(row).contains(&axis.coordinate(col)))
    }

    /// A run that holds all that the rows from `row` on see.
    pub fn later(&self, row: u64) -> Run {
        match self.narrow.first() {
            _ if row >= self.cells => 0..0,
            Some(axis) if axis.stride * axis.size == self.cells => {
                axis.seen_by(row).start * axis.stride..self.cells
            }
            _ => 0..self.cells,
        }
    }

    /// Adds the runs of `row` inside `within` to `out`, at a cost that follows their number.
    pub fn select(&self, row: u64, within: &[Run], out: &mut Vec<Run>) -> Result<()> {
        if row >= self.cells {
            return Ok(());
        }
        for span in within {
            let (mut col, end) = (span.start, span.end.min(self.cells));
            while col < end {
                let outside = self.narrow.iter().find_map(|axis| {
                    let (seen, at) = (axis.seen_by(row), axis.coordinate(col));
                    let next = if at < seen.start { seen.start } else { axis.size };
                    (!seen.contains(&at)).then(|| axis.first_at(col, next))
                });
                if let Some(next) = outside {
                    col = next;
                    continue;
                }
                let innermost = self.narrow.last();
                let stop = innermost.map_or(end, |axis| axis.first_at(col, axis.seen_by(row).end).min(end));
                runs::reserve(out, 1)?;
                runs::push(out, col..stop);
                col = stop;
            }
        }
        Ok(())
    }
}
