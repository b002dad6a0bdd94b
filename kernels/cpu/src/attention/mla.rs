//! One token's heads over cached latents, in 16-bit integers, which x86 multiplies twice as fast as
//! floats. As in `wide`, each lane is a head.
//!
//! A query or a latent is scaled to a Euclidean length of [`LIMIT`], and a tile's weights to a sum of
//! it, so no sum of products can overflow. That keeps about 11 bits of each number, where `bf16` has 8.

use std::iter::zip;
use std::ops::Range;

use super::kv_cache::{Context, TILE_KEYS, Vector};
use super::many_queries::{Softmax, partial};
use super::{Partial, Queries, cut};
use crate::Element;
use crate::isa::{LANES, Pair, Simd};
use crate::math::{ROUNDING_OFFSET, reciprocal_or_zero};
use crate::runtime::prefetch::Lookahead;
use crate::runtime::scratch::Scratch;

/// It leaves room for rounding.
const LIMIT: f32 = 32_000.0;

type Pairs = [Pair; LANES];
/// Columns c and c + [`LANES`] of a slab make a pair.
type Slab<E> = [[E; LANES]; 2];
/// A slab of a tile's values, in which neighbouring latents make a pair.
type ValueSlab = [[Pairs; TILE_KEYS / 2]; 2];

#[inline(always)]
pub fn suits<S: Simd, E: Element>(_: S, queries: &Queries, context: &Context<E>) -> bool {
    let is_lone = queries.values.dim().0 == 1;
    S::HAS_FAST_PAIRS && is_lone && context.values_are_in_keys() && context.widths()[0].is_multiple_of(2 * LANES)
}

#[inline(always)]
pub fn attend<S: Simd, E: Element>(
    simd: S,
    queries: &Queries,
    context: &Context<E>,
    positions: Range<usize>,
    scratch: [&mut Scratch; 4],
) -> Partial {
    // The keys, or columns of the values, whose sums are kept in registers.
    match S::TILE_ROWS {
        ..4 => attend_by::<S, E, 4>(simd, queries, context, positions, scratch),
        _ => attend_by::<S, E, 8>(simd, queries, context, positions, scratch),
    }
}

#[inline(always)]
fn attend_by<S: Simd, E: Element, const R: usize>(
    simd: S,
    queries: &Queries,
    context: &Context<E>,
    positions: Range<usize>,
    [key_scratch, value_scratch, query_scratch, sum_scratch]: [&mut Scratch; 4],
) -> Partial {
    let (rows, [key_width, value_width]) = (queries.rows(), context.widths());
    let (bands, slabs, value_vectors) = (rows.div_ceil(LANES), key_width / (2 * LANES), value_width.div_ceil(LANES));
    let transposed = query_scratch.slice::<[Pairs; LANES]>(bands * slabs);
    let query_steps = round_queries(simd, queries, transposed);
    let keys = key_scratch.slice::<[Pairs; R]>(slabs);
    let values = value_scratch.slice::<ValueSlab>(slabs);
    let weighted = sum_scratch.slice::<[Vector; LANES]>(bands * value_vectors);
    weighted.fill([[0.0; LANES]; LANES]);
    let (mut softmaxes, mut scores) = (Softmax::<1>::of_bands(queries), vec![[[[0.0; LANES]]; TILE_KEYS]; bands]);

    for positions in cut(positions, TILE_KEYS) {
        let ([latents, _], [mut upcoming, _]) = (context.rows(&positions), context.upcoming(positions.end));
        upcoming.spread(bands * (TILE_KEYS / R * slabs + value_vectors * LANES / R));
        let mut steps = [0.0; TILE_KEYS];
        for first in (0..TILE_KEYS).step_by(R) {
            for key in first..first + R {
                context.prefetch_listed(simd, positions.start + key);
                steps[key] = step_of(simd, latents[key]);
            }
            for key in (first..first + R).step_by(2) {
                let inverses = [reciprocal_or_zero(steps[key]), reciprocal_or_zero(steps[key + 1])];
                let both = zip(slabs_of(latents[key]), slabs_of(latents[key + 1]));
                for ((even, odd), (keys, values)) in zip(both, zip(&mut *keys, &mut *values)) {
                    let (even, odd) = (round(simd, even, inverses[0]), round(simd, odd, inverses[1]));
                    (keys[key % R], keys[key % R + 1]) = (pair(even[0], even[1]), pair(odd[0], odd[1]));
                    (values[0][key / 2], values[1][key / 2]) = (pair(even[0], odd[0]), pair(even[1], odd[1]));
                }
            }
            for (band, queries) in transposed.chunks_exact(slabs).enumerate() {
                for (key, dot) in zip(first..first + R, score(simd, queries, keys, &mut upcoming)) {
                    let step = simd.mul(simd.load(&query_steps[band]), simd.splat(steps[key]));
                    scores[band][key] = [simd.to_array(simd.mul(simd.to_floats(dot), step))];
                }
            }
        }
        for (band, weighted) in weighted.chunks_exact_mut(value_vectors).enumerate() {
            let (weights, padding) = scores[band].split_at_mut(positions.len());
            let [decay] = softmaxes[band].absorb(weights, positions.start as u32);
            padding.fill([[0.0; LANES]]);
            let weights = round_weights(simd, &scores[band], &steps);
            add_values::<S, R>(simd, &weights, values.as_flattened(), &decay, weighted, &mut upcoming);
        }
    }
    partial(&softmaxes, weighted.as_flattened().as_chunks().0, rows, value_width)
}

#[inline(always)]
fn slabs_of<E>(row: &[E]) -> &[Slab<E>] {
    row.as_chunks().0.as_chunks().0
}

/// What one is worth once `row` is rounded.
#[inline(always)]
fn step_of<S: Simd, E: Element>(simd: S, row: &[E]) -> f32 {
    let mut squares = [simd.splat(0.0); 2];
    for slab in slabs_of(row) {
        for (squares, values) in zip(&mut squares, slab) {
            *squares = simd.mul_add(E::load(simd, values), E::load(simd, values), *squares);
        }
    }
    simd.sum(simd.mul_add(squares[0], simd.splat(1.0), squares[1])).sqrt() / LIMIT
}

/// The low 16 bits of each result are the integer nearest to its value times `factor`.
#[inline(always)]
fn round<S: Simd, E: Element>(simd: S, [left, right]: &Slab<E>, factor: f32) -> [Vector; 2] {
    let (factor, offset) = (simd.splat(factor), simd.splat(ROUNDING_OFFSET));
    let (left, right) = (E::load(simd, left), E::load(simd, right));
    [simd.to_array(simd.mul_add(left, factor, offset)), simd.to_array(simd.mul_add(right, factor, offset))]
}

#[inline(always)]
fn pair(low: Vector, high: Vector) -> Pairs {
    let mut pairs = [0; LANES];
    for lane in 0..LANES {
        pairs[lane] = (low[lane].to_bits() & 0xffff | high[lane].to_bits() << 16) as Pair;
    }
    pairs
}

/// Fills each band's slabs of `transposed`, and returns their steps, with the scale of the scores.
#[inline(always)]
fn round_queries<S: Simd>(simd: S, queries: &Queries, transposed: &mut [[Pairs; LANES]]) -> Vec<Vector> {
    let mut steps = vec![[0.0; LANES]; queries.rows().div_ceil(LANES)];
    transposed.fill([[0; LANES]; LANES]);
    for row in 0..queries.rows() {
        let (query, band, lane) = (queries.row(row).0, row / LANES, row % LANES);
        let (step, slabs) = (step_of(simd, query), slabs_of(query));
        steps[band][lane] = step * queries.scale;
        for (columns, slab) in zip(&mut transposed[band * slabs.len()..], slabs) {
            let [low, high] = round(simd, slab, reciprocal_or_zero(step));
            zip(columns, pair(low, high)).for_each(|(column, pair)| column[lane] = pair);
        }
    }
    steps
}

#[inline(always)]
fn score<S: Simd, const R: usize>(
    simd: S,
    queries: &[[Pairs; LANES]],
    keys: &[[Pairs; R]],
    upcoming: &mut Lookahead,
) -> [S::Ints; R] {
    let mut dots = [simd.splat_int(0); R];
    for (queries, keys) in zip(queries, keys) {
        upcoming.advance(simd);
        for (column, queries) in queries.iter().enumerate() {
            for (dot, key) in zip(&mut dots, keys) {
                *dot = simd.dot_pairs(*dot, queries, key[column]);
            }
        }
    }
    dots
}

struct Weights {
    pairs: [Pairs; TILE_KEYS / 2],
    step: Vector,
}

/// Each weight takes its latent's step with it.
#[inline(always)]
fn round_weights<S: Simd>(simd: S, weights: &[[Vector; 1]; TILE_KEYS], steps: &[f32; TILE_KEYS]) -> Weights {
    let mut total = simd.splat(0.0);
    for ([weight], &step) in zip(weights, steps) {
        total = simd.mul_add(simd.load(weight), simd.splat(step), total);
    }
    let step = simd.to_array(simd.mul(total, simd.splat(1.0 / LIMIT)));
    let mut inverse = step;
    inverse.iter_mut().for_each(|step| *step = reciprocal_or_zero(*step));
    let mut pairs = [[0; LANES]; TILE_KEYS / 2];
    for (index, pairs) in pairs.iter_mut().enumerate() {
        let mut both = [[0.0; LANES]; 2];
        for (key, rounded) in zip(2 * index.., &mut both) {
            let weight = simd.mul(simd.load(&weights[key][0]), simd.splat(steps[key]));
            *rounded = simd.to_array(simd.mul_add(weight, simd.load(&inverse), simd.splat(ROUNDING_OFFSET)));
        }
        *pairs = pair(both[0], both[1]);
    }
    Weights { pairs, step }
}

/// `weighted` = `weighted` × `decay` + the weighted sum of the values.
#[inline(always)]
fn add_values<S: Simd, const R: usize>(
    simd: S,
    weights: &Weights,
    values: &[[Pairs; TILE_KEYS / 2]],
    decay: &Vector,
    weighted: &mut [[Vector; LANES]],
    upcoming: &mut Lookahead,
) {
    for (values, weighted) in zip(values, weighted) {
        for (part, weighted) in weighted.as_chunks_mut::<R>().0.iter_mut().enumerate() {
            upcoming.advance(simd);
            let mut dots = [simd.splat_int(0); R];
            for (weights, values) in zip(&weights.pairs, values) {
                for (dot, &value) in zip(&mut dots, &values.as_chunks::<R>().0[part]) {
                    *dot = simd.dot_pairs(*dot, weights, value);
                }
            }
            for (sum, dot) in zip(weighted, dots) {
                let earlier = simd.mul(simd.load(sum), simd.load(decay));
                *sum = simd.to_array(simd.mul_add(simd.to_floats(dot), simd.load(&weights.step), earlier));
            }
        }
    }
}
