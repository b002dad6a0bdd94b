//! Weight packing: from a row-major matrix to panels. No weight changes its value, except when FP8 is rounded to int8.

use std::iter::zip;

use ndarray::ArrayView2;

use super::bit_field::PackedValues;
use super::block::{DensePart, K_BLOCK, NR, PerOutput};
use super::k_layout::KLayout;
use super::matrix::{PackedMatrix, Panels};
use super::quantized::QuantizedPanels;
use super::unpacked::UnpackedMatrix;
use crate::element::Element;
use crate::engine::Engine;
use crate::isa::dispatch;
use crate::runtime::scratch::with_packing_scratch;
use crate::runtime::stripes::{STRIPES, Striped};

impl Engine {
    /// Packs a weight matrix, and its bias if it has one.
    pub fn pack(&self, unpacked: &UnpackedMatrix, bias: Option<&[f32]>) -> PackedMatrix {
        let (num_outputs, num_inputs) = match unpacked {
            UnpackedMatrix::F32(weight) => weight.dim(),
            UnpackedMatrix::Bf16(weight) => weight.dim(),
            UnpackedMatrix::F16(weight) => weight.dim(),
            UnpackedMatrix::Quantized(weight) => weight.dim(),
        };
        assert!(num_outputs > 0 && num_inputs > 0, "the matrix is empty");
        let k_layout = match unpacked {
            UnpackedMatrix::Quantized(weight) => KLayout::new(weight.groups),
            _ => KLayout::new(&vec![0; num_inputs]),
        };
        assert_eq!(k_layout.num_inputs, num_inputs, "each input needs a group");
        let panels = match unpacked {
            UnpackedMatrix::F32(weight) => Panels::F32(self.pack_dense(*weight, &k_layout)),
            UnpackedMatrix::Bf16(weight) => Panels::Bf16(self.pack_dense(*weight, &k_layout)),
            UnpackedMatrix::F16(weight) => Panels::F16(self.pack_dense(*weight, &k_layout)),
            UnpackedMatrix::Quantized(weight) => Panels::Quantized(QuantizedPanels::pack(self, weight, &k_layout)),
        };
        let bias = bias.map_or_else(Vec::new, |bias| {
            let mut padded = vec![PerOutput::default(); num_outputs.div_ceil(NR)];
            padded.as_flattened_mut().as_flattened_mut()[..num_outputs].copy_from_slice(bias);
            padded
        });
        PackedMatrix { num_outputs, k_layout, panels, bias }
    }

    fn pack_dense<E: Element>(&self, weight: ArrayView2<E>, k_layout: &KLayout) -> Striped<DensePart<E>> {
        let weight = PackedValues::from(weight);
        let reader = weight.value_reader(k_layout.inputs());
        let parts_per_panel = k_layout.num_blocks() * STRIPES;
        let num_panels = weight.nrows().div_ceil(NR);
        let mut parts = Striped::<DensePart<E>>::uninitialized(num_panels * parts_per_panel);
        self.pool.for_each(zip(0..num_panels, parts.chunks_mut(parts_per_panel)), |(panel, mut parts)| {
            with_packing_scratch(|scratch| {
                dispatch!(self.isa, |simd| {
                    let panel = reader.load(simd, panel, scratch);
                    for index in 0..parts_per_panel {
                        for (k, weights) in zip(index * K_BLOCK / STRIPES.., parts.get_mut(index)) {
                            let values = zip(weights.as_flattened_mut(), panel.values(simd, k));
                            values.for_each(|(weight, bits)| *weight = E::from_low_bits(bits));
                        }
                    }
                })
            })
        });
        parts
    }
}
