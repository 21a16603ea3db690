//! Pattern sets, rules, JSON and masks.
