//! Activations as int8, with a scale for each block.

use std::iter::zip;

use bytemuck::{Pod, Zeroable};

use super::{DEPTH, QuantizedStrips};
use crate::isa::Simd;
use crate::math::{ROUNDING_OFFSET, reciprocal_or_zero};

/// Rounding four values may add two, and 128 × 255 fits in 16 bits.
const LARGEST_CODE: f32 = 126.0;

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

/// The quads of a block that go into one [`Simd::dot`]. They share a half of the block.
#[inline(always)]
pub fn paired_quads(pair: usize) -> [usize; 2] {
    let first = pair / 2 * 4 + pair % 2;
    [first, first + 2]
}

/// How many values a block's scale must fit into one code together, if they have the same sign. Then
/// [`Simd::dot`] cannot overflow, whatever the weights. More cost a fraction of a bit, and save multiplies.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Singly,
    InPairs,
    InFours,
}

impl Rounding {
    #[inline(always)]
    pub fn of<S: Simd>(_: S, weights: &QuantizedStrips) -> Self {
        match (S::SUMS_IN_16_BITS, &weights.scales.exponents) {
            (false, _) => Self::Singly,
            // FP8's own error leaves the least of the precision budget.
            (true, Some(_)) => Self::InPairs,
            (true, None) => Self::InFours,
        }
    }

    /// The largest magnitude that must fit. Compared as integers NaN is the largest, so it is not hidden.
    #[inline(always)]
    fn largest(self, values: &[f32; DEPTH]) -> f32 {
        let mut largest = 0;
        if self == Self::InFours {
            let (mut magnitudes, mut totals) = ([0.0; DEPTH / 2], [0.0; DEPTH / 2]);
            for index in 0..DEPTH / 2 {
                let [first, second] = paired_quads(index / 4).map(|quad| values[4 * quad + index % 4]);
                (magnitudes[index], totals[index]) = (first.abs() + second.abs(), first + second);
            }
            for (magnitudes, totals) in zip(magnitudes.as_chunks::<2>().0, totals.as_chunks::<2>().0) {
                let of_one_sign = (magnitudes[0] + magnitudes[1] + (totals[0] + totals[1]).abs()) / 2.0;
                largest = largest.max(of_one_sign.to_bits());
            }
            return f32::from_bits(largest);
        }
        for value in values {
            largest = largest.max(value.abs().to_bits());
        }
        if self == Self::InPairs {
            for [even, odd] in values.as_chunks().0 {
                largest = largest.max((even + odd).abs().to_bits());
            }
        }
        f32::from_bits(largest)
    }

    /// In two passes, so that the CPU overlaps the work on several blocks.
    #[inline(always)]
    pub fn round(self, row: &[[f32; DEPTH]], blocks: &mut [Int8Block]) {
        for (values, block) in zip(row, &mut *blocks) {
            block.scale = self.largest(values) / LARGEST_CODE;
        }
        for (values, block) in zip(row, blocks) {
            *block = round(values, block.scale);
        }
    }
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
