//! The float types that dense weights and caches are stored in.

use half::{bf16, f16};

use crate::isa::{LANES, Simd};

pub trait Element: bytemuck::Pod + Send + Sync {
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats;
    fn narrow(value: f32) -> Self;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load(values)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_bf16(values)
    }

    /// As `from_f32`, but with no branch to keep a loop from vectorising.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        Self::from_bits((if value.is_nan() { u32::MAX } else { nearest } >> 16) as u16)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_f16(values)
    }

    /// Saturates: an infinity in the cache would make every later token NaN.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value.clamp(-65504.0, 65504.0))
    }
}

/// Fills `vectors` with `values`, padding the last with zeros.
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
            let (ours, expected) = (bf16::narrow(f32::from_bits(bits)), bf16::from_f32(f32::from_bits(bits)));
            assert!(ours.to_bits() == expected.to_bits() || ours.is_nan() && expected.is_nan(), "{bits:x}");
        }
    }
}
