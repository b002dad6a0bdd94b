//! E4M3 codes, as packed matrices hold them.
//!
//! Packing multiplies each block of a row by a power of two, which loses nothing, so that its
//! largest code has the highest exponent. One fixed table then turns any block into int8 with the
//! top four binades exact and the rest within half a step. To leave room for that, the magnitude
//! 0x7f means 480 here, not NaN.

/// What one int8 step is worth: 480 becomes 120.
pub const INT8_STEP: f32 = 4.0;

/// The value of each unsigned code in int8 steps, to the nearest with ties to even.
pub const INT8_MAGNITUDES: [u8; 128] = {
    let mut table = [0; 128];
    let mut code = 0;
    while code < 128 {
        // Adding 2^23 pushes the fraction out of the mantissa.
        let rounded = value(code as u8) / INT8_STEP + 8_388_608.0;
        table[code] = rounded.to_bits() as u8;
        code += 1;
    }
    table
};

const NAN: u8 = 0x7f;
const TOP_BINADE: u8 = 0x78;

#[inline(always)]
pub const fn value(code: u8) -> f32 {
    // With the fields moved into place only the exponent's bias is wrong, for subnormals too.
    let bits = ((code as i8 as i32) << 20) as u32 & 0x87f0_0000;
    f32::from_bits(bits) * f32::from_bits((127 + 120) << 23)
}

/// Raises `codes` until the largest is in the top binade, and returns the factor that undoes it.
/// That is infinite if one of them is NaN, so that the product is not finite either.
#[inline(always)]
pub fn normalize(codes: &mut [u8]) -> f32 {
    let largest = codes.iter().fold(0, |largest, code| largest.max(code & 0x7f));
    if largest == NAN {
        return f32::INFINITY;
    }
    let (mut raised, mut factor) = (largest, 1.0);
    while (1..TOP_BINADE).contains(&raised) {
        codes.iter_mut().for_each(|code| *code = doubled(*code));
        (raised, factor) = (doubled(raised), factor / 2.0);
    }
    factor
}

/// A subnormal doubles its mantissa; a normal code steps its exponent.
#[inline(always)]
fn doubled(code: u8) -> u8 {
    code + (code & 0x7f).min(8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_follow_the_format() {
        assert_eq!([0x00, 0x01, 0x08, 0x38, 0xbc, 0x7e].map(value), [0.0, 1.0 / 512.0, 1.0 / 64.0, 1.0, -1.5, 448.0]);
    }

    #[test]
    fn normalizing_is_exact_for_every_pair_of_codes() {
        let finite = || (0..=u8::MAX).filter(|code| code & 0x7f != NAN);
        for pair in finite().flat_map(|a| finite().map(move |b| [a, b])) {
            let mut codes = pair;
            let factor = normalize(&mut codes);
            assert_eq!(codes.map(|code| value(code) * factor), pair.map(value));
            let largest = (codes[0] & 0x7f).max(codes[1] & 0x7f);
            assert!(largest == 0 || largest >= TOP_BINADE);
        }
    }

    #[test]
    fn nan_reaches_the_factor() {
        assert!(normalize(&mut [0x10, 0xff]).is_infinite());
    }
}
