//! Packing a row-major matrix into strips. No weight changes its value, but for FP8's rounding to int8.

use std::iter::zip;

use half::{bf16, f16};
use ndarray::{ArrayView2, Axis};

use super::{Across, Columns, DEPTH, DensePart, Matrix, Quantized, QuantizedStrips, WIDTH, Weights};
use crate::runtime::stripes::{STRIPES, Striped};
use crate::{Element, Engine};

/// Shaped `[outputs, inputs]`.
pub enum Source<'a> {
    F32(ArrayView2<'a, f32>),
    Bf16(ArrayView2<'a, bf16>),
    F16(ArrayView2<'a, f16>),
    Quantized(Quantized<'a>),
}

macro_rules! dense_sources {
    ($($element:ty: $variant:ident),*) => {$(
        impl<'a> From<ArrayView2<'a, $element>> for Source<'a> {
            fn from(weight: ArrayView2<'a, $element>) -> Self {
                Self::$variant(weight)
            }
        }
    )*};
}
dense_sources!(f32: F32, bf16: Bf16, f16: F16);

impl Engine {
    pub fn pack(&self, source: &Source, bias: Option<&[f32]>) -> Matrix {
        let (outputs, inputs) = match source {
            Source::F32(weight) => weight.dim(),
            Source::Bf16(weight) => weight.dim(),
            Source::F16(weight) => weight.dim(),
            Source::Quantized(weight) => weight.codes.dim(),
        };
        assert!(outputs > 0 && inputs > 0, "the matrix is empty");
        let columns = match source {
            Source::Quantized(weight) => Columns::new(weight.groups),
            _ => Columns::new(&vec![0; inputs]),
        };
        assert_eq!(columns.inputs, inputs, "each input needs a group");
        let weights = match source {
            Source::F32(weight) => Weights::F32(self.pack_dense(weight, &columns)),
            Source::Bf16(weight) => Weights::Bf16(self.pack_dense(weight, &columns)),
            Source::F16(weight) => Weights::F16(self.pack_dense(weight, &columns)),
            Source::Quantized(weight) => Weights::Quantized(QuantizedStrips::pack(self, weight, &columns)),
        };
        let bias = bias.map_or_else(Vec::new, |bias| {
            let mut padded = vec![Across::default(); outputs.div_ceil(WIDTH)];
            padded.as_flattened_mut().as_flattened_mut()[..outputs].copy_from_slice(bias);
            padded
        });
        Matrix { outputs, columns, weights, bias }
    }

    fn pack_dense<E: Element>(&self, weight: &ArrayView2<E>, columns: &Columns) -> Striped<DensePart<E>> {
        let per_strip = columns.blocks() * STRIPES;
        let mut parts = Striped::<DensePart<E>>::zeroed(weight.nrows().div_ceil(WIDTH) * per_strip);
        let strips = zip(weight.axis_chunks_iter(Axis(0), WIDTH), parts.chunks_mut(per_strip));
        self.pool.for_each(strips, |(rows, mut parts)| {
            let mut buffers = Default::default();
            let rows = columns.arrange_strip(&rows, &mut buffers);
            for index in 0..per_strip {
                let part = parts.item(index);
                for (output, row) in rows.iter().enumerate() {
                    for (across, &value) in zip(&mut *part, &row.as_flattened()[index * DEPTH / STRIPES..]) {
                        across.as_flattened_mut()[output] = value;
                    }
                }
            }
        });
        parts
    }
}
