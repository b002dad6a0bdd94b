//! The quantised matrices that Python hands over for packing. They mirror the named tuples in `cpu/unpacked.py`.

use std::sync::Arc;

use ndarray::{Ix1, Ix2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::errors::run_checked;
use super::tensor::Tensor;
use crate::gemm::codebook::Codebook;
use crate::gemm::codes::{Encoding, Table};
use crate::gemm::unpacked::{Codes, Factors, QuantizedMatrix, ScaleGrid, VectorCodes};
use crate::runtime::views::slice;

/// A packed codebook, which many matrices share.
#[pyclass(frozen, name = "Codebook")]
pub struct PyCodebook(Arc<Codebook>);

#[pymethods]
impl PyCodebook {
    #[new]
    fn new(py: Python, codes: Tensor<u8, Ix2>, table: Table) -> PyResult<Self> {
        let codes = codes.view();
        run_checked(py, || Self(Arc::new(Codebook::new(codes, table))))
    }
}

#[derive(FromPyObject)]
pub struct PyQuantizedMatrix {
    codes: PyCodes,
    groups: Tensor<u32, Ix1>,
    scales: PyScaleGrid,
    zeros: Option<Tensor<i8, Ix2>>,
    offsets: Option<PyScaleGrid>,
    is_embedding: bool,
}

impl PyQuantizedMatrix {
    pub fn view(&self) -> PyResult<QuantizedMatrix<'_>> {
        Ok(QuantizedMatrix {
            codes: self.codes.view()?,
            groups: slice(self.groups.view()),
            scales: self.scales.view(),
            zeros: self.zeros.as_ref().map(Tensor::view),
            offsets: self.offsets.as_ref().map(PyScaleGrid::view),
            is_embedding: self.is_embedding,
        })
    }
}

#[derive(FromPyObject)]
enum PyCodes {
    Scalar { encoding: String, values: Tensor<u8, Ix2>, table: Option<Table> },
    Vector { codebook: Py<PyCodebook>, indices: Tensor<u16, Ix2>, signs: Option<Tensor<u8, Ix2>> },
}

impl PyCodes {
    fn view(&self) -> PyResult<Codes<'_>> {
        match self {
            Self::Scalar { encoding, values, table } => {
                let encoding = match (encoding.as_str(), table) {
                    ("integer", None) => Encoding::Integer,
                    ("unsigned", None) => Encoding::Unsigned,
                    ("table", Some(table)) => Encoding::Table(*table),
                    ("e4m3", None) => Encoding::E4M3,
                    ("e5m2", None) => Encoding::E5M2,
                    ("e2m1", None) => Encoding::E2M1,
                    (other, _) => return Err(PyValueError::new_err(format!("there is no encoding {other}"))),
                };
                Ok(Codes::Scalar(encoding, values.view()))
            }
            Self::Vector { codebook, indices, signs } => Ok(Codes::Vector(VectorCodes {
                codebook: Arc::clone(&codebook.get().0),
                indices: indices.view(),
                signs: signs.as_ref().map(Tensor::view),
            })),
        }
    }
}

#[derive(FromPyObject)]
struct PyScaleGrid {
    values: Tensor<f32, Ix2>,
    factors: Option<PyFactors>,
}

#[derive(FromPyObject)]
struct PyFactors {
    values: Tensor<f32, Ix2>,
    groups: Tensor<u32, Ix1>,
}

impl PyScaleGrid {
    fn view(&self) -> ScaleGrid<'_> {
        let factors = self.factors.as_ref();
        ScaleGrid {
            values: self.values.view(),
            factors: factors
                .map(|factors| Factors { values: factors.values.view(), groups: slice(factors.groups.view()) }),
        }
    }
}
