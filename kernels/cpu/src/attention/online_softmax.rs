//! The online softmax of the kernels that put one query row in each vector lane.
//!
//! A *band* is the `V` vectors of query rows that such a kernel works on at once. For each tile of keys:
//!
//! ```text
//! m' = max(m, max(scores))    probs = exp(scores - m')    rescale = exp(m - m')
//! exp_sum = exp_sum × rescale + Σ probs                   accumulator = accumulator × rescale + Σ probs × value
//! ```

use std::iter::zip;

use ndarray::Array2;

use super::context::Vector;
use super::queries::Queries;
use super::split_kv::PartialAttention;
use crate::isa::LANES;
use crate::math::exp;
use crate::runtime::views::slice_mut;

/// The online softmax state of one band of query rows.
#[derive(Clone)]
pub struct OnlineSoftmax<const V: usize> {
    /// Each row sees the positions from its start up to, but not including, its end.
    visible_starts: [[u32; LANES]; V],
    visible_ends: [[u32; LANES]; V],
    max_scores: [Vector; V],
    exp_sums: [Vector; V],
}

/// Returns the band, the vector and the lane of a query row.
#[inline(always)]
pub fn locate_row<const V: usize>(row: usize) -> (usize, usize, usize) {
    (row / (V * LANES), row / LANES % V, row % LANES)
}

impl<const V: usize> OnlineSoftmax<V> {
    /// Returns the initial state of each band of `queries`.
    pub fn for_each_band(queries: &Queries) -> Vec<Self> {
        let initial = Self {
            visible_starts: [[0; LANES]; V],
            visible_ends: [[0; LANES]; V],
            max_scores: [[f32::MIN; LANES]; V],
            exp_sums: [[0.0; LANES]; V],
        };
        let mut softmaxes = vec![initial; queries.num_rows().div_ceil(V * LANES)];
        for row in 0..queries.num_rows() {
            let (band, vector, lane) = locate_row::<V>(row);
            let visible = queries.visible(row);
            softmaxes[band].visible_starts[vector][lane] = visible.start as u32;
            softmaxes[band].visible_ends[vector][lane] = visible.end as u32;
        }
        softmaxes
    }

    /// Masks the `scores` of the keys from `first_position` on, and turns them into unnormalised probabilities in
    /// place. Returns the factor that the accumulators must be rescaled by.
    #[inline(always)]
    pub fn update(&mut self, scores: &mut [[Vector; V]], first_position: u32) -> [Vector; V] {
        // This starts as the old maxima.
        let mut rescale = self.max_scores;
        let max_scores = self.max_scores.as_flattened_mut();
        let (starts, ends) = (self.visible_starts.as_flattened(), self.visible_ends.as_flattened());
        for (position, scores) in zip(first_position.., &mut *scores) {
            for ((score, max), (&start, &end)) in
                zip(scores.as_flattened_mut(), &mut *max_scores).zip(zip(starts, ends))
            {
                *score = if (start <= position) & (position < end) { *score } else { f32::NEG_INFINITY };
                *max = if *score > *max { *score } else { *max };
            }
        }
        let exp_sums = self.exp_sums.as_flattened_mut();
        for ((rescale, exp_sum), max) in zip(rescale.as_flattened_mut(), &mut *exp_sums).zip(&*max_scores) {
            *rescale = exp(*rescale - max);
            *exp_sum *= *rescale;
        }
        for scores in scores {
            for ((score, exp_sum), max) in zip(scores.as_flattened_mut(), &mut *exp_sums).zip(&*max_scores) {
                *score = exp(*score - max);
                *exp_sum += *score;
            }
        }
        rescale
    }
}

/// Transposes a kernel's final state back to rows. `accumulators` has the padded columns of each band in turn.
pub fn to_partial<const V: usize>(
    softmaxes: &[OnlineSoftmax<V>],
    accumulators: &[[Vector; V]],
    num_rows: usize,
    v_head_dim: usize,
) -> PartialAttention {
    let padded_v_head_dim = accumulators.len() / softmaxes.len();
    let mut partial = PartialAttention {
        max_scores: vec![0.0; num_rows],
        exp_sums: vec![0.0; num_rows],
        accumulators: Array2::zeros((num_rows, v_head_dim)),
    };
    for (row, out) in partial.accumulators.rows_mut().into_iter().enumerate() {
        let (band, vector, lane) = locate_row::<V>(row);
        partial.max_scores[row] = softmaxes[band].max_scores[vector][lane];
        partial.exp_sums[row] = softmaxes[band].exp_sums[vector][lane];
        for (out, column) in zip(slice_mut(out), &accumulators[band * padded_v_head_dim..]) {
            *out = column[vector][lane];
        }
    }
    partial
}
