//! Tensors read straight from their DLPack capsules. Going through NumPy would cost more than a step of decoding.

use std::ffi::c_void;

use blocksparse_attention::Tensor;
use bytemuck::Pod;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

const CPU: i32 = 1;

/// `DLTensor`, with which the contents of a capsule named "dltensor" start.
#[repr(C)]
struct Header {
    data: *mut c_void,
    device: [i32; 2],
    axes: i32,
    dtype: DType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// DLPack's type code, bits and vector lanes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DType(u8, u8, u16);

pub const FLOAT16: DType = DType(2, 16, 1);
pub const BFLOAT16: DType = DType(4, 16, 1);

pub trait Element: Pod {
    const DTYPES: &[DType];
}

macro_rules! elements {
    ($($rust:ty: $($dtype:expr),*;)*) => {$(impl Element for $rust { const DTYPES: &[DType] = &[$($dtype),*]; })*};
}

elements! {
    f32: DType(2, 32, 1);
    f64: DType(2, 64, 1);
    i16: FLOAT16, BFLOAT16;
    i32: DType(0, 32, 1);
    i64: DType(0, 64, 1);
    u8: DType(6, 8, 1);
}

/// A CPU tensor of up to four axes; missing ones come first and have size 1.
pub struct View<'py> {
    /// Keeps the memory alive.
    _capsule: Bound<'py, PyCapsule>,
    data: *mut u8,
    pub dtype: DType,
    pub axes: usize,
    pub shape: [usize; 4],
    strides: [usize; 4],
}

fn refuse<T>(why: &str) -> PyResult<T> {
    Err(PyValueError::new_err(format!("a tensor {why}; pass a copy")))
}

#[allow(unsafe_code)]
impl<'py> FromPyObject<'_, 'py> for View<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let capsule = object.cast::<PyCapsule>()?.to_owned();
        // SAFETY: a capsule of this name has not been consumed, and holds a header until it is destroyed.
        let header = unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Header>().as_ref() };
        if header.device[0] != CPU || !(0..=4).contains(&header.axes) {
            return refuse("is not on the CPU or has over four axes");
        }
        let (mut shape, mut strides, mut dense) = ([1; 4], [0; 4], 1);
        for (axis, place) in (0..header.axes as usize).rev().zip((0..4).rev()) {
            // SAFETY: both arrays have an entry for each axis. Null strides mean row-major order.
            let (len, stride) = unsafe {
                (
                    *header.shape.add(axis),
                    if header.strides.is_null() { dense } else { *header.strides.add(axis) },
                )
            };
            let (Ok(size), Ok(stride)) = (usize::try_from(len), usize::try_from(stride)) else {
                return refuse("has a negative stride");
            };
            (shape[place], strides[place]) = (size, if size == 1 { 0 } else { stride });
            dense = dense.saturating_mul(len);
        }
        let data = header.data.cast::<u8>().wrapping_add(header.byte_offset as usize);
        Ok(Self { dtype: header.dtype, _capsule: capsule, data, axes: header.axes as usize, shape, strides })
    }
}

#[allow(unsafe_code)]
impl View<'_> {
    pub fn holds<T: Element>(&self) -> bool {
        T::DTYPES.contains(&self.dtype)
    }

    /// The elements from the first to the last.
    fn extent<T: Element>(&self) -> PyResult<*mut [T]> {
        if !self.holds::<T>() {
            return refuse("has the wrong dtype");
        }
        if self.shape.contains(&0) {
            return Ok(std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0));
        }
        if self.data.is_null() || !self.data.cast::<T>().is_aligned() {
            return refuse("is misaligned or has no memory");
        }
        let last: usize = self.shape.iter().zip(self.strides).map(|(len, stride)| (len - 1) * stride).sum();
        Ok(std::ptr::slice_from_raw_parts_mut(self.data.cast(), last + 1))
    }

    fn dense_extent<T: Element>(&self) -> PyResult<*mut [T]> {
        let mut dense = 1;
        for (len, stride) in self.shape.into_iter().zip(self.strides).rev() {
            if len > 1 && stride != dense && !self.shape.contains(&0) {
                return refuse("is not row-major");
            }
            dense = dense.saturating_mul(len);
        }
        self.extent()
    }

    pub fn tensor<T: Element>(&self) -> PyResult<Tensor<'_, T>> {
        // SAFETY: the extent is aligned and lies in one allocation, which the capsule keeps alive.
        Ok(Tensor { data: unsafe { &*self.extent()? }, shape: self.shape, strides: self.strides })
    }

    /// The elements of a row-major tensor.
    pub fn slice<T: Element>(&self) -> PyResult<&[T]> {
        // SAFETY: as for `tensor`.
        Ok(unsafe { &*self.dense_extent()? })
    }
}

/// A row-major tensor that the package allocated for a kernel to fill, so that no other argument overlaps it.
pub struct Output<'py>(pub View<'py>);

impl<'py> FromPyObject<'_, 'py> for Output<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self(object.extract()?))
    }
}

#[allow(unsafe_code)]
impl Output<'_> {
    pub fn slice_mut<T: Element>(&mut self) -> PyResult<&mut [T]> {
        // SAFETY: as for `View::tensor`, and nothing else refers to the memory.
        Ok(unsafe { &mut *self.0.dense_extent()? })
    }
}

pub fn slice<'a, T: Element>(view: &'a Option<View<'_>>) -> PyResult<Option<&'a [T]>> {
    view.as_ref().map(View::slice).transpose()
}

pub fn tensor<'a, T: Element>(view: &'a Option<View<'_>>) -> PyResult<Option<Tensor<'a, T>>> {
    view.as_ref().map(View::tensor).transpose()
}
