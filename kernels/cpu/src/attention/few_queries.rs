//! The attention kernel for a few query rows, as in GQA decoding. The vector lanes run along the head dimension.
//!
//! Memory bandwidth is the limit, so keys and values are widened in registers as they are read, once for each *band* of
//! three or four query rows.

use std::iter::zip;
use std::ops::Range;

use ndarray::Array2;

use super::context::{Context, TILE_KEYS, TilePrefetchers, TileRows, Vector};
use super::queries::{Queries, visible_in_tile};
use super::scratch::AttentionScratch;
use super::split_kv::{PartialAttention, aligned_ranges};
use crate::element::Element;
use crate::isa::{LANES, Simd};
use crate::math::{exp, max};

/// The most query rows that this kernel takes. With more, it pays to fill the lanes with rows instead.
const MAX_ROWS: usize = 8;
const MAX_BAND_ROWS: usize = 4;

pub fn supports<E: Element>(queries: &Queries, context: &Context<E>) -> bool {
    queries.num_rows() <= MAX_ROWS
        && context.head_dim().is_multiple_of(LANES)
        && context.v_head_dim().is_multiple_of(LANES)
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
    let num_rows = queries.num_rows();
    let v_head_dim = context.v_head_dim();
    let key_vectors = context.head_dim() / LANES;
    let value_vectors = v_head_dim / LANES;
    // The register tile of P × V: this many query rows by this many vectors of a value.
    let (band_rows, max_value_vectors) = if S::MR < 4 { (3, 2) } else { (MAX_BAND_ROWS, 4) };
    let num_bands = num_rows.div_ceil(band_rows);

    // Both buffers are `[bands, vectors in a row, rows in the band]`.
    let scaled_queries = scratch.queries.slice(num_rows * key_vectors);
    let accumulators = scratch.accumulators.slice(num_rows * value_vectors);
    let index_of = |row: usize, vector: usize, vectors_per_row: usize| {
        let band_start = row - row % band_rows;
        band_start * vectors_per_row + vector * band_rows.min(num_rows - band_start) + row % band_rows
    };
    let mut softmaxes = Vec::with_capacity(num_rows);
    for row in 0..num_rows {
        softmaxes.push(RowSoftmax { visible: queries.visible(row), max_score: f32::MIN, exp_sums: [0.0; LANES] });
        for (vector, values) in queries.row(row).as_chunks().0.iter().enumerate() {
            let scaled = simd.mul(simd.load(values), simd.splat(queries.scale));
            scaled_queries[index_of(row, vector, key_vectors)] = simd.to_array(scaled);
        }
    }
    accumulators.fill([0.0; LANES]);
    let mut partial_dots = [[simd.splat(0.0); TILE_KEYS / 2]; MAX_BAND_ROWS];

    for positions in aligned_ranges(positions, TILE_KEYS) {
        let [keys, values] = &context.tile_rows(&positions);
        let mut next_tile = context.prefetchers(positions.end);
        next_tile.keys.spread_over(num_bands * TILE_KEYS / 2);
        next_tile.values.spread_over(num_bands * TILE_KEYS / 2 * value_vectors.div_ceil(max_value_vectors));
        let partial_dots = &mut partial_dots;
        let mut tile = Tile { simd, positions, keys, values, next_tile, max_value_vectors, partial_dots };
        let bands =
            zip(scaled_queries.chunks(band_rows * key_vectors), accumulators.chunks_mut(band_rows * value_vectors));
        for (softmaxes, (queries, accumulators)) in zip(softmaxes.chunks_mut(band_rows), bands) {
            match softmaxes.len() {
                1 => tile.attend_band::<1>(queries, softmaxes, accumulators),
                2 => tile.attend_band::<2>(queries, softmaxes, accumulators),
                4 if band_rows == 4 => tile.attend_band::<4>(queries, softmaxes, accumulators),
                _ => tile.attend_band::<3>(queries, softmaxes, accumulators),
            }
        }
    }

    let mut row_major = Vec::with_capacity(num_rows * v_head_dim);
    for row in 0..num_rows {
        (0..value_vectors).for_each(|vector| row_major.extend(accumulators[index_of(row, vector, value_vectors)]));
    }
    let (max_scores, exp_sums) =
        softmaxes.iter().map(|softmax| (softmax.max_score, simd.sum(simd.load(&softmax.exp_sums)))).unzip();
    let accumulators = Array2::from_shape_vec((num_rows, v_head_dim), row_major).expect("the rows are whole");
    PartialAttention { max_scores, exp_sums, accumulators }
}

/// The online softmax state of one query row.
struct RowSoftmax {
    visible: Range<usize>,
    max_score: f32,
    /// Σ exp(score - `max_score`), in one partial sum for each lane.
    exp_sums: Vector,
}

impl RowSoftmax {
    /// Masks the `scores` of the keys at `positions`, and subtracts the running maximum from them. Returns the factor
    /// that the sums of earlier tiles must be rescaled by.
    #[inline(always)]
    fn subtract_max(&mut self, scores: &mut [f32; TILE_KEYS], positions: &Range<usize>) -> f32 {
        let visible = visible_in_tile(positions, self.visible.clone());
        if visible.len() < TILE_KEYS {
            scores[..visible.start].fill(f32::NEG_INFINITY);
            scores[visible.end..].fill(f32::NEG_INFINITY);
        }
        // Few tiles have a new maximum, and testing for one is faster than finding it.
        let mut rescale = 1.0;
        if scores.iter().fold(false, |any, &score| any | (score > self.max_score)) {
            let new_max = max(scores);
            rescale = exp(self.max_score - new_max);
            self.max_score = new_max;
        }
        scores.iter_mut().for_each(|score| *score -= self.max_score);
        rescale
    }
}

/// One tile of keys and values, with the state that the bands share while they attend over it.
struct Tile<'a, S: Simd, E> {
    simd: S,
    positions: Range<usize>,
    keys: &'a TileRows<'a, E>,
    values: &'a TileRows<'a, E>,
    next_tile: TilePrefetchers,
    /// The most vectors of a value that are accumulated at once.
    max_value_vectors: usize,
    /// For each row of a band and each two keys, eight partial sums of each key's dot product.
    partial_dots: &'a mut [[S::Floats; TILE_KEYS / 2]; MAX_BAND_ROWS],
}

impl<S: Simd, E: Element> Tile<'_, S, E> {
    /// Adds this tile to the online softmax and the accumulators of one band of `ROWS` query rows.
    #[inline(always)]
    fn attend_band<const ROWS: usize>(
        &mut self,
        queries: &[Vector],
        softmaxes: &mut [RowSoftmax],
        accumulators: &mut [Vector],
    ) {
        let mut probs = self.compute_scores::<ROWS>(queries.as_chunks().0);
        let mut rescales = [0.0; ROWS];
        for row in 0..ROWS {
            rescales[row] = softmaxes[row].subtract_max(&mut probs[row], &self.positions);
        }
        // One loop covers all the rows, because each exponential is a long chain of dependent instructions.
        for prob in probs.as_flattened_mut() {
            *prob = exp(*prob);
        }
        for row in 0..ROWS {
            let [first, second]: [Vector; 2] = bytemuck::must_cast(probs[row]);
            for (exp_sum, (first, second)) in zip(&mut softmaxes[row].exp_sums, zip(first, second)) {
                *exp_sum = *exp_sum * rescales[row] + (first + second);
            }
        }
        let accumulators = accumulators.as_chunks_mut::<ROWS>().0;
        let mut first_vector = 0;
        while first_vector < accumulators.len() {
            first_vector += match self.max_value_vectors.min(accumulators.len() - first_vector) {
                1 => self.accumulate_values::<ROWS, 1>(&probs, &rescales, first_vector, accumulators),
                2 | 3 => self.accumulate_values::<ROWS, 2>(&probs, &rescales, first_vector, accumulators),
                _ => self.accumulate_values::<ROWS, 4>(&probs, &rescales, first_vector, accumulators),
            }
        }
    }

    /// Computes Q × Kᵀ for one band. The lanes of 16 dot products are summed together, in one tree of pairwise adds,
    /// which takes a third of the instructions of 16 horizontal sums.
    #[inline(always)]
    fn compute_scores<const ROWS: usize>(&mut self, queries: &[[Vector; ROWS]]) -> [[f32; TILE_KEYS]; ROWS] {
        let simd = self.simd;
        let partial_dots = &mut self.partial_dots[..ROWS];
        for (index, [even, odd]) in self.keys.as_chunks().0.iter().enumerate() {
            self.next_tile.keys.advance(simd);
            let mut sums = [[simd.splat(0.0); 2]; ROWS];
            for (queries, (even, odd)) in zip(queries, zip(even.as_chunks().0, odd.as_chunks().0)) {
                let keys = [E::load(simd, even), E::load(simd, odd)];
                for (sums, query) in zip(&mut sums, queries) {
                    for (sum, key) in zip(sums, keys) {
                        *sum = simd.mul_add(simd.load(query), key, *sum);
                    }
                }
            }
            for (partial_dots, [even, odd]) in zip(&mut *partial_dots, sums) {
                partial_dots[index] = simd.pairwise_add(even, odd);
            }
        }
        let mut scores = [[0.0; TILE_KEYS]; ROWS];
        let score_vectors = scores.as_flattened_mut().as_chunks_mut().0;
        for (scores, partial_dots) in zip(score_vectors, partial_dots.as_flattened().as_chunks().0) {
            let &[a, b, c, d, e, f, g, h] = partial_dots;
            *scores = simd.to_array(simd.pairwise_add(add_fours(simd, [a, b, c, d]), add_fours(simd, [e, f, g, h])));
        }
        scores
    }

    /// Computes `accumulators` = `accumulators` × `rescales` + Σ `probs` × values, for the `N` vectors from
    /// `first_vector` on. Returns `N`.
    #[inline(always)]
    fn accumulate_values<const ROWS: usize, const N: usize>(
        &mut self,
        probs: &[[f32; TILE_KEYS]; ROWS],
        rescales: &[f32; ROWS],
        first_vector: usize,
        accumulators: &mut [[Vector; ROWS]],
    ) -> usize {
        let simd = self.simd;
        let accumulators = &mut accumulators[first_vector..first_vector + N];
        let mut sums = [[simd.splat(0.0); ROWS]; N];
        for (sums, accumulators) in zip(&mut sums, &*accumulators) {
            for row in 0..ROWS {
                sums[row] = simd.mul(simd.load(&accumulators[row]), simd.splat(rescales[row]));
            }
        }
        for (key, value) in self.values[..self.positions.len()].iter().enumerate() {
            if key % 2 == 0 {
                self.next_tile.values.advance(simd);
            }
            for (sums, vector) in zip(&mut sums, &value.as_chunks().0[first_vector..first_vector + N]) {
                let vector = E::load(simd, vector);
                for (sum, probs) in zip(sums, probs) {
                    *sum = simd.mul_add(simd.splat(probs[key]), vector, *sum);
                }
            }
        }
        for (accumulator, &sum) in zip(accumulators.as_flattened_mut(), sums.as_flattened()) {
            *accumulator = simd.to_array(sum);
        }
        N
    }
}

/// Sums each four neighbouring lanes. The result has the four sums of `a`, then those of `b`, `c` and `d`.
#[inline(always)]
fn add_fours<S: Simd>(simd: S, [a, b, c, d]: [S::Floats; 4]) -> S::Floats {
    simd.pairwise_add(simd.pairwise_add(a, b), simd.pairwise_add(c, d))
}
