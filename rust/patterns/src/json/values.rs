//! The pieces that the format is made of: whole numbers, bounded lists, pairs and objects.
//!
//! serde's derived readers are too lax for a format in which a missing key means "dense": they say nothing of
//! a misspelt key, let an unknown key repeat, and take a list for an object.

use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

use crate::Pair;
use crate::limits::{self, MAX_ENTRIES, MAX_KEYS};

/// Reads the next value, of whatever type, with a visitor.
pub struct Any<V>(pub V);

impl<'de, V: Visitor<'de>> DeserializeSeed<'de> for Any<V> {
    type Value = V::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<V::Value, D::Error> {
        deserializer.deserialize_any(self.0)
    }
}

/// A `u64`, which may be written `64.0`.
#[derive(Clone, Copy)]
pub struct Whole(pub u64);

impl<'de> Deserialize<'de> for Whole {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(WholeVisitor).map(Whole)
    }
}

struct WholeVisitor;

impl Visitor<'_> for WholeVisitor {
    type Value = u64;

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number, 0 or more")
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<u64, E> {
        Ok(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<u64, E> {
        u64::try_from(value).map_err(|_| E::invalid_value(Unexpected::Signed(value), &self))
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<u64, E> {
        // From 2^53 on, the float may be a neighbour of the number that was written.
        if value >= (1_u64 << f64::MANTISSA_DIGITS) as f64 {
            Err(E::custom(format!("{value:e} is too large; write a number below 2^64, in digits alone")))
        } else if value >= 0.0 && value.fract() == 0.0 {
            Ok(value as u64)
        } else {
            Err(E::invalid_value(Unexpected::Float(value), &self))
        }
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<u64, E> {
        Err(E::invalid_type(Unexpected::Str(value), &"a whole number, without quotes"))
    }
}

/// A list of indices.
pub struct Indices(pub Vec<u64>);

impl<'de> Deserialize<'de> for Indices {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(IndicesVisitor).map(Indices)
    }
}

struct IndicesVisitor;

impl<'de> Visitor<'de> for IndicesVisitor {
    type Value = Vec<u64>;

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("a list of block indices")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<u64>, A::Error> {
        collect(|| Ok(list.next_element()?.map(|Whole(index)| index)))
    }
}

pub struct PairVisitor;

impl<'de> Visitor<'de> for PairVisitor {
    type Value = Pair;

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("a pair [row, column]")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Pair, A::Error> {
        let Whole(row) = list.next_element()?.ok_or_else(|| Error::invalid_length(0, &self))?;
        let Whole(col) = list.next_element()?.ok_or_else(|| Error::invalid_length(1, &self))?;
        match list.next_element::<IgnoredAny>()? {
            None => Ok([row, col]),
            Some(_) => Err(Error::custom("more than two items, expected a pair [row, column]")),
        }
    }
}

/// Gathers items until there are no more, or too many.
pub fn collect<T, E: Error>(mut next: impl FnMut() -> Result<Option<T>, E>) -> Result<Vec<T>, E> {
    let mut items = Vec::new();
    while let Some(item) = next()? {
        limits::check("listed blocks", items.len() as u64 + 1, MAX_ENTRIES).map_err(E::custom)?;
        items.try_reserve(1).map_err(|error| E::custom(crate::Error::from(error)))?;
        items.push(item);
    }
    Ok(items)
}

/// Walks the keys of an object: skips the unknown ones, but remembers them, and refuses repeats.
pub struct Keys {
    known: &'static [&'static str],
    seen: BTreeSet<String>,
}

impl Keys {
    pub fn new(known: &'static [&'static str]) -> Self {
        Self { known, seen: BTreeSet::new() }
    }

    /// The next known key, whose value the caller must read.
    pub fn next<'de, A: MapAccess<'de>>(&mut self, object: &mut A) -> Result<Option<&'static str>, A::Error> {
        while let Some(key) = object.next_key::<String>()? {
            let known = self.known.iter().find(|&&name| name == key);
            if let Some(key) = self.seen.replace(key) {
                return Err(Error::custom(format!("duplicate key {key:?}; give it once")));
            }
            if self.seen.len() as u64 > MAX_KEYS {
                return Err(Error::custom(format!("more keys in one object than the limit of {MAX_KEYS}")));
            }
            match known {
                Some(name) => return Ok(Some(name)),
                None => object.next_value::<IgnoredAny>()?,
            };
        }
        Ok(None)
    }

    pub fn required<T, E: Error>(&self, name: &str, value: Option<T>) -> Result<T, E> {
        value.ok_or_else(|| self.missing(&format!("key {name:?}")))
    }

    /// A key may be left out, but not beside an unknown one, which may be its misspelling.
    pub fn optional<T, E: Error>(&self, name: &str, value: Option<T>, default: T) -> Result<T, E> {
        if self.strays().next().is_none() { Ok(value.unwrap_or(default)) } else { self.required(name, value) }
    }

    pub fn missing<E: Error>(&self, what: &str) -> E {
        let strays: Vec<_> = self.strays().take(8).map(|key| format!("{key:?}")).collect();
        match strays.len() {
            0 => E::custom(format!("missing {what}")),
            1 => E::custom(format!("unknown key {}, and missing {what}", strays[0])),
            _ => E::custom(format!("unknown keys {}, and missing {what}", strays.join(", "))),
        }
    }

    fn strays(&self) -> impl Iterator<Item = &String> {
        self.seen.iter().filter(|key| !self.known.contains(&key.as_str()))
    }
}
