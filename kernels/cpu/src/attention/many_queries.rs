//! Attention for many query rows, as in a prompt or in absorbed latent attention. Each lane is a
//! query row, which makes both products small matrix products and the softmax element-wise.

use std::iter::zip;
use std::ops::Range;

use ndarray::Array2;

use super::kv_cache::{KeyTile, STEPS_PER_LOAD, TILE_KEYS, Vector};
use super::{Partial, Queries, cut, visible_part};
use crate::Element;
use crate::isa::{LANES, Simd};
use crate::math::exp;
use crate::runtime::prefetch::Lookahead;
use crate::runtime::scratch::Scratch;
use crate::runtime::views::slice_mut;

/// The running softmax of `V` vectors of query rows.
#[derive(Clone)]
pub struct Softmax<const V: usize> {
    /// The first position that each row sees, and the one after its last.
    visible: [[[u32; LANES]; V]; 2],
    largest: [Vector; V],
    total: [Vector; V],
}

#[inline(always)]
pub fn attend<S: Simd, E: Element, const V: usize>(
    simd: S,
    queries: &Queries,
    tile: KeyTile<E>,
    positions: Range<usize>,
    scratch: [&mut Scratch; 2],
) -> Partial {
    // The most keys, or columns of the values, whose sums fit in registers.
    match S::TILE_ROWS * 2 / V {
        ..4 => attend_by::<S, E, V, 2>(simd, queries, tile, positions, scratch),
        4..6 => attend_by::<S, E, V, 4>(simd, queries, tile, positions, scratch),
        _ => attend_by::<S, E, V, 8>(simd, queries, tile, positions, scratch),
    }
}

#[inline(always)]
fn attend_by<S: Simd, E: Element, const V: usize, const R: usize>(
    simd: S,
    queries: &Queries,
    mut tile: KeyTile<E>,
    positions: Range<usize>,
    [query_scratch, sum_scratch]: [&mut Scratch; 2],
) -> Partial {
    let (rows, [key_width, value_width]) = (queries.rows(), tile.context.widths());
    let (bands, padded_width) = (rows.div_ceil(V * LANES), value_width.next_multiple_of(R));
    let mut softmaxes = Softmax::of_bands(queries);
    let transposed = query_scratch.slice::<[Vector; V]>(bands * key_width);
    transposed.fill([[0.0; LANES]; V]);
    for row in 0..rows {
        let (band, vector, lane) = place::<V>(row);
        for (column, value) in zip(&mut transposed[band * key_width..], queries.row(row).0) {
            column[vector][lane] = value * queries.scale;
        }
    }
    let weighted = sum_scratch.slice::<[Vector; V]>(bands * padded_width);
    weighted.fill([[0.0; LANES]; V]);

    let mut scores = [[[0.0; LANES]; V]; TILE_KEYS];
    for positions in cut(positions, TILE_KEYS) {
        let mut upcoming = tile.context.upcoming(positions.end);
        upcoming.iter_mut().for_each(|lookahead| lookahead.spread(STEPS_PER_LOAD + bands * padded_width / R));
        let (keys, values) = tile.load(simd, &positions, &mut upcoming);
        let bands = zip(transposed.chunks(key_width), weighted.chunks_mut(padded_width));
        for (band, (softmax, (transposed, weighted))) in zip(&mut softmaxes, bands).enumerate() {
            let last = queries.row(rows.min((band + 1) * V * LANES) - 1).1;
            let visible = visible_part(&positions, last).end;
            if visible > 0 {
                score::<S, V, R>(simd, transposed, keys.as_flattened(), &mut scores[..visible.next_multiple_of(R)]);
                let decay = softmax.absorb(&mut scores[..visible], positions.start as u32);
                add_values::<S, V, R>(simd, &scores[..visible], values.as_flattened(), &decay, weighted, &mut upcoming);
            }
        }
    }
    partial(&softmaxes, weighted, rows, value_width)
}

/// A row's band, vector and lane.
#[inline(always)]
fn place<const V: usize>(row: usize) -> (usize, usize, usize) {
    (row / (V * LANES), row / LANES % V, row % LANES)
}

/// `weighted` has each band's columns in turn.
pub fn partial<const V: usize>(
    softmaxes: &[Softmax<V>],
    weighted: &[[Vector; V]],
    rows: usize,
    value_width: usize,
) -> Partial {
    let padded_width = weighted.len() / softmaxes.len();
    let mut partial =
        Partial { largest: vec![0.0; rows], total: vec![0.0; rows], weighted: Array2::zeros((rows, value_width)) };
    for (row, out) in partial.weighted.rows_mut().into_iter().enumerate() {
        let (band, vector, lane) = place::<V>(row);
        partial.largest[row] = softmaxes[band].largest[vector][lane];
        partial.total[row] = softmaxes[band].total[vector][lane];
        for (out, column) in zip(slice_mut(out), &weighted[band * padded_width..]) {
            *out = column[vector][lane];
        }
    }
    partial
}

#[inline(always)]
pub fn score<S: Simd, const V: usize, const R: usize>(
    simd: S,
    queries: &[[Vector; V]],
    keys: &[f32],
    scores: &mut [[Vector; V]],
) {
    let stride = keys.len() / TILE_KEYS;
    for (scores, keys) in zip(scores.as_chunks_mut::<R>().0, keys.chunks_exact(R * stride)) {
        let mut rows = [&keys[..queries.len()]; R];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = &keys[index * stride..][..queries.len()];
        }
        let mut sums = [[simd.splat(0.0); V]; R];
        for (column, queries) in queries.iter().enumerate() {
            for (sums, row) in zip(&mut sums, rows) {
                add_product(simd, row[column], queries, sums);
            }
        }
        store(simd, sums, scores);
    }
}

impl<const V: usize> Softmax<V> {
    pub fn of_bands(queries: &Queries) -> Vec<Self> {
        let start = Self { visible: [[[0; LANES]; V]; 2], largest: [[f32::MIN; LANES]; V], total: [[0.0; LANES]; V] };
        let mut softmaxes = vec![start; queries.rows().div_ceil(V * LANES)];
        for row in 0..queries.rows() {
            let ((band, vector, lane), visible) = (place::<V>(row), queries.row(row).1);
            softmaxes[band].visible[0][vector][lane] = visible.start as u32;
            softmaxes[band].visible[1][vector][lane] = visible.end as u32;
        }
        softmaxes
    }

    /// Turns the scores of the keys from `position` on into weights, and returns the factor by
    /// which all earlier weights shrink.
    #[inline(always)]
    pub fn absorb(&mut self, scores: &mut [[Vector; V]], position: u32) -> [Vector; V] {
        let mut decay = self.largest;
        let largest = self.largest.as_flattened_mut();
        let (first, end) = (self.visible[0].as_flattened(), self.visible[1].as_flattened());
        for (position, scores) in zip(position.., &mut *scores) {
            for ((score, largest), (&first, &end)) in zip(scores.as_flattened_mut(), &mut *largest).zip(zip(first, end))
            {
                *score = if (first <= position) & (position < end) { *score } else { f32::NEG_INFINITY };
                *largest = if *score > *largest { *score } else { *largest };
            }
        }
        let total = self.total.as_flattened_mut();
        for ((decay, total), largest) in zip(decay.as_flattened_mut(), &mut *total).zip(&*largest) {
            *decay = exp(*decay - largest);
            *total *= *decay;
        }
        for scores in scores {
            for ((score, total), largest) in zip(scores.as_flattened_mut(), &mut *total).zip(&*largest) {
                *score = exp(*score - largest);
                *total += *score;
            }
        }
        decay
    }
}

/// `weighted` = `weighted` × `decay` + the weighted sum of the values.
#[inline(always)]
fn add_values<S: Simd, const V: usize, const R: usize>(
    simd: S,
    weights: &[[Vector; V]],
    values: &[f32],
    decay: &[Vector; V],
    weighted: &mut [[Vector; V]],
    upcoming: &mut [Lookahead; 2],
) {
    let (values, stride) = (values.as_chunks::<R>().0, values.len() / TILE_KEYS / R);
    for (index, weighted) in weighted.as_chunks_mut::<R>().0.iter_mut().enumerate() {
        for lookahead in &mut *upcoming {
            lookahead.advance(simd);
        }
        let mut sums = [[simd.splat(0.0); V]; R];
        for (sums, weighted) in zip(&mut sums, &*weighted) {
            for vector in 0..V {
                sums[vector] = simd.mul(simd.load(&weighted[vector]), simd.load(&decay[vector]));
            }
        }
        for (key, weights) in weights.iter().enumerate() {
            for (sums, &value) in zip(&mut sums, &values[key * stride + index]) {
                add_product(simd, value, weights, sums);
            }
        }
        store(simd, sums, weighted);
    }
}

#[inline(always)]
fn add_product<S: Simd, const V: usize>(simd: S, factor: f32, vectors: &[Vector; V], sums: &mut [S::Floats; V]) {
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
