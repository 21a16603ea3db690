//! Reading: one visitor for each object of the format, ending in the constructors that everything else uses.

use std::fmt::{self, Formatter};

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};

use super::ReadError;
use super::values::{Any, Indices, Keys, PairVisitor, Whole, collect};
use crate::limits::MAX_DEPTH;
use crate::rule::Cost;
use crate::top_k::Choice;
use crate::{Pattern1d, Pattern2d, Rule, TimePattern, TopK};

/// In a longer text an error has only its line and column: finding the field's path would take seconds.
const MOST_TRACKED_BYTES: usize = 32 << 20;

pub fn read_1d(text: &str) -> Result<Pattern1d, ReadError> {
    read(text, Pattern1dVisitor)
}

pub fn read_2d(text: &str) -> Result<Pattern2d, ReadError> {
    read(
        text,
        TimeVisitor(|time| match time {
            TimePattern::Fixed(pattern) => Ok(pattern),
            TimePattern::Chosen(_) => Err(r#"this is a "top_k" pattern; read it with TopKBlocks"#),
        }),
    )
}

pub fn read_top_k(text: &str) -> Result<TopK, ReadError> {
    read(
        text,
        TimeVisitor(|time| match time {
            TimePattern::Chosen(top) => Ok(top),
            TimePattern::Fixed(_) => Err(r#"this is not a "top_k" pattern; read it with BlockPattern2d"#),
        }),
    )
}

pub fn read_time(text: &str) -> Result<TimePattern, ReadError> {
    read(text, TimeVisitor(Ok))
}

/// The latent pattern and the time pattern of a config.
pub fn read_config(text: &str) -> Result<(Pattern1d, TimePattern), ReadError> {
    read(text, ConfigVisitor)
}

fn read<'de, V: Visitor<'de> + Copy>(text: &'de str, visitor: V) -> Result<V::Value, ReadError> {
    let parser = || {
        let mut parser = serde_json::Deserializer::from_str(text);
        // `RuleVisitor` bounds the recursion, and ignored values are skipped without any.
        parser.disable_recursion_limit();
        parser
    };
    let mut plain = parser();
    Any(visitor).deserialize(&mut plain).and_then(|value| plain.end().map(|()| value)).map_err(|error| {
        // Tracking the path is slow, so it is left to a second pass that fails in the same place.
        let mut track = serde_path_to_error::Track::new();
        if text.len() <= MOST_TRACKED_BYTES {
            let _ =
                Any(visitor).deserialize(serde_path_to_error::Deserializer::new(&mut parser(), &mut track));
        }
        ReadError::new(text, &error, &track.path())
    })
}

#[derive(Clone, Copy)]
struct ConfigVisitor;

impl<'de> Visitor<'de> for ConfigVisitor {
    type Value = (Pattern1d, TimePattern);

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(r#"an object with the keys "latent" and "time""#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let (mut keys, mut latent, mut time) = (Keys::new(&["latent", "time"]), None, None);
        while let Some(key) = keys.next(&mut object)? {
            match key {
                "latent" => latent = Some(object.next_value_seed(Any(Pattern1dVisitor))?),
                _ => time = Some(object.next_value_seed(Any(TimeVisitor(Ok)))?),
            }
        }
        Ok((keys.required("latent", latent)?, keys.required("time", time)?))
    }
}

#[derive(Clone, Copy)]
struct Pattern1dVisitor;

impl<'de> Visitor<'de> for Pattern1dVisitor {
    type Value = Pattern1d;

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(r#"an object with the keys "block_size" and "active_blocks""#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Pattern1d, A::Error> {
        let (mut keys, mut size, mut blocks) = (Keys::new(&["block_size", "active_blocks"]), None, None);
        while let Some(key) = keys.next(&mut object)? {
            match key {
                "block_size" => size = Some(object.next_value()?),
                _ => blocks = Some(object.next_value::<Option<Indices>>()?),
            }
        }
        let Whole(size) = keys.required("block_size", size)?;
        let blocks = keys.optional("active_blocks", blocks, None)?;
        Pattern1d::new(size, blocks.map(|Indices(blocks)| blocks)).map_err(Error::custom)
    }
}

/// Reads either kind of 2-D pattern. The function may then refuse one of them.
struct TimeVisitor<T>(fn(TimePattern) -> Result<T, &'static str>);

impl<T> Clone for TimeVisitor<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for TimeVisitor<T> {}

impl<'de, T> Visitor<'de> for TimeVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(r#"an object with the keys "block_size" and "active_pairs""#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<T, A::Error> {
        let (mut keys, mut size, mut rule) = (Keys::new(&["block_size", "active_pairs"]), None, None);
        while let Some(key) = keys.next(&mut object)? {
            match key {
                "block_size" => size = Some(object.next_value()?),
                _ => rule = Some(object.next_value_seed(Any(TopVisitor))?),
            }
        }
        let Whole(size) = keys.required("block_size", size)?;
        let time = match keys.optional("active_pairs", rule, Top::Rule(Rule::dense()))? {
            Top::Rule(rule) => TimePattern::Fixed(Pattern2d::new(size, rule)),
            Top::Choice(choice) => TimePattern::Chosen(TopK::of(size, choice)),
        };
        self.0(time).map_err(Error::custom)
    }
}

/// The value of "active_pairs", which is the only place for "top_k".
enum Top {
    Rule(Rule),
    Choice(Choice),
}

const OUTERMOST: RuleVisitor = RuleVisitor { depth: 0 };

struct TopVisitor;

impl<'de> Visitor<'de> for TopVisitor {
    type Value = Top;

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        OUTERMOST.expecting(f)
    }

    fn visit_unit<E: Error>(self) -> Result<Top, E> {
        OUTERMOST.visit_unit().map(Top::Rule)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Top, A::Error> {
        OUTERMOST.visit_seq(list).map(Top::Rule)
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<Top, A::Error> {
        one_rule(object, |name, object| match name {
            "top_k" => object.next_value_seed(Any(ChoiceVisitor)).map(Top::Choice),
            _ => OUTERMOST.named(name, object).map(Top::Rule),
        })
    }
}

struct ChoiceVisitor;

impl<'de> Visitor<'de> for ChoiceVisitor {
    type Value = Choice;

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(r#"the object {"k": ..., "always": ...}"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Choice, A::Error> {
        let (mut keys, mut k, mut always) = (Keys::new(&["k", "always"]), None, None);
        while let Some(key) = keys.next(&mut object)? {
            match key {
                "k" => k = Some(object.next_value::<Whole>()?.0),
                _ => always = Some(Some(object.next_value_seed(Any(OUTERMOST))?)),
            }
        }
        Ok(Choice { k: keys.required("k", k)?, always: keys.optional("always", always, None)? })
    }
}

const RULES: &[&str] = &[
    "full",
    "window",
    "columns",
    "rows",
    "strided",
    "segments",
    "random",
    "neighborhood",
    "union",
    "intersection",
    "difference",
    "complement",
    "top_k",
];

#[derive(Clone, Copy)]
struct RuleVisitor {
    /// The number of operators around this rule.
    depth: usize,
}

impl<'de> Visitor<'de> for RuleVisitor {
    type Value = Rule;

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("null, a list of pairs or a rule")
    }

    fn visit_unit<E: Error>(self) -> Result<Rule, E> {
        Ok(Rule::dense())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Rule, A::Error> {
        Rule::pairs(collect(|| list.next_element_seed(Any(PairVisitor)))?).map_err(Error::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<Rule, A::Error> {
        one_rule(object, |name, object| self.named(name, object))
    }
}

/// Reads an object that has the name of exactly one rule.
fn one_rule<'de, A: MapAccess<'de>, T>(
    mut object: A,
    value: impl FnOnce(&str, &mut A) -> Result<T, A::Error>,
) -> Result<T, A::Error> {
    let mut keys = Keys::new(RULES);
    let Some(name) = keys.next(&mut object)? else {
        return Err(keys.missing(&format!("a rule: one of {}", RULES.join(", "))));
    };
    let rule = value(name, &mut object)?;
    match keys.next(&mut object)? {
        None => Ok(rule),
        Some(other) => Err(Error::custom(format!(
            r#"two rules, {name:?} and {other:?}, in one object; list them under "union" or "intersection""#
        ))),
    }
}

impl RuleVisitor {
    fn named<'de, A: MapAccess<'de>>(self, name: &str, object: &mut A) -> Result<Rule, A::Error> {
        let operand = || match self.depth {
            MAX_DEPTH => Err(A::Error::custom(crate::Error::TooDeep)),
            depth => Ok(Self { depth: depth + 1 }),
        };
        let mut arguments =
            |names, required| object.next_value_seed(Any(ArgumentsVisitor { names, required }));
        let rule = match name {
            "full" => arguments(&[], 0).map(|_| Ok(Rule::full()))?,
            "window" => {
                arguments(&["before", "after"], 1).map(|[before, after]| Ok(Rule::window(before, after)))?
            }
            "strided" => arguments(&["stride", "offset"], 1).map(|[stride, at]| Rule::strided(stride, at))?,
            "segments" => arguments(&["size"], 1).map(|[size, _]| Rule::segments(size))?,
            "random" => {
                arguments(&["per_row", "seed"], 2).map(|[count, seed]| Ok(Rule::random(count, seed)))?
            }
            "neighborhood" => {
                let (shape, window) = object.next_value_seed(Any(GridVisitor))?;
                Rule::neighborhood(shape, window)
            }
            "top_k" => {
                return Err(Error::custom(
                    r#""top_k" is allowed only at the top of a pattern; put the other rules in its "always""#,
                ));
            }
            "columns" => Rule::columns(object.next_value::<Indices>()?.0),
            "rows" => Rule::rows(object.next_value::<Indices>()?.0),
            "complement" => object.next_value_seed(Any(operand()?))?.complement(),
            _ => {
                let operands = object.next_value_seed(Any(OperandsVisitor(operand()?)))?;
                match name {
                    "union" => Rule::union(&operands),
                    "intersection" => Rule::intersection(&operands),
                    _ => Rule::difference(operands.try_into().map_err(|operands: Vec<_>| {
                        Error::invalid_length(operands.len(), &r#"two operands of "difference""#)
                    })?),
                }
            }
        };
        rule.map_err(Error::custom)
    }
}

struct OperandsVisitor(RuleVisitor);

impl<'de> Visitor<'de> for OperandsVisitor {
    type Value = Vec<Rule>;

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("a list of operands")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Rule>, A::Error> {
        let (mut operands, mut cost) = (Vec::new(), Cost::default());
        while let Some(operand) = list.next_element_seed(Any(self.0))? {
            // The constructor checks this too, but only once the whole list is in memory.
            cost = cost.with_operand(&operand).map_err(Error::custom)?;
            operands.push(operand);
        }
        Ok(operands)
    }
}

/// The shape and the window of a neighborhood.
struct GridVisitor;

impl<'de> Visitor<'de> for GridVisitor {
    type Value = (Vec<u64>, Vec<u64>);

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(r#"the object {"shape": [...], "window": [...]}"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let (mut keys, mut shape, mut window) = (Keys::new(&["shape", "window"]), None, None);
        while let Some(key) = keys.next(&mut object)? {
            let sizes = if key == "shape" { &mut shape } else { &mut window };
            *sizes = Some(object.next_value::<Indices>()?.0);
        }
        Ok((keys.required("shape", shape)?, keys.required("window", window)?))
    }
}

/// Up to two named numbers. Those after the first `required` default to 0.
struct ArgumentsVisitor {
    names: &'static [&'static str],
    required: usize,
}

impl<'de> Visitor<'de> for ArgumentsVisitor {
    type Value = [u64; 2];

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let fields: Vec<_> = self.names.iter().map(|name| format!("{name:?}: ...")).collect();
        write!(f, "the object {{{}}}", fields.join(", "))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<[u64; 2], A::Error> {
        let (mut keys, mut given) = (Keys::new(self.names), [None; 2]);
        while let Some(key) = keys.next(&mut object)? {
            given[usize::from(key != self.names[0])] = Some(object.next_value::<Whole>()?.0);
        }
        let mut values = [0; 2];
        for (index, name) in self.names.iter().enumerate() {
            values[index] = if index < self.required {
                keys.required(name, given[index])?
            } else {
                keys.optional(name, given[index], 0)?
            };
        }
        Ok(values)
    }
}
