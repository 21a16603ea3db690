//! The C for types, literals and elementwise functions. `prelude.cu` has the functions that C lacks.

use crate::ir::{DType, Elementwise};

pub fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::F64 => "double",
        DType::I64 => "i64",
    }
}

/// By its bits, which keeps infinities, NaNs and the sign of zero.
pub fn literal(dtype: DType, bits: u64) -> String {
    match dtype {
        DType::F32 => format!("__uint_as_float({bits:#x}u)"),
        DType::F64 => format!("__longlong_as_double((i64){bits:#x}ull)"),
        DType::I64 => format!("(i64){bits:#x}ull"),
    }
}

/// The arguments must be names or calls, since they get no brackets.
pub fn formula(function: Elementwise, dtype: DType, [a, b, c]: [&str; 3]) -> String {
    use Elementwise::*;
    let (is_integer, name) = (dtype == DType::I64, type_name(dtype));
    let library = |function: &str| format!("{function}{}", if dtype == DType::F32 { "f" } else { "" });
    let unary = |function: &str| format!("{}({a})", library(function));
    let binary = |function: &str| format!("{}({a}, {b})", library(function));
    // Integers wrap, which C promises for unsigned ones alone.
    let arithmetic = |sign: &str| match is_integer {
        true => format!("(i64)((u64){a} {sign} (u64){b})"),
        false => format!("{a} {sign} {b}"),
    };
    let comparison = |sign: &str| format!("({name})({a} {sign} {b})");
    match function {
        Copy => a.to_owned(),
        Neg if is_integer => format!("(i64)(0 - (u64){a})"),
        Neg => format!("-{a}"),
        Abs if is_integer => format!("{a} < 0 ? (i64)(0 - (u64){a}) : {a}"),
        Abs => unary("fabs"),
        Add => arithmetic("+"),
        Sub => arithmetic("-"),
        Mul => arithmetic("*"),
        Div if is_integer => format!("divide({a}, {b}, fault)"),
        Div => arithmetic("/"),
        Fmod if is_integer => format!("modulo({a}, {b}, fault)"),
        Fmod => binary("fmod"),
        Pow if is_integer => format!("power({a}, {b})"),
        Pow => binary("pow"),
        Max => format!("{a} > {b} || {a} != {a} ? {a} : {b}"),
        Min => format!("{a} < {b} || {a} != {a} ? {a} : {b}"),
        Eq => comparison("=="),
        Ne => comparison("!="),
        Lt => comparison("<"),
        Le => comparison("<="),
        Select => format!("{a} != 0 ? {b} : {c}"),
        Sqrt => unary("sqrt"),
        Floor => unary("floor"),
        Ceil => unary("ceil"),
        Trunc => unary("trunc"),
        Round => unary("rint"),
        Copysign => binary("copysign"),
        Exp => unary("exp"),
        Expm1 => unary("expm1"),
        Log => unary("log"),
        Log1p => unary("log1p"),
        Tanh => unary("tanh"),
        Sin => unary("sin"),
        Cos => unary("cos"),
        Atan => unary("atan"),
        Erf => unary("erf"),
        Erfc => unary("erfc"),
        Asin => unary("asin"),
        Acos => unary("acos"),
        Atan2 => binary("atan2"),
        Sinh => unary("sinh"),
        Cosh => unary("cosh"),
        Asinh => unary("asinh"),
        Acosh => unary("acosh"),
        Lgamma => unary("lgamma"),
        Digamma => format!("({name})digamma({a})"),
        RoundHalf => format!("({name})round_half((float){a})"),
        RoundBfloat => format!("({name})round_bfloat((float){a})"),
        And => format!("{a} & {b}"),
        Or => format!("{a} | {b}"),
        Xor => format!("{a} ^ {b}"),
        Shl => format!("(u64){b} < 64 ? (i64)((u64){a} << {b}) : 0"),
        Shr => format!("{a} >> ((u64){b} < 64 ? {b} : 63)"),
        Index => format!("checked({a}, {b}, fault)"),
    }
}
