//! Recently used layouts. With small blocks and few rows, making one costs more than the product.

use std::collections::VecDeque;
use std::sync::Arc;

use blocksparse_simd::memory;

use crate::{Layout, LayoutError};

const MOST_LAYOUTS: usize = 512;
const MOST_BYTES: usize = 128 << 20;

/// Layouts are found by their tiles, not by an address, so a changed tensor never gets a stale one.
#[derive(Debug, Default)]
pub struct LayoutCache {
    newest_first: VecDeque<(Vec<[i64; 2]>, Arc<Layout>)>,
}

impl LayoutCache {
    pub const fn new() -> Self {
        Self { newest_first: VecDeque::new() }
    }

    /// What [`Layout::new`] gives.
    pub fn get(
        &mut self,
        tiles: &[[i64; 2]],
        block: usize,
        shape: [usize; 2],
    ) -> Result<Arc<Layout>, LayoutError> {
        let kept = &mut self.newest_first;
        let place = kept.iter().position(|(known, layout)| {
            layout.block() == block && layout.shape() == shape && known.as_flattened() == tiles.as_flattened()
        });
        if let Some(found) = place.and_then(|place| kept.remove(place)) {
            kept.push_front(found);
        } else {
            let tiles = memory::collect(tiles.iter().copied());
            let layout = Arc::new(Layout::new(&tiles, block, shape)?);
            let mut bytes = 0;
            kept.truncate(MOST_LAYOUTS - 1);
            kept.retain(|(tiles, layout)| {
                bytes += size_of_val(&tiles[..]) + layout.bytes();
                bytes <= MOST_BYTES
            });
            kept.push_front((tiles, layout));
        }
        Ok(Arc::clone(&kept[0].1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_layouts_are_shared_and_old_ones_are_dropped() {
        let mut cache = LayoutCache::new();
        let mut get = |col, block| cache.get(&[[0, col]], block, [2, 4000]).unwrap();
        let first = get(0, 2);
        assert!(!Arc::ptr_eq(&first, &get(1, 2)) && !Arc::ptr_eq(&first, &get(0, 1)));
        assert!(Arc::ptr_eq(&first, &get(0, 2)));
        (1..=MOST_LAYOUTS as i64).for_each(|col| drop(get(col, 2)));
        assert_eq!(Arc::strong_count(&first), 1);
    }
}
