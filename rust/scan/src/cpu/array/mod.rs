//! The caller's arrays.

mod lines;
mod transfer;

use bytemuck::Pod;

pub use self::transfer::{Cursor, Destination, Transfer};
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::ir::access::{Access, Axis, coalesce};

/// An array to read, with strides in elements.
#[derive(Clone, Debug)]
pub struct Array<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) strides: Vec<isize>,
    /// The index of its first element.
    pub(crate) origin: isize,
    pub(crate) bytes: &'a [u8],
}

/// An array to fill. Each thread fills its own rows.
#[derive(Debug)]
pub struct ArrayMut<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) strides: Vec<isize>,
    pub(crate) origin: isize,
    pub(crate) bytes: Destination<'a>,
}

impl<'a> Array<'a> {
    /// `data` runs from the first element to the last.
    pub fn new<T: Pod>(dtype: DType, data: &'a [T], shape: &[usize], strides: &[usize]) -> Self {
        let strides = strides.iter().map(|&stride| stride as isize).collect();
        Self { dtype, shape: shape.to_vec(), strides, origin: 0, bytes: bytemuck::cast_slice(data) }
    }

    pub(crate) fn dense(dtype: DType, bytes: &'a [u8], shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec(), strides: Access::dense(shape).strides, origin: 0, bytes }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }
}

impl<'a> ArrayMut<'a> {
    /// `data` is a row-major array of `shape`. Its axis `time`, if it has one, is taken as the first.
    pub fn new<T: Pod>(dtype: DType, data: &'a mut [T], shape: &[usize], time: usize) -> Self {
        let (mut shape, mut strides) = (shape.to_vec(), Access::dense(shape).strides);
        if time < shape.len() {
            shape[..=time].rotate_right(1);
            strides[..=time].rotate_right(1);
        }
        Self { dtype, shape, strides, origin: 0, bytes: Destination::from(bytemuck::cast_slice_mut(data)) }
    }

    /// The same memory again, for a part of the run that ends before this array is used again.
    pub(crate) fn shared(&self) -> ArrayMut<'_> {
        ArrayMut { shape: self.shape.clone(), strides: self.strides.clone(), ..*self }
    }

    pub fn copy_from(&mut self, source: &Array) -> Result<()> {
        if (source.dtype, &source.shape) != (self.dtype, &self.shape) {
            return Err(Error::Arguments(format!(
                "{:?} {:?} is given for {:?} {:?}",
                source.dtype, source.shape, self.dtype, self.shape
            )));
        }
        let axis = |(at, &extent): (usize, &usize)| Axis {
            extent,
            strides: vec![source.strides[at], self.strides[at]],
        };
        let transfer =
            Transfer::new(self.dtype, &coalesce(self.shape.iter().enumerate().map(axis).collect()), true);
        transfer.run(source.bytes, (source.origin, 0), &self.bytes, (self.origin, 0), 1);
        Ok(())
    }
}
