//! Scalar functions with no branches or calls, so that loops over them vectorise.

use std::f32::consts::LOG2_E;

/// Adding this to a float below 2^22 leaves its nearest integer in the low bits of the sum.
pub const ROUNDING_OFFSET: f32 = 12_582_912.0;

/// Returns e^x within 2 ULP, for x up to 88. The result is zero below -87, and NaN for NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // e^x = 2^n × e^r, with n = round(x / ln 2) and r = x - n ln 2. The constant ln 2 is in two parts, the first of
    // which has so few bits that its product with n is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;

    let shifted = x * LOG2_E + ROUNDING_OFFSET;
    let n = shifted - ROUNDING_OFFSET;
    let r = x - n * LN_2_HIGH - n * LN_2_LOW;
    let mut series = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * r + coefficient;
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

/// Maps a float's bits to an integer that sorts as the float does, by reversing the order of the negative numbers.
/// The mapping is its own inverse.
#[inline(always)]
pub fn sortable_bits(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

/// Returns the largest of `values`. They are compared as integers, because the compiler may reorder, and so vectorise,
/// an integer maximum.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    let mut max = sortable_bits(f32::NEG_INFINITY.to_bits() as i32);
    for value in values {
        max = max.max(sortable_bits(value.to_bits() as i32));
    }
    f32::from_bits(sortable_bits(max) as u32)
}

#[inline(always)]
pub fn softmax(values: &mut [f32]) {
    let max_value = max(values);
    values.iter_mut().for_each(|value| *value = exp(*value - max_value));
    let total: f32 = values.iter().sum();
    values.iter_mut().for_each(|value| *value /= total);
}

/// Returns 1 / x, or zero unless x is a normal float. A quantisation scale may be zero, subnormal or NaN.
#[inline(always)]
pub fn reciprocal_or_zero(x: f32) -> f32 {
    if x.is_normal() { 1.0 / x } else { 0.0 }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    // The exponent is never positive, so nothing overflows.
    let small = exp(-x.abs());
    let numerator = if x < 0.0 { small } else { 1.0 };
    numerator / (1.0 + small)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_two_ulp() {
        for x in (-87_000..88_000).map(|i| i as f32 / 1000.0) {
            let expected = f64::from(x).exp() as f32;
            assert!(exp(x).to_bits().abs_diff(expected.to_bits()) <= 2, "{x}");
        }
    }

    #[test]
    fn extremes_have_their_limits() {
        assert_eq!([f32::NEG_INFINITY, -1e30, 0.0].map(exp), [0.0, 0.0, 1.0]);
        assert_eq!([-1e30, 0.0, 1e30].map(sigmoid), [0.0, 0.5, 1.0]);
        assert_eq!([&[-3.0, -0.5, -2.0][..], &[-1.0, 4.0, 2.0], &[]].map(max), [-0.5, 4.0, f32::NEG_INFINITY]);
        assert!(exp(f32::NAN).is_nan() && sigmoid(f32::NAN).is_nan());
    }
}
