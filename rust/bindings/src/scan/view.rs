//! The memory of a NumPy array or of a DLPack capsule. A capsule costs torch a quarter of the time to make.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use blocksparse_scan::{Array, ArrayMut, DType, Few};
use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE, PY_ARRAY_API};
use numpy::{Element, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// From dlpack.h, where it is the first field of the `DLManagedTensor` in a capsule named "dltensor".
#[repr(C)]
struct DLTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null stands for row-major.
    strides: *const i64,
    byte_offset: u64,
}

const DL_CPU: i32 = 1;
const DL_INT: u8 = 0;
const DL_FLOAT: u8 = 2;
const DL_COMPLEX: u8 = 5;

pub struct View<'py> {
    /// It keeps the memory alive.
    _owner: Bound<'py, PyAny>,
    start: *mut u8,
    /// From the first element to the end of the last.
    bytes: usize,
    dtype: DType,
    shape: Few<usize>,
    /// In elements.
    strides: Few<usize>,
    is_writable: bool,
    /// Then its last axis is that of the two parts.
    pub is_complex: bool,
}

fn row_major(shape: &[usize]) -> impl Iterator<Item = usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product())
}

fn unsupported() -> PyErr {
    PyTypeError::new_err("the scan engine takes float32, float64 and int64 arrays on the CPU")
}

impl<'py> View<'py> {
    pub fn new(owner: &Bound<'py, PyAny>) -> PyResult<Self> {
        match owner.cast::<PyCapsule>() {
            Ok(capsule) => Self::of_capsule(capsule),
            Err(_) => Self::of_array(owner.cast()?),
        }
    }

    /// `strides` are in bytes.
    fn checked(
        owner: &Bound<'py, PyAny>,
        start: *mut u8,
        dtype: DType,
        shape: Few<usize>,
        strides: impl Iterator<Item = isize>,
        is_writable: bool,
    ) -> PyResult<Self> {
        let (size, is_empty) = (dtype.bytes(), shape.contains(&0));
        let in_elements = |(stride, &extent): (isize, &usize)| match usize::try_from(stride) {
            _ if extent == 1 || is_empty => Some(0),
            Ok(stride) if stride.is_multiple_of(size) => Some(stride / size),
            _ => None,
        };
        let strides: Option<Few<usize>> = strides.zip(&shape).map(in_elements).collect();
        let Some(strides) = strides.filter(|_| is_empty || start.addr().is_multiple_of(size)) else {
            return Err(PyValueError::new_err(
                "the array is misaligned or has a negative stride; pass a copy",
            ));
        };
        let last = || strides.iter().zip(&shape).map(|(stride, extent)| stride * (extent - 1)).sum::<usize>();
        let (start, bytes) =
            if is_empty { (std::ptr::dangling_mut::<u64>().cast(), 0) } else { (start, (last() + 1) * size) };
        Ok(Self {
            _owner: owner.clone(),
            start,
            bytes,
            dtype,
            shape,
            strides,
            is_writable,
            is_complex: false,
        })
    }

    #[allow(unsafe_code)]
    fn of_array(array: &Bound<'py, PyUntypedArray>) -> PyResult<Self> {
        let described = array.dtype();
        let dtype = match (described.kind(), described.itemsize(), described.is_native_byteorder()) {
            (b'f', 4, Some(true)) => DType::F32,
            (b'f', 8, Some(true)) => DType::F64,
            (b'i', 8, Some(true)) => DType::I64,
            _ => return Err(unsupported()),
        };
        // SAFETY: the pointer is to the array's own header, which `array` keeps alive.
        let header = unsafe { &*_PyArray_GET_ITEM_DATA(array.as_array_ptr()) };
        let (shape, strides) = (array.shape().into(), array.strides().iter().copied());
        Self::checked(
            array,
            header.data.cast(),
            dtype,
            shape,
            strides,
            header.flags & NPY_ARRAY_WRITEABLE != 0,
        )
    }

    /// The capsule is not consumed, so it still owns its tensor.
    #[allow(unsafe_code)]
    fn of_capsule(capsule: &Bound<'py, PyCapsule>) -> PyResult<Self> {
        // SAFETY: the DLPack protocol reserves this name for capsules that point to a live `DLManagedTensor`.
        let tensor = unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<DLTensor>().as_ref() };
        let dtype = match (tensor.device_type, tensor.code, tensor.bits, tensor.lanes) {
            (DL_CPU, DL_FLOAT, 32, 1) | (DL_CPU, DL_COMPLEX, 64, 1) => DType::F32,
            (DL_CPU, DL_FLOAT, 64, 1) | (DL_CPU, DL_COMPLEX, 128, 1) => DType::F64,
            (DL_CPU, DL_INT, 64, 1) => DType::I64,
            _ => return Err(unsupported()),
        };
        // SAFETY: by the same protocol, `shape` has `ndim` numbers, and so has `strides` unless it is null.
        let read = |list: *const i64, axis: usize| unsafe { list.add(axis).read() };
        let mut shape: Few<usize> =
            (0..tensor.ndim as usize).map(|axis| read(tensor.shape, axis) as usize).collect();
        let dense: Few<usize> =
            if tensor.strides.is_null() { row_major(&shape).collect() } else { Few::new() };
        let stride = |axis: usize| {
            dense.get(axis).map_or_else(|| read(tensor.strides, axis) as isize, |&stride| stride as isize)
        };
        let strides = (0..shape.len()).map(|axis| stride(axis).wrapping_mul(isize::from(tensor.bits / 8)));
        let start = tensor.data.cast::<u8>().wrapping_add(tensor.byte_offset as usize);
        if start.is_null() && !shape.contains(&0) {
            return Err(PyValueError::new_err("the tensor has no memory; pass a copy"));
        }
        let is_complex = tensor.code == DL_COMPLEX;
        shape.extend(is_complex.then_some(2));
        let strides = strides.chain([dtype.bytes() as isize]);
        Ok(Self { is_complex, ..Self::checked(capsule, start, dtype, shape, strides, true)? })
    }

    fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.bytes
    }

    #[allow(unsafe_code)]
    pub fn input(&self) -> Array<'_> {
        // SAFETY: the first and the last element lie in one allocation, which the owner keeps alive.
        let data = unsafe { std::slice::from_raw_parts(self.start, self.bytes) };
        Array::new(self.dtype, data, &self.shape, &self.strides)
    }

    /// No other view that is in use may overlap it: see [`check_apart`].
    #[allow(unsafe_code)]
    pub fn output(&mut self) -> PyResult<ArrayMut<'_>> {
        let mut axes = self.strides.iter().zip(row_major(&self.shape)).zip(&self.shape);
        let is_dense =
            self.bytes == 0 || axes.all(|((&stride, dense), &extent)| extent == 1 || stride == dense);
        if !is_dense || !self.is_writable {
            return Err(PyValueError::new_err("an output of the scan engine must be row-major and writable"));
        }
        // SAFETY: as for `input`, and the memory is writable and not otherwise borrowed.
        let data = unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) };
        Ok(ArrayMut::new(self.dtype, data, &self.shape))
    }
}

/// Refuses an output that shares memory with any other array.
pub fn check_apart(inputs: &[View], outputs: &[View]) -> PyResult<()> {
    let mut written: Vec<Range<usize>> =
        outputs.iter().map(View::addresses).filter(|range| !range.is_empty()).collect();
    written.sort_unstable_by_key(|range| range.start);
    let is_written = |read: Range<usize>| {
        written
            .get(written.partition_point(|range| range.end <= read.start))
            .is_some_and(|range| range.start < read.end)
    };
    if written.windows(2).any(|pair| pair[1].start < pair[0].end)
        || inputs.iter().map(View::addresses).any(is_written)
    {
        return Err(PyValueError::new_err("an output of the scan engine overlaps another array"));
    }
    Ok(())
}

/// A new row-major array of zeros. Unlike the numpy crate's constructors, it returns a `MemoryError`.
#[allow(unsafe_code)]
pub fn zeros<'py, T: Element>(py: Python<'py>, shape: &[usize]) -> PyResult<Bound<'py, PyAny>> {
    let (rank, extents) = (shape.len() as c_int, shape.as_ptr().cast_mut().cast());
    // SAFETY: NumPy only reads the `rank` extents, takes over the reference to the dtype, and returns a new
    // reference, or null with an exception set.
    unsafe {
        let array = PY_ARRAY_API.PyArray_Zeros(py, rank, extents, T::get_dtype(py).into_dtype_ptr(), 0);
        Bound::from_owned_ptr_or_err(py, array)
    }
}
