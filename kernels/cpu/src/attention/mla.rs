//! The MLA decoding kernel: the absorbed form of multi-head latent attention, for all the heads of one token.
//!
//! Each cached latent is the key of every head, and its first columns are the value. Each vector lane is a head, as in
//! `many_queries`, which computes the same thing in `f32` where this kernel does not apply.
//!
//! Both products are in int16, which x86 multiplies twice as fast as floats. Each query and each latent is quantised to
//! a Euclidean norm of [`INT16_NORM`], and each tile's probabilities to that sum, so no dot product can overflow `i32`.
//! That keeps about 11 bits of each number, where `bf16` has 8.

use std::iter::zip;
use std::ops::Range;

use super::context::{Context, TILE_KEYS, Vector};
use super::online_softmax::{OnlineSoftmax, to_partial};
use super::queries::Queries;
use super::scratch::AttentionScratch;
use super::split_kv::{PartialAttention, aligned_ranges};
use crate::element::Element;
use crate::isa::{I16Pair, LANES, Simd};
use crate::math::{ROUNDING_OFFSET, reciprocal_or_zero};
use crate::runtime::prefetch::Prefetcher;

/// The norm of a quantised row. It is a little below `i16::MAX`, to leave room for rounding.
const INT16_NORM: f32 = 32_000.0;

/// A vector with two int16 values in each lane: the operand of [`Simd::dot_i16`].
type Pairs = [I16Pair; LANES];
/// A block of 32 columns of a row. For Q × Kᵀ, its columns c and c + [`LANES`] make a pair.
type ColumnBlock<E> = [[E; LANES]; 2];
/// A block of 32 columns of a tile's values. For P × V, the same column of two neighbouring latents makes a pair.
type ValueBlock = [[Pairs; TILE_KEYS / 2]; 2];

/// Returns true for absorbed MLA of a single token, on an instruction set where int16 is faster.
#[inline(always)]
pub fn supports<S: Simd, E: Element>(_: S, queries: &Queries, context: &Context<E>) -> bool {
    S::HAS_FAST_I16_DOT
        && queries.num_tokens() == 1
        && context.values_are_in_keys()
        && context.head_dim().is_multiple_of(2 * LANES)
}

/// Computes the attention of `queries` over some `positions` of `context`.
#[inline(always)]
pub fn attend<S: Simd, E: Element>(
    simd: S,
    queries: &Queries,
    context: &Context<E>,
    positions: Range<usize>,
    scratch: &mut AttentionScratch,
) -> PartialAttention {
    // R is the number of keys, or of columns of the values, whose sums are kept in registers.
    match S::MR {
        ..4 => attend_tiled::<S, E, 4>(simd, queries, context, positions, scratch),
        _ => attend_tiled::<S, E, 8>(simd, queries, context, positions, scratch),
    }
}

#[inline(always)]
fn attend_tiled<S: Simd, E: Element, const R: usize>(
    simd: S,
    queries: &Queries,
    context: &Context<E>,
    positions: Range<usize>,
    scratch: &mut AttentionScratch,
) -> PartialAttention {
    let num_heads = queries.num_rows();
    let num_bands = num_heads.div_ceil(LANES);
    let num_blocks = context.head_dim() / (2 * LANES);
    let v_head_dim = context.v_head_dim();
    let value_vectors = v_head_dim.div_ceil(LANES);

    let query_blocks = scratch.queries.slice::<[Pairs; LANES]>(num_bands * num_blocks);
    let query_scales = quantize_queries(simd, queries, query_blocks);
    let keys = scratch.keys.slice::<[Pairs; R]>(num_blocks);
    let values = scratch.values.slice::<ValueBlock>(num_blocks);
    let accumulators = scratch.accumulators.slice::<[Vector; LANES]>(num_bands * value_vectors);
    accumulators.fill([[0.0; LANES]; LANES]);
    let mut softmaxes = OnlineSoftmax::<1>::for_each_band(queries);
    let mut scores = vec![[[[0.0; LANES]]; TILE_KEYS]; num_bands];

    for positions in aligned_ranges(positions, TILE_KEYS) {
        let [latents, _] = context.tile_rows(&positions);
        let mut next_tile = context.prefetchers(positions.end).keys;
        next_tile.spread_over(num_bands * (TILE_KEYS / R * num_blocks + value_vectors * LANES / R));

        // Q × Kᵀ, for R latents at a time. Each latent is quantised once, and paired both as a key and as a value.
        let mut latent_scales = [0.0; TILE_KEYS];
        for first in (0..TILE_KEYS).step_by(R) {
            for key in first..first + R {
                context.prefetch_gathered(simd, positions.start + key);
                latent_scales[key] = quantization_scale(simd, latents[key]);
            }
            for key in (first..first + R).step_by(2) {
                let even_inverse = reciprocal_or_zero(latent_scales[key]);
                let odd_inverse = reciprocal_or_zero(latent_scales[key + 1]);
                let blocks = zip(column_blocks(latents[key]), column_blocks(latents[key + 1]));
                for ((even, odd), (keys, values)) in zip(blocks, zip(&mut *keys, &mut *values)) {
                    let [even_left, even_right] = quantize(simd, even, even_inverse);
                    let [odd_left, odd_right] = quantize(simd, odd, odd_inverse);
                    keys[key % R] = pair(even_left, even_right);
                    keys[key % R + 1] = pair(odd_left, odd_right);
                    values[0][key / 2] = pair(even_left, odd_left);
                    values[1][key / 2] = pair(even_right, odd_right);
                }
            }
            for (band, query_blocks) in query_blocks.chunks_exact(num_blocks).enumerate() {
                for (key, dot) in zip(first..first + R, dot_keys(simd, query_blocks, keys, &mut next_tile)) {
                    let scale = simd.mul(simd.load(&query_scales[band]), simd.splat(latent_scales[key]));
                    scores[band][key] = [simd.to_array(simd.mul(simd.to_floats(dot), scale))];
                }
            }
        }

        // The softmax, and then P × V.
        for (band, accumulators) in accumulators.chunks_exact_mut(value_vectors).enumerate() {
            let (tile_scores, padding) = scores[band].split_at_mut(positions.len());
            let [rescale] = softmaxes[band].update(tile_scores, positions.start as u32);
            padding.fill([[0.0; LANES]]);
            let probs = quantize_probs(simd, &scores[band], &latent_scales);
            accumulate_values::<S, R>(simd, &probs, values.as_flattened(), &rescale, accumulators, &mut next_tile);
        }
    }
    to_partial(&softmaxes, accumulators.as_flattened().as_chunks().0, num_heads, v_head_dim)
}

#[inline(always)]
fn column_blocks<E>(row: &[E]) -> &[ColumnBlock<E>] {
    row.as_chunks().0.as_chunks().0
}

/// Returns the scale that a row is quantised with: ‖`row`‖ / [`INT16_NORM`].
#[inline(always)]
fn quantization_scale<S: Simd, E: Element>(simd: S, row: &[E]) -> f32 {
    let mut squares = [simd.splat(0.0); 2];
    for block in column_blocks(row) {
        for (squares, values) in zip(&mut squares, block) {
            *squares = simd.mul_add(E::load(simd, values), E::load(simd, values), *squares);
        }
    }
    simd.sum(simd.mul_add(squares[0], simd.splat(1.0), squares[1])).sqrt() / INT16_NORM
}

/// Returns floats whose low 16 bits are round(value × `inverse_scale`), for [`pair`] to extract.
#[inline(always)]
fn quantize<S: Simd, E: Element>(simd: S, [left, right]: &ColumnBlock<E>, inverse_scale: f32) -> [Vector; 2] {
    let (factor, offset) = (simd.splat(inverse_scale), simd.splat(ROUNDING_OFFSET));
    let (left, right) = (E::load(simd, left), E::load(simd, right));
    [simd.to_array(simd.mul_add(left, factor, offset)), simd.to_array(simd.mul_add(right, factor, offset))]
}

/// Packs the low 16 bits of each lane of `low` and of `high` into one lane.
#[inline(always)]
fn pair(low: Vector, high: Vector) -> Pairs {
    let mut pairs = [0; LANES];
    for lane in 0..LANES {
        pairs[lane] = (low[lane].to_bits() & 0xffff | high[lane].to_bits() << 16) as I16Pair;
    }
    pairs
}

/// Quantises and transposes the queries into `query_blocks`, `[bands, column blocks]`. Returns each band's scales,
/// which include the softmax scale.
#[inline(always)]
fn quantize_queries<S: Simd>(simd: S, queries: &Queries, query_blocks: &mut [[Pairs; LANES]]) -> Vec<Vector> {
    let mut scales = vec![[0.0; LANES]; queries.num_rows().div_ceil(LANES)];
    query_blocks.fill([[0; LANES]; LANES]);
    for head in 0..queries.num_rows() {
        let (band, lane) = (head / LANES, head % LANES);
        let query = queries.row(head);
        let scale = quantization_scale(simd, query);
        scales[band][lane] = scale * queries.scale;
        let blocks = column_blocks(query);
        for (columns, block) in zip(&mut query_blocks[band * blocks.len()..], blocks) {
            let [low, high] = quantize(simd, block, reciprocal_or_zero(scale));
            zip(columns, pair(low, high)).for_each(|(column, pair)| column[lane] = pair);
        }
    }
    scales
}

/// Returns the integer dot products of one band of queries with `R` keys.
#[inline(always)]
fn dot_keys<S: Simd, const R: usize>(
    simd: S,
    query_blocks: &[[Pairs; LANES]],
    key_blocks: &[[Pairs; R]],
    next_tile: &mut Prefetcher,
) -> [S::Ints; R] {
    let mut dots = [simd.splat_int(0); R];
    for (queries, keys) in zip(query_blocks, key_blocks) {
        next_tile.advance(simd);
        for (column, queries) in queries.iter().enumerate() {
            for (dot, key) in zip(&mut dots, keys) {
                *dot = simd.dot_i16(*dot, queries, key[column]);
            }
        }
    }
    dots
}

/// One band's probabilities over a tile, in int16, with a scale for each head.
struct QuantizedProbs {
    pairs: [Pairs; TILE_KEYS / 2],
    scales: Vector,
}

/// Quantises probability × latent scale. Folding the latents' scales in lets P × V use their int16 codes as they are.
#[inline(always)]
fn quantize_probs<S: Simd>(
    simd: S,
    probs: &[[Vector; 1]; TILE_KEYS],
    latent_scales: &[f32; TILE_KEYS],
) -> QuantizedProbs {
    let mut total = simd.splat(0.0);
    for ([prob], &latent_scale) in zip(probs, latent_scales) {
        total = simd.mul_add(simd.load(prob), simd.splat(latent_scale), total);
    }
    let scales = simd.to_array(simd.mul(total, simd.splat(1.0 / INT16_NORM)));
    let mut inverses = scales;
    inverses.iter_mut().for_each(|scale| *scale = reciprocal_or_zero(*scale));
    let mut pairs = [[0; LANES]; TILE_KEYS / 2];
    for (index, pairs) in pairs.iter_mut().enumerate() {
        let mut neighbours = [[0.0; LANES]; 2];
        for (key, rounded) in zip(2 * index.., &mut neighbours) {
            let scaled = simd.mul(simd.load(&probs[key][0]), simd.splat(latent_scales[key]));
            *rounded = simd.to_array(simd.mul_add(scaled, simd.load(&inverses), simd.splat(ROUNDING_OFFSET)));
        }
        *pairs = pair(neighbours[0], neighbours[1]);
    }
    QuantizedProbs { pairs, scales }
}

/// Computes `accumulators` = `accumulators` × `rescale` + Σ `probs` × `values`, for one band.
#[inline(always)]
fn accumulate_values<S: Simd, const R: usize>(
    simd: S,
    probs: &QuantizedProbs,
    values: &[[Pairs; TILE_KEYS / 2]],
    rescale: &Vector,
    accumulators: &mut [[Vector; LANES]],
    next_tile: &mut Prefetcher,
) {
    for (values, accumulators) in zip(values, accumulators) {
        for (part, accumulators) in accumulators.as_chunks_mut::<R>().0.iter_mut().enumerate() {
            next_tile.advance(simd);
            let mut dots = [simd.splat_int(0); R];
            for (probs, values) in zip(&probs.pairs, values) {
                for (dot, &value) in zip(&mut dots, &values.as_chunks::<R>().0[part]) {
                    *dot = simd.dot_i16(*dot, probs, value);
                }
            }
            for (accumulator, dot) in zip(accumulators, dots) {
                let rescaled = simd.mul(simd.load(accumulator), simd.load(rescale));
                *accumulator = simd.to_array(simd.mul_add(simd.to_floats(dot), simd.load(&probs.scales), rescaled));
            }
        }
    }
}
