//! The scales of a quantised matrix. Decoding reads them for every token, so they are kept as small
//! as they can be without loss, and widened a strip at a time.

use std::iter::zip;

use half::bf16;
use ndarray::ArrayView2;

use super::tile::Lookahead;
use super::{Across, Columns, WIDTH};
use crate::Element;
use crate::arena::Buffer;
use crate::isa::Simd;

pub struct Scales {
    /// For each strip and each of [`Columns::groups`].
    by_group: ByGroup,
    /// For each block of FP8 codes, the exponent field of a power of two that multiplies its scale.
    pub exponents: Option<Buffer<Across<u8>>>,
}

enum ByGroup {
    /// The same for all of a strip's outputs, as in 128×128 blocks.
    Shared(Buffer<f32>),
    Bf16(Buffer<Across<bf16>>),
    F32(Buffer<Across<f32>>),
}

impl Scales {
    /// `scales` is `[outputs, groups]`.
    pub fn new(scales: ArrayView2<f32>, columns: &Columns) -> Self {
        let across = |strip: usize, group: usize| -> [f32; WIDTH] {
            std::array::from_fn(|place| scales[[(strip * WIDTH + place).min(scales.nrows() - 1), group]])
        };
        let strips = 0..scales.nrows().div_ceil(WIDTH);
        let all: Vec<_> =
            strips.flat_map(|strip| columns.groups.iter().map(move |&group| across(strip, group))).collect();
        let by_group = if all.iter().all(|across| across.iter().all(|&scale| scale == across[0])) {
            ByGroup::Shared(Buffer::collect(all.iter().map(|across| across[0])))
        } else if all.as_flattened().iter().all(|&scale| bf16::from_f32(scale).to_f32() == scale) {
            ByGroup::Bf16(narrowed(&all))
        } else {
            ByGroup::F32(narrowed(&all))
        };
        Self { by_group, exponents: None }
    }

    /// Writes the scales of each of `strip`'s blocks.
    #[inline(always)]
    pub fn widen<S: Simd>(&self, simd: S, columns: &Columns, strip: usize, out: &mut [Across<f32>]) {
        let groups = columns.groups.len();
        match &self.by_group {
            ByGroup::Shared(all) => {
                let scales = of_strip(simd, all, strip, groups);
                for (out, &group) in zip(&mut *out, &columns.group_of_block) {
                    *out = [simd.to_array(simd.splat(scales[group as usize])); 2];
                }
            }
            ByGroup::Bf16(all) => widen_groups(simd, of_strip(simd, all, strip, groups), columns, out),
            ByGroup::F32(all) => widen_groups(simd, of_strip(simd, all, strip, groups), columns, out),
        }
        if let Some(all) = &self.exponents {
            for (out, exponents) in zip(out, of_strip(simd, all, strip, columns.blocks())) {
                for (scale, &exponent) in zip(out.as_flattened_mut(), exponents.as_flattened()) {
                    *scale *= f32::from_bits(u32::from(exponent) << 23);
                }
            }
        }
    }
}

fn narrowed<E: Element>(all: &[[f32; WIDTH]]) -> Buffer<Across<E>> {
    Buffer::collect(
        all.iter().map(|&across| bytemuck::must_cast::<_, Across<f32>>(across).map(|half| half.map(E::narrow))),
    )
}

/// Also prefetches the next strip's, which are too few for the hardware to notice.
#[inline(always)]
fn of_strip<S: Simd, T>(simd: S, all: &[T], strip: usize, len: usize) -> &[T] {
    let own = &all[strip * len..][..len];
    let next = own.as_ptr_range().end.cast::<u8>();
    Lookahead::new(next..next.wrapping_add(size_of_val(own)), 1).advance(simd);
    own
}

#[inline(always)]
fn widen_groups<S: Simd, E: Element>(simd: S, scales: &[Across<E>], columns: &Columns, out: &mut [Across<f32>]) {
    for (out, &group) in zip(out, &columns.group_of_block) {
        let [left, right] = &scales[group as usize];
        *out = [simd.to_array(E::load(simd, left)), simd.to_array(E::load(simd, right))];
    }
}
