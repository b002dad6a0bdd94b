//! The scales and zero points of a quantised matrix. Decoding reads them for every token, so they
//! are kept as small as they can be without loss, and widened as they are needed.

use std::iter::zip;

use bytemuck::{Pod, must_cast as cast};
use half::{bf16, f16};
use ndarray::ArrayView2;

use super::{Across, Columns, Quantized, WIDTH, load_across, store_across};
use crate::Element;
use crate::isa::{Cache, Simd};
use crate::runtime::arena::Buffer;
use crate::runtime::prefetch::Lookahead;

const GROUPS_AHEAD: usize = 32;
/// An E4M3 byte, shifted into an `f16`, is this many times too small.
const E4M3_IN_F16: f32 = 256.0;

pub struct Scales {
    /// For each strip and each of [`Columns::groups`].
    by_group: ByGroup,
    zeros: Option<Buffer<Across<i8>>>,
    /// For each span, the index of its group, and the factor.
    spans: Box<[(u32, f32)]>,
    /// For each block of FP8 codes, the exponent field of a power of two that multiplies its scale.
    pub exponents: Option<Buffer<Across<u8>>>,
}

enum ByGroup {
    /// The same for all of a strip's outputs, as in 128×128 blocks.
    Shared(Buffer<f32>),
    /// Powers of two, as in the MX formats.
    E8M0(Buffer<Across<u8>>),
    /// As in NVFP4. The factors make up for [`E4M3_IN_F16`].
    E4M3(Buffer<Across<u8>>),
    Bf16(Buffer<Across<bf16>>),
    F16(Buffer<Across<f16>>),
    F32(Buffer<Across<f32>>),
}

impl Scales {
    pub fn new(weight: &Quantized, columns: &Columns) -> Self {
        let scales = by_strip_and_group(weight.scales, columns);
        let by_group = if scales.iter().all(|across| across.iter().all(|&scale| scale == across[0])) {
            ByGroup::Shared(Buffer::collect(scales.iter().map(|across| across[0])))
        } else if let Some(bytes) = in_bytes(&scales, to_e8m0) {
            ByGroup::E8M0(bytes)
        } else if let Some(bytes) = in_bytes(&scales, to_e4m3) {
            ByGroup::E4M3(bytes)
        } else if holds::<bf16>(&scales) {
            ByGroup::Bf16(narrowed(&scales))
        } else if holds::<f16>(&scales) {
            ByGroup::F16(narrowed(&scales))
        } else {
            ByGroup::F32(narrowed(&scales))
        };
        let step = weight.encoding.step() * if matches!(by_group, ByGroup::E4M3(_)) { E4M3_IN_F16 } else { 1.0 };
        let factor = |group: u32| weight.factors.map_or(1.0, |all| all[columns.groups[group as usize]]) * step;
        Self {
            by_group,
            zeros: weight.zeros.map(|zeros| Buffer::collect(by_strip_and_group(zeros, columns).into_iter().map(cast))),
            spans: columns.group_of_span.iter().map(|&group| (group, factor(group))).collect(),
            exponents: None,
        }
    }

    pub fn bytes(&self) -> usize {
        let by_group = match &self.by_group {
            ByGroup::Shared(all) => all.bytes(),
            ByGroup::E8M0(all) | ByGroup::E4M3(all) => all.bytes(),
            ByGroup::Bf16(all) => all.bytes(),
            ByGroup::F16(all) => all.bytes(),
            ByGroup::F32(all) => all.bytes(),
        };
        let optional = self.zeros.as_ref().map_or(0, Buffer::bytes) + self.exponents.as_ref().map_or(0, Buffer::bytes);
        by_group + optional + size_of_val(&*self.spans)
    }

    #[inline(always)]
    pub fn of_strip<'a>(&'a self, columns: &'a Columns, strip: usize) -> StripScales<'a> {
        let groups = strip * columns.groups.len()..(strip + 1) * columns.groups.len();
        StripScales {
            by_group: match &self.by_group {
                ByGroup::Shared(all) => StripGroups::Shared(&all[groups.clone()]),
                ByGroup::E8M0(all) => StripGroups::E8M0(&all[groups.clone()]),
                ByGroup::E4M3(all) => StripGroups::E4M3(&all[groups.clone()]),
                ByGroup::Bf16(all) => StripGroups::Bf16(&all[groups.clone()]),
                ByGroup::F16(all) => StripGroups::F16(&all[groups.clone()]),
                ByGroup::F32(all) => StripGroups::F32(&all[groups.clone()]),
            },
            zeros: self.zeros.as_ref().map(|all| &all[groups]),
            spans: &self.spans,
            exponents: self.exponents.as_ref().map(|all| &all[strip * columns.blocks()..]),
            span_shift: columns.spans_per_block.ilog2(),
        }
    }
}

/// The scales and zero points of each span of some blocks.
pub trait Grid {
    fn scales<S: Simd>(&self, simd: S, span: usize) -> [S::Floats; 2];
    fn zeros<S: Simd>(&self, simd: S, span: usize) -> Option<[S::Floats; 2]>;
}

/// One strip's part of [`Scales`].
pub struct StripScales<'a> {
    by_group: StripGroups<'a>,
    zeros: Option<&'a [Across<i8>]>,
    spans: &'a [(u32, f32)],
    exponents: Option<&'a [Across<u8>]>,
    /// From a span to its block.
    span_shift: u32,
}

enum StripGroups<'a> {
    Shared(&'a [f32]),
    E8M0(&'a [Across<u8>]),
    E4M3(&'a [Across<u8>]),
    Bf16(&'a [Across<bf16>]),
    F16(&'a [Across<f16>]),
    F32(&'a [Across<f32>]),
}

impl Grid for StripScales<'_> {
    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, span: usize) -> [S::Floats; 2] {
        let (group, factor) = (self.spans[span].0 as usize, self.spans[span].1);
        let mut scales = match self.by_group {
            StripGroups::Shared(all) => [simd.splat(*read_on(simd, all, group)); 2],
            StripGroups::E8M0(all) => load_e8m0(simd, read_on(simd, all, group)),
            StripGroups::E4M3(all) => load_e4m3(simd, read_on(simd, all, group)),
            StripGroups::Bf16(all) => load_across(simd, read_on(simd, all, group)),
            StripGroups::F16(all) => load_across(simd, read_on(simd, all, group)),
            StripGroups::F32(all) => load_across(simd, read_on(simd, all, group)),
        };
        for scales in &mut scales {
            *scales = simd.mul(*scales, simd.splat(factor));
        }
        if let Some(all) = self.exponents {
            for (scales, exponents) in zip(&mut scales, load_e8m0(simd, read_on(simd, all, span >> self.span_shift))) {
                *scales = simd.mul(*scales, exponents);
            }
        }
        scales
    }

    #[inline(always)]
    fn zeros<S: Simd>(&self, simd: S, span: usize) -> Option<[S::Floats; 2]> {
        let [left, right] = read_on(simd, self.zeros?, self.spans[span].0 as usize);
        Some([simd.load_i8(left), simd.load_i8(right)])
    }
}

impl StripScales<'_> {
    /// Fills `scales` with those of the spans from `first` on, and `zeros` too if there are any.
    #[inline(always)]
    pub fn widen<'a, S: Simd>(
        &self,
        simd: S,
        first: usize,
        scales: &'a mut [Across<f32>],
        zeros: &'a mut [Across<f32>],
    ) -> Widened<'a> {
        for (span, (scales, zeros)) in zip(first.., zip(&mut *scales, &mut *zeros)) {
            *scales = store_across(simd, self.scales(simd, span));
            if let Some(widened) = self.zeros(simd, span) {
                *zeros = store_across(simd, widened);
            }
        }
        Widened { scales, zeros: self.zeros.and(Some(zeros)) }
    }
}

pub struct Widened<'a> {
    scales: &'a [Across<f32>],
    zeros: Option<&'a [Across<f32>]>,
}

impl Grid for Widened<'_> {
    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, span: usize) -> [S::Floats; 2] {
        load_across(simd, &self.scales[span])
    }

    #[inline(always)]
    fn zeros<S: Simd>(&self, simd: S, span: usize) -> Option<[S::Floats; 2]> {
        Some(load_across(simd, &self.zeros?[span]))
    }
}

/// `values` is `[outputs, groups]`. A last strip's padding repeats its last output.
fn by_strip_and_group<T: Pod>(values: ArrayView2<T>, columns: &Columns) -> Vec<[T; WIDTH]> {
    let across = |first: usize, group| std::array::from_fn(|i| values[[(first + i).min(values.nrows() - 1), group]]);
    let strips = (0..values.nrows()).step_by(WIDTH);
    strips.flat_map(|first| columns.groups.iter().map(move |&group| across(first, group))).collect()
}

/// None unless `encode` takes every scale.
fn in_bytes(scales: &[[f32; WIDTH]], encode: impl Fn(f32) -> Option<u8>) -> Option<Buffer<Across<u8>>> {
    let bytes: Vec<_> = scales.as_flattened().iter().copied().map(encode).collect::<Option<_>>()?;
    Some(Buffer::collect(bytes.as_chunks::<WIDTH>().0.iter().copied().map(cast)))
}

fn to_e8m0(scale: f32) -> Option<u8> {
    let byte = (scale.to_bits() >> 23) as u8;
    (u32::from(byte) << 23 == scale.to_bits()).then_some(byte)
}

fn to_e4m3(scale: f32) -> Option<u8> {
    // From the bias of an `f32`'s exponent to E4M3's. Its subnormals then line up too.
    let rebias = 2_f32.powi(127 - 7);
    let byte = ((scale / rebias).to_bits() >> 20) as u8 & 0x7f;
    (f32::from_bits(u32::from(byte) << 20) * rebias == scale).then_some(byte)
}

#[inline(always)]
fn load_e8m0<S: Simd>(simd: S, [left, right]: &Across<u8>) -> [S::Floats; 2] {
    [simd.load_exponents(left), simd.load_exponents(right)]
}

#[inline(always)]
fn load_e4m3<S: Simd>(simd: S, bytes: &Across<u8>) -> [S::Floats; 2] {
    let mut halves = Across::default();
    for (half, &byte) in zip(halves.as_flattened_mut(), bytes.as_flattened()) {
        *half = f16::from_bits(u16::from(byte) << 7);
    }
    load_across(simd, &halves)
}

fn holds<E: Element + Into<f32>>(scales: &[[f32; WIDTH]]) -> bool {
    scales.as_flattened().iter().all(|&scale| E::narrow(scale).into() == scale)
}

fn narrowed<E: Element>(scales: &[[f32; WIDTH]]) -> Buffer<Across<E>> {
    Buffer::collect(scales.iter().map(|&across| cast::<_, Across<f32>>(across).map(|half| half.map(E::narrow))))
}

/// An item of those that are read in order, but too slowly for the hardware to prefetch them.
#[inline(always)]
fn read_on<S: Simd, T>(simd: S, items: &[T], index: usize) -> &T {
    let ahead = items.as_ptr().wrapping_add(index + GROUPS_AHEAD);
    Lookahead::new(Cache::L1, ahead.cast(), size_of::<T>()).advance(simd);
    &items[index]
}
