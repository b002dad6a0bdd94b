//! Round-to-nearest quantisation of float weights, for `--quantize`. It gives the same codes and scales, bit for bit, as
//! the quantisers in `text_generation_server.weights.quantize`, which describe the rules.

use std::hint::black_box;
use std::iter::zip;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use half::bf16;
use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use crate::element::Element;
use crate::engine::Engine;
use crate::isa::{LANES, Simd, dispatch};
use crate::math::ROUNDING_OFFSET;
use crate::runtime::views::{slice, slice_mut};

const FP8_BLOCK: usize = 128;
const FP8_MAX: f32 = 448.0;
const GROUP_SIZE: usize = 32;
/// The rows in one task of a quantiser whose groups lie within a row.
const ROWS_PER_TASK: usize = 16;

type Group = [f32; GROUP_SIZE];

/// A quantiser.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quantizer {
    /// E4M3 codes, with a scale for each block of 128 × 128.
    Fp8Blocks,
    /// 8-bit integers, with a `bf16` scale for each 32 inputs.
    Int8Groups,
    /// 4-bit integers, with a `bf16` scale for each 32 inputs, which is fitted by least squares.
    Int4Groups,
}

impl Engine {
    /// Writes a byte for each weight to `codes`, and a scale for each block to `scales`. It returns false if a weight
    /// is infinite or NaN, and the results then mean nothing.
    pub fn quantize<E: Element>(
        &self,
        quantizer: Quantizer,
        weight: ArrayView2<E>,
        mut codes: ArrayViewMut2<u8>,
        mut scales: ArrayViewMut2<f32>,
    ) -> bool {
        let (block_rows, block_columns, task_rows) = match quantizer {
            Quantizer::Fp8Blocks => (FP8_BLOCK, FP8_BLOCK, FP8_BLOCK),
            Quantizer::Int8Groups | Quantizer::Int4Groups => (1, GROUP_SIZE, ROWS_PER_TASK),
        };
        assert_eq!(codes.dim(), weight.dim());
        assert_eq!(scales.dim(), (weight.nrows().div_ceil(block_rows), weight.ncols().div_ceil(block_columns)));
        let is_finite = AtomicBool::new(true);
        let outputs = zip(
            codes.axis_chunks_iter_mut(Axis(0), task_rows),
            scales.axis_chunks_iter_mut(Axis(0), task_rows / block_rows),
        );
        self.pool.for_each(zip(weight.axis_chunks_iter(Axis(0), task_rows), outputs), |(weight, (codes, scales))| {
            let largest = dispatch!(self.isa, |simd| match quantizer {
                Quantizer::Fp8Blocks => quantize_fp8_blocks(simd, weight, codes, scales),
                _ => quantize_groups(simd, quantizer, weight, codes, scales),
            });
            is_finite.fetch_and(largest < f32::INFINITY.to_bits(), Relaxed);
        });
        is_finite.into_inner()
    }
}

/// Quantises one row of blocks, and returns the bits of the largest magnitude.
#[inline(always)]
fn quantize_fp8_blocks<S: Simd, E: Element>(
    simd: S,
    weight: ArrayView2<E>,
    mut codes: ArrayViewMut2<u8>,
    scales: ArrayViewMut2<f32>,
) -> u32 {
    let scales = slice_mut(scales.index_axis_move(Axis(0), 0));
    let mut magnitudes = vec![[0_u32; GROUP_SIZE]; scales.len()];
    for row in weight.rows() {
        for (index, weights) in slice(row).chunks(GROUP_SIZE).enumerate() {
            let lanes = zip(&mut magnitudes[index / (FP8_BLOCK / GROUP_SIZE)], load_group(simd, weights));
            lanes.for_each(|(largest, weight)| *largest = weight.abs().to_bits().max(*largest));
        }
    }
    let mut largest = 0;
    for (scale, magnitudes) in zip(&mut *scales, magnitudes) {
        let magnitude = magnitudes.into_iter().fold(0, u32::max);
        *scale = away_from_zero(f32::from_bits(magnitude) / FP8_MAX);
        largest = largest.max(magnitude);
    }
    for (row, codes) in zip(weight.rows(), codes.rows_mut()) {
        let groups = zip(slice(row).chunks(GROUP_SIZE), slice_mut(codes).chunks_mut(GROUP_SIZE));
        for (index, (weights, codes)) in groups.enumerate() {
            let scale = scales[index / (FP8_BLOCK / GROUP_SIZE)];
            store_codes(
                &load_group(simd, weights),
                codes,
                #[inline(always)]
                |weight| to_e4m3(weight / scale),
            );
        }
    }
    largest
}

/// Quantises some rows to integers, and returns the bits of the largest magnitude.
#[inline(always)]
fn quantize_groups<S: Simd, E: Element>(
    simd: S,
    quantizer: Quantizer,
    weight: ArrayView2<E>,
    mut codes: ArrayViewMut2<u8>,
    mut scales: ArrayViewMut2<f32>,
) -> u32 {
    let max_code = if quantizer == Quantizer::Int8Groups { 127.0 } else { 7.0 };
    let mut largest = 0;
    for ((row, codes), scales) in zip(zip(weight.rows(), codes.rows_mut()), scales.rows_mut()) {
        let (row, scales) = (slice(row), slice_mut(scales));
        // The scales have a loop of their own, so that the divisions of one group need not wait for its reductions.
        for (weights, scale) in zip(row.chunks(GROUP_SIZE), &mut *scales) {
            let weights = load_group(simd, weights);
            let magnitude = largest_magnitude(&weights);
            largest = largest.max(magnitude);
            let unrounded = match quantizer {
                Quantizer::Int4Groups => least_squares_int4_scale(&weights, f32::from_bits(magnitude)),
                _ => f32::from_bits(magnitude) / max_code,
            };
            *scale = f32::from_bits(u32::from(bf16::round_from(away_from_zero(unrounded)).to_bits()) << 16);
        }
        for ((weights, codes), &scale) in
            zip(zip(row.chunks(GROUP_SIZE), slice_mut(codes).chunks_mut(GROUP_SIZE)), &*scales)
        {
            store_codes(
                &load_group(simd, weights),
                codes,
                #[inline(always)]
                |weight| ((weight / scale).clamp(-max_code - 1.0, max_code) + ROUNDING_OFFSET).to_bits() as u8,
            );
        }
    }
    largest
}

/// Returns the bits of the largest magnitude, which are above infinity's if there is a NaN.
#[inline(always)]
fn largest_magnitude(weights: &Group) -> u32 {
    // If the compiler sees the length, it unrolls this loop into scalar branches and does not vectorise it.
    black_box(&weights[..]).iter().fold(0, |largest, weight| weight.abs().to_bits().max(largest))
}

#[inline(always)]
fn least_squares_int4_scale(weights: &Group, magnitude: f32) -> f32 {
    let has_negative_extreme = weights.iter().fold(false, |found, &weight| found | (weight == -magnitude));
    let first_scale = away_from_zero(if has_negative_extreme { magnitude } else { -magnitude } / 8.0);
    let mut products = [0.0; GROUP_SIZE];
    let mut sum_of_squares = 0;
    for (product, &weight) in zip(&mut products, weights) {
        let shifted = (weight / first_scale).clamp(-8.0, 7.0) + ROUNDING_OFFSET;
        let code = shifted.to_bits().wrapping_sub(ROUNDING_OFFSET.to_bits());
        *product = (shifted - ROUNDING_OFFSET) * weight;
        sum_of_squares = code.wrapping_mul(code).wrapping_add(sum_of_squares);
    }
    // A weight whose code is not zero is near the largest in size, so in `f64` this sum is exact in any order.
    let mut sums = [0.0; 8];
    for products in products.as_chunks::<8>().0 {
        zip(&mut sums, products).for_each(|(sum, &product)| *sum += f64::from(product));
    }
    let sum = ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
    sum as f32 / sum_of_squares.max(1) as f32
}

/// Widens up to [`GROUP_SIZE`] weights, and pads them with zeros.
#[inline(always)]
fn load_group<S: Simd, E: Element>(simd: S, weights: &[E]) -> Group {
    let mut padded = [E::zeroed(); GROUP_SIZE];
    let whole = weights.first_chunk::<GROUP_SIZE>().unwrap_or_else(|| {
        padded[..weights.len()].copy_from_slice(weights);
        &padded
    });
    let halves = whole.as_chunks::<LANES>().0;
    bytemuck::must_cast([simd.to_array(E::load(simd, &halves[0])), simd.to_array(E::load(simd, &halves[1]))])
}

#[inline(always)]
fn store_codes(weights: &Group, codes: &mut [u8], encode: impl Fn(f32) -> u8) {
    let mut encoded = [0; GROUP_SIZE];
    zip(&mut encoded, weights).for_each(|(code, &weight)| *code = encode(weight));
    match codes.first_chunk_mut() {
        Some(whole) => *whole = encoded,
        None => codes.copy_from_slice(&encoded[..codes.len()]),
    }
}

#[inline(always)]
fn away_from_zero(scale: f32) -> f32 {
    scale.abs().max(f32::MIN_POSITIVE).copysign(scale)
}

/// Rounds to the nearest E4M3 code, with ties to even. The magnitude must round to at most 448.
#[inline(always)]
fn to_e4m3(value: f32) -> u8 {
    const MIN_NORMAL: f32 = 1.0 / 64.0;
    // The last place of this number is E4M3's smallest subnormal.
    const SUBNORMAL_OFFSET: f32 = 16_384.0;
    let bits = value.abs().to_bits();
    let normal = (bits.wrapping_add(0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub((127 - 7) << 3);
    let subnormal = (value.abs() + SUBNORMAL_OFFSET).to_bits();
    let magnitude = if value.abs() < MIN_NORMAL { subnormal } else { normal };
    (magnitude & 0x7f | value.to_bits() >> 24 & 0x80) as u8
}
