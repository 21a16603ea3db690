//! Noise from the state of a torch generator on the CPU, as the bytes of `Generator.get_state()`.

use blocksparse_scan::noise::{BLOCK, Distribution, Numbers, Twister, draw_noise};
use numpy::{PyReadonlyArray1, PyReadwriteArray1, PyReadwriteArrayDyn};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::runtime::{executor, without_gil};

/// Where the fields lie: a count of 32 bits, an index of 64, and the block, with 64 bits for each word.
/// Torch keeps this layout so that saved states load.
const LEFT: usize = 8;
const NEXT: usize = 16;
const WORDS: usize = 24;
const STATE_BYTES: usize = 5056;

fn read(state: &[u8]) -> PyResult<Twister> {
    let unknown = || PyValueError::new_err("this is not the state of a Mersenne Twister of torch's");
    let state: &[u8; STATE_BYTES] = state.try_into().map_err(|_| unknown())?;
    let word = |at: usize| bytemuck::pod_read_unaligned::<u64>(&state[at..][..8]);
    // The count is one more than the words that are left.
    let left = bytemuck::pod_read_unaligned::<u32>(&state[LEFT..][..4]) as usize;
    if !(1..=BLOCK).contains(&left) || (left != 1 && word(NEXT) != (BLOCK + 1 - left) as u64) {
        return Err(unknown());
    }
    Ok(Twister { block: std::array::from_fn(|at| word(WORDS + 8 * at) as u32), used: BLOCK + 1 - left })
}

/// Changes `state` as `work` changes its twister.
fn advance(state: &mut [u8], work: impl FnOnce(&mut Twister) -> PyResult<()>) -> PyResult<()> {
    let before = read(state)?;
    let mut after = before.clone();
    work(&mut after)?;
    if after != before {
        state[LEFT..][..4].copy_from_slice(&((BLOCK + 1 - after.used) as u32).to_ne_bytes());
        state[NEXT..][..8].copy_from_slice(&(after.used as u64).to_ne_bytes());
        for (bytes, word) in state[WORDS..].as_chunks_mut().0.iter_mut().zip(after.block) {
            *bytes = u64::from(word).to_ne_bytes();
        }
    }
    Ok(())
}

#[derive(FromPyObject)]
pub enum Floats<'py> {
    Single(PyReadwriteArrayDyn<'py, f32>),
    Double(PyReadwriteArrayDyn<'py, f64>),
}

/// Each draw is the name of one of torch's fills, its parameter, and an array with a row for each step.
#[pyfunction]
pub fn fill_with_noise(
    mut state: PyReadwriteArray1<u8>,
    mut draws: Vec<(String, f64, Floats)>,
    steps: std::num::NonZeroUsize,
) -> PyResult<()> {
    let py = state.py();
    let mut known = Vec::new();
    for (name, parameter, array) in &mut draws {
        let distribution = match name.as_str() {
            "uniform_" => Distribution::Uniform,
            "bernoulli_" => Distribution::Bernoulli { chance: *parameter },
            "exponential_" => Distribution::Exponential { rate: *parameter },
            _ => return Err(PyValueError::new_err(format!("{name} is left to torch"))),
        };
        let numbers = match array {
            Floats::Single(array) => Numbers::Single(array.as_slice_mut()?),
            Floats::Double(array) => Numbers::Double(array.as_slice_mut()?),
        };
        known.push((distribution, numbers));
    }
    advance(state.as_slice_mut()?, |twister| {
        without_gil(py, || draw_noise(twister, known, steps.get(), executor()))
    })
}

#[pyfunction]
pub fn skip_words(mut state: PyReadwriteArray1<u8>, words: usize) -> PyResult<()> {
    let py = state.py();
    advance(state.as_slice_mut()?, |twister| without_gil(py, || twister.skip(words)))
}

/// How many words were drawn between two states. `None` if it was many more than `most`.
#[pyfunction]
pub fn words_between(
    earlier: PyReadonlyArray1<u8>,
    later: PyReadonlyArray1<u8>,
    most: usize,
) -> PyResult<Option<usize>> {
    Ok(read(earlier.as_slice()?)?.distance_to(&read(later.as_slice()?)?, most))
}
