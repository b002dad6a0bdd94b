//! Packing one level of a matrix's scales: reading them panel by panel, and choosing the type to store them in.
//!
//! An expert that is read from disk is packed while a step waits, so every loop here runs over whole vectors.

use std::iter::zip;

use bytemuck::{Pod, must_cast as cast};
use half::{bf16, f16};

use super::bit_field::PackedValues;
use super::block::{NR, PerOutput, load_per_output, store_per_output};
use super::scale_storage::{Spacing, StoredScales};
use super::unpacked::{FloatType, Floats};
use crate::engine::Engine;
use crate::isa::{LANES, Simd, dispatch};
use crate::math::{ROUNDING_OFFSET, sortable_bits};
use crate::runtime::arena::Buffer;
use crate::runtime::scratch::with_packing_scratch;

/// Rearranges the columns `groups` of `[outputs, groups]` as `[panels × groups, NR]`. The last panel is padded by
/// repeating its last output.
pub fn by_panel_and_group(engine: &Engine, values: &PackedValues, groups: &[usize]) -> Vec<[u32; NR]> {
    let reader = values.value_reader(groups.iter().copied().map(Some));
    let mut items = vec![[0; NR]; values.nrows().div_ceil(NR) * groups.len()];
    engine.pool.for_each(items.chunks_mut(groups.len()).enumerate(), |(panel, items)| {
        with_packing_scratch(|scratch| {
            dispatch!(engine.isa, |simd| {
                let panel = reader.load(simd, panel, scratch);
                for (index, item) in items.iter_mut().enumerate() {
                    *item = panel.values(simd, index);
                }
            })
        })
    });
    items
}

/// Works as [`by_panel_and_group`] does, for floats. It clears `are_finite` if one is infinite or NaN.
pub fn read_scales(engine: &Engine, scales: &Floats, groups: &[usize], are_finite: &mut bool) -> Vec<[f32; NR]> {
    let mut items = by_panel_and_group(engine, &scales.bits, groups);
    dispatch!(engine.isa, |simd| {
        match scales.float_type {
            FloatType::F32 => {}
            FloatType::Bf16 => items.as_flattened_mut().iter_mut().for_each(|bits| *bits <<= 16),
            FloatType::F16 => {
                for item in &mut items {
                    *item = cast(widen_f16(simd, map_outputs(item, |bits| bits as u16)));
                }
            }
        }
        let largest = items.as_flattened().iter().fold(0, |largest, bits| largest.max(bits & !(1 << 31)));
        *are_finite &= largest < f32::INFINITY.to_bits();
    });
    bytemuck::cast_vec(items)
}

/// Stores scales in the smallest type that holds all of them exactly.
pub fn store_scales(engine: &Engine, scales: &[[f32; NR]]) -> StoredScales {
    dispatch!(engine.isa, |simd| {
        if scales.iter().all(|outputs| are_equal(outputs, &[outputs[0]; NR])) {
            StoredScales::Shared(Buffer::collect(scales.iter().map(|outputs| outputs[0])))
        } else if let Some(spacing) = fitting_spacing(scales) {
            let mut items = Buffer::<[u8; LANES]>::uninitialized(scales.len());
            for (item, outputs) in zip(&mut *items, scales) {
                let [left, right]: PerOutput<i32> = cast(map_outputs(outputs, |scale| nibble(spacing, scale)));
                zip(item, zip(left, right)).for_each(|(byte, (low, high))| *byte = (low | high << 4) as u8);
            }
            StoredScales::Nibbles { items, spacing }
        } else if let Some(items) = try_encode(scales, to_i8, |codes| map_outputs(&codes, f32::from)) {
            StoredScales::I8(items)
        } else if let Some(items) = try_encode(scales, to_e8m0, |codes| map_outputs(&codes, from_e8m0)) {
            StoredScales::E8M0(items)
        } else if let Some(items) = try_encode(scales, to_e4m3, |codes| map_outputs(&codes, from_e4m3)) {
            StoredScales::E4M3(items)
        } else if let Some(items) = try_encode(scales, to_bf16, |codes| map_outputs(&codes, from_bf16)) {
            StoredScales::Bf16(items)
        } else if let Some(items) = try_encode(
            scales,
            to_f16,
            #[inline(always)]
            |codes| widen_f16(simd, cast(codes)),
        ) {
            StoredScales::F16(items)
        } else {
            StoredScales::F32(Buffer::collect(scales.iter().copied().map(cast)))
        }
    })
}

/// Works as `array::map` does, which the compiler does not always inline.
#[inline(always)]
fn map_outputs<T: Copy, U: Pod>(values: &[T; NR], convert: impl Fn(T) -> U) -> [U; NR] {
    let mut converted = [U::zeroed(); NR];
    zip(&mut converted, values).for_each(|(out, &value)| *out = convert(value));
    converted
}

#[inline(always)]
fn are_equal(a: &[f32; NR], b: &[f32; NR]) -> bool {
    zip(a, b).fold(true, |all, (a, b)| all & (a == b))
}

#[inline(always)]
fn widen_f16<S: Simd>(simd: S, bits: [u16; NR]) -> [f32; NR] {
    cast(store_per_output(simd, load_per_output::<S, f16>(simd, &cast(bits))))
}

/// Encodes each scale, or returns `None` if one does not decode to itself.
#[inline(always)]
fn try_encode<T: Pod>(
    scales: &[[f32; NR]],
    encode: impl Fn(f32) -> T,
    decode: impl Fn([T; NR]) -> [f32; NR],
) -> Option<Buffer<PerOutput<T>>> {
    for outputs in scales {
        if !are_equal(outputs, &decode(map_outputs(outputs, &encode))) {
            return None;
        }
    }
    let mut items = Buffer::uninitialized(scales.len());
    for (item, outputs) in zip(&mut *items, scales) {
        *item = cast(map_outputs(outputs, &encode));
    }
    Some(items)
}

/// Returns the spacing of the two lowest of `scales`, if it has each of them exactly.
#[inline(always)]
fn fitting_spacing(scales: &[[f32; NR]]) -> Option<Spacing> {
    let first = lowest_above(scales, f32::NEG_INFINITY);
    let spacing = Spacing { first, step: lowest_above(scales, first) - first };
    // Only some instruction sets fuse the multiplication with the addition, so both ways must be exact.
    let is_same_fused = |n| f32::mul_add(n, spacing.step, first) == n * spacing.step + first;
    if !(0..16_u8).map(f32::from).all(is_same_fused) {
        return None;
    }
    for outputs in scales {
        if !are_equal(outputs, &map_outputs(outputs, |scale| nibble(spacing, scale) as f32 * spacing.step + first)) {
            return None;
        }
    }
    Some(spacing)
}

#[inline(always)]
fn lowest_above(scales: &[[f32; NR]], floor: f32) -> f32 {
    // They are compared as integers, because the compiler may reorder, and so vectorise, an integer minimum.
    let mut lowest = sortable_bits(f32::INFINITY.to_bits() as i32);
    for &scale in scales.as_flattened() {
        lowest = lowest.min(if scale > floor { sortable_bits(scale.to_bits() as i32) } else { i32::MAX });
    }
    f32::from_bits(sortable_bits(lowest) as u32)
}

#[inline(always)]
fn nibble(spacing: Spacing, scale: f32) -> i32 {
    ((scale - spacing.first) / spacing.step + ROUNDING_OFFSET).to_bits() as i32 & 15
}

// Each encoder below is right for a scale that its type holds exactly, and may give anything for any other.

#[inline(always)]
fn to_i8(scale: f32) -> i8 {
    (scale + ROUNDING_OFFSET).to_bits() as i8
}

#[inline(always)]
fn to_e8m0(scale: f32) -> u8 {
    (scale.to_bits() >> 23) as u8
}

#[inline(always)]
fn from_e8m0(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte) << 23)
}

/// Dividing by this changes an `f32`'s exponent bias to E4M3's, after which the subnormals line up too.
const E4M3_REBIAS: f32 = (1_u128 << (127 - 7)) as f32;

#[inline(always)]
fn to_e4m3(scale: f32) -> u8 {
    ((scale / E4M3_REBIAS).to_bits() >> 20) as u8 & 0x7f
}

#[inline(always)]
fn from_e4m3(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte) << 20) * E4M3_REBIAS
}

#[inline(always)]
fn to_bf16(scale: f32) -> bf16 {
    bf16::from_bits((scale.to_bits() >> 16) as u16)
}

#[inline(always)]
fn from_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
fn to_f16(scale: f32) -> f16 {
    // The last place of 0.5 is the smallest subnormal `f16`.
    let subnormal = (scale.abs() + 0.5).to_bits();
    let normal = (scale.to_bits() >> 13).wrapping_sub((127 - 15) << 10);
    let magnitude = if scale.abs() < f16::MIN_POSITIVE.to_f32_const() { subnormal } else { normal };
    f16::from_bits((magnitude & 0x7fff | scale.to_bits() >> 16 & 0x8000) as u16)
}
