//! The storage of one level of a matrix's scales.
//!
//! Decoding reads them for every token, so they are stored in the smallest type that holds them exactly.
//! `scale_packing` chooses that type.

use std::iter::zip;

use half::{bf16, f16};

use super::block::{PerOutput, load_per_output};
use crate::isa::{CACHE_LINE, CacheLevel, LANES, Simd};
use crate::runtime::arena::Buffer;

/// How many bytes ahead scales and zero points are prefetched.
const PREFETCH_DISTANCE: usize = 1 << 10;
/// An E4M3 byte that is shifted into the fields of an `f16` must be multiplied by this, as the exponent biases differ.
const E4M3_TO_F16_FACTOR: f32 = 256.0;

/// A scale for each output of each panel and group, in their storage type. Item `panel × groups + group` has NR scales.
pub enum StoredScales {
    /// One scale for all of a panel's outputs, as with 128×128 blocks.
    Shared(Buffer<f32>),
    /// Scales that are among 16 evenly spaced values, as in the first level of Q2_K and the IQ types. The low nibbles
    /// are for the left half of a panel, and the high nibbles for the right half.
    Nibbles {
        items: Buffer<[u8; LANES]>,
        spacing: Spacing,
    },
    /// Small integers, as in the first level of GGUF's K types.
    I8(Buffer<PerOutput<i8>>),
    /// Powers of two, as in the MX formats.
    E8M0(Buffer<PerOutput<u8>>),
    /// Non-negative E4M3, as in NVFP4.
    E4M3(Buffer<PerOutput<u8>>),
    Bf16(Buffer<PerOutput<bf16>>),
    F16(Buffer<PerOutput<f16>>),
    F32(Buffer<PerOutput<f32>>),
}

/// Evaluates `$body` once for the storage type of `$stored`, with `$load` as a function from an item's index to its
/// scales in registers. Those scales must still be multiplied by [`StoredScales::factor`].
macro_rules! with_loader {
    ($simd:expr, $stored:expr, |$load:ident| $body:expr) => {{
        use $crate::gemm::scale_storage::{StoredScales::*, get_and_prefetch, load_e4m3, load_e8m0, load_i8};
        let simd = $simd;
        with_loader!(simd, $stored, $load, $body, item;
            Shared(items), items => [simd.splat(*item); 2],
            &Nibbles { ref items, spacing }, items => spacing.load(simd, item),
            I8(items), items => load_i8(simd, item),
            E8M0(items), items => load_e8m0(simd, item),
            E4M3(items), items => load_e4m3(simd, item),
            Bf16(items), items => $crate::gemm::block::load_per_output(simd, item),
            F16(items), items => $crate::gemm::block::load_per_output(simd, item),
            F32(items), items => $crate::gemm::block::load_per_output(simd, item))
    }};
    ($simd:ident, $stored:expr, $load:ident, $body:expr, $item:ident; $($pattern:pat, $items:ident => $scales:expr),*) => {
        match $stored {
            $($pattern => {
                let items = &$items[..];
                let $load = { #[inline(always)] |index: usize| {
                    let $item = get_and_prefetch($simd, items, index);
                    $scales
                }};
                $body
            })*
        }
    };
}
pub(super) use with_loader;

impl StoredScales {
    /// Returns the power of two by which the loaded scales fall short of the true ones.
    #[inline(always)]
    pub fn factor(&self) -> f32 {
        if matches!(self, Self::E4M3(_)) { E4M3_TO_F16_FACTOR } else { 1.0 }
    }

    pub fn num_bytes(&self) -> usize {
        match self {
            Self::Shared(scales) => scales.num_bytes(),
            Self::Nibbles { items, .. } => items.num_bytes(),
            Self::I8(scales) => scales.num_bytes(),
            Self::E8M0(scales) | Self::E4M3(scales) => scales.num_bytes(),
            Self::Bf16(scales) => scales.num_bytes(),
            Self::F16(scales) => scales.num_bytes(),
            Self::F32(scales) => scales.num_bytes(),
        }
    }
}

/// The 16 values that a nibble n stands for: `first + n × step`.
#[derive(Clone, Copy)]
pub struct Spacing {
    pub first: f32,
    pub step: f32,
}

impl Spacing {
    #[inline(always)]
    pub fn load<S: Simd>(self, simd: S, nibbles: &[u8; LANES]) -> [S::Floats; 2] {
        let mut halves = [[0_i32; LANES]; 2];
        for (lane, &byte) in nibbles.iter().enumerate() {
            halves[0][lane] = i32::from(byte) & 15;
            halves[1][lane] = i32::from(byte) >> 4;
        }
        let (first, step) = (simd.splat(self.first), simd.splat(self.step));
        let (left, right) = (simd.to_floats(bytemuck::cast(halves[0])), simd.to_floats(bytemuck::cast(halves[1])));
        [simd.mul_add(left, step, first), simd.mul_add(right, step, first)]
    }
}

#[inline(always)]
pub fn load_i8<S: Simd>(simd: S, [left, right]: &PerOutput<i8>) -> [S::Floats; 2] {
    [simd.load_i8(left), simd.load_i8(right)]
}

#[inline(always)]
pub fn load_e8m0<S: Simd>(simd: S, [left, right]: &PerOutput<u8>) -> [S::Floats; 2] {
    [simd.load_exponents(left), simd.load_exponents(right)]
}

/// Loads E4M3 scales, divided by [`E4M3_TO_F16_FACTOR`].
#[inline(always)]
pub fn load_e4m3<S: Simd>(simd: S, bytes: &PerOutput<u8>) -> [S::Floats; 2] {
    let mut as_f16 = PerOutput::default();
    for (value, &byte) in zip(as_f16.as_flattened_mut(), bytes.as_flattened()) {
        *value = f16::from_bits(u16::from(byte) << 7);
    }
    load_per_output(simd, &as_f16)
}

/// Returns `items[index]`, and prefetches a later item. The items are read in order, but too slowly for the hardware
/// to prefetch them.
#[inline(always)]
pub fn get_and_prefetch<S: Simd, T>(simd: S, items: &[T], index: usize) -> &T {
    let item = &items[index];
    for line in 0..size_of::<T>().div_ceil(CACHE_LINE) {
        let address = std::ptr::from_ref(item).cast::<u8>();
        simd.prefetch(address.wrapping_add(PREFETCH_DISTANCE + line * CACHE_LINE), CacheLevel::L1);
    }
    item
}
