//! The scales and zero points of a quantised matrix.
//!
//! Decoding reads them for every token, so they are stored in the smallest type that holds them exactly, and widened
//! to `f32` as they are needed.

use std::iter::zip;

use bytemuck::{Pod, must_cast as cast};
use half::{bf16, f16};
use ndarray::ArrayView2;

use super::block::{NR, PerOutput, load_per_output, store_per_output};
use super::k_layout::KLayout;
use super::unpacked::QuantizedMatrix;
use crate::element::Element;
use crate::isa::{CacheLevel, Simd};
use crate::runtime::arena::Buffer;
use crate::runtime::prefetch::Prefetcher;

/// How many groups ahead scales and zero points are prefetched.
const PREFETCH_DISTANCE: usize = 32;
/// An E4M3 byte that is shifted into the fields of an `f16` must be multiplied by this, as the exponent biases differ.
const E4M3_TO_F16_FACTOR: f32 = 256.0;

/// The packed scales and zero points of a matrix. Both have an entry for each panel and each of [`KLayout::groups`].
pub struct Scales {
    group_scales: GroupScales,
    zeros: Option<Buffer<PerOutput<i8>>>,
    sub_blocks: Box<[SubBlock]>,
    /// For each block of FP8 codes, the E8M0 factor that undoes its normalisation.
    pub fp8_exponents: Option<Buffer<PerOutput<u8>>>,
}

/// The scaling of one sub-block, which is the same in every panel.
#[derive(Clone, Copy)]
struct SubBlock {
    /// An index into [`KLayout::groups`].
    group: u32,
    /// A factor that multiplies the group's scales.
    factor: f32,
}

/// The groups' scales, in their storage type.
enum GroupScales {
    /// One scale for all of a panel's outputs, as with 128×128 blocks.
    Shared(Buffer<f32>),
    /// Powers of two, as in the MX formats.
    E8M0(Buffer<PerOutput<u8>>),
    /// Non-negative E4M3, as in NVFP4. The sub-blocks' factors include [`E4M3_TO_F16_FACTOR`].
    E4M3(Buffer<PerOutput<u8>>),
    Bf16(Buffer<PerOutput<bf16>>),
    F16(Buffer<PerOutput<f16>>),
    F32(Buffer<PerOutput<f32>>),
}

impl GroupScales {
    /// Stores `scales` in the smallest type that holds all of them exactly.
    fn new(scales: &[[f32; NR]]) -> Self {
        if scales.iter().all(|outputs| outputs.iter().all(|&scale| scale == outputs[0])) {
            Self::Shared(Buffer::collect(scales.iter().map(|outputs| outputs[0])))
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
}

impl Scales {
    pub fn new(weight: &QuantizedMatrix, k_layout: &KLayout) -> Self {
        let group_scales = GroupScales::new(&by_panel_and_group(weight.scales, k_layout));
        let storage_factor = if matches!(group_scales, GroupScales::E4M3(_)) { E4M3_TO_F16_FACTOR } else { 1.0 };
        let common_factor = weight.encoding.step() * storage_factor;
        let sub_block = |&group: &u32| {
            let group_factor = weight.factors.map_or(1.0, |factors| factors[k_layout.groups[group as usize]]);
            SubBlock { group, factor: group_factor * common_factor }
        };
        Self {
            group_scales,
            zeros: weight.zeros.map(|zeros| Buffer::collect(by_panel_and_group(zeros, k_layout).into_iter().map(cast))),
            sub_blocks: k_layout.group_of_sub_block.iter().map(sub_block).collect(),
            fp8_exponents: None,
        }
    }

    pub fn num_bytes(&self) -> usize {
        let scale_bytes = match &self.group_scales {
            GroupScales::Shared(scales) => scales.num_bytes(),
            GroupScales::E8M0(scales) | GroupScales::E4M3(scales) => scales.num_bytes(),
            GroupScales::Bf16(scales) => scales.num_bytes(),
            GroupScales::F16(scales) => scales.num_bytes(),
            GroupScales::F32(scales) => scales.num_bytes(),
        };
        let zero_bytes = self.zeros.as_ref().map_or(0, Buffer::num_bytes);
        let exponent_bytes = self.fp8_exponents.as_ref().map_or(0, Buffer::num_bytes);
        scale_bytes + zero_bytes + exponent_bytes + size_of_val(&*self.sub_blocks)
    }

    #[inline(always)]
    pub fn of_panel<'a>(&'a self, k_layout: &'a KLayout, panel: usize) -> PanelScales<'a> {
        let groups = panel * k_layout.groups.len()..(panel + 1) * k_layout.groups.len();
        PanelScales {
            group_scales: match &self.group_scales {
                GroupScales::Shared(scales) => GroupScalesSlice::Shared(&scales[groups.clone()]),
                GroupScales::E8M0(scales) => GroupScalesSlice::E8M0(&scales[groups.clone()]),
                GroupScales::E4M3(scales) => GroupScalesSlice::E4M3(&scales[groups.clone()]),
                GroupScales::Bf16(scales) => GroupScalesSlice::Bf16(&scales[groups.clone()]),
                GroupScales::F16(scales) => GroupScalesSlice::F16(&scales[groups.clone()]),
                GroupScales::F32(scales) => GroupScalesSlice::F32(&scales[groups.clone()]),
            },
            zeros: self.zeros.as_ref().map(|zeros| &zeros[groups]),
            sub_blocks: &self.sub_blocks,
            fp8_exponents: self.fp8_exponents.as_ref().map(|exponents| &exponents[panel * k_layout.num_blocks()..]),
            log2_sub_blocks_per_block: k_layout.sub_blocks_per_block.ilog2(),
        }
    }
}

/// A reader that loads the scales and zero points of a panel's sub-blocks into registers.
pub trait ScaleReader {
    fn scales<S: Simd>(&self, simd: S, sub_block: usize) -> [S::Floats; 2];
    fn zeros<S: Simd>(&self, simd: S, sub_block: usize) -> Option<[S::Floats; 2]>;
}

/// One panel's part of [`Scales`], which is widened as it is read.
pub struct PanelScales<'a> {
    group_scales: GroupScalesSlice<'a>,
    zeros: Option<&'a [PerOutput<i8>]>,
    sub_blocks: &'a [SubBlock],
    fp8_exponents: Option<&'a [PerOutput<u8>]>,
    log2_sub_blocks_per_block: u32,
}

/// A borrowed part of [`GroupScales`].
enum GroupScalesSlice<'a> {
    Shared(&'a [f32]),
    E8M0(&'a [PerOutput<u8>]),
    E4M3(&'a [PerOutput<u8>]),
    Bf16(&'a [PerOutput<bf16>]),
    F16(&'a [PerOutput<f16>]),
    F32(&'a [PerOutput<f32>]),
}

impl ScaleReader for PanelScales<'_> {
    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, sub_block: usize) -> [S::Floats; 2] {
        let group = self.sub_blocks[sub_block].group as usize;
        let factor = self.sub_blocks[sub_block].factor;
        let mut scales = match self.group_scales {
            GroupScalesSlice::Shared(stored) => [simd.splat(*get_and_prefetch(simd, stored, group)); 2],
            GroupScalesSlice::E8M0(stored) => load_e8m0(simd, get_and_prefetch(simd, stored, group)),
            GroupScalesSlice::E4M3(stored) => load_e4m3(simd, get_and_prefetch(simd, stored, group)),
            GroupScalesSlice::Bf16(stored) => load_per_output(simd, get_and_prefetch(simd, stored, group)),
            GroupScalesSlice::F16(stored) => load_per_output(simd, get_and_prefetch(simd, stored, group)),
            GroupScalesSlice::F32(stored) => load_per_output(simd, get_and_prefetch(simd, stored, group)),
        };
        for scales in &mut scales {
            *scales = simd.mul(*scales, simd.splat(factor));
        }
        if let Some(exponents) = self.fp8_exponents {
            let block = sub_block >> self.log2_sub_blocks_per_block;
            for (scales, steps) in zip(&mut scales, load_e8m0(simd, get_and_prefetch(simd, exponents, block))) {
                *scales = simd.mul(*scales, steps);
            }
        }
        scales
    }

    #[inline(always)]
    fn zeros<S: Simd>(&self, simd: S, sub_block: usize) -> Option<[S::Floats; 2]> {
        let [left, right] = get_and_prefetch(simd, self.zeros?, self.sub_blocks[sub_block].group as usize);
        Some([simd.load_i8(left), simd.load_i8(right)])
    }
}

impl PanelScales<'_> {
    /// Widens the scales from `first_sub_block` on into `scales`, and the zero points, if there are any, into `zeros`.
    #[inline(always)]
    pub fn widen<'a, S: Simd>(
        &self,
        simd: S,
        first_sub_block: usize,
        scales: &'a mut [PerOutput<f32>],
        zeros: &'a mut [PerOutput<f32>],
    ) -> WidenedScales<'a> {
        for (sub_block, (scales, zeros)) in zip(first_sub_block.., zip(&mut *scales, &mut *zeros)) {
            *scales = store_per_output(simd, self.scales(simd, sub_block));
            if let Some(widened) = self.zeros(simd, sub_block) {
                *zeros = store_per_output(simd, widened);
            }
        }
        WidenedScales { scales, zeros: self.zeros.and(Some(zeros)) }
    }
}

/// The scales and zero points of some sub-blocks as `f32`, widened once for all the rows of a GEMM.
pub struct WidenedScales<'a> {
    scales: &'a [PerOutput<f32>],
    zeros: Option<&'a [PerOutput<f32>]>,
}

impl ScaleReader for WidenedScales<'_> {
    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, sub_block: usize) -> [S::Floats; 2] {
        load_per_output(simd, &self.scales[sub_block])
    }

    #[inline(always)]
    fn zeros<S: Simd>(&self, simd: S, sub_block: usize) -> Option<[S::Floats; 2]> {
        Some(load_per_output(simd, &self.zeros?[sub_block]))
    }
}

/// Rearranges `[outputs, groups]` as `[panels × groups, NR]`. The last panel is padded by repeating its last output.
fn by_panel_and_group<T: Pod>(values: ArrayView2<T>, k_layout: &KLayout) -> Vec<[T; NR]> {
    let last_output = values.nrows() - 1;
    let entry = |first: usize, group| std::array::from_fn(|i| values[[(first + i).min(last_output), group]]);
    let first_outputs = (0..values.nrows()).step_by(NR);
    first_outputs.flat_map(|first| k_layout.groups.iter().map(move |&group| entry(first, group))).collect()
}

/// Encodes each scale in a byte, or returns `None` if `encode` refuses any of them.
fn try_encode(scales: &[[f32; NR]], encode: impl Fn(f32) -> Option<u8>) -> Option<Buffer<PerOutput<u8>>> {
    let bytes: Vec<_> = scales.as_flattened().iter().copied().map(encode).collect::<Option<_>>()?;
    Some(Buffer::collect(bytes.as_chunks::<NR>().0.iter().copied().map(cast)))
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
fn load_e8m0<S: Simd>(simd: S, [left, right]: &PerOutput<u8>) -> [S::Floats; 2] {
    [simd.load_exponents(left), simd.load_exponents(right)]
}

/// Loads E4M3 scales, divided by [`E4M3_TO_F16_FACTOR`].
#[inline(always)]
fn load_e4m3<S: Simd>(simd: S, bytes: &PerOutput<u8>) -> [S::Floats; 2] {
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
fn get_and_prefetch<S: Simd, T>(simd: S, items: &[T], index: usize) -> &T {
    let ahead = items.as_ptr().wrapping_add(index + PREFETCH_DISTANCE);
    Prefetcher::new(CacheLevel::L1, ahead.cast(), size_of::<T>()).advance(simd);
    &items[index]
}
