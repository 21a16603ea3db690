//! Conversions between the three kinds of number, as torch makes them.

use blocksparse_simd::dispatch;

/// Adding it to a whole number of less than a third of its size leaves that number in the last bits.
const ROUNDER: f64 = (3u64 << 51) as f64;

pub trait Convert<To>: Copy {
    fn convert(self) -> To;

    fn convert_run(target: &mut [To], source: &[Self]) {
        dispatch!(_simd => target.iter_mut().zip(source).for_each(|(to, from)| *to = from.convert()));
    }
}

macro_rules! plainly {
    ($($from:ty => $to:ty),*) => {$(
        impl Convert<$to> for $from {
            #[inline(always)]
            fn convert(self) -> $to {
                self as $to
            }
        }
    )*};
}
plainly!(f32 => f32, f32 => f64, f64 => f32, f64 => f64, i64 => f32, i64 => f64, i64 => i64);

trait Float: Copy + Into<f64> {}
impl Float for f32 {}
impl Float for f64 {}

impl<T: Float> Convert<i64> for T {
    /// What is out of range is left to the processor in torch: x86 gives the least integer, and Arm saturates.
    fn convert(self) -> i64 {
        let value: f64 = self.into();
        if value.abs() < -(i64::MIN as f64) || !cfg!(target_arch = "x86_64") {
            value as i64
        } else {
            i64::MIN
        }
    }

    /// `as` is not vectorised.
    fn convert_run(target: &mut [i64], source: &[Self]) {
        let mut are_small = true;
        dispatch!(_simd => for (to, &from) in target.iter_mut().zip(source) {
            let value: f64 = from.into();
            are_small &= value.abs() < ROUNDER / 3.0;
            *to = (value.trunc() + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i64;
        });
        if !are_small {
            target.iter_mut().zip(source).for_each(|(to, from)| *to = from.convert());
        }
    }
}
