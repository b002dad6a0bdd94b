//! Activations as int8, with a scale for each block.

use std::iter::zip;

use bytemuck::{Pod, Zeroable};

use super::DEPTH;
use crate::isa::Simd;
use crate::math::{ROUNDING_OFFSET, reciprocal_or_zero};

/// Rounding two values may add one, and 128 × 255 fits in 16 bits.
const LARGEST_CODE: f32 = 127.0;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int8Block {
    pub codes: [[i8; 4]; DEPTH / 4],
    pub scale: f32,
    /// -128 times the sum of all the codes, of their first half, and of their second.
    corrections: [i32; 3],
}

impl Int8Block {
    /// What undoes a rise of `offset` in every weight's code, in one of the block's `SPANS` spans.
    #[inline(always)]
    pub fn correction<const SPANS: usize>(&self, span: usize, offset: i32) -> i32 {
        let correction = self.corrections[SPANS - 1 + span];
        if offset == 128 { correction } else { (correction >> 7) * offset }
    }
}

/// In two passes, so that the CPU overlaps the work on several blocks.
#[inline(always)]
pub fn round_row<S: Simd>(_: S, row: &[[f32; DEPTH]], blocks: &mut [Int8Block]) {
    for (values, block) in zip(row, &mut *blocks) {
        block.scale = largest::<S>(values) / LARGEST_CODE;
    }
    for (values, block) in zip(row, blocks) {
        *block = round(values, block.scale);
    }
}

/// The magnitude that the largest code stands for. Compared as integers NaN is the largest, so it is not hidden.
#[inline(always)]
fn largest<S: Simd>(values: &[f32; DEPTH]) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    // Then `dot` cannot overflow, whatever the weights. It costs a fraction of a bit, and saves a third of the multiplies.
    if S::SUMS_IN_16_BITS {
        for [even, odd] in values.as_chunks().0 {
            largest = largest.max((even + odd).abs().to_bits());
        }
    }
    f32::from_bits(largest)
}

#[inline(always)]
fn round(values: &[f32; DEPTH], scale: f32) -> Int8Block {
    let inverse = reciprocal_or_zero(scale);
    let (mut codes, mut sums) = ([[0; DEPTH / 2]; 2], [0; 2]);
    for ((codes, sum), values) in zip(&mut codes, &mut sums).zip(values.as_chunks::<{ DEPTH / 2 }>().0) {
        for (code, value) in zip(codes, values) {
            *code = (value * inverse + ROUNDING_OFFSET).to_bits() as i8;
            *sum -= 128 * i32::from(*code);
        }
    }
    Int8Block { codes: bytemuck::must_cast(codes), scale, corrections: [sums[0] + sums[1], sums[0], sums[1]] }
}
