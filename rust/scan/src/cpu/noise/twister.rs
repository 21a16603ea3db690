//! The Mersenne Twister MT19937, which is torch's generator on the CPU, a block of words at a time.

use blocksparse_simd::dispatch;
use blocksparse_simd::fearless_simd::{prelude::*, u32x16};

pub const BLOCK: usize = 624;
/// Each new word depends on the one this many places further on.
const REACH: usize = 397;
/// It divides the block.
const WIDTH: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
#[repr(C, align(64))]
pub struct Twister {
    pub block: [u32; BLOCK],
    /// How many words of the block have been drawn; at most all.
    pub used: usize,
}

#[inline(always)]
fn tempered(mut word: u32) -> u32 {
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c_5680;
    word ^= (word << 15) & 0xefc6_0000;
    word ^ (word >> 18)
}

impl Twister {
    /// Each vector of words is replaced where it lies. A read that would wrap round the end goes to `seam`.
    #[inline(always)]
    fn renew<S: Simd>(&mut self, simd: S) {
        let block = &mut self.block;
        let mut seam = [0; 2 * WIDTH];
        seam[..WIDTH].copy_from_slice(&block[BLOCK - WIDTH..]);
        for at in (0..BLOCK).step_by(WIDTH) {
            let [own, next, far] = [at, at + 1, (at + REACH) % BLOCK];
            let from = |at: usize| match at.checked_sub(BLOCK - WIDTH) {
                Some(into_seam) => &seam[into_seam..][..WIDTH],
                None => &block[at..][..WIDTH],
            };
            let joined = (u32x16::from_slice(simd, from(own)) & 0x8000_0000)
                | (u32x16::from_slice(simd, from(next)) & 0x7fff_ffff);
            let twist = (u32x16::splat(simd, 0) - (joined & 1)) & 0x9908_b0df;
            let new = u32x16::from_slice(simd, from(far)) ^ (joined >> 1) ^ twist;
            new.store_slice(&mut block[at..][..WIDTH]);
            if at == 0 {
                new.store_slice(&mut seam[WIDTH..]);
            }
        }
        self.used = 0;
    }

    #[inline(always)]
    pub fn draw<S: Simd>(&mut self, simd: S, mut words: &mut [u32]) {
        while !words.is_empty() {
            if self.used == BLOCK {
                self.renew(simd);
            }
            let (now, later) = words.split_at_mut(words.len().min(BLOCK - self.used));
            now.iter_mut().zip(&self.block[self.used..]).for_each(|(word, &raw)| *word = tempered(raw));
            self.used += now.len();
            words = later;
        }
    }

    /// As if so many words were drawn.
    pub fn skip(&mut self, words: usize) {
        let mut left = self.used + words;
        dispatch!(simd => while left > BLOCK {
            self.renew(simd);
            left -= BLOCK;
        });
        self.used = left;
    }

    /// How many words were drawn to reach `later`, if about `most` will do.
    pub fn distance_to(&self, later: &Self, most: usize) -> Option<usize> {
        let mut moving = self.clone();
        for blocks in 0..=most / BLOCK + 1 {
            if moving.block == later.block {
                return (blocks * BLOCK + later.used).checked_sub(self.used);
            }
            dispatch!(simd => moving.renew(simd));
        }
        None
    }
}
