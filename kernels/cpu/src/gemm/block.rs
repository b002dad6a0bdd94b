//! The dimensions and types of a block of packed weights. The `gemm` module's comment draws one.

use crate::element::Element;
use crate::isa::{LANES, Quads, Simd};
use crate::runtime::stripes::STRIPES;

/// The outputs in a panel, and so the width of the micro-kernel's tile: two vectors.
pub const NR: usize = 2 * LANES;
/// The inputs in a block. Activations are quantised in groups of this size too.
pub const K_BLOCK: usize = 32;

/// One value for each of a panel's [`NR`] outputs, as two vectors: the panel's halves.
pub type PerOutput<T> = [[T; LANES]; 2];
/// The part of a dense block that lies in one stripe: the weights of a few consecutive inputs.
pub type DensePart<E> = [PerOutput<E>; K_BLOCK / STRIPES];
/// A block of float weights.
pub type DenseBlock<E> = [DensePart<E>; STRIPES];
/// A block of weight codes, one byte each, indexed by input / 4 and then by the half of the panel.
pub type CodeBlock = [[Quads; 2]; K_BLOCK / 4];

#[inline(always)]
pub fn load_per_output<S: Simd, E: Element>(simd: S, [left, right]: &PerOutput<E>) -> [S::Floats; 2] {
    [E::load(simd, left), E::load(simd, right)]
}

#[inline(always)]
pub fn store_per_output<S: Simd>(simd: S, [left, right]: [S::Floats; 2]) -> PerOutput<f32> {
    [simd.to_array(left), simd.to_array(right)]
}
