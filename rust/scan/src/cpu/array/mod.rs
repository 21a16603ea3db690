//! The caller's arrays.

mod lines;
mod transfer;
mod transpose;

use blocksparse_simd::{Executor, ScopedThreads};
use bytemuck::Pod;
use smallvec::smallvec;

pub use self::transfer::{Cursor, Destination, Transfer};
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::ir::access::{Axis, Few, coalesce, dense_strides};

/// The least part of a copy that is worth a thread.
pub const SHARED_COPY_BYTES: usize = 256 << 10;

/// An array to read, with strides in elements.
#[derive(Clone, Debug)]
pub struct Array<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: Few<usize>,
    pub(crate) strides: Few<isize>,
    /// The index of its first element.
    pub(crate) origin: isize,
    pub(crate) bytes: &'a [u8],
}

/// An array to fill. Each thread fills its own rows.
#[derive(Debug)]
pub struct ArrayMut<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: Few<usize>,
    pub(crate) strides: Few<isize>,
    pub(crate) origin: isize,
    pub(crate) bytes: Destination<'a>,
}

fn no_such_view(shape: &[usize]) -> Error {
    Error::Arguments(format!("an array of shape {shape:?} does not have the view that its port takes"))
}

fn reorder(shape: &mut Few<usize>, strides: &mut Few<isize>, axes: &[Option<usize>]) -> Result<()> {
    let named = || axes.iter().flatten();
    if named().count() != shape.len() || !(0..shape.len()).all(|axis| named().any(|&each| each == axis)) {
        return Err(no_such_view(shape));
    }
    (*shape, *strides) = axes.iter().map(|axis| axis.map_or((1, 0), |at| (shape[at], strides[at]))).unzip();
    Ok(())
}

impl<'a> Array<'a> {
    /// `data` runs from the first element to the last.
    pub fn new<T: Pod>(dtype: DType, data: &'a [T], shape: &[usize], strides: &[usize]) -> Self {
        let strides = strides.iter().map(|&stride| stride as isize).collect();
        Self { dtype, shape: shape.into(), strides, origin: 0, bytes: bytemuck::cast_slice(data) }
    }

    pub(crate) fn dense(dtype: DType, bytes: &'a [u8], shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into(), strides: dense_strides(shape).collect(), origin: 0, bytes }
    }

    /// With its last axis first.
    pub(crate) fn turned_if(mut self, is_turned: bool) -> Self {
        self.shape.rotate_right(is_turned.into());
        self.strides.rotate_right(is_turned.into());
        self
    }

    /// Drops the last axis, and keeps one index of it: the real or the imaginary part of complex numbers.
    pub fn keep_part(&mut self, part: usize) -> Result<()> {
        if self.shape.last().is_none_or(|&extent| part >= extent) {
            return Err(no_such_view(&self.shape));
        }
        self.shape.pop();
        self.origin += part as isize * self.strides.pop().unwrap_or(0);
        Ok(())
    }

    /// `axes` names each of its axes once, and has `None` for a new one.
    pub fn reorder(&mut self, axes: &[Option<usize>]) -> Result<()> {
        reorder(&mut self.shape, &mut self.strides, axes)
    }

    /// Leaves out so many indices at the start and at the end of the first axis.
    pub fn trim(&mut self, (start, end): (usize, usize)) -> Result<()> {
        let left = self.shape.first().and_then(|extent| extent.checked_sub(start)?.checked_sub(end));
        self.shape[0] = left.ok_or_else(|| no_such_view(&self.shape))?;
        self.origin += start as isize * self.strides[0];
        Ok(())
    }

    /// Its elements in row-major order, if that is how they lie.
    pub(crate) fn as_dense(&self) -> Option<&'a [u8]> {
        let mut axes = self.shape.iter().zip(&self.strides).zip(dense_strides(&self.shape));
        let is_dense = axes.all(|((&extent, &stride), dense)| extent == 1 || stride == dense);
        self.bytes.get(self.origin as usize * self.dtype.bytes()..).filter(|_| is_dense)
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }
}

impl<'a> ArrayMut<'a> {
    /// `data` is a row-major array of `shape`.
    pub fn new<T: Pod>(dtype: DType, data: &'a mut [T], shape: &[usize]) -> Self {
        let (strides, bytes) = (dense_strides(shape).collect(), bytemuck::cast_slice_mut(data).into());
        Self { dtype, shape: shape.into(), strides, origin: 0, bytes }
    }

    /// As [`Array::reorder`].
    pub fn reorder(&mut self, axes: &[Option<usize>]) -> Result<()> {
        reorder(&mut self.shape, &mut self.strides, axes)
    }

    /// The two arrays that alternate in this one, whose last axis has length 2: the parts of complex numbers.
    pub fn into_planes(mut self) -> [Self; 2] {
        assert_eq!((self.shape.pop(), self.strides.pop()), (Some(2), Some(1)));
        let (shape, strides) = (self.shape.clone(), self.strides.clone());
        let second = Self { shape, strides, origin: self.origin + 1, ..self };
        [self, second]
    }

    /// The same memory again, for a part of the run that ends before this array is used again.
    pub(crate) fn shared(&self) -> ArrayMut<'_> {
        ArrayMut { shape: self.shape.clone(), strides: self.strides.clone(), ..*self }
    }

    /// With its last axis first.
    pub(crate) fn turned_if(mut self, is_turned: bool) -> Self {
        self.shape.rotate_right(is_turned.into());
        self.strides.rotate_right(is_turned.into());
        self
    }

    pub fn copy_from(&mut self, source: &Array) -> Result<()> {
        self.copy_on(&ScopedThreads(1), source)
    }

    /// [`Self::copy_from`], which the threads share if it is large.
    pub(crate) fn copy_on(&mut self, executor: &dyn Executor, source: &Array) -> Result<()> {
        if (source.dtype, &source.shape) != (self.dtype, &self.shape) {
            return Err(Error::Arguments(format!(
                "{:?} {:?} is given for {:?} {:?}",
                source.dtype, source.shape, self.dtype, self.shape
            )));
        }
        let axis = |(at, &extent): (usize, &usize)| Axis {
            extent,
            strides: smallvec![source.strides[at], self.strides[at]],
        };
        let axes = coalesce(self.shape.iter().enumerate().map(axis).collect());
        let copy = |axes: &[Axis], [from, to]: [isize; 2]| {
            let (from, to) = ((source.origin + from, 0), (self.origin + to, 0));
            Transfer::new(self.dtype, axes, true).run(source.bytes, from, &self.bytes, to, 1);
        };
        let bytes = self.shape.iter().product::<usize>() * self.dtype.bytes();
        let shares = executor.threads().min(bytes / SHARED_COPY_BYTES);
        if shares < 2 {
            copy(&axes, [0, 0]);
            return Ok(());
        }
        let outer = &axes[0];
        let size = outer.extent.div_ceil(shares);
        executor.run(outer.extent.div_ceil(size), &|share| {
            let (mut own, first) = (axes.clone(), share * size);
            own[0].extent = size.min(outer.extent - first);
            copy(&own, [0, 1].map(|side| first as isize * outer.strides[side]));
        });
        Ok(())
    }
}
