//! Where the tiles lie: checked once, so that no kernel needs to.

use std::ops::Range;
use std::sync::OnceLock;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    #[error("the block size must be at least 1")]
    ZeroBlock,
    #[error("a layout holds at most 2**32 - 1 tiles, and as many features on each side")]
    TooLarge,
    #[error("layout[{index}] is {tile:?}, outside the layer's {} x {} blocks", .blocks[0], .blocks[1])]
    OutOfRange { index: usize, tile: [i64; 2], blocks: [usize; 2] },
    #[error("layout[{index}] is {tile:?}, but the tiles must be sorted and distinct")]
    Unsorted { index: usize, tile: [i64; 2] },
}

/// A tile as seen from its line.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Entry {
    /// The tile's block on the other axis.
    pub across: u32,
    /// The tile's place in the weight.
    pub tile: u32,
}

/// The tiles grouped by their block on one axis. Within a line, `across` ascends.
#[derive(Debug)]
pub(crate) struct Lines {
    starts: Vec<usize>,
    entries: Vec<Entry>,
}

impl Lines {
    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// The places of a line's entries among all entries.
    #[inline(always)]
    pub fn span(&self, line: usize) -> Range<usize> {
        self.starts[line]..self.starts[line + 1]
    }

    #[inline(always)]
    pub fn entries(&self, span: Range<usize>) -> &[Entry] {
        &self.entries[span]
    }

    /// The line that holds the entry at `place`.
    pub fn line_of(&self, place: usize) -> usize {
        self.starts.partition_point(|&start| start <= place) - 1
    }

    /// A counting sort by the other axis.
    fn transposed(&self, count: usize) -> Self {
        let starts = starts(self.entries.iter().map(|entry| entry.across as usize), count);
        let mut next = starts.clone();
        let mut entries = vec![Entry::default(); self.entries.len()];
        for line in 0..self.count() {
            for entry in self.entries(self.span(line)) {
                let place = &mut next[entry.across as usize];
                entries[*place] = Entry { across: line as u32, tile: entry.tile };
                *place += 1;
            }
        }
        Self { starts, entries }
    }
}

fn starts(lines: impl Iterator<Item = usize>, count: usize) -> Vec<usize> {
    let mut starts = vec![0; count + 1];
    lines.for_each(|line| starts[line + 1] += 1);
    (0..count).for_each(|line| starts[line + 1] += starts[line]);
    starts
}

/// The tiles of a weight. Invariant: they are sorted, distinct, and each starts inside the weight.
#[derive(Debug)]
pub struct Layout {
    block: usize,
    shape: [usize; 2],
    by_output: Lines,
    by_input: OnceLock<Lines>,
}

impl Layout {
    /// `tiles` are (output block, input block), and `shape` is (outputs, inputs) in features.
    pub fn new(tiles: &[[i64; 2]], block: usize, shape: [usize; 2]) -> Result<Self, LayoutError> {
        if block == 0 {
            return Err(LayoutError::ZeroBlock);
        }
        if [tiles.len(), shape[0], shape[1]].into_iter().any(|size| u32::try_from(size).is_err()) {
            return Err(LayoutError::TooLarge);
        }
        let blocks = shape.map(|features| features.div_ceil(block));
        let mut starts = Vec::new();
        let mut entries = Vec::with_capacity(tiles.len());
        let mut previous = None;
        for (index, &tile) in tiles.iter().enumerate() {
            let [row, col] = tile.map(i64::cast_unsigned);
            if row >= blocks[0] as u64 || col >= blocks[1] as u64 {
                return Err(LayoutError::OutOfRange { index, tile, blocks });
            }
            let key = Some(row << 32 | col);
            if key <= previous {
                return Err(LayoutError::Unsorted { index, tile });
            }
            previous = key;
            if starts.len() <= row as usize {
                starts.resize(row as usize + 1, index);
            }
            entries.push(Entry { across: col as u32, tile: index as u32 });
        }
        starts.resize(blocks[0] + 1, tiles.len());
        Ok(Self { block, shape, by_output: Lines { starts, entries }, by_input: OnceLock::new() })
    }

    pub fn block(&self) -> usize {
        self.block
    }

    /// (outputs, inputs), in features.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub fn tiles(&self) -> usize {
        self.by_output.entries.len()
    }

    /// The elements of the weight, padding included.
    pub fn weight_len(&self) -> usize {
        self.tiles().saturating_mul(self.block).saturating_mul(self.block)
    }

    pub(crate) fn by_output(&self) -> &Lines {
        &self.by_output
    }

    pub(crate) fn by_input(&self) -> &Lines {
        self.by_input.get_or_init(|| self.by_output.transposed(self.shape[1].div_ceil(self.block)))
    }
}

/// The features of block `index` on an axis of `features`.
#[inline(always)]
pub(crate) fn block_features(index: usize, block: usize, features: usize) -> Range<usize> {
    index * block..features.min((index + 1) * block)
}
