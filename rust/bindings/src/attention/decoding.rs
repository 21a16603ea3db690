//! One query under one pattern, checked, planned and computed in a single call from Python.

use blocksparse_attention::{self as kernel, Layout, Normalize, Outputs, Problem, Sight, TokenRules, Tokens};
use blocksparse_simd::memory;
use pyo3::prelude::*;

use super::keys;
use super::layout::Pattern;
use crate::capsule::{Output, View};
use crate::signals::interruptibly;

/// q, k, v and the result; the two offsets; the least and the most distance; and the scale.
#[derive(FromPyObject)]
struct Arguments<'py>(View<'py>, View<'py>, View<'py>, Output<'py>, (i64, i64), (i64, i64), Option<f64>);

/// Softmax attention in `f32`. Returns false, with `out` unwritten, if the arguments are anything but plainly right:
/// the general route then has the word on them.
#[pyfunction]
pub fn decode(pattern: &Bound<'_, Pattern>, arguments: &Bound<'_, PyAny>) -> PyResult<bool> {
    let Ok(Arguments(q, k, v, mut out, offsets, distances, scale)) = arguments.extract() else {
        return Ok(false);
    };
    let ([batch, heads, queries, width], length) = (q.shape, k.shape[2]);
    let agrees = |view: &View<'_>| {
        view.shape[0] == batch && heads.is_multiple_of(view.shape[1]) && view.shape[2] == length
    };
    let is_plain = [&q, &k, &v].iter().all(|view| view.axes == 4 && !view.shape.contains(&0))
        && (queries, k.shape[3], out.0.shape) == (1, width, [batch, heads, 1, v.shape[3]])
        && agrees(&k)
        && agrees(&v);
    let (true, Ok(q), Ok(k), Ok(v), Ok(out)) =
        (is_plain, q.tensor(), keys(&k), keys(&v), out.slice_mut::<f32>())
    else {
        return Ok(false);
    };
    let rules = TokenRules {
        queries,
        keys: length,
        offsets: &[offsets],
        distances: distances.0..=distances.1,
        held: &[],
        document_ids: None,
        per_document: false,
        document_starts: None,
    };
    let sight = Sight { patterns: &[&pattern.get().0], pattern_of_head: &[0], indices: None, mask: None };
    interruptibly(pattern.py(), |executor| {
        let layout =
            Tokens::new(&rules).and_then(|tokens| Layout::new(&tokens, &sight, [batch, heads], executor));
        let Ok(layout) = &layout else { return false };
        let problem = Problem {
            q,
            k,
            v,
            layout,
            scale: scale.unwrap_or_else(|| (width as f64).powf(-0.5)) as f32,
            normalize: Normalize::Softmax,
            key_mask: None,
            softcap: None,
            alibi: None,
            bias: None,
            dropout: None,
        };
        let mut statistics = memory::zeroed(2 * batch * heads);
        let (shift, total) = statistics.split_at_mut(batch * heads);
        kernel::forward(&problem, Outputs { out, shift, total }, executor);
        true
    })
}
