//! Dynamic int8 quantisation of activations, with a symmetric scale for each K block of a row.

use std::iter::zip;

use bytemuck::{Pod, Zeroable};

use super::block::K_BLOCK;
use crate::isa::Simd;
use crate::math::{ROUNDING_OFFSET, reciprocal_or_zero};

/// The largest code. Two rounded neighbours may sum to one more than this, and 128 × 255 still fits in 16 bits.
const MAX_CODE: f32 = 127.0;

/// One K block of a row of activations, in int8: value = code × scale.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int8Block {
    pub codes: [[i8; 4]; K_BLOCK / 4],
    pub scale: f32,
    /// -128 × Σ codes: over the whole block, over its first half, and over its second half.
    corrections: [i32; 3],
    /// Σ codes × scale, over the same parts.
    sums: [f32; 3],
}

impl Int8Block {
    /// Returns -`offset` × Σ codes over one sub-block. Adding that to a dot product cancels an `offset` in every
    /// weight code, since Σ (w + offset) × x = Σ w × x + offset × Σ x.
    #[inline(always)]
    pub fn correction<const SUB_BLOCKS: usize>(&self, sub_block: usize, offset: i32) -> i32 {
        let correction = self.corrections[SUB_BLOCKS - 1 + sub_block];
        if offset == 128 { correction } else { (correction >> 7) * offset }
    }

    /// Returns the sum of one sub-block's values, by which a weight's float offset is multiplied.
    #[inline(always)]
    pub fn sum<const SUB_BLOCKS: usize>(&self, sub_block: usize) -> f32 {
        self.sums[SUB_BLOCKS - 1 + sub_block]
    }
}

/// Quantises a row into `blocks`. It makes two passes, so that the CPU overlaps the work on several blocks.
#[inline(always)]
pub fn quantize_row<S: Simd>(_: S, row: &[[f32; K_BLOCK]], blocks: &mut [Int8Block]) {
    for (values, block) in zip(row, &mut *blocks) {
        block.scale = max_magnitude::<S>(values) / MAX_CODE;
    }
    for (values, block) in zip(row, blocks) {
        *block = quantize_block(values, block.scale);
    }
}

/// Returns the magnitude that [`MAX_CODE`] must stand for. Magnitudes are compared as integers, among which NaN is the
/// largest, so a NaN reaches the scale and is not hidden.
#[inline(always)]
fn max_magnitude<S: Simd>(values: &[f32; K_BLOCK]) -> f32 {
    let mut max_bits = 0;
    for value in values {
        max_bits = max_bits.max(value.abs().to_bits());
    }
    // Bounding the sums of neighbours too means that `dot_i8` cannot saturate, whatever the weights. It costs a
    // fraction of a bit, and saves a third of the multiplies.
    if S::SUMS_IN_16_BITS {
        for [even, odd] in values.as_chunks().0 {
            max_bits = max_bits.max((even + odd).abs().to_bits());
        }
    }
    f32::from_bits(max_bits)
}

#[inline(always)]
fn quantize_block(values: &[f32; K_BLOCK], scale: f32) -> Int8Block {
    let inverse_scale = reciprocal_or_zero(scale);
    let mut codes = [[0; K_BLOCK / 2]; 2];
    let mut code_sums = [0; 2];
    for ((codes, sum), values) in zip(&mut codes, &mut code_sums).zip(values.as_chunks::<{ K_BLOCK / 2 }>().0) {
        for (code, value) in zip(codes, values) {
            *code = (value * inverse_scale + ROUNDING_OFFSET).to_bits() as i8;
            *sum += i32::from(*code);
        }
    }
    let [first, second] = code_sums;
    let code_sums = [first + second, first, second];
    Int8Block {
        codes: bytemuck::must_cast(codes),
        scale,
        corrections: code_sums.map(|sum| -128 * sum),
        sums: code_sums.map(|sum| sum as f32 * scale),
    }
}
