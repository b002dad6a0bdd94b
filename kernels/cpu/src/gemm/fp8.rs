//! FP8 codes, as packed matrices hold them.
//!
//! Packing multiplies each block of a row by a power of two, which loses nothing, so that its
//! largest code has the highest exponent. It can then be rounded to int8 with the top four binades
//! exact and the rest within half a step. To leave room for that, the codes for NaN and infinity are
//! ordinary numbers here.

use crate::math::ROUNDING_OFFSET;

pub struct Fp8 {
    mantissa_bits: u32,
    first_not_finite: u8,
}

pub static E4M3: Fp8 = Fp8 { mantissa_bits: 3, first_not_finite: 0x7f };
pub static E5M2: Fp8 = Fp8 { mantissa_bits: 2, first_not_finite: 0x7c };

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

impl Fp8 {
    const fn top_exponent(&self) -> i32 {
        0x7f >> self.mantissa_bits
    }

    /// A code's value in int8 steps, of which the top binade starts at 64.
    #[inline(always)]
    pub const fn steps(&self, code: u8) -> f32 {
        // With the fields moved into place only the exponent's bias is wrong, for subnormals too.
        let shift = 23 - self.mantissa_bits;
        let bits = ((code as i8 as i32) << shift) as u32 & (1 << 31 | 0x7f << shift);
        f32::from_bits(bits) * power_of_two(127 + 6 - self.top_exponent())
    }

    /// [`Fp8::steps`] as a signed byte, to the nearest with ties to even.
    #[inline(always)]
    pub fn round(&self, code: u8) -> u8 {
        (self.steps(code) + ROUNDING_OFFSET).to_bits() as u8
    }

    /// Raises `codes` until the largest is in the top binade, and returns what a step is then worth.
    /// That is infinite if one of them is not finite, so that the product is not either.
    #[inline(always)]
    pub fn normalize(&self, codes: &mut [u8]) -> f32 {
        let mut largest = codes.iter().fold(0, |largest, code| largest.max(code & 0x7f));
        if largest >= self.first_not_finite {
            return f32::INFINITY;
        }
        // A subnormal doubles its mantissa; a normal code steps its exponent.
        let binade = 1 << self.mantissa_bits;
        let doubled = |code: u8| code + (code & 0x7f).min(binade);
        let bias = self.top_exponent() / 2;
        let mut step = power_of_two(self.top_exponent() - bias - 6);
        while (1..0x80 - binade).contains(&largest) {
            codes.iter_mut().for_each(|code| *code = doubled(*code));
            (largest, step) = (doubled(largest), step / 2.0);
        }
        step
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(format: &Fp8, code: u8) -> f32 {
        let mut codes = [code];
        format.normalize(&mut codes) * format.steps(codes[0])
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
            let finite = || (0..=u8::MAX).filter(|code| code & 0x7f < format.first_not_finite);
            for pair in finite().flat_map(|a| finite().map(move |b| [a, b])) {
                let mut codes = pair;
                let step = format.normalize(&mut codes);
                assert_eq!(codes.map(|code| format.steps(code) * step), pair.map(|code| value(format, code)));
                let largest = format.steps(codes[0]).abs().max(format.steps(codes[1]).abs());
                assert!(largest == 0.0 || (64.0..=120.0).contains(&largest));
                assert_eq!(f32::from(format.round(codes[0]) as i8), format.steps(codes[0]).round_ties_even());
            }
        }
    }
}
