//! The unit of work in a GEMM: one panel of weights times some rows of activations.

use std::ops::Range;

use super::activations::PackedActivations;
use super::matrix::{PackedMatrix, Panels};
use crate::runtime::stripes::Extent;

/// The most rows in a [`PanelProduct`]. They are few enough to stay in the CPU's cache from one panel to the next.
pub const MC: usize = 192;

/// The product of up to [`MC`] rows of activations with one panel, over all of K.
#[derive(Clone)]
pub struct PanelProduct<'a> {
    pub matrix: &'a PackedMatrix,
    pub panel: usize,
    pub activations: &'a PackedActivations,
    pub rows: Range<usize>,
}

impl PanelProduct<'_> {
    /// Returns the addresses of some of the panel's blocks, for prefetching.
    #[inline(always)]
    pub(super) fn extent(&self, blocks: Range<usize>) -> Extent {
        let Self { matrix, panel, .. } = *self;
        let parts = matrix.first_part(panel, blocks.start)..matrix.first_part(panel, blocks.end);
        match &matrix.panels {
            Panels::F32(panels) => panels.extent(parts),
            Panels::Bf16(panels) => panels.extent(parts),
            Panels::F16(panels) => panels.extent(parts),
            Panels::Quantized(panels) => panels.extent(panel, blocks),
        }
    }
}
