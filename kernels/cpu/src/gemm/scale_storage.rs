//! The storage of one level of a matrix's scales.
//!
//! Decoding reads them for every token, so they are stored in the smallest type that holds them exactly.

use std::iter::zip;

use bytemuck::{Pod, must_cast as cast};
use half::{bf16, f16};
use ndarray::ArrayView2;

use super::block::{NR, PerOutput, load_per_output};
use crate::element::Element;
use crate::isa::{CACHE_LINE, CacheLevel, LANES, Simd};
use crate::math::ROUNDING_OFFSET;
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
    /// Stores the columns `groups` of `[outputs, groups]` scales, in the smallest type that holds all of them exactly.
    pub fn new(scales: ArrayView2<f32>, groups: &[usize]) -> Self {
        let scales = &by_panel_and_group(scales, groups);
        if scales.iter().all(|outputs| outputs.iter().all(|&scale| scale == outputs[0])) {
            Self::Shared(Buffer::collect(scales.iter().map(|outputs| outputs[0])))
        } else if let Some(spacing) = Spacing::fitting(scales) {
            Self::Nibbles { items: Buffer::collect(scales.iter().map(|outputs| spacing.pack(outputs))), spacing }
        } else if let Some(bytes) = try_encode(scales, to_i8) {
            Self::I8(bytes)
        } else if let Some(bytes) = try_encode(scales, to_e8m0) {
            Self::E8M0(bytes)
        } else if let Some(bytes) = try_encode(scales, to_e4m3) {
            Self::E4M3(bytes)
        } else if are_exact_in::<bf16>(scales) {
            Self::Bf16(convert(scales))
        } else if are_exact_in::<f16>(scales) {
            Self::F16(convert(scales))
        } else {
            Self::F32(convert(scales))
        }
    }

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
    first: f32,
    step: f32,
}

impl Spacing {
    /// Returns a spacing that has each of `scales` exactly, if there is one.
    fn fitting(scales: &[[f32; NR]]) -> Option<Self> {
        let mut distinct = [scales[0][0]; 16];
        let mut count = 1;
        for &scale in scales.as_flattened() {
            // Unlike `contains`, this has no branch for each value.
            if !distinct.iter().fold(false, |found, &known| found | (known == scale)) {
                *distinct.get_mut(count)? = scale;
                count += 1;
            }
        }
        let distinct = &mut distinct[..count];
        distinct.sort_by(f32::total_cmp);
        let step = distinct.windows(2).map(|pair| pair[1] - pair[0]).reduce(f32::min)?;
        let spacing = Self { first: distinct[0], step };
        // Only some instruction sets fuse the multiplication with the addition, so both ways must be exact.
        let is_exact = |&scale: &f32| {
            let n = f32::from(spacing.nibble(scale));
            n * step + spacing.first == scale && n.mul_add(step, spacing.first) == scale
        };
        distinct.iter().all(is_exact).then_some(spacing)
    }

    fn nibble(self, scale: f32) -> u8 {
        ((scale - self.first) / self.step + ROUNDING_OFFSET).to_bits() as u8 & 15
    }

    fn pack(self, outputs: &[f32; NR]) -> [u8; LANES] {
        std::array::from_fn(|lane| self.nibble(outputs[lane]) | self.nibble(outputs[LANES + lane]) << 4)
    }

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

/// Rearranges the columns `groups` of `[outputs, groups]` as `[panels × groups, NR]`. The last panel is padded by
/// repeating its last output.
pub fn by_panel_and_group<T: Pod>(values: ArrayView2<T>, groups: &[usize]) -> Vec<[T; NR]> {
    let mut items = vec![[T::zeroed(); NR]; values.nrows().div_ceil(NR) * groups.len()];
    for (panel, items) in items.chunks_mut(groups.len()).enumerate() {
        for output in 0..NR {
            let row = values.row((panel * NR + output).min(values.nrows() - 1));
            zip(&mut *items, groups).for_each(|(item, &group)| item[output] = row[group]);
        }
    }
    items
}

/// Encodes each scale in a byte, or returns `None` if `encode` refuses any of them.
fn try_encode<T: Pod>(scales: &[[f32; NR]], encode: impl Fn(f32) -> Option<T>) -> Option<Buffer<PerOutput<T>>> {
    let bytes: Vec<_> = scales.as_flattened().iter().copied().map(encode).collect::<Option<_>>()?;
    Some(Buffer::collect(bytes.as_chunks::<NR>().0.iter().copied().map(cast)))
}

fn to_i8(scale: f32) -> Option<i8> {
    let integer = scale as i8;
    (f32::from(integer) == scale).then_some(integer)
}

fn to_e8m0(scale: f32) -> Option<u8> {
    let byte = (scale.to_bits() >> 23) as u8;
    let is_exact = u32::from(byte) << 23 == scale.to_bits();
    is_exact.then_some(byte)
}

fn to_e4m3(scale: f32) -> Option<u8> {
    // Dividing by this changes an `f32`'s exponent bias to E4M3's, after which the subnormals line up too.
    let rebias = 2_f32.powi(127 - 7);
    let byte = ((scale / rebias).to_bits() >> 20) as u8 & 0x7f;
    let is_exact = f32::from_bits(u32::from(byte) << 20) * rebias == scale;
    is_exact.then_some(byte)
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

fn are_exact_in<E: Element + Into<f32>>(scales: &[[f32; NR]]) -> bool {
    scales.as_flattened().iter().all(|&scale| E::round_from(scale).into() == scale)
}

fn convert<E: Element>(scales: &[[f32; NR]]) -> Buffer<PerOutput<E>> {
    Buffer::collect(
        scales.iter().map(|&outputs| cast::<_, PerOutput<f32>>(outputs).map(|half| half.map(E::round_from))),
    )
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
