//! The view that each port has of the caller's arrays. `run/wiring.py` describes the fields.

use blocksparse_scan::{Array, ArrayMut, Error};
use pyo3::prelude::*;

use super::view::View;

type Result<T> = std::result::Result<T, Error>;

#[derive(FromPyObject)]
pub struct Tap(usize, Option<usize>, Option<Vec<Option<usize>>>, Option<(usize, usize)>);

#[pyclass(frozen, module = "blocksparse._native.scan")]
pub struct Taps {
    pub carries: Vec<Tap>,
    pub slices: Vec<Vec<Tap>>,
    pub constants: Vec<Tap>,
    pub finals: Vec<Tap>,
    pub stacks: Vec<Tap>,
    pub snapshots: Vec<Tap>,
    pub sums: Vec<Tap>,
}

#[pymethods]
impl Taps {
    #[new]
    fn new(
        carries: Vec<Tap>,
        slices: Vec<Vec<Tap>>,
        constants: Vec<Tap>,
        finals: Vec<Tap>,
        stacks: Vec<Tap>,
        snapshots: Vec<Tap>,
        sums: Vec<Tap>,
    ) -> Self {
        Self { carries, slices, constants, finals, stacks, snapshots, sums }
    }
}

fn missing() -> Error {
    Error::Arguments("a port has no array of its own".to_owned())
}

pub fn read<'a>(views: &'a [View], taps: &[Tap]) -> Result<Vec<Array<'a>>> {
    let view = |Tap(number, part, axes, trim): &Tap| {
        let mut array = views.get(*number).ok_or_else(missing)?.input();
        part.map(|part| array.keep_part(part)).transpose()?;
        axes.as_ref().map(|axes| array.reorder(axes)).transpose()?;
        trim.map(|ends| array.trim(ends)).transpose()?;
        Ok(array)
    };
    taps.iter().map(view).collect()
}

/// The arrays to fill, a complex one as its two parts. Each goes to one port.
pub struct Outputs<'a>(Vec<[Option<ArrayMut<'a>>; 2]>);

impl<'a> Outputs<'a> {
    pub fn new(views: &'a mut [View]) -> PyResult<Self> {
        let parts = |view: &'a mut View| match view.is_complex {
            true => Ok(view.output()?.into_planes().map(Some)),
            false => Ok([Some(view.output()?), None]),
        };
        views.iter_mut().map(parts).collect::<PyResult<_>>().map(Self)
    }

    pub fn take(&mut self, taps: &[Tap]) -> Result<Vec<ArrayMut<'a>>> {
        let view = |Tap(number, part, axes, _): &Tap| {
            let array = self.0.get_mut(*number).and_then(|parts| parts.get_mut(part.unwrap_or(0))?.take());
            let mut array = array.ok_or_else(missing)?;
            axes.as_ref().map(|axes| array.reorder(axes)).transpose()?;
            Ok(array)
        };
        taps.iter().map(view).collect()
    }
}
