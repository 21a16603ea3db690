//! Where the tiles lie: checked once, so that no kernel needs to.

use std::ops::Range;

use blocksparse_simd::memory;

/// Bounds the memory that a layout and a panel of rows take, whatever size a caller claims.
const MOST_FEATURES: usize = 1 << 24;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    #[error("the block size must be at least 1")]
    ZeroBlock,
    #[error("the kernels take fewer than 2**32 weights and at most 2**24 features a side; split the layer")]
    TooLarge,
    #[error("layout[{index}] is {tile:?}, but the layer has only {} x {} blocks", .blocks[0], .blocks[1])]
    OutOfRange { index: usize, tile: [i64; 2], blocks: [usize; 2] },
    #[error("layout[{index}] is {tile:?}, but the tiles must be sorted and distinct")]
    Unsorted { index: usize, tile: [i64; 2] },
}

/// A tile as seen from its line.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Entry {
    /// The tile's block of sources.
    pub across: u32,
    /// The tile's place in the weight.
    pub tile: u32,
}

/// A source feature of a line, and the place of its weight for the line's first target.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Term {
    pub source: u32,
    pub weight: u32,
}

/// Items in consecutive groups, one for each line.
#[derive(Debug)]
pub(crate) struct Lines<Item> {
    starts: Vec<usize>,
    items: Vec<Item>,
}

impl<Item> Lines<Item> {
    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// The places of a line's items among all items.
    #[inline(always)]
    pub fn span(&self, line: usize) -> Range<usize> {
        self.starts[line]..self.starts[line + 1]
    }

    #[inline(always)]
    pub fn line(&self, line: usize) -> &[Item] {
        &self.items[self.span(line)]
    }

    fn bytes(&self) -> usize {
        size_of_val(&self.starts[..]) + size_of_val(&self.items[..])
    }

    pub fn items(&self) -> &[Item] {
        &self.items
    }

    /// The line that holds the item at `place`.
    pub fn line_of(&self, place: usize) -> usize {
        self.starts.partition_point(|&start| start <= place) - 1
    }
}

/// The weight as a map from sources to targets, with one line of tiles for each block of targets.
/// The targets are the outputs or, `transposed`, the inputs.
#[derive(Debug)]
pub(crate) struct Side {
    pub block: usize,
    pub sources: usize,
    pub targets: usize,
    pub transposed: bool,
    pub entries: Lines<Entry>,
    /// The tiles spelt out source by source, so that a kernel needs to know neither their size nor their edges.
    pub terms: Lines<Term>,
}

impl Side {
    fn new(entries: Lines<Entry>, block: usize, [targets, sources]: [usize; 2], transposed: bool) -> Self {
        let items = memory::with_capacity(entries.items.len() * block.min(sources));
        let mut starts = memory::with_capacity(entries.starts.len());
        starts.push(0);
        let mut side = Self { block, sources, targets, transposed, entries, terms: Lines { starts, items } };
        let source_stride = if transposed { block } else { 1 };
        for line in 0..side.entries.count() {
            for entry in side.entries.line(line) {
                let (sources, tile) = (side.sources_of(entry), entry.tile as usize * block * block);
                side.terms.items.extend((0..sources.len()).map(|k| Term {
                    source: (sources.start + k) as u32,
                    weight: (tile + k * source_stride) as u32,
                }));
            }
            side.terms.starts.push(side.terms.items.len());
        }
        side
    }

    #[inline(always)]
    pub fn targets_of(&self, lines: Range<usize>) -> Range<usize> {
        lines.start * self.block..self.targets.min(lines.end * self.block)
    }

    /// Without the padding of a short tile.
    #[inline(always)]
    pub fn sources_of(&self, entry: &Entry) -> Range<usize> {
        let start = entry.across as usize * self.block;
        start..self.sources.min(start + self.block)
    }

    /// Within a tile, from one target's weight to the next one's.
    #[inline(always)]
    pub fn target_stride(&self) -> usize {
        if self.transposed { 1 } else { self.block }
    }

    /// A counting sort by the block of sources.
    fn transposed(&self) -> Self {
        let count = self.sources.div_ceil(self.block);
        let mut starts = memory::filled(0, count + 1);
        self.entries.items.iter().for_each(|entry| starts[entry.across as usize + 1] += 1);
        (0..count).for_each(|line| starts[line + 1] += starts[line]);
        let mut next = memory::collect(starts.iter().copied());
        let mut items = memory::filled(Entry::default(), self.entries.items.len());
        for line in 0..self.entries.count() {
            for entry in self.entries.line(line) {
                let place = &mut next[entry.across as usize];
                items[*place] = Entry { across: line as u32, tile: entry.tile };
                *place += 1;
            }
        }
        Self::new(Lines { starts, items }, self.block, [self.sources, self.targets], !self.transposed)
    }
}

/// The tiles of a weight. Invariant: they are sorted, distinct, and each starts inside the weight.
#[derive(Debug)]
pub struct Layout {
    by_output: Side,
    by_input: Side,
}

impl Layout {
    /// `tiles` are (output block, input block), and `shape` is (outputs, inputs) in features.
    pub fn new(tiles: &[[i64; 2]], block: usize, shape: [usize; 2]) -> Result<Self, LayoutError> {
        if block == 0 {
            return Err(LayoutError::ZeroBlock);
        }
        let weights = tiles.len().saturating_mul(block).saturating_mul(block);
        if u32::try_from(weights).is_err() || shape[0].max(shape[1]) > MOST_FEATURES {
            return Err(LayoutError::TooLarge);
        }
        let blocks = shape.map(|features| features.div_ceil(block));
        let mut starts = memory::with_capacity(blocks[0] + 1);
        let mut entries = memory::with_capacity(tiles.len());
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
        let by_output = Side::new(Lines { starts, items: entries }, block, shape, false);
        Ok(Self { by_input: by_output.transposed(), by_output })
    }

    pub fn block(&self) -> usize {
        self.by_output.block
    }

    /// (outputs, inputs), in features.
    pub fn shape(&self) -> [usize; 2] {
        [self.by_output.targets, self.by_output.sources]
    }

    pub fn tiles(&self) -> usize {
        self.by_output.entries.items.len()
    }

    /// The elements of the weight, padding included.
    pub fn weight_len(&self) -> usize {
        self.tiles() * self.block() * self.block()
    }

    /// The memory that this holds.
    pub(crate) fn bytes(&self) -> usize {
        [&self.by_output, &self.by_input].map(|side| side.entries.bytes() + side.terms.bytes()).iter().sum()
    }

    pub(crate) fn check_weight<T>(&self, weight: &[T]) {
        assert!(weight.len() == self.weight_len(), "the weight does not fit the layout");
    }

    pub(crate) fn by_output(&self) -> &Side {
        &self.by_output
    }

    pub(crate) fn by_input(&self) -> &Side {
        &self.by_input
    }
}
