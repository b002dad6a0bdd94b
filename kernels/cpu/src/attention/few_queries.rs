//! Attention for a few query rows, as in decoding with grouped-query heads: lanes run along a head.
//! Memory is the limit, so keys and values are widened in registers, once for a band of rows.

use std::iter::zip;
use std::ops::Range;

use ndarray::Array2;

use super::kv_cache::{Context, TILE_KEYS, Vector};
use super::{Partial, Queries, cut, visible_part};
use crate::Element;
use crate::isa::{LANES, Simd};
use crate::math::{self, exp};
use crate::runtime::prefetch::Lookahead;
use crate::runtime::scratch::Scratch;

/// With more, it pays to fill the lanes with rows instead.
const MOST_ROWS: usize = 8;
const MOST_BAND_ROWS: usize = 4;

type Tile<'a, E> = [&'a [E]; TILE_KEYS];

pub fn suits<E: Element>(queries: &Queries, context: &Context<E>) -> bool {
    queries.rows() <= MOST_ROWS && context.widths().iter().all(|width| width.is_multiple_of(LANES))
}

#[inline(always)]
pub fn attend<S: Simd, E: Element>(
    simd: S,
    queries: &Queries,
    context: &Context<E>,
    positions: Range<usize>,
    [query_scratch, sum_scratch]: [&mut Scratch; 2],
) -> Partial {
    let (rows, [key_width, value_width]) = (queries.rows(), context.widths());
    let (key_vectors, value_vectors) = (key_width / LANES, value_width / LANES);
    // The rows and the vectors of a value whose sums fit in registers.
    let (height, chains) = if S::TILE_ROWS < 4 { (3, 2) } else { (MOST_BAND_ROWS, 4) };
    let bands = rows.div_ceil(height);
    // Both have a band's rows side by side in each column.
    let (columns, weighted) = (query_scratch.slice(rows * key_vectors), sum_scratch.slice(rows * value_vectors));
    let place = |row: usize, column: usize, columns: usize| {
        let first = row - row % height;
        first * columns + column * height.min(rows - first) + row % height
    };
    let mut softmaxes = Vec::with_capacity(rows);
    for row in 0..rows {
        let (values, visible) = queries.row(row);
        softmaxes.push(Softmax { visible, largest: f32::MIN, total: [0.0; LANES] });
        for (column, vector) in values.as_chunks().0.iter().enumerate() {
            columns[place(row, column, key_vectors)] =
                simd.to_array(simd.mul(simd.load(vector), simd.splat(queries.scale)));
        }
    }
    weighted.fill([0.0; LANES]);
    let mut pairs = [[simd.splat(0.0); TILE_KEYS / 2]; MOST_BAND_ROWS];

    for positions in cut(positions, TILE_KEYS) {
        let ([keys, values], mut upcoming) = (context.rows(&positions), context.upcoming(positions.end));
        upcoming[0].spread(bands * TILE_KEYS / 2);
        upcoming[1].spread(bands * TILE_KEYS / 2 * value_vectors.div_ceil(chains));
        let mut pass = Pass { simd, positions, keys: &keys, values: &values, upcoming, chains, pairs: &mut pairs };
        let vectors = zip(columns.chunks(height * key_vectors), weighted.chunks_mut(height * value_vectors));
        for (softmaxes, (queries, weighted)) in zip(softmaxes.chunks_mut(height), vectors) {
            match softmaxes.len() {
                1 => pass.band::<1>(queries, softmaxes, weighted),
                2 => pass.band::<2>(queries, softmaxes, weighted),
                4 if height == 4 => pass.band::<4>(queries, softmaxes, weighted),
                _ => pass.band::<3>(queries, softmaxes, weighted),
            }
        }
    }

    let mut by_row = Vec::with_capacity(rows * value_width);
    for row in 0..rows {
        (0..value_vectors).for_each(|column| by_row.extend(weighted[place(row, column, value_vectors)]));
    }
    let (largest, total) =
        softmaxes.iter().map(|softmax| (softmax.largest, simd.sum(simd.load(&softmax.total)))).unzip();
    Partial {
        largest,
        total,
        weighted: Array2::from_shape_vec((rows, value_width), by_row).expect("the rows are whole"),
    }
}

/// The running softmax of one row.
struct Softmax {
    visible: Range<usize>,
    largest: f32,
    /// Lane by lane.
    total: Vector,
}

impl Softmax {
    /// Takes the largest score so far from those of the keys at `positions`, and returns the factor
    /// by which all earlier weights shrink.
    #[inline(always)]
    fn shift(&mut self, scores: &mut [f32; TILE_KEYS], positions: &Range<usize>) -> f32 {
        let visible = visible_part(positions, self.visible.clone());
        if visible.len() < TILE_KEYS {
            scores[..visible.start].fill(f32::NEG_INFINITY);
            scores[visible.end..].fill(f32::NEG_INFINITY);
        }
        // Few tiles have a new largest, and finding it is slow.
        let mut decay = 1.0;
        if scores.iter().fold(false, |any, &score| any | (score > self.largest)) {
            let largest = math::largest(scores);
            (decay, self.largest) = (exp(self.largest - largest), largest);
        }
        scores.iter_mut().for_each(|score| *score -= self.largest);
        decay
    }
}

/// The work on one tile.
struct Pass<'a, S: Simd, E> {
    simd: S,
    positions: Range<usize>,
    keys: &'a Tile<'a, E>,
    values: &'a Tile<'a, E>,
    upcoming: [Lookahead; 2],
    chains: usize,
    /// For each row of a band, the products of each two keys, half summed.
    pairs: &'a mut [[S::Floats; TILE_KEYS / 2]; MOST_BAND_ROWS],
}

impl<S: Simd, E: Element> Pass<'_, S, E> {
    #[inline(always)]
    fn band<const ROWS: usize>(&mut self, queries: &[Vector], softmaxes: &mut [Softmax], weighted: &mut [Vector]) {
        let (mut weights, mut decays) = (self.score::<ROWS>(queries.as_chunks().0), [0.0; ROWS]);
        for row in 0..ROWS {
            decays[row] = softmaxes[row].shift(&mut weights[row], &self.positions);
        }
        // All rows at once, since each exponential is a long chain.
        for weight in weights.as_flattened_mut() {
            *weight = exp(*weight);
        }
        for row in 0..ROWS {
            let [first, second]: [Vector; 2] = bytemuck::must_cast(weights[row]);
            for (total, (first, second)) in zip(&mut softmaxes[row].total, zip(first, second)) {
                *total = *total * decays[row] + (first + second);
            }
        }
        let (weighted, mut first) = (weighted.as_chunks_mut::<ROWS>().0, 0);
        while first < weighted.len() {
            first += match self.chains.min(weighted.len() - first) {
                1 => self.add_values::<ROWS, 1>(&weights, &decays, first, weighted),
                2 | 3 => self.add_values::<ROWS, 2>(&weights, &decays, first, weighted),
                _ => self.add_values::<ROWS, 4>(&weights, &decays, first, weighted),
            }
        }
    }

    /// Each row's dot product with each key. The products' lanes are added up together, in a tree,
    /// which takes a third of the instructions of doing so for each.
    #[inline(always)]
    fn score<const ROWS: usize>(&mut self, queries: &[[Vector; ROWS]]) -> [[f32; TILE_KEYS]; ROWS] {
        let simd = self.simd;
        let pairs = &mut self.pairs[..ROWS];
        for (index, [even, odd]) in self.keys.as_chunks().0.iter().enumerate() {
            self.upcoming[0].advance(simd);
            let mut sums = [[simd.splat(0.0); 2]; ROWS];
            for (queries, (even, odd)) in zip(queries, zip(even.as_chunks().0, odd.as_chunks().0)) {
                let keys = [E::load(simd, even), E::load(simd, odd)];
                for (sums, query) in zip(&mut sums, queries) {
                    for (sum, key) in zip(sums, keys) {
                        *sum = simd.mul_add(simd.load(query), key, *sum);
                    }
                }
            }
            for (pairs, [even, odd]) in zip(&mut *pairs, sums) {
                pairs[index] = simd.add_pairs(even, odd);
            }
        }
        let mut scores = [[0.0; TILE_KEYS]; ROWS];
        for (scores, pairs) in zip(scores.as_flattened_mut().as_chunks_mut().0, pairs.as_flattened().as_chunks().0) {
            let &[a, b, c, d, e, f, g, h] = pairs;
            *scores = simd.to_array(simd.add_pairs(add_fours(simd, [a, b, c, d]), add_fours(simd, [e, f, g, h])));
        }
        scores
    }

    /// `weighted` = `weighted` × `decays` + the weighted sum of the values, in the `N` columns from
    /// `first` on. Returns `N`.
    #[inline(always)]
    fn add_values<const ROWS: usize, const N: usize>(
        &mut self,
        weights: &[[f32; TILE_KEYS]; ROWS],
        decays: &[f32; ROWS],
        first: usize,
        weighted: &mut [[Vector; ROWS]],
    ) -> usize {
        let (simd, weighted) = (self.simd, &mut weighted[first..first + N]);
        let mut sums = [[simd.splat(0.0); ROWS]; N];
        for (sums, weighted) in zip(&mut sums, &*weighted) {
            for row in 0..ROWS {
                sums[row] = simd.mul(simd.load(&weighted[row]), simd.splat(decays[row]));
            }
        }
        for (key, value) in self.values[..self.positions.len()].iter().enumerate() {
            if key % 2 == 0 {
                self.upcoming[1].advance(simd);
            }
            for (sums, vector) in zip(&mut sums, &value.as_chunks().0[first..first + N]) {
                let vector = E::load(simd, vector);
                for (sum, weights) in zip(sums, weights) {
                    *sum = simd.mul_add(simd.splat(weights[key]), vector, *sum);
                }
            }
        }
        for (weighted, &sum) in zip(weighted.as_flattened_mut(), sums.as_flattened()) {
            *weighted = simd.to_array(sum);
        }
        N
    }
}

#[inline(always)]
fn add_fours<S: Simd>(simd: S, [a, b, c, d]: [S::Floats; 4]) -> S::Floats {
    simd.add_pairs(simd.add_pairs(a, b), simd.add_pairs(c, d))
}
