//! FP8 weight codes, and their conversion to int8.
//!
//! Packing normalises each K block of an output: it multiplies the codes by a power of two, which loses nothing, so
//! that the largest has the highest exponent. The block can then be rounded to int8 exactly for values of the four
//! highest exponents, and within half a step for the rest. To make the highest exponent usable, the codes for NaN and
//! infinity count as ordinary numbers in a normalised block.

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

    /// Rounds [`Fp8Format::to_steps`] to the nearest signed byte, with ties to even.
    #[inline(always)]
    pub fn to_int8(&self, code: u8) -> u8 {
        (self.to_steps(code) + ROUNDING_OFFSET).to_bits() as u8
    }

    /// Doubles `codes` until the largest has the highest exponent, and returns the value of one step.
    ///
    /// If a code is NaN or infinite the step is infinite, so that the GEMM's result is not finite either.
    #[inline(always)]
    pub fn normalize(&self, codes: &mut [u8]) -> f32 {
        let mut max_magnitude = codes.iter().fold(0, |max_magnitude, code| max_magnitude.max(code & 0x7f));
        if max_magnitude >= self.first_non_finite {
            return f32::INFINITY;
        }
        // A subnormal doubles its mantissa; a normal code increments its exponent.
        let codes_per_exponent = 1 << self.mantissa_bits;
        let doubled = |code: u8| code + (code & 0x7f).min(codes_per_exponent);
        let bias = self.max_exponent() / 2;
        let mut step = power_of_two(self.max_exponent() - bias - 6);
        while (1..0x80 - codes_per_exponent).contains(&max_magnitude) {
            codes.iter_mut().for_each(|code| *code = doubled(*code));
            max_magnitude = doubled(max_magnitude);
            step /= 2.0;
        }
        step
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(format: &Fp8Format, code: u8) -> f32 {
        let mut codes = [code];
        format.normalize(&mut codes) * format.to_steps(codes[0])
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
                let mut codes = pair;
                let step = format.normalize(&mut codes);
                assert_eq!(codes.map(|code| format.to_steps(code) * step), pair.map(|code| value(format, code)));
                let max_magnitude = format.to_steps(codes[0]).abs().max(format.to_steps(codes[1]).abs());
                assert!(max_magnitude == 0.0 || (64.0..=120.0).contains(&max_magnitude));
                assert_eq!(f32::from(format.to_int8(codes[0]) as i8), format.to_steps(codes[0]).round_ties_even());
            }
        }
    }
}
