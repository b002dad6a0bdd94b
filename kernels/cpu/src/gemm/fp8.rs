//! FP8 weight codes, and their conversion to int8.
//!
//! Packing normalises each K block of an output: it multiplies the codes by a power of two, which loses nothing, so
//! that the largest has the highest exponent. The block can then be rounded to int8 exactly for values of the four
//! highest exponents, and within half a step for the rest. To make the highest exponent usable, the codes for NaN and
//! infinity count as ordinary numbers in a normalised block.

use std::iter::zip;

use bytemuck::{must_cast as cast, must_cast_mut as cast_mut};

use super::block::{CodeBlock, K_BLOCK, NR, PerOutput};
use crate::isa::LANES;
use crate::math::ROUNDING_OFFSET;

/// An FP8 format: E4M3 or E5M2.
pub struct Fp8Format {
    mantissa_bits: u32,
    /// The smallest magnitude that encodes NaN or infinity.
    first_non_finite: u8,
}

pub static E4M3: Fp8Format = Fp8Format { mantissa_bits: 3, first_non_finite: 0x7f };
pub static E5M2: Fp8Format = Fp8Format { mantissa_bits: 2, first_non_finite: 0x7c };

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

impl Fp8Format {
    const fn max_exponent(&self) -> i32 {
        0x7f >> self.mantissa_bits
    }

    /// Returns a code's value in int8 steps, scaled so that the highest exponent's values start at 64.
    #[inline(always)]
    pub const fn to_steps(&self, code: u8) -> f32 {
        // Once the fields are shifted into an `f32`'s, only the exponent's bias is wrong, for subnormals too.
        let shift = 23 - self.mantissa_bits;
        let bits = ((code as i8 as i32) << shift) as u32 & (1 << 31 | 0x7f << shift);
        f32::from_bits(bits) * power_of_two(127 + 6 - self.max_exponent())
    }

    /// Replaces each code with the signed byte that is nearest to its [`Fp8Format::to_steps`], with ties to even.
    #[inline(always)]
    pub fn round_to_int8(&self, block: &mut CodeBlock) {
        for quads in block.as_flattened_mut() {
            let mut lanes: [u32; LANES] = cast(*quads);
            for lane in &mut lanes {
                let rounded = |item: u32| {
                    let steps = self.to_steps((*lane >> (8 * item)) as u8);
                    ((steps + ROUNDING_OFFSET).to_bits() & 0xff) << (8 * item)
                };
                *lane = rounded(0) | rounded(1) | rounded(2) | rounded(3);
            }
            *quads = cast(lanes);
        }
    }

    /// Doubles each output's codes until the largest has the highest exponent. It returns the value of one step for
    /// each output, as an `f32`'s exponent field.
    ///
    /// If a code is NaN or infinite the step is infinite, so that the GEMM's result is not finite either.
    #[inline(always)]
    pub fn normalize(&self, block: &mut CodeBlock) -> PerOutput<u8> {
        // Every loop runs over the bytes of whole vectors, with an output's state repeated in all four of its bytes.
        let block: &mut [[u8; 4 * NR]; K_BLOCK / 4] = cast_mut(block);
        let mut largest = [0; 4 * NR];
        for codes in &*block {
            zip(&mut largest, codes).for_each(|(largest, code)| *largest = (code & 0x7f).max(*largest));
        }
        for rotation in [8, 16] {
            let mut rotated: [u32; NR] = cast(largest);
            rotated.iter_mut().for_each(|quad| *quad = quad.rotate_left(rotation));
            zip(&mut largest, cast::<_, [u8; 4 * NR]>(rotated))
                .for_each(|(largest, other)| *largest = other.max(*largest));
        }

        let first_step = (127 + self.max_exponent() - self.max_exponent() / 2 - 6) as u8;
        let mut steps = [0; 4 * NR];
        for (step, &largest) in zip(&mut steps, &largest) {
            *step = if largest >= self.first_non_finite { u8::MAX } else { first_step };
        }
        let codes_per_exponent: u8 = 1 << self.mantissa_bits;
        loop {
            // A subnormal doubles its mantissa, and a normal code increments its exponent. So doubling adds the smaller
            // of the magnitude and this limit, which is zero for an output that is done.
            let mut limits = [0; 4 * NR];
            for (limit, &largest) in zip(&mut limits, &largest) {
                *limit = if largest.wrapping_sub(1) < 0x7f - codes_per_exponent { codes_per_exponent } else { 0 };
            }
            if limits.iter().fold(0, |any, limit| any | limit) == 0 {
                break;
            }
            zip(&mut steps, limits).for_each(|(step, limit)| *step -= limit.min(1));
            zip(&mut largest, limits).for_each(|(largest, limit)| *largest += limit.min(*largest));
            for codes in &mut *block {
                zip(codes, &limits).for_each(|(code, &limit)| *code += limit.min(*code & 0x7f));
            }
        }
        let mut exponents = [0; NR];
        zip(&mut exponents, cast::<_, [u32; NR]>(steps)).for_each(|(exponent, quad)| *exponent = quad as u8);
        cast(exponents)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Normalises a block in which one output has two codes. Returns those, their step, and the first as int8.
    fn normalize(format: &Fp8Format, [first, second]: [u8; 2]) -> ([u8; 2], f32, i8) {
        let mut block = [[[0; 4 * LANES]; 2]; K_BLOCK / 4];
        (block[0][1][4], block[5][1][7]) = (first, second);
        let step = f32::from_bits(u32::from(format.normalize(&mut block)[1][1]) << 23);
        let codes = [block[0][1][4], block[5][1][7]];
        format.round_to_int8(&mut block);
        (codes, step, block[0][1][4] as i8)
    }

    fn value(format: &Fp8Format, code: u8) -> f32 {
        let (codes, step, _) = normalize(format, [code, 0]);
        step * format.to_steps(codes[0])
    }

    #[test]
    fn values_follow_the_formats() {
        let expected = [0.0, 1.0 / 512.0, 1.0 / 64.0, 1.0, -1.5, 448.0];
        assert_eq!([0x00, 0x01, 0x08, 0x38, 0xbc, 0x7e].map(|code| value(&E4M3, code)), expected);
        assert!(!value(&E4M3, 0xff).is_finite());
        for code in 0..=u8::MAX {
            // E5M2 is the upper byte of an f16.
            let (ours, expected) = (value(&E5M2, code), half::f16::from_bits(u16::from(code) << 8).to_f32());
            assert!(ours == expected || !(ours.is_finite() || expected.is_finite()), "{code}");
        }
    }

    #[test]
    fn normalizing_is_exact_for_every_pair_of_codes() {
        for format in [&E4M3, &E5M2] {
            let finite = || (0..=u8::MAX).filter(|code| code & 0x7f < format.first_non_finite);
            for pair in finite().flat_map(|a| finite().map(move |b| [a, b])) {
                let (codes, step, rounded) = normalize(format, pair);
                assert_eq!(codes.map(|code| format.to_steps(code) * step), pair.map(|code| value(format, code)));
                let max_magnitude = format.to_steps(codes[0]).abs().max(format.to_steps(codes[1]).abs());
                assert!(max_magnitude == 0.0 || (64.0..=120.0).contains(&max_magnitude));
                assert_eq!(f32::from(rounded), format.to_steps(codes[0]).round_ties_even());
            }
        }
    }
}
