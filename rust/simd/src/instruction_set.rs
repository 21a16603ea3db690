use std::sync::atomic::{AtomicU8, Ordering};

use fearless_simd::{Level, Simd};

use crate::{Real, lanes};

/// The instruction sets that kernels are compiled for. Each costs compile time, so SSE4.2 is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InstructionSet {
    /// What every machine of the target has: SSE2 on x86-64, Neon on 64-bit Arm, otherwise scalars.
    Portable,
    /// The same kernels as `Portable`, but scan compiles its loops.
    Neon,
    Avx2,
    Avx512,
}

const NARROWEST_FIRST: [InstructionSet; 4] =
    [InstructionSet::Portable, InstructionSet::Neon, InstructionSet::Avx2, InstructionSet::Avx512];

/// An index into `NARROWEST_FIRST`, or past its end until the first use.
static CURRENT: AtomicU8 = AtomicU8::new(u8::MAX);

impl InstructionSet {
    /// The sets that this machine has, narrowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        NARROWEST_FIRST.into_iter().filter(|set| set.is_available())
    }

    /// The set that kernels use: the widest available, unless another was [selected](Self::select).
    #[inline]
    pub fn current() -> Self {
        NARROWEST_FIRST.get(usize::from(CURRENT.load(Ordering::Relaxed))).copied().unwrap_or_else(|| {
            let widest = Self::available().last().unwrap_or(Self::Portable);
            widest.select();
            widest
        })
    }

    /// Makes this the current set of the whole process. For tests.
    pub fn select(self) {
        assert!(self.is_available(), "this machine lacks {}", self.name());
        CURRENT.store(self as u8, Ordering::Relaxed);
    }

    /// Elements of `T` in one vector.
    pub fn lanes<T: Real>(self) -> usize {
        fn of<T: Real, S: Simd>(_: S) -> usize {
            lanes::<T, S>()
        }
        crate::dispatch!(self, simd => of::<T, _>(simd))
    }

    /// The set with the next shorter vectors, which every machine with this one has too.
    pub fn narrower(self) -> Option<Self> {
        match self {
            Self::Avx512 => Some(Self::Avx2),
            Self::Avx2 => Some(Self::Portable),
            Self::Neon | Self::Portable => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    fn is_available(self) -> bool {
        match (self, Level::new()) {
            (Self::Portable, _) => true,
            (Self::Neon, _) => cfg!(all(target_arch = "aarch64", target_endian = "little")),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx2, level) => level.as_avx2().is_some(),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, level) => level.as_avx512().is_some(),
            #[cfg(not(target_arch = "x86_64"))]
            _ => false,
        }
    }
}

/// Evaluates an expression with `simd` bound to an instruction set's token, and compiled for that set:
/// `dispatch!(simd => kernel(simd, data))` for the current set, or `dispatch!(set, simd => ...)` for a given one.
#[macro_export]
macro_rules! dispatch {
    ($simd:ident => $body:expr) => {
        $crate::dispatch!($crate::InstructionSet::current(), $simd => $body)
    };
    (@enter $token:expr, $simd:ident => $body:expr) => {{
        let $simd = $token.expect("the instruction set is available");
        $crate::Simd::vectorize($simd, #[inline(always)] || $body)
    }};
    ($set:expr, $simd:ident => $body:expr) => {{
        let level = $crate::fearless_simd::Level::new();
        match $set {
            #[cfg(target_arch = "x86_64")]
            $crate::InstructionSet::Avx512 => $crate::dispatch!(@enter level.as_avx512(), $simd => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::InstructionSet::Avx2 => $crate::dispatch!(@enter level.as_avx2(), $simd => $body),
            #[cfg(target_arch = "x86_64")]
            _ => $crate::dispatch!(@enter level.as_sse2(), $simd => $body),
            #[cfg(not(target_arch = "x86_64"))]
            _ => $crate::fearless_simd::dispatch!(level, $simd => $body),
        }
    }};
}
