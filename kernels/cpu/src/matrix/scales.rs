//! The scales and zero points of a quantised matrix. Decoding reads them for every token, so they
//! are kept as small as they can be without loss, and widened as they are needed.

use std::iter::zip;
use std::ops::Range;

use bytemuck::{Pod, must_cast as cast};
use half::{bf16, f16};
use ndarray::ArrayView2;

use super::{Across, Columns, Quantized, WIDTH};
use crate::Element;
use crate::arena::Buffer;
use crate::isa::{CACHE_LINE, Simd};
use crate::lookahead::Lookahead;

pub struct Scales {
    /// For each strip and each of [`Columns::groups`].
    by_group: ByGroup,
    zeros: Option<Buffer<Across<i8>>>,
    /// For each group.
    factors: Box<[f32]>,
    /// For each block of FP8 codes, the exponent field of a power of two that multiplies its scale.
    pub exponents: Option<Buffer<Across<u8>>>,
}

enum ByGroup {
    /// The same for all of a strip's outputs, as in 128×128 blocks.
    Shared(Buffer<f32>),
    Bf16(Buffer<Across<bf16>>),
    F16(Buffer<Across<f16>>),
    F32(Buffer<Across<f32>>),
}

impl Scales {
    pub fn new(weight: &Quantized, columns: &Columns) -> Self {
        let scales = by_strip_and_group(weight.scales, columns);
        let by_group = if scales.iter().all(|across| across.iter().all(|&scale| scale == across[0])) {
            ByGroup::Shared(Buffer::collect(scales.iter().map(|across| across[0])))
        } else if holds::<bf16>(&scales) {
            ByGroup::Bf16(narrowed(&scales))
        } else if holds::<f16>(&scales) {
            ByGroup::F16(narrowed(&scales))
        } else {
            ByGroup::F32(narrowed(&scales))
        };
        let factor = |&group: &usize| weight.factors.map_or(1.0, |factors| factors[group]) * weight.encoding.step();
        Self {
            by_group,
            zeros: weight.zeros.map(|zeros| Buffer::collect(by_strip_and_group(zeros, columns).into_iter().map(cast))),
            factors: columns.groups.iter().map(factor).collect(),
            exponents: None,
        }
    }

    pub fn bytes(&self) -> usize {
        let by_group = match &self.by_group {
            ByGroup::Shared(all) => all.bytes(),
            ByGroup::Bf16(all) => all.bytes(),
            ByGroup::F16(all) => all.bytes(),
            ByGroup::F32(all) => all.bytes(),
        };
        let optional = self.zeros.as_ref().map_or(0, Buffer::bytes) + self.exponents.as_ref().map_or(0, Buffer::bytes);
        by_group + optional + size_of_val(&*self.factors)
    }

    /// Writes the scales of some blocks of a strip, for each of their [`Columns::spans_per_block`].
    #[inline(always)]
    pub fn widen<S: Simd>(
        &self,
        simd: S,
        columns: &Columns,
        strip: usize,
        blocks: Range<usize>,
        out: &mut [Across<f32>],
    ) {
        let (groups, count) = (columns.groups_of(blocks.clone()), columns.groups.len());
        match &self.by_group {
            ByGroup::Shared(all) => {
                simd.prefetch(
                    all[strip * count + groups[0] as usize..].as_ptr().cast::<u8>().wrapping_add(2 * CACHE_LINE),
                );
                for (out, &group) in zip(&mut *out, groups) {
                    let scale = all[strip * count + group as usize] * self.factors[group as usize];
                    *out = [simd.to_array(simd.splat(scale)); 2];
                }
            }
            ByGroup::Bf16(all) => self.widen_groups(simd, &all[strip * count..], groups, out),
            ByGroup::F16(all) => self.widen_groups(simd, &all[strip * count..], groups, out),
            ByGroup::F32(all) => self.widen_groups(simd, &all[strip * count..], groups, out),
        }
        if let Some(all) = &self.exponents {
            let own = &all[strip * columns.blocks()..][blocks];
            prefetch_after(simd, own);
            for (spans, exponents) in zip(out.chunks_exact_mut(columns.spans_per_block), own) {
                for span in spans {
                    for (scales, exponents) in zip(span, exponents) {
                        *scales = simd.to_array(simd.mul(simd.load(scales), simd.load_exponents(exponents)));
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn widen_groups<S: Simd, E: Element>(
        &self,
        simd: S,
        scales: &[Across<E>],
        groups: &[u32],
        out: &mut [Across<f32>],
    ) {
        prefetch_after(simd, used(scales, groups));
        for (out, &group) in zip(out, groups) {
            for (out, scales) in zip(out, &scales[group as usize]) {
                *out = simd.to_array(simd.mul(E::load(simd, scales), simd.splat(self.factors[group as usize])));
            }
        }
    }

    /// As [`Scales::widen`], for the zero points. Returns none if there are none.
    #[inline(always)]
    pub fn widen_zeros<'a, S: Simd>(
        &self,
        simd: S,
        columns: &Columns,
        strip: usize,
        blocks: Range<usize>,
        out: &'a mut [Across<f32>],
    ) -> &'a [Across<f32>] {
        let Some(all) = &self.zeros else { return &[] };
        let (zeros, groups) = (&all[strip * columns.groups.len()..], columns.groups_of(blocks));
        prefetch_after(simd, used(zeros, groups));
        for (out, &group) in zip(&mut *out, groups) {
            for (out, zeros) in zip(out, &zeros[group as usize]) {
                *out = simd.to_array(simd.load_i8(zeros));
            }
        }
        out
    }
}

/// `values` is `[outputs, groups]`. A last strip's padding repeats its last output.
fn by_strip_and_group<T: Pod>(values: ArrayView2<T>, columns: &Columns) -> Vec<[T; WIDTH]> {
    let across = |first: usize, group| std::array::from_fn(|i| values[[(first + i).min(values.nrows() - 1), group]]);
    let strips = (0..values.nrows()).step_by(WIDTH);
    strips.flat_map(|first| columns.groups.iter().map(move |&group| across(first, group))).collect()
}

fn holds<E: Element + Into<f32>>(scales: &[[f32; WIDTH]]) -> bool {
    scales.as_flattened().iter().all(|&scale| E::narrow(scale).into() == scale)
}

fn narrowed<E: Element>(scales: &[[f32; WIDTH]]) -> Buffer<Across<E>> {
    Buffer::collect(scales.iter().map(|&across| cast::<_, Across<f32>>(across).map(|half| half.map(E::narrow))))
}

/// `groups` ascends.
#[inline(always)]
fn used<'a, T>(by_group: &'a [T], groups: &[u32]) -> &'a [T] {
    &by_group[groups[0] as usize..=groups[groups.len() - 1] as usize]
}

/// What follows is needed next, and is too little for the hardware to notice.
#[inline(always)]
fn prefetch_after<S: Simd, T>(simd: S, items: &[T]) {
    Lookahead::new(items.as_ptr_range().end.cast(), 3 * size_of_val(items)).advance(simd);
}
