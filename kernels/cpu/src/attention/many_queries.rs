//! The attention kernel for many query rows: prefill, expanded MLA, and absorbed MLA in `f32`.
//!
//! Each vector lane is a query row, which makes Q × Kᵀ and P × V small GEMMs, and the softmax element-wise. Their
//! register tile is `V` vectors of query rows (a band) by `R` keys, or by `R` columns of the values.

use std::iter::zip;
use std::ops::Range;

use super::context::{KvTile, PREFETCHES_PER_LOAD, TILE_KEYS, TilePrefetchers, Vector};
use super::online_softmax::{OnlineSoftmax, locate_row, to_partial};
use super::queries::{Queries, visible_in_tile};
use super::split_kv::{PartialAttention, aligned_ranges};
use crate::element::Element;
use crate::isa::{LANES, Simd};
use crate::runtime::scratch::Scratch;

/// Computes the attention of `queries` over some `positions` of `tile`'s context.
#[inline(always)]
pub fn attend<S: Simd, E: Element, const V: usize>(
    simd: S,
    queries: &Queries,
    tile: KvTile<E>,
    positions: Range<usize>,
    query_scratch: &mut Scratch,
    accumulator_scratch: &mut Scratch,
) -> PartialAttention {
    // R is chosen so that R × V vectors of sums fit in registers.
    match S::MR * 2 / V {
        ..4 => attend_tiled::<S, E, V, 2>(simd, queries, tile, positions, query_scratch, accumulator_scratch),
        4..6 => attend_tiled::<S, E, V, 4>(simd, queries, tile, positions, query_scratch, accumulator_scratch),
        _ => attend_tiled::<S, E, V, 8>(simd, queries, tile, positions, query_scratch, accumulator_scratch),
    }
}

#[inline(always)]
fn attend_tiled<S: Simd, E: Element, const V: usize, const R: usize>(
    simd: S,
    queries: &Queries,
    mut tile: KvTile<E>,
    positions: Range<usize>,
    query_scratch: &mut Scratch,
    accumulator_scratch: &mut Scratch,
) -> PartialAttention {
    let num_rows = queries.num_rows();
    let num_bands = num_rows.div_ceil(V * LANES);
    let (head_dim, v_head_dim) = (tile.context.head_dim(), tile.context.v_head_dim());
    let padded_v_head_dim = v_head_dim.next_multiple_of(R);
    let mut softmaxes = OnlineSoftmax::for_each_band(queries);

    // The queries are scaled and transposed, to `[bands, head_dim]` columns.
    let query_columns = query_scratch.slice::<[Vector; V]>(num_bands * head_dim);
    query_columns.fill([[0.0; LANES]; V]);
    for row in 0..num_rows {
        let (band, vector, lane) = locate_row::<V>(row);
        for (column, value) in zip(&mut query_columns[band * head_dim..], queries.row(row)) {
            column[vector][lane] = value * queries.scale;
        }
    }
    let accumulators = accumulator_scratch.slice::<[Vector; V]>(num_bands * padded_v_head_dim);
    accumulators.fill([[0.0; LANES]; V]);

    let mut scores = [[[0.0; LANES]; V]; TILE_KEYS];
    for positions in aligned_ranges(positions, TILE_KEYS) {
        let mut next_tile = tile.context.prefetchers(positions.end);
        next_tile.spread_over(PREFETCHES_PER_LOAD + num_bands * padded_v_head_dim / R);
        let (keys, values) = tile.load(simd, &positions, &mut next_tile);
        let (keys, values) = (keys.as_flattened(), values.as_flattened());
        let bands = zip(query_columns.chunks(head_dim), accumulators.chunks_mut(padded_v_head_dim));
        for (band, (softmax, (query_columns, accumulators))) in zip(&mut softmaxes, bands).enumerate() {
            // The band's last row sees furthest, so the keys that are beyond it are skipped.
            let last_row = num_rows.min((band + 1) * V * LANES) - 1;
            let num_keys = visible_in_tile(&positions, queries.visible(last_row)).end;
            if num_keys > 0 {
                compute_scores::<S, V, R>(simd, query_columns, keys, &mut scores[..num_keys.next_multiple_of(R)]);
                let rescale = softmax.update(&mut scores[..num_keys], positions.start as u32);
                accumulate_values::<S, V, R>(simd, &scores[..num_keys], values, &rescale, accumulators, &mut next_tile);
            }
        }
    }
    to_partial(&softmaxes, accumulators, num_rows, v_head_dim)
}

/// Computes Q × Kᵀ for one band of transposed queries and a tile's `keys`. The length of `scores` is a multiple of `R`.
#[inline(always)]
pub fn compute_scores<S: Simd, const V: usize, const R: usize>(
    simd: S,
    query_columns: &[[Vector; V]],
    keys: &[f32],
    scores: &mut [[Vector; V]],
) {
    let head_dim = query_columns.len();
    let key_stride = keys.len() / TILE_KEYS;
    for (scores, keys) in zip(scores.as_chunks_mut::<R>().0, keys.chunks_exact(R * key_stride)) {
        let mut key_rows = [&keys[..head_dim]; R];
        for (index, key) in key_rows.iter_mut().enumerate() {
            *key = &keys[index * key_stride..][..head_dim];
        }
        let mut sums = [[simd.splat(0.0); V]; R];
        for (column, queries) in query_columns.iter().enumerate() {
            for (sums, key) in zip(&mut sums, key_rows) {
                add_scaled(simd, key[column], queries, sums);
            }
        }
        store(simd, sums, scores);
    }
}

/// Computes `accumulators` = `accumulators` × `rescale` + Σ `probs` × `values`, for one band.
#[inline(always)]
fn accumulate_values<S: Simd, const V: usize, const R: usize>(
    simd: S,
    probs: &[[Vector; V]],
    values: &[f32],
    rescale: &[Vector; V],
    accumulators: &mut [[Vector; V]],
    next_tile: &mut TilePrefetchers,
) {
    let value_stride = values.len() / TILE_KEYS / R;
    let values = values.as_chunks::<R>().0;
    for (index, accumulators) in accumulators.as_chunks_mut::<R>().0.iter_mut().enumerate() {
        next_tile.advance(simd);
        let mut sums = [[simd.splat(0.0); V]; R];
        for (sums, accumulators) in zip(&mut sums, &*accumulators) {
            for vector in 0..V {
                sums[vector] = simd.mul(simd.load(&accumulators[vector]), simd.load(&rescale[vector]));
            }
        }
        for (key, probs) in probs.iter().enumerate() {
            for (sums, &value) in zip(&mut sums, &values[key * value_stride + index]) {
                add_scaled(simd, value, probs, sums);
            }
        }
        store(simd, sums, accumulators);
    }
}

#[inline(always)]
fn add_scaled<S: Simd, const V: usize>(simd: S, factor: f32, vectors: &[Vector; V], sums: &mut [S::Floats; V]) {
    for (sum, vector) in zip(sums, vectors) {
        *sum = simd.mul_add(simd.splat(factor), simd.load(vector), *sum);
    }
}

#[inline(always)]
fn store<S: Simd, const V: usize, const R: usize>(simd: S, sums: [[S::Floats; V]; R], to: &mut [[Vector; V]; R]) {
    for (to, &sum) in zip(to.as_flattened_mut(), sums.as_flattened()) {
        *to = simd.to_array(sum);
    }
}
