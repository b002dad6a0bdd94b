//! The packed weight matrix.

use half::{bf16, f16};

use super::block::{DensePart, K_BLOCK, NR, PerOutput};
use super::k_layout::KLayout;
use super::quantized::QuantizedPanels;
use crate::isa::{LANES, Simd};
use crate::runtime::scratch::Scratch;
use crate::runtime::stripes::{STRIPES, Striped};

/// A weight matrix and its bias, packed into panels for GEMM. `Engine::pack` makes one.
pub struct PackedMatrix {
    pub(super) num_outputs: usize,
    pub(super) k_layout: KLayout,
    pub(super) panels: Panels,
    /// The bias of each panel, or empty if there is none.
    pub(super) bias: Vec<PerOutput<f32>>,
}

/// The panels of a matrix, in the type that they are stored in.
#[expect(clippy::large_enum_variant, reason = "a box would cost each product a cache miss")]
pub(super) enum Panels {
    F32(Striped<DensePart<f32>>),
    Bf16(Striped<DensePart<bf16>>),
    F16(Striped<DensePart<f16>>),
    Quantized(QuantizedPanels),
}

impl PackedMatrix {
    pub fn num_outputs(&self) -> usize {
        self.num_outputs
    }

    pub fn num_inputs(&self) -> usize {
        self.k_layout.num_inputs
    }

    /// Returns the size of all the memory that the matrix holds.
    pub fn num_bytes(&self) -> usize {
        let panel_bytes = match &self.panels {
            Panels::F32(parts) => parts.num_bytes(),
            Panels::Bf16(parts) => parts.num_bytes(),
            Panels::F16(parts) => parts.num_bytes(),
            Panels::Quantized(panels) => panels.num_bytes(),
        };
        panel_bytes + self.k_layout.num_bytes() + size_of_val(&*self.bias)
    }

    /// Returns false if a scale or an offset is infinite or NaN, as in a damaged checkpoint.
    pub fn has_finite_scales(&self) -> bool {
        !matches!(&self.panels, Panels::Quantized(panels) if !panels.scales.are_finite)
    }

    pub(crate) fn num_panels(&self) -> usize {
        self.num_outputs.div_ceil(NR)
    }

    /// Returns the index of a block's first [`DensePart`] in a dense matrix.
    #[inline(always)]
    pub(super) fn first_part(&self, panel: usize, block: usize) -> usize {
        (panel * self.k_layout.num_blocks() + block) * STRIPES
    }

    /// Unpacks the weights of one output into `row`.
    #[inline(always)]
    pub(crate) fn read_row<S: Simd>(&self, simd: S, output: usize, row: &mut [f32]) {
        let (panel, half, lane) = (output / NR, output % NR / LANES, output % LANES);
        macro_rules! read_dense {
            ($parts:expr) => {{
                let stripes = $parts.stripes_from(self.first_part(panel, 0));
                for (part, values) in row.chunks_mut(K_BLOCK / STRIPES).enumerate() {
                    for (value, weights) in values.iter_mut().zip(&stripes[part % STRIPES][part / STRIPES]) {
                        *value = weights[half][lane].into();
                    }
                }
            }};
        }
        match &self.panels {
            Panels::F32(parts) => read_dense!(parts),
            Panels::Bf16(parts) => read_dense!(parts),
            Panels::F16(parts) => read_dense!(parts),
            Panels::Quantized(panels) => {
                let mut scratch = Scratch::default();
                for block in 0..self.k_layout.num_blocks() {
                    let exact = panels.exact_block(simd, &self.k_layout, panel, block, &mut scratch);
                    for k in 0..K_BLOCK {
                        if let Some(input) = self.k_layout.input_at(block * K_BLOCK + k) {
                            row[input] = exact.weight(k, half, lane);
                        }
                    }
                }
            }
        }
    }
}
