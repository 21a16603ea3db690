//! The instruction set.

use serde::{Deserialize, Serialize};

use super::DType;

/// Functions of one to three numbers of one kind. Comparisons give 0 or 1.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum Elementwise {
    Copy,
    Neg,
    Abs,
    Add,
    Sub,
    Mul,
    /// Integers round towards zero.
    Div,
    /// Has the sign of the dividend.
    Fmod,
    Pow,
    /// NaN wins, as in torch.
    Max,
    Min,
    Eq,
    Ne,
    Lt,
    Le,
    /// The second operand where the first is not 0, else the third.
    Select,

    Sqrt,
    Floor,
    Ceil,
    Trunc,
    /// Ties go to the even number.
    Round,
    Copysign,
    Exp,
    Expm1,
    Log,
    Log1p,
    Tanh,
    Sin,
    Cos,
    Atan,
    Erf,
    Erfc,
    Asin,
    Acos,
    Atan2,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Lgamma,
    Digamma,
    /// The nearest `f16`.
    RoundHalf,
    /// The nearest `bf16`.
    RoundBfloat,

    And,
    Or,
    Xor,
    Shl,
    Shr,
    /// The first operand, which is a fault unless it lies in `0..second`.
    Index,
}

impl Elementwise {
    pub fn arity(self) -> usize {
        use Elementwise::*;
        match self {
            Select => 3,
            Add | Sub | Mul | Div | Fmod | Pow | Max | Min | Eq | Ne | Lt | Le | Copysign | Atan2 => 2,
            And | Or | Xor | Shl | Shr | Index => 2,
            _ => 1,
        }
    }

    pub fn suits(self, dtype: DType) -> bool {
        use Elementwise::*;
        match self {
            Copy | Neg | Abs | Add | Sub | Mul | Div | Fmod | Pow | Max | Min | Eq | Ne | Lt | Le
            | Select => true,
            And | Or | Xor | Shl | Shr | Index => dtype == DType::I64,
            _ => dtype != DType::I64,
        }
    }

    /// Roughly how many machine instructions it takes.
    pub fn cost(self) -> usize {
        use Elementwise::*;
        match self {
            Copy => 0,
            Neg | Abs | Add | Sub | Mul | Floor | Ceil | Trunc | Round | And | Or | Xor => 1,
            Max | Min | Eq | Ne | Lt | Le | Select | Copysign | Shl | Shr | Index => 2,
            Div | Sqrt | RoundHalf | RoundBfloat => 6,
            _ => 20,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "snake_case")]
pub enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
}

impl Reduction {
    pub fn map(self) -> Elementwise {
        match self {
            Self::Sum => Elementwise::Add,
            Self::Prod => Elementwise::Mul,
            Self::Max => Elementwise::Max,
            Self::Min => Elementwise::Min,
        }
    }

    pub fn identity(self, dtype: DType) -> u64 {
        dtype.bits(match self {
            Self::Sum => 0.0,
            Self::Prod => 1.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        })
    }
}

/// What a write does. `onto` combines the result with what the buffer already holds.
///
/// From `Gather` on, the last axes of the domain are *core* axes, which the operation walks by itself.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    #[serde(rename = "map")]
    Elementwise(Elementwise),
    /// Combines the points that share a place.
    #[serde(rename = "fold")]
    Reduce { fold: Reduction, onto: bool },
    /// Sums the product of two operands over the points that share a place. Every matrix product is one.
    Dot { onto: bool },
    /// Converts to the kind of the node.
    Cast,
    /// Of `(source, index)`: takes the element of `source` at `index` along the core axis.
    Gather,
    /// Of `(source, index)`: puts `source` at `index` along the core axis of the place.
    Scatter { onto: bool },
    /// The fold of every prefix along the core axis. If `wide`, a running value of `f32` is kept in `f64`.
    Running { fold: Reduction, wide: bool },
    /// Of `a[i, j]`, core axes `i, j, plane`: plane 0 gets the factors, row 0 of plane 1 LAPACK's pivots.
    Lu,
    /// Of `(factors[i, j], pivots[i], b[i, k])`, core axes `i, j, k`: the solution `x[i, k]`.
    LuSolve { transposed: bool },
    /// Of `(a[i, j], b[i, k])`, core axes `i, j, k`: solves with the lower triangle of `a`.
    LowerSolve { unit: bool },
    /// Of `a[i, j]`: the lower factor. A diagonal element is not positive where there is none.
    Cholesky,
    /// Of `a[i, j]`: its exponential.
    MatrixExp,
    /// Asks the caller's function of this number for the whole node, given any number of whole nodes. It is its
    /// node's only statement, and has an empty domain. The function is linear in its first `linear` operands together.
    CallOut { index: usize, linear: usize },
}

impl Op {
    pub const COPY: Self = Self::Elementwise(Elementwise::Copy);
    pub const ADD_ONTO: Self = Self::Reduce { fold: Reduction::Sum, onto: true };

    /// `None` where any number of operands will do.
    pub fn arity(self) -> Option<usize> {
        Some(match self {
            Self::CallOut { .. } => return None,
            Self::Elementwise(map) => map.arity(),
            Self::Reduce { .. } | Self::Cast | Self::Running { .. } => 1,
            Self::Lu | Self::Cholesky | Self::MatrixExp => 1,
            Self::Dot { .. } | Self::Gather | Self::Scatter { .. } | Self::LowerSolve { .. } => 2,
            Self::LuSolve { .. } => 3,
        })
    }

    pub fn core_axes(self) -> usize {
        match self {
            Self::Elementwise(_)
            | Self::Reduce { .. }
            | Self::Dot { .. }
            | Self::Cast
            | Self::CallOut { .. } => 0,
            Self::Gather | Self::Scatter { .. } | Self::Running { .. } => 1,
            Self::Cholesky | Self::MatrixExp => 2,
            Self::Lu | Self::LuSolve { .. } | Self::LowerSolve { .. } => 3,
        }
    }

    /// Whether some data make it end the run, when it computes a node of `dtype`.
    pub fn may_fault(self, dtype: DType) -> bool {
        use Elementwise::{Div, Fmod, Index};
        match self {
            Self::Elementwise(Div | Fmod | Index) => dtype == DType::I64,
            Self::Gather | Self::Scatter { .. } | Self::LuSolve { .. } | Self::CallOut { .. } => true,
            _ => false,
        }
    }

    /// Whether it can be part of a fused loop nest.
    pub fn fuses(self) -> bool {
        matches!(self, Self::Elementwise(_) | Self::Reduce { .. } | Self::Dot { .. })
    }
}
