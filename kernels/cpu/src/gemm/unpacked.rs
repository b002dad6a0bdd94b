//! Weight matrices as they are given for packing: row-major views that mirror `text_generation_kernels.layouts`.

use half::{bf16, f16};
use ndarray::ArrayView2;

use super::codes::Encoding;

/// A row-major weight matrix of shape `[outputs, inputs]`.
pub enum UnpackedMatrix<'a> {
    F32(ArrayView2<'a, f32>),
    Bf16(ArrayView2<'a, bf16>),
    F16(ArrayView2<'a, f16>),
    Quantized(QuantizedMatrix<'a>),
}

/// A row-major quantised weight matrix, with one byte for each code.
///
/// `weight[n, k] = (value(codes[n, k]) - zeros[n, g]) × scales[n, g] × factors[g]`, where `g = groups[k]`.
pub struct QuantizedMatrix<'a> {
    pub encoding: Encoding,
    pub codes: ArrayView2<'a, u8>,
    /// The quantisation group of each input.
    pub groups: &'a [u32],
    pub scales: ArrayView2<'a, f32>,
    pub factors: Option<&'a [f32]>,
    /// The zero points. Only integer codes may have them.
    pub zeros: Option<ArrayView2<'a, i8>>,
    /// An embedding keeps its FP8 codes, so that its rows can be read exactly. With `Precision::Rounded`, any other
    /// matrix has its FP8 codes rounded to int8 as it is packed.
    pub is_embedding: bool,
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
