//! Attention's forward and backward kernels. Tensors come as DLPack capsules.

mod choice;
mod decoding;
mod layout;

use blocksparse_attention::{self as kernel, Dropout, Gradients, Keys, Normalize, Outputs, Problem, Saved};
use blocksparse_simd::Real;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::capsule::{BFLOAT16, Element, FLOAT16, Output, View, slice, tensor};
use crate::signals::interruptibly;
use layout::Layout;

/// The layout; q, k and v; the bias, the slopes of ALiBi and the key mask; the scale, the normalisation and the cap;
/// and dropout's probability with its seeds.
#[derive(FromPyObject)]
struct Inputs<'py>(
    Bound<'py, Layout>,
    View<'py>,
    View<'py>,
    View<'py>,
    Option<View<'py>>,
    Option<View<'py>>,
    Option<View<'py>>,
    f64,
    Bound<'py, PyString>,
    Option<f64>,
    Option<(f64, [u32; 2])>,
);

fn keys<'a, T: Element>(view: &'a View<'_>) -> PyResult<Keys<'a, T>> {
    match view.dtype {
        BFLOAT16 => view.tensor().map(Keys::BFloat16),
        FLOAT16 => view.tensor().map(Keys::Float16),
        _ => view.tensor().map(Keys::Real),
    }
}

impl Inputs<'_> {
    fn problem<T: Real + Element>(&self) -> PyResult<Problem<'_, T>> {
        let Self(layout, q, k, v, bias, alibi, key_mask, scale, normalize, softcap, dropout) = self;
        let normalize = match normalize.to_str()? {
            "softmax" => Normalize::Softmax,
            "none" => Normalize::None,
            "l1" => Normalize::L1,
            other => return Err(PyValueError::new_err(format!("normalize={other:?} is unknown"))),
        };
        Ok(Problem {
            q: q.tensor()?,
            k: keys(k)?,
            v: keys(v)?,
            layout: &layout.get().0,
            scale: T::from_f64(*scale),
            normalize,
            key_mask: slice(key_mask)?,
            softcap: softcap.map(T::from_f64),
            alibi: slice(alibi)?,
            bias: tensor(bias)?,
            dropout: dropout.map(|(probability, seeds)| Dropout { probability, seeds }),
        })
    }
}

/// Fills `out`, and `statistics` if it is given, which holds the shifts and then the totals.
#[pyfunction]
fn forward(inputs: Inputs<'_>, out: Output<'_>, statistics: Option<Output<'_>>) -> PyResult<()> {
    let run = if out.0.holds::<f64>() { forward_as::<f64> } else { forward_as::<f32> };
    run(&inputs, out, statistics)
}

fn forward_as<T: Real + Element>(
    inputs: &Inputs<'_>,
    mut out: Output<'_>,
    mut statistics: Option<Output<'_>>,
) -> PyResult<()> {
    let (problem, out) = (inputs.problem::<T>()?, out.slice_mut()?);
    let statistics = statistics.as_mut().map(Output::slice_mut).transpose()?;
    interruptibly(inputs.0.py(), |executor| {
        let rows = problem.q.shape[..3].iter().product();
        let mut unwanted = blocksparse_simd::memory::zeroed(if statistics.is_some() { 0 } else { 2 * rows });
        let (shift, total) = statistics.unwrap_or(&mut unwanted).split_at_mut(rows);
        kernel::forward(&problem, Outputs { out, shift, total }, executor);
    })
}

/// `out`, `statistics`, and the gradients of `out` and of the totals.
type SavedViews<'py> = (View<'py>, View<'py>, View<'py>, Option<View<'py>>);

/// Fills those of `gradients` that are given: of q, k, v and the bias, and each query's term of ALiBi's.
#[pyfunction]
fn backward(inputs: Inputs<'_>, saved: SavedViews<'_>, gradients: [Option<Output<'_>>; 5]) -> PyResult<()> {
    let run = if saved.0.holds::<f64>() { backward_as::<f64> } else { backward_as::<f32> };
    run(&inputs, &saved, gradients)
}

fn backward_as<T: Real + Element>(
    inputs: &Inputs<'_>,
    (out, statistics, grad_out, grad_total): &SavedViews<'_>,
    mut gradients: [Option<Output<'_>>; 5],
) -> PyResult<()> {
    let (problem, statistics) = (inputs.problem::<T>()?, statistics.slice()?);
    let (shift, total) = statistics.split_at(statistics.len() / 2);
    let saved = Saved {
        out: out.slice()?,
        shift,
        total,
        grad_out: grad_out.tensor()?,
        grad_total: slice(grad_total)?,
    };

    let bias_shape = gradients[3].as_ref().map(|output| output.0.shape);
    let [q, k, v, bias, alibi] =
        gradients.each_mut().map(|output| output.as_mut().map(Output::slice_mut).transpose());
    let gradients = Gradients { q: q?, k: k?, v: v?, bias: bias?.zip(bias_shape), alibi: alibi? };
    interruptibly(inputs.0.py(), |executor| kernel::backward(&problem, &saved, gradients, executor))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<choice::Candidates>()?;
    module.add_class::<Layout>()?;
    module.add_class::<layout::Pattern>()?;
    module.add_class::<layout::Tokens>()?;
    module.add_function(wrap_pyfunction!(backward, module)?)?;
    module.add_function(wrap_pyfunction!(decoding::decode, module)?)?;
    module.add_function(wrap_pyfunction!(forward, module)?)
}
