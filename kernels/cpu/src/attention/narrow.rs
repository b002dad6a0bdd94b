//! Attention for a few query rows, as in decoding with grouped-query heads: lanes run along a head.

use std::iter::zip;
use std::ops::Range;

use ndarray::Array2;

use super::cache::{KEYS_PER_PREFETCH, KeyTile, STEPS_PER_PASS, TILE_KEYS, Vector};
use super::{Partial, Queries, cut, visible_part};
use crate::Element;
use crate::element::widen;
use crate::isa::{LANES, Simd};
use crate::lookahead::Lookahead;
use crate::math::{self, exp};
use crate::scratch::Scratch;

/// With more, it pays to fill the lanes with rows instead.
pub const MOST_ROWS: usize = 8;

/// Vectors of a value that are summed side by side, to hide the latency of the additions.
const CHAINS: usize = 4;

#[inline(always)]
pub fn attend<S: Simd, E: Element>(
    simd: S,
    queries: &Queries,
    mut tile: KeyTile<E>,
    positions: Range<usize>,
    [query_scratch, sum_scratch]: [&mut Scratch; 2],
) -> Partial {
    let (rows, value_width) = (queries.rows(), tile.value_width());
    let (key_vectors, value_vectors) = (tile.key_width().div_ceil(LANES), value_width.div_ceil(LANES));
    let padded = query_scratch.slice::<Vector>(rows * key_vectors);
    for (row, vectors) in padded.chunks_mut(key_vectors).enumerate() {
        widen(simd, queries.row(row).0, vectors);
    }
    let weighted = sum_scratch.slice::<Vector>(rows * value_vectors);
    weighted.fill([0.0; LANES]);
    let (mut largest, mut total) = (vec![f32::MIN; rows], vec![0.0; rows]);

    for positions in cut(positions, TILE_KEYS) {
        let mut upcoming = tile.upcoming(positions.end);
        upcoming[0].spread((1 + rows) * STEPS_PER_PASS);
        upcoming[1].spread((1 + rows * value_vectors.div_ceil(CHAINS)) * STEPS_PER_PASS);
        let (keys, values) = tile.load(simd, &positions, &mut upcoming);
        let [mut next_keys, mut next_values] = upcoming;
        for (row, (query, weighted)) in zip(padded.chunks(key_vectors), weighted.chunks_mut(value_vectors)).enumerate()
        {
            let visible = visible_part(&positions, queries.row(row).1);
            let mut scores = [0.0; TILE_KEYS];
            for (scores, keys) in zip(scores.as_chunks_mut().0, keys.chunks_exact(LANES * key_vectors)) {
                *scores = simd.to_array(score(simd, query, keys, &mut next_keys));
            }
            for (index, score) in zip(0_u32.., &mut scores) {
                let seen = (visible.start as u32 <= index) & (index < visible.end as u32);
                *score = if seen { *score * queries.scale } else { f32::NEG_INFINITY };
            }
            let before = largest[row];
            let after = math::largest(&scores).max(before);
            for score in &mut scores {
                *score = exp(*score - after);
            }
            let decay = exp(before - after);
            largest[row] = after;
            total[row] *= decay;
            for vector in scores.as_chunks().0 {
                total[row] += simd.sum(simd.load(vector));
            }

            let (chains, rest) = weighted.as_chunks_mut::<CHAINS>();
            for (index, sums) in chains.iter_mut().enumerate() {
                add_values(simd, &scores[..visible.end], values, index * CHAINS, decay, sums, &mut next_values);
            }
            for (index, sums) in rest.as_chunks_mut::<1>().0.iter_mut().enumerate() {
                add_values(
                    simd,
                    &scores[..visible.end],
                    values,
                    chains.len() * CHAINS + index,
                    decay,
                    sums,
                    &mut next_values,
                );
            }
        }
    }
    let weighted = Array2::from_shape_vec((rows, value_vectors * LANES), weighted.as_flattened().to_vec());
    Partial { largest, total, weighted: weighted.expect("the shape is the scratch's") }
}

/// The query's dot product with each of [`LANES`] keys. Their lanes are added up together, in a
/// tree, which takes a third of the instructions of doing so for each.
#[inline(always)]
fn score<S: Simd>(simd: S, query: &[Vector], keys: &[Vector], lookahead: &mut Lookahead) -> S::Floats {
    let mut quarters = [simd.splat(0.0); 4];
    for (quarter, keys) in zip(&mut quarters, keys.chunks_exact(4 * query.len())) {
        lookahead.advance(simd);
        let mut sums = [simd.splat(0.0); 4];
        for (column, vector) in query.iter().enumerate() {
            for (key, sum) in sums.iter_mut().enumerate() {
                *sum = simd.mul_add(simd.load(vector), simd.load(&keys[key * query.len() + column]), *sum);
            }
        }
        *quarter = add_fours(simd, sums);
    }
    add_fours(simd, quarters)
}

#[inline(always)]
fn add_fours<S: Simd>(simd: S, [a, b, c, d]: [S::Floats; 4]) -> S::Floats {
    simd.add_pairs(simd.add_pairs(a, b), simd.add_pairs(c, d))
}

/// `sums` = `sums` × `decay` + the weighted sum of the values' `N` vectors from `first` on.
#[inline(always)]
fn add_values<S: Simd, const N: usize>(
    simd: S,
    weights: &[f32],
    values: &[Vector],
    first: usize,
    decay: f32,
    sums: &mut [Vector; N],
    lookahead: &mut Lookahead,
) {
    let mut registers = [simd.splat(decay); N];
    for (register, sum) in zip(&mut registers, &*sums) {
        *register = simd.mul(*register, simd.load(sum));
    }
    for (key, (&weight, value)) in zip(weights, values.chunks_exact(values.len() / TILE_KEYS)).enumerate() {
        if key % KEYS_PER_PREFETCH == 0 {
            lookahead.advance(simd);
        }
        for (register, vector) in zip(&mut registers, &value[first..first + N]) {
            *register = simd.mul_add(simd.splat(weight), simd.load(vector), *register);
        }
    }
    for (sum, register) in zip(sums, registers) {
        *sum = simd.to_array(register);
    }
}
