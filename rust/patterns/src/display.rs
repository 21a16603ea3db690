//! Patterns as text. The precision, as in `{:.8}`, is how many items of each list are shown.

use std::fmt::{self, Display, Formatter};

use crate::rule::{Kind, Pair, Rule};
use crate::{Pattern1d, Pattern2d};

impl Display for Pattern1d {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "block_size={} ", self.block_size())?;
        match &self.active_blocks {
            None => f.write_str("dense"),
            Some(blocks) => indices(f, "active_blocks=[", blocks.items(), "]"),
        }
    }
}

impl Display for Pattern2d {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "block_size={} ", self.block_size())?;
        match self.rule.kind() {
            Kind::Dense => f.write_str("dense_lower_triangular"),
            Kind::Pairs(list) => pairs(f, "active_pairs=[", list.items(), "]"),
            _ => {
                f.write_str("rule=")?;
                self.rule.fmt(f)
            }
        }
    }
}

impl Display for Rule {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.kind() {
            Kind::Dense => f.write_str("dense()"),
            Kind::Pairs(list) => pairs(f, "from_pairs([", list.items(), "])"),
            Kind::Full {} => f.write_str("full()"),
            Kind::Window { before, after } => write!(f, "window(before={before}, after={after})"),
            Kind::Columns(columns) => indices(f, "columns([", columns.items(), "])"),
            Kind::Rows(rows) => indices(f, "rows([", rows.items(), "])"),
            Kind::Strided { stride, offset } => write!(f, "strided(stride={stride}, offset={offset})"),
            Kind::Segments { size } => write!(f, "segments(size={size})"),
            Kind::Random { per_row, seed } => write!(f, "random(per_row={per_row}, seed={seed})"),
            Kind::Neighborhood(grid) => {
                indices(f, "neighborhood(shape=[", &grid.shape, "], ")?;
                indices(f, "window=[", &grid.window, "])")
            }
            Kind::Union(operands) => join(f, operands, " | ", operand),
            Kind::Intersection(operands) => join(f, operands, " & ", operand),
            Kind::Difference(operands) => join(f, operands, " - ", operand),
            Kind::Complement(rule) => {
                f.write_str("~")?;
                operand(f, rule)
            }
        }
    }
}

fn operand(f: &mut Formatter<'_>, rule: &Rule) -> fmt::Result {
    let (open, close) = if rule.kind().operands().len() > 1 { ("(", ")") } else { ("", "") };
    f.write_str(open)?;
    rule.fmt(f)?;
    f.write_str(close)
}

fn indices(f: &mut Formatter<'_>, open: &str, items: &[u64], close: &str) -> fmt::Result {
    f.write_str(open)?;
    join(f, items, ", ", |f, index| write!(f, "{index}"))?;
    f.write_str(close)
}

fn pairs(f: &mut Formatter<'_>, open: &str, items: &[Pair], close: &str) -> fmt::Result {
    f.write_str(open)?;
    join(f, items, ", ", |f, [row, col]| write!(f, "({row}, {col})"))?;
    f.write_str(close)
}

fn join<T>(
    f: &mut Formatter<'_>,
    items: &[T],
    separator: &str,
    show: fn(&mut Formatter<'_>, &T) -> fmt::Result,
) -> fmt::Result {
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            f.write_str(separator)?;
        }
        if Some(index) == f.precision() {
            return write!(f, "... {} more", items.len() - index);
        }
        show(f, item)?;
    }
    Ok(())
}
