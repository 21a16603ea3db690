//! Seeded properties, with numbers at both ends of `u64` so that the overflow checks have work to do.

use blocksparse_patterns::{Operator, Pattern2d, Rule, json};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn number() -> impl Strategy<Value = u64> {
    prop_oneof![4 => 0..12_u64, 1 => u64::MAX - 12..=u64::MAX, 1 => any::<u64>()]
}

fn rule() -> impl Strategy<Value = Rule> {
    let leaf = prop_oneof![
        Just(Rule::dense()),
        Just(Rule::full()),
        vec([number(), number()], 0..20).prop_map(|pairs| Rule::pairs(pairs).unwrap()),
        vec(number(), 0..6).prop_map(|indices| Rule::columns(indices).unwrap()),
        vec(number(), 0..6).prop_map(|indices| Rule::rows(indices).unwrap()),
        (number(), number()).prop_map(|(before, after)| Rule::window(before, after)),
        (number(), number())
            .prop_map(|(stride, at)| Rule::strided(stride.max(1), at % stride.max(1)).unwrap()),
        number().prop_map(|size| Rule::segments(size.max(1)).unwrap()),
        (number(), number()).prop_map(|(per_row, seed)| Rule::random(per_row, seed)),
    ];
    leaf.prop_recursive(4, 12, 2, |inner| {
        let operator =
            proptest::sample::select(&[Operator::Union, Operator::Intersection, Operator::Difference]);
        prop_oneof![
            3 => (inner.clone(), operator, inner.clone()).prop_map(|(a, op, b)| a.combine(op, &b).unwrap()),
            1 => inner.prop_map(|rule| rule.complement().unwrap()),
        ]
    })
}

fn pattern() -> impl Strategy<Value = Pattern2d> {
    (number(), rule()).prop_map(|(block_size, rule)| Pattern2d::new(block_size, rule))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_row_lists_the_tiles_that_it_contains(pattern in pattern(), row in number(), cols in 0..24_u64) {
        let expected: Vec<_> = (0..cols).filter(|&col| pattern.contains(row, col)).collect();
        prop_assert_eq!(pattern.columns(row, cols).unwrap(), expected);
    }

    #[test]
    fn so_it_does_near_any_diagonal(rule in rule(), row in number()) {
        let near = Pattern2d::new(1, Rule::intersection(&[Rule::window(9, 9), rule]).unwrap());
        let candidates = row.saturating_sub(9)..row.saturating_add(10);
        let expected: Vec<_> = candidates.filter(|&col| near.contains(row, col)).collect();
        prop_assert_eq!(near.columns(row, u64::MAX).unwrap(), expected);
    }

    #[test]
    fn runs_never_touch(pattern in pattern()) {
        let layout = pattern.layout(0..16, 16).unwrap();
        for row in layout.offsets.windows(2) {
            let edges = layout.runs[row[0] as usize..row[1] as usize].as_flattened();
            prop_assert!(edges.is_sorted_by(|a, b| a < b));
        }
    }

    #[test]
    fn a_mask_enlarges_the_tiles(pattern in pattern(), height in 0..14_usize, width in 0..14_usize) {
        let (mut mask, size) = (vec![false; height * width], pattern.block_size());
        pattern.paint(&mut mask, width, size).unwrap();
        for (at, &on) in mask.iter().enumerate() {
            prop_assert_eq!(on, pattern.contains((at / width) as u64 / size, (at % width) as u64 / size));
        }
    }

    #[test]
    fn both_forms_of_json_read_back(pattern in pattern()) {
        let text = json::compact(&pattern);
        prop_assert_eq!(&json::read_2d(&json::indent(&text)).unwrap(), &pattern);
        prop_assert_eq!(json::read_2d(&text).unwrap(), pattern);
    }

    #[test]
    fn damaged_json_is_read_or_refused_with_a_place(
        pattern in pattern(),
        at in any::<proptest::sample::Index>(),
        removed in 0..4_usize,
        inserted in r#"[0-9\[\]{}",:.eé\n\\-]{0,3}"#,
    ) {
        let mut text = json::indent(&json::compact(&pattern));
        let at = at.index(text.len());
        text.replace_range(at..text.len().min(at + removed), &inserted);
        match json::read_2d(&text) {
            Ok(read) => prop_assert_eq!(json::read_2d(&json::compact(&read)).unwrap(), read),
            Err(error) => prop_assert!(error.line <= text.split('\n').count() && !error.message.is_empty()),
        }
    }
}
