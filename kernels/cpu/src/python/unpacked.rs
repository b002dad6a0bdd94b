//! The quantised matrices that Python hands over for packing. They mirror the named tuples in `cpu/unpacked.py`.

use std::sync::Arc;

use ndarray::{Ix1, Ix2};
use pyo3::prelude::*;

use super::errors::run_checked;
use super::tensor::Tensor;
use crate::gemm::bit_field::{BitField, PackedValues, StoredRows};
use crate::gemm::codebook::Codebook;
use crate::gemm::codes::{Encoding, Table};
use crate::gemm::unpacked::{Codes, Factors, FloatType, Floats, QuantizedMatrix, ScaleGrid, VectorCodes};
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

/// A bit field, which the matrices of a format share.
#[pyclass(frozen, name = "BitField")]
pub struct PyBitField(Arc<BitField>);

#[pymethods]
impl PyBitField {
    #[new]
    fn new(
        py: Python,
        block_bits: usize,
        positions: Vec<Vec<usize>>,
        bias: u32,
        table: Option<Vec<u32>>,
    ) -> PyResult<Self> {
        run_checked(py, || Self(Arc::new(BitField::new(block_bits, &positions, bias, table.as_deref()))))
    }
}

#[derive(FromPyObject)]
struct PyValues {
    field: Py<PyBitField>,
    rows: Option<Tensor<u8, Ix2>>,
    word_columns: Option<Tensor<u32, Ix2>>,
    start: usize,
    stop: usize,
    dtype: String,
}

impl PyValues {
    fn view(&self) -> PackedValues<'_> {
        let rows = match (&self.rows, &self.word_columns) {
            (Some(rows), None) => StoredRows::of(rows.view()),
            (None, Some(columns)) => StoredRows::WordColumns(columns.view().into_outer_iter().map(slice).collect()),
            _ => panic!("values are stored as rows or as columns of words"),
        };
        PackedValues::new(Arc::clone(&self.field.get().0), rows, self.start..self.stop)
    }

    fn floats(&self) -> Floats<'_> {
        let float_type = match self.dtype.as_str() {
            "float32" => FloatType::F32,
            "bfloat16" => FloatType::Bf16,
            "float16" => FloatType::F16,
            other => panic!("scales cannot be {other}"),
        };
        Floats { bits: self.view(), float_type }
    }
}

#[derive(FromPyObject)]
pub struct PyQuantizedMatrix {
    codes: PyCodes,
    groups: Tensor<u32, Ix1>,
    scales: PyScaleGrid,
    zeros: Option<PyValues>,
    offsets: Option<PyScaleGrid>,
    is_embedding: bool,
}

impl PyQuantizedMatrix {
    pub fn view(&self) -> QuantizedMatrix<'_> {
        QuantizedMatrix {
            codes: self.codes.view(),
            groups: slice(self.groups.view()),
            scales: self.scales.view(),
            zeros: self.zeros.as_ref().map(PyValues::view),
            offsets: self.offsets.as_ref().map(PyScaleGrid::view),
            is_embedding: self.is_embedding,
        }
    }
}

#[derive(FromPyObject)]
enum PyCodes {
    Scalar { encoding: String, values: PyValues, table: Option<Table> },
    Vector { codebook: Py<PyCodebook>, indices: PyValues, signs: Option<PyValues> },
}

impl PyCodes {
    fn view(&self) -> Codes<'_> {
        match self {
            Self::Scalar { encoding, values, table } => {
                let encoding = match (encoding.as_str(), table) {
                    ("integer", None) => Encoding::Integer,
                    ("unsigned", None) => Encoding::Unsigned,
                    ("table", Some(table)) => Encoding::Table(*table),
                    ("e4m3", None) => Encoding::E4M3,
                    ("e5m2", None) => Encoding::E5M2,
                    ("e2m1", None) => Encoding::E2M1,
                    (other, _) => panic!("there is no encoding {other}"),
                };
                Codes::Scalar(encoding, values.view())
            }
            Self::Vector { codebook, indices, signs } => Codes::Vector(VectorCodes {
                codebook: Arc::clone(&codebook.get().0),
                indices: indices.view(),
                signs: signs.as_ref().map(PyValues::view),
            }),
        }
    }
}

#[derive(FromPyObject)]
struct PyScaleGrid {
    values: PyValues,
    factors: Option<PyFactors>,
}

#[derive(FromPyObject)]
struct PyFactors {
    values: PyValues,
    groups: Tensor<u32, Ix1>,
}

impl PyScaleGrid {
    fn view(&self) -> ScaleGrid<'_> {
        let factors = self.factors.as_ref();
        ScaleGrid {
            values: self.values.floats(),
            factors: factors
                .map(|factors| Factors { values: factors.values.floats(), groups: slice(factors.groups.view()) }),
        }
    }
}
