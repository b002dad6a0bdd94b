//! The conversion of torch tensors and numpy arrays to array views. Their type, device and alignment are checked here.

use std::ptr::NonNull;

use half::{bf16, f16};
use ndarray::{ArrayView, ArrayViewMut, Dimension, ShapeBuilder};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};

/// An element type of a tensor. It is valid for any bytes, and has a torch dtype called `NAME`.
pub trait Scalar: bytemuck::Pod {
    const NAME: &str;
    fn dtype(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>>;
}

macro_rules! scalars {
    ($($type:ty: $name:literal),*) => {$(
        impl Scalar for $type {
            const NAME: &str = $name;

            fn dtype(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
                static DTYPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
                DTYPE.import(py, "torch", $name)
            }
        }
    )*};
}
scalars!(f32: "float32", bf16: "bfloat16", f16: "float16");
scalars!(i64: "int64", i32: "int32", u32: "uint32", u16: "uint16", u8: "uint8", i8: "int8");

/// Evaluates `$body` with `$element` as the float type of `$tensor`. Any other dtype is taken for `f32`, and is then
/// refused when the tensor is extracted.
macro_rules! dispatch_dtype {
    ($tensor:expr, |$element:ident| $body:expr) => {{
        let tensor = &$tensor;
        let py = tensor.py();
        let dtype = tensor.getattr(pyo3::intern!(py, "dtype"))?;
        if dtype.is(<half::bf16 as $crate::python::tensor::Scalar>::dtype(py)?) {
            type $element = half::bf16;
            $body
        } else if dtype.is(<half::f16 as $crate::python::tensor::Scalar>::dtype(py)?) {
            type $element = half::f16;
            $body
        } else {
            type $element = f32;
            $body
        }
    }};
}
pub(super) use dispatch_dtype;

/// A torch tensor on the CPU, with elements of type `T` and `D`'s number of axes.
///
/// The module is private, and its one caller, `CpuBackend`, upholds what cannot be checked here: a
/// tensor is not resized while an op holds it, no other thread writes to it while the op runs, and
/// one that an op writes overlaps no other argument.
pub struct Tensor<T, D> {
    data: NonNull<T>,
    shape: D,
    strides: D,
    /// The Python object, which keeps `data` alive.
    _owner: Py<PyAny>,
}

// SAFETY: the pointer is to plain numbers, which the contract above lets one op at a time use.
unsafe impl<T: Scalar, D: Dimension> Send for Tensor<T, D> {}

impl<'a, 'py, T: Scalar, D: Dimension> FromPyObject<'a, 'py> for Tensor<T, D> {
    type Error = PyErr;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = object.py();
        let axes = D::NDIM.expect("the number of axes is fixed");
        let type_error = || PyTypeError::new_err(format!("expected a {} CPU tensor with {axes} axes", T::NAME));
        if !object.get_type().is(TENSOR.import(py, "torch", "Tensor")?)
            || !object.getattr(intern!(py, "dtype"))?.is(T::dtype(py)?)
            || !object.getattr(intern!(py, "is_cpu"))?.is_truthy()?
        {
            return Err(type_error());
        }
        let to_dimension = |tuple: Bound<'py, PyAny>| {
            let tuple = tuple.cast_into::<PyTuple>()?;
            let mut dimension = D::zeros(axes);
            if tuple.len() != axes {
                return Err(type_error());
            }
            for (axis, size) in tuple.iter_borrowed().enumerate() {
                dimension[axis] = size.extract()?;
            }
            Ok(dimension)
        };
        let shape = to_dimension(object.getattr(intern!(py, "shape"))?)?;
        let _owner = object.to_owned().unbind();
        if shape.size() == 0 {
            return Ok(Self { data: NonNull::dangling(), shape, strides: D::zeros(axes), _owner });
        }
        let strides = to_dimension(object.call_method0(intern!(py, "stride"))?)?;
        let address: usize = object.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let data = NonNull::new(address as *mut T).filter(|data| data.is_aligned()).ok_or_else(type_error)?;
        Ok(Self { data, shape, strides, _owner })
    }
}

impl<T, D: Dimension> Tensor<T, D> {
    pub fn view(&self) -> ArrayView<'_, T, D> {
        // SAFETY: torch keeps a tensor's shape and strides within its storage, which `_owner` keeps
        // alive. Type and alignment were checked, and nothing writes to it meanwhile.
        unsafe { ArrayView::from_shape_ptr(self.shape.clone().strides(self.strides.clone()), self.data.as_ptr()) }
    }

    pub fn view_mut(&mut self) -> ArrayViewMut<'_, T, D> {
        if self.shape.size() == 0 {
            return ArrayViewMut::from_shape(self.shape.clone(), &mut []).expect("there are no elements");
        }
        // Each stride must step over all of the inner axes, or two indices could name the same element.
        let mut max_offset = 0;
        for (&size, &stride) in self.shape.slice().iter().zip(self.strides.slice()).rev() {
            assert!(size == 1 || stride > max_offset, "an output's axes must nest, outermost first");
            max_offset += (size - 1) * stride;
        }
        // SAFETY: as in `view`. Nested axes name each element once, and nothing else overlaps it.
        unsafe { ArrayViewMut::from_shape_ptr(self.shape.clone().strides(self.strides.clone()), self.data.as_ptr()) }
    }
}

/// A contiguous, one-dimensional numpy array of `f32`.
///
/// No other thread may write to it while an op runs, as `HostSamplingOps` tells its callers.
pub struct NumpyRow(PyBuffer<f32>);

impl<'a, 'py> FromPyObject<'a, 'py> for NumpyRow {
    type Error = PyErr;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        let buffer = PyBuffer::get(&object)?;
        if buffer.dimensions() != 1 || buffer.item_count() == 0 || !buffer.is_c_contiguous() {
            return Err(PyTypeError::new_err("expected a contiguous row of floats"));
        }
        Ok(Self(buffer))
    }
}

impl NumpyRow {
    pub fn values(&self) -> &[f32] {
        // SAFETY: `PyBuffer` checked the type and the alignment, and keeps the memory alive. It is
        // contiguous and not empty, and nothing writes to it meanwhile.
        unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), self.0.item_count()) }
    }
}
