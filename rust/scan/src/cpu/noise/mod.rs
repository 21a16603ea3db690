//! The noise of many steps, bit for bit as torch draws it. Torch makes its numbers one at a time, on one thread.

mod twister;

use blocksparse_simd::{Executor, Real, Simd, dispatch, for_each};

pub use self::twister::{BLOCK, Twister};
use super::kernel::maths::evaluate;
use crate::ir::Elementwise;

/// The numbers that are made at once.
const RUN: usize = 256;
/// A thread for fewer words would cost more than it saves.
const WORDS_FOR_A_THREAD: usize = 1 << 16;
/// Our logarithm and the C library's differ by less than this share.
const LOGARITHM_ERROR: f64 = 1.0 / (1u64 << 46) as f64;

#[derive(Clone, Copy, Debug)]
pub enum Distribution {
    /// From 0 to 1.
    Uniform,
    Bernoulli {
        chance: f64,
    },
    Exponential {
        rate: f64,
    },
}

/// The numbers of one draw, a step after another.
pub enum Numbers<'a> {
    Single(&'a mut [f32]),
    Double(&'a mut [f64]),
}

impl<'a> Numbers<'a> {
    fn len(&self) -> usize {
        match self {
            Self::Single(numbers) => numbers.len(),
            Self::Double(numbers) => numbers.len(),
        }
    }

    /// Takes so many off the front.
    fn take(&mut self, count: usize) -> Self {
        let front = match self {
            Self::Single(numbers) => numbers.split_off_mut(..count).map(Self::Single),
            Self::Double(numbers) => numbers.split_off_mut(..count).map(Self::Double),
        };
        front.expect("every step has as many numbers")
    }
}

/// A fraction of 53 bits, from two words.
#[inline(always)]
fn fraction([high, low]: [u32; 2]) -> f64 {
    (f64::from(high & 0x1f_ffff) * (1u64 << 32) as f64 + f64::from(low)) / (1u64 << 53) as f64
}

/// Our logarithm is vectorised. Where its last bits could matter, the C library's is taken, as in torch.
#[inline(always)]
fn exponentials<T: Real>(numbers: &mut [T], pairs: &[[u32; 2]], rate: f64) {
    let (scale, mut is_in_doubt) = (-1.0 / rate, size_of::<T>() == 8);
    if !is_in_doubt {
        for (number, &pair) in numbers.iter_mut().zip(pairs) {
            let value = scale * evaluate(Elementwise::Log, 1.0 - fraction(pair), 0.0, 0.0);
            *number = T::from_f64(value * (1.0 - LOGARITHM_ERROR));
            is_in_doubt |= (*number != T::from_f64(value * (1.0 + LOGARITHM_ERROR))) | (value == 0.0);
        }
    }
    if is_in_doubt {
        for (number, &pair) in numbers.iter_mut().zip(pairs) {
            *number = T::from_f64(scale * (-fraction(pair)).ln_1p());
        }
    }
}

impl Distribution {
    fn words_for_each(self, is_single: bool) -> usize {
        if is_single && matches!(self, Self::Uniform) { 1 } else { 2 }
    }

    #[inline(always)]
    fn fill<T: Real, S: Simd>(
        self,
        simd: S,
        twister: &mut Twister,
        numbers: &mut [T],
        words: &mut [u32; 2 * RUN],
    ) {
        let each = self.words_for_each(size_of::<T>() == 4);
        for numbers in numbers.chunks_mut(RUN) {
            twister.draw(simd, &mut words[..each * numbers.len()]);
            let pairs = words.as_chunks().0;
            match self {
                Self::Uniform if each == 1 => numbers.iter_mut().zip(&*words).for_each(|(number, word)| {
                    *number = T::from_f64(((word & 0xff_ffff) as f32 / (1 << 24) as f32).into())
                }),
                Self::Uniform => numbers
                    .iter_mut()
                    .zip(pairs)
                    .for_each(|(number, &pair)| *number = T::from_f64(fraction(pair))),
                Self::Bernoulli { chance } => numbers.iter_mut().zip(pairs).for_each(|(number, &pair)| {
                    *number = if fraction(pair) < chance { T::ONE } else { T::ZERO }
                }),
                Self::Exponential { rate } => exponentials(numbers, pairs, rate),
            }
        }
    }
}

type Draw<'a> = (Distribution, Numbers<'a>);

fn draw_in_order(twister: &mut Twister, draws: &mut [Draw], steps: usize) {
    let words = &mut [0; 2 * RUN];
    // A draw that stands alone is one long step.
    let steps = if draws.len() == 1 { 1 } else { steps };
    let sizes: Vec<usize> = draws.iter().map(|(_, numbers)| numbers.len() / steps).collect();
    dispatch!(simd => for _ in 0..steps {
        for ((distribution, numbers), &size) in draws.iter_mut().zip(&sizes) {
            match numbers.take(size) {
                Numbers::Single(numbers) => distribution.fill(simd, twister, numbers, words),
                Numbers::Double(numbers) => distribution.fill(simd, twister, numbers, words),
            }
        }
    });
}

/// Makes each of the `draws` in turn, for one or more `steps`. Each thread skips ahead to its own steps.
pub fn draw_noise(twister: &mut Twister, mut draws: Vec<Draw>, steps: usize, executor: &dyn Executor) {
    let sizes: Vec<usize> = draws.iter().map(|(_, numbers)| numbers.len() / steps).collect();
    let words = draws.iter().zip(&sizes).map(|((distribution, numbers), size)| {
        size * distribution.words_for_each(matches!(numbers, Numbers::Single(_)))
    });
    let words_in_step: usize = words.sum();
    let each = steps.div_ceil((words_in_step * steps / WORDS_FOR_A_THREAD).clamp(1, executor.threads()));
    let mut twisters = vec![twister.clone(); steps.div_ceil(each)];
    let shares = (0..steps).step_by(each).zip(&mut twisters).map(|(first, twister)| {
        let count = each.min(steps - first);
        let own =
            draws.iter_mut().zip(&sizes).map(|((kind, numbers), size)| (*kind, numbers.take(count * size)));
        (twister, first, count, own.collect::<Vec<_>>())
    });
    for_each(
        executor,
        shares,
        || (),
        |(), (twister, first, count, mut own)| {
            twister.skip(first * words_in_step);
            draw_in_order(twister, &mut own, count);
        },
    );
    *twister = twisters.pop().expect("there is a step");
}
