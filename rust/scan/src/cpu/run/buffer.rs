//! Zeroed memory for an arena.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::error::{Error, Result};

const ALIGNMENT: usize = 64;
/// From here on, page faults cost more than mapping huge pages does. Below, the allocator reuses its memory.
const HUGE: usize = 4 << 20;

pub enum Buffer {
    Heap { bytes: Vec<u8>, start: usize },
    Mapped(MmapMut),
}

impl Buffer {
    pub fn zeroed(len: usize) -> Result<Self> {
        if len < HUGE {
            let mut bytes = vec![0; len + ALIGNMENT];
            let start = bytes.as_ptr().align_offset(ALIGNMENT);
            bytes.truncate(start + len);
            return Ok(Self::Heap { bytes, start });
        }
        let map = MmapMut::map_anon(len).map_err(|_| Error::Memory(len))?;
        // Only a hint: the memory serves as well if it is refused.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self::Mapped(map))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap { bytes, start } => &bytes[*start..],
            Self::Mapped(map) => map,
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap { bytes, start } => &mut bytes[*start..],
            Self::Mapped(map) => map,
        }
    }
}
