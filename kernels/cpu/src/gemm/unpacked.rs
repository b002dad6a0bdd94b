//! Weight matrices as they are given for packing: row-major views that mirror `text_generation_kernels.layouts`.

use std::sync::Arc;

use half::{bf16, f16};
use ndarray::ArrayView2;

use super::bit_field::PackedValues;
use super::codebook::Codebook;
use super::codes::Encoding;

/// A row-major weight matrix of shape `[outputs, inputs]`.
#[expect(clippy::large_enum_variant, reason = "one exists at a time, on the stack")]
pub enum UnpackedMatrix<'a> {
    F32(ArrayView2<'a, f32>),
    Bf16(ArrayView2<'a, bf16>),
    F16(ArrayView2<'a, f16>),
    Quantized(QuantizedMatrix<'a>),
}

/// A row-major quantised weight matrix: `weight[n, k] = (value of the code - zeros[n, g]) × scale + offset`, where `g`
/// is the quantisation group of input `k`.
pub struct QuantizedMatrix<'a> {
    pub codes: Codes<'a>,
    /// The quantisation group of each input.
    pub groups: &'a [u32],
    pub scales: ScaleGrid<'a>,
    /// The zero points, as signed bytes. Only [`Encoding::Integer`] may have them.
    pub zeros: Option<PackedValues<'a>>,
    /// The offsets, which [`Encoding::Unsigned`] must have, and no other encoding may.
    pub offsets: Option<ScaleGrid<'a>>,
    /// An embedding keeps its FP8 codes, so that its rows can be read exactly. With `Precision::Rounded`, any other
    /// matrix has its FP8 codes rounded to int8 as it is packed.
    pub is_embedding: bool,
}

impl QuantizedMatrix<'_> {
    pub(super) fn dim(&self) -> (usize, usize) {
        match &self.codes {
            Codes::Scalar(_, codes) => codes.dim(),
            Codes::Vector(codes) => (codes.indices.nrows(), codes.indices.ncols() * codes.codebook.vector_size()),
        }
    }
}

/// The codes of a quantised matrix.
pub enum Codes<'a> {
    /// A code of up to eight bits for each weight.
    Scalar(Encoding, PackedValues<'a>),
    Vector(VectorCodes<'a>),
}

/// The codes of a vector-quantised matrix. Each group must be consecutive inputs, and a multiple of eight of them.
pub struct VectorCodes<'a> {
    pub codebook: Arc<Codebook>,
    /// An index into the codebook for each vector of a row.
    pub indices: PackedValues<'a>,
    /// Bit i of byte j adds 8 to the code of input 8j + i. Those codes are the negative values of the codebook's table.
    pub signs: Option<PackedValues<'a>>,
}

/// The scales or the offsets of a matrix, in one or two levels: each is `values[n, g]` times its factor.
pub struct ScaleGrid<'a> {
    pub values: Floats<'a>,
    pub factors: Option<Factors<'a>>,
}

/// The second level of a [`ScaleGrid`], whose groups are made of whole quantisation groups.
pub struct Factors<'a> {
    /// One row for each output, or one row for all of them.
    pub values: Floats<'a>,
    /// The column of `values` for each input.
    pub groups: &'a [u32],
}

/// A matrix of floats, each of which is the low bits of one of `bits`.
pub struct Floats<'a> {
    pub bits: PackedValues<'a>,
    pub float_type: FloatType,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FloatType {
    F32,
    Bf16,
    F16,
}

impl<'a> From<ArrayView2<'a, f32>> for Floats<'a> {
    fn from(values: ArrayView2<'a, f32>) -> Self {
        Self { bits: values.into(), float_type: FloatType::F32 }
    }
}

macro_rules! impl_from_dense {
    ($($element:ty: $variant:ident),*) => {$(
        impl<'a> From<ArrayView2<'a, $element>> for UnpackedMatrix<'a> {
            fn from(weight: ArrayView2<'a, $element>) -> Self {
                Self::$variant(weight)
            }
        }
    )*};
}
impl_from_dense!(f32: F32, bf16: Bf16, f16: F16);
