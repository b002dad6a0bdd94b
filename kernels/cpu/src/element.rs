//! The float types that dense weights and the KV cache are stored in.

use half::{bf16, f16};

use crate::isa::{LANES, Simd};

/// A storage type for floats: `f32`, `bf16` or `f16`. Arithmetic is always in `f32`.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// Widens one vector of values to `f32`.
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats;
    /// Rounds to the nearest value of this type.
    fn round_from(value: f32) -> Self;
    /// Returns the value whose bits are the low ones of `bits`.
    fn from_low_bits(bits: u32) -> Self;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load(values)
    }

    #[inline(always)]
    fn round_from(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn from_low_bits(bits: u32) -> Self {
        Self::from_bits(bits)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_bf16(values)
    }

    /// Rounds as `bf16::from_f32` does, but without the branch that would keep a loop from vectorising.
    #[inline(always)]
    fn round_from(value: f32) -> Self {
        let bits = value.to_bits();
        let ties_to_even = bits >> 16 & 1;
        let nearest = bits.wrapping_add(0x7fff + ties_to_even);
        let rounded = if value.is_nan() { u32::MAX } else { nearest };
        Self::from_bits((rounded >> 16) as u16)
    }

    #[inline(always)]
    fn from_low_bits(bits: u32) -> Self {
        Self::from_bits(bits as u16)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_f16(values)
    }

    /// Saturates, because an infinity in the KV cache would make every later token NaN.
    #[inline(always)]
    fn round_from(value: f32) -> Self {
        Self::from_f32(value.clamp(-65504.0, 65504.0))
    }

    #[inline(always)]
    fn from_low_bits(bits: u32) -> Self {
        Self::from_bits(bits as u16)
    }
}

/// Converts `values` to `f32` in `vectors`, and pads the last vector with zeros.
#[inline(always)]
pub fn widen<S: Simd, E: Element>(simd: S, values: &[E], vectors: &mut [[f32; LANES]]) {
    let (whole, rest) = values.as_chunks();
    for (values, vector) in whole.iter().zip(&mut *vectors) {
        *vector = simd.to_array(E::load(simd, values));
    }
    if !rest.is_empty() {
        let mut padded = [E::zeroed(); LANES];
        padded[..rest.len()].copy_from_slice(rest);
        vectors[whole.len()] = simd.to_array(E::load(simd, &padded));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_rounds_as_the_library_does() {
        for bits in (0..=u32::from(u16::MAX)).flat_map(|high| [0, 0x7fff, 0x8000, 0x8001].map(|low| high << 16 | low)) {
            let (ours, expected) = (bf16::round_from(f32::from_bits(bits)), bf16::from_f32(f32::from_bits(bits)));
            assert!(ours.to_bits() == expected.to_bits() || ours.is_nan() && expected.is_nan(), "{bits:x}");
        }
    }
}
