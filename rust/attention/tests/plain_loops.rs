//! Plans and kernels against plain loops. The options are covered from Python, against dense torch.

use std::ops::RangeInclusive;

use blocksparse_attention::{
    Gradients, Indices, Keys, Layout, Normalize, Outputs, Problem, Saved, Sight, Tensor, TokenRules, Tokens,
    backward, forward,
};
use blocksparse_patterns::{Pattern2d, json};
use blocksparse_simd::{InstructionSet, Real, ScopedThreads};

const RULES: [&str; 4] = [
    "null",
    r#"{"union":[{"window":{"before":2,"after":1}},{"columns":[0]}]}"#,
    r#"{"strided":{"stride":3,"offset":1}}"#,
    r#"{"random":{"per_row":3,"seed":5}}"#,
];

const CAUSAL: RangeInclusive<i64> = 0..=i64::MAX;

fn pattern(block: usize, rule: &str) -> Pattern2d {
    json::read_2d(&format!(r#"{{"block_size":{block},"active_pairs":{rule}}}"#)).unwrap()
}

#[derive(Clone, Debug)]
struct Geometry {
    queries: usize,
    keys: usize,
    q_offset: i64,
    kv_offset: i64,
    distances: RangeInclusive<i64>,
}

fn layout(pattern: &Pattern2d, indices: Option<Indices<'_>>, geometry: &Geometry) -> Layout {
    let rules = TokenRules {
        queries: geometry.queries,
        keys: geometry.keys,
        offsets: &[(geometry.q_offset, geometry.kv_offset)],
        distances: geometry.distances.clone(),
        held: &[],
        document_ids: None,
        per_document: false,
        document_starts: None,
    };
    let sight = Sight { patterns: &[pattern], pattern_of_head: &[0], indices, mask: None };
    Layout::new(&Tokens::new(&rules).unwrap(), &sight, [1, 1], &ScopedThreads(1)).unwrap()
}

fn geometry([queries, keys]: [usize; 2], distances: RangeInclusive<i64>) -> Geometry {
    Geometry { queries, keys, q_offset: keys as i64 - queries as i64, kv_offset: 0, distances }
}

fn sees(pattern: &Pattern2d, geometry: &Geometry, query: usize, key: usize) -> bool {
    let (p, j) = (query as i64 + geometry.q_offset, key as i64 + geometry.kv_offset);
    let block = pattern.block_size();
    p >= 0
        && j >= 0
        && geometry.distances.contains(&(p - j))
        && pattern.contains(p as u64 / block, j as u64 / block)
}

#[test]
fn a_plan_holds_exactly_the_visible_pairs() {
    for (block, rule) in [1, 3, 16, 40, 64, 100].into_iter().flat_map(|block| RULES.map(|rule| (block, rule)))
    {
        for distances in [CAUSAL, i64::MIN..=i64::MAX, 1..=20, -70..=70, RangeInclusive::new(1, 0)] {
            for (q_offset, kv_offset) in [(0, 0), (-70, -9), (37, 50)] {
                let geometry = Geometry { q_offset, kv_offset, ..geometry([150, 170], distances.clone()) };
                let pattern = pattern(block, rule);
                let plan = &layout(&pattern, None, &geometry).plans[0];
                assert!(plan.tiles.iter().flat_map(|tile| tile.queries.clone()).eq(0..geometry.queries));
                for tile in &plan.tiles {
                    let spans = plan.spans[tile.spans.clone()].iter();
                    let listed = spans.flat_map(|span| span.keys.clone().map(|key| (key, span.lanes)));
                    let lanes = |key| {
                        tile.queries.clone().rev().fold(0, |lanes, query| {
                            lanes << 1 | u64::from(sees(&pattern, &geometry, query, key))
                        })
                    };
                    let expected =
                        (0..geometry.keys).map(|key| (key, lanes(key))).filter(|&(_, lanes)| lanes != 0);
                    assert!(listed.eq(expected), "block {block}, {rule}, {geometry:?}");
                }
            }
        }
    }
}

#[test]
fn rows_are_joined_only_when_their_columns_are_alike() {
    let last_tile = |block, rule| {
        let plan = &layout(&pattern(block, rule), None, &geometry([2048, 2048], CAUSAL)).plans[0];
        plan.tiles.last().unwrap().queries.len()
    };
    assert_eq!([last_tile(1, RULES[0]), last_tile(16, RULES[2]), last_tile(8, RULES[3])], [64, 64, 8]);
}

#[test]
fn queries_with_blocks_of_their_own_fill_their_tiles_and_meet_each_key_once() {
    const LEN: usize = 5000;
    let block_of = |query: usize| query * 7919 % 40;
    let table: Vec<_> = (0..LEN).flat_map(|query| [block_of(query) as i64; 2]).collect();
    let indices =
        Indices { table: Tensor::contiguous(&table, [1, 1, LEN, 2]), block_size: 32, query_block_size: 1 };
    let layout = layout(&pattern(32, "[]"), Some(indices), &geometry([LEN, LEN], i64::MIN..=i64::MAX));
    let (plan, mut seen, mut visits) = (&layout.plans[0], vec![0; LEN], 0);
    for band in &plan.bands {
        for tile in &plan.tiles[band.tiles.clone()] {
            for span in &plan.spans[tile.spans.clone()] {
                visits += 1;
                for (_, query) in
                    plan.queries(tile).iter().enumerate().filter(|(lane, _)| span.lanes >> lane & 1 == 1)
                {
                    assert!(band.queries.contains(&query) && span.keys.start == 32 * block_of(query));
                    seen[query] += span.keys.len();
                }
            }
        }
    }
    assert_eq!(seen, [32; LEN]);
    assert!(visits < LEN / 24, "{visits} tiles");
}

fn wave<T: Real>(len: usize, step: f64) -> Vec<T> {
    (0..len).map(|index| T::from_f64((index as f64 * step).sin())).collect()
}

/// The result and the gradients of q, k and v, for query heads that share one head of keys and values.
fn by_loops(
    pattern: &Pattern2d,
    geometry: &Geometry,
    width: usize,
    [q, k, v, grad]: &[Vec<f64>; 4],
) -> [Vec<f64>; 4] {
    let [mut out, mut grad_q, mut grad_k, mut grad_v] = [q, q, k, v].map(|like| vec![0.0; like.len()]);
    let dot = |a: &[f64], i: usize, b: &[f64], j: usize| {
        (0..width).map(|d| a[i * width + d] * b[j * width + d]).sum::<f64>()
    };
    for i in 0..q.len() / width {
        let keys = (0..geometry.keys).filter(|&j| sees(pattern, geometry, i % geometry.queries, j));
        let weights: Vec<_> = keys.map(|j| (j, (0.25 * dot(q, i, k, j)).exp())).collect();
        let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
        let mean: f64 = weights.iter().map(|&(j, weight)| weight / total * dot(grad, i, v, j)).sum();
        for (j, weight) in weights {
            let grad_score = 0.25 * weight / total * (dot(grad, i, v, j) - mean);
            for (at_i, at_j) in (0..width).map(|d| (i * width + d, j * width + d)) {
                out[at_i] += weight / total * v[at_j];
                grad_q[at_i] += grad_score * k[at_j];
                grad_k[at_j] += grad_score * q[at_i];
                grad_v[at_j] += weight / total * grad[at_i];
            }
        }
    }
    [out, grad_q, grad_k, grad_v]
}

fn check<T: Real>(pattern: &Pattern2d, geometry: &Geometry, width: usize, threads: usize) {
    const HEADS: usize = 3;
    let (q_shape, k_shape) = ([1, HEADS, geometry.queries, width], [1, 1, geometry.keys, width]);
    let inputs = [(q_shape, 0.7), (k_shape, 1.3), (k_shape, 2.9), (q_shape, 0.4)];
    let [q, k, v, grad] = &inputs.map(|(shape, step)| wave::<T>(shape.iter().product(), step));
    let layout = layout(pattern, None, geometry);
    let problem = Problem {
        q: Tensor::contiguous(q, q_shape),
        k: Keys::Real(Tensor::contiguous(k, k_shape)),
        v: Keys::Real(Tensor::contiguous(v, k_shape)),
        layout: &layout,
        scale: T::from_f64(0.25),
        normalize: Normalize::Softmax,
        key_mask: None,
        softcap: None,
        alibi: None,
        bias: None,
        dropout: None,
    };
    let mut results = [q, q, k, v].map(|like| vec![T::nan(); like.len()]);
    let [out, grad_q, grad_k, grad_v] = &mut results;
    let [shift, total] = &mut [(); 2].map(|()| vec![T::nan(); HEADS * geometry.queries]);
    forward(&problem, Outputs { out, shift, total }, &ScopedThreads(threads));
    let saved = Saved { out, shift, total, grad_out: Tensor::contiguous(grad, q_shape), grad_total: None };
    let gradients = Gradients { q: Some(grad_q), k: Some(grad_k), v: Some(grad_v), alibi: None, bias: None };
    backward(&problem, &saved, gradients, &ScopedThreads(threads));

    let exact = [q, k, v, grad].map(|values| values.iter().map(|value| value.as_f64()).collect());
    for (got, expected) in results.iter().flatten().zip(by_loops(pattern, geometry, width, &exact).concat()) {
        let tolerance = 200.0 * T::epsilon().as_f64() * (1.0 + expected.abs());
        assert!(
            (got.as_f64() - expected).abs() <= tolerance,
            "{got}, not {expected}: {pattern:?}, {geometry:?}"
        );
    }
}

#[test]
fn softmax_and_its_gradients_equal_the_loops() {
    let sizes = [[1, 97], [4, 40], [5, 96], [17, 9], [64, 64], [65, 200]];
    for set in InstructionSet::available() {
        set.select();
        for (case, (lengths, rule)) in
            sizes.into_iter().flat_map(|size| RULES.map(|rule| (size, rule))).enumerate()
        {
            let (pattern, geometry) = (pattern([2, 16, 64][case % 3], rule), geometry(lengths, CAUSAL));
            check::<f32>(&pattern, &geometry, [3, 8, 16, 17, 33][case % 5], 1 + case % 3);
            check::<f64>(&pattern, &geometry, [1, 4, 9, 16, 20][case % 5], 3 - case % 3);
        }
    }
}
