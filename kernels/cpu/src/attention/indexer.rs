//! The lightning indexer: it scores every key that a token sees, and selects the top k for sparse attention.

use std::iter::zip;

use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, Axis};

use super::context::{Context, KvTile, TILE_KEYS, TilePrefetchers, Vector};
use super::many_queries::compute_scores;
use super::paged_cache::PagedCacheView;
use super::scratch::SCRATCH;
use super::split_kv::{SplitJob, aligned_ranges};
use crate::element::Element;
use crate::engine::Engine;
use crate::isa::{LANES, Simd, dispatch};
use crate::math::sortable_bits;
use crate::runtime::scratch::Scratch;
use crate::runtime::views::{slice, slice_mut};

/// The vectors in a band of heads, which are scored together.
const BAND_VECTORS: usize = 2;
const BAND_HEADS: usize = BAND_VECTORS * LANES;
/// A smaller split would not repay the cost of transposing the queries.
const MIN_SPLIT_KEYS: usize = 256;
/// A larger split would hold up the other threads.
const MAX_SPLIT_KEYS: usize = 8192;
const SPLITS_PER_THREAD: usize = 4;

impl Engine {
    /// Fills `topk_indices`, `[tokens, top_k]`, with each token's best keys in ascending order, padded with -1.
    ///
    /// A key's score is Σ_h `head_weights[h]` × ReLU(`queries[h]` · key), and of equal scores the earlier key wins.
    /// `queries` is `[tokens, heads, head_dim]`.
    pub fn indexer_topk<E: Element>(
        &self,
        queries: ArrayView3<f32>,
        head_weights: ArrayView2<f32>,
        keys: PagedCacheView<E>,
        mut topk_indices: ArrayViewMut2<i32>,
    ) {
        let (num_tokens, num_heads, head_dim) = queries.dim();
        let top_k = topk_indices.ncols();
        assert_eq!((head_weights.dim(), topk_indices.nrows()), ((num_tokens, num_heads), num_tokens));
        assert!(top_k > 0 && head_dim > 0, "the count and the width must be positive");
        keys.check(num_tokens, head_dim);

        let visible: Vec<_> = (0..num_tokens).map(|token| keys.visible_rows(token)).collect();
        let num_scores: usize = visible.iter().map(|rows| rows.len()).filter(|&len| len > top_k).sum();
        let split_size = num_scores
            .div_ceil(self.pool.num_threads() * SPLITS_PER_THREAD)
            .clamp(MIN_SPLIT_KEYS, MAX_SPLIT_KEYS)
            .next_multiple_of(TILE_KEYS);
        let mut jobs = Vec::new();
        for (token, (visible, out)) in zip(&visible, topk_indices.rows_mut()).enumerate() {
            let out = slice_mut(out);
            if visible.len() > top_k {
                let splits = aligned_ranges(0..visible.len(), split_size).collect();
                jobs.push(SplitJob { input: (token, visible), splits, out });
            } else {
                // Every key is selected, so none needs a score.
                out.fill(-1);
                zip(out, 0..visible.len()).for_each(|(out, n)| *out = visible.nth(n) as i32);
            }
        }

        self.run_split_jobs(
            jobs,
            |&(token, visible), split| {
                let rows: Vec<_> = split.map(|n| keys.row(token, visible.nth(n))).collect();
                self.score_split(queries.index_axis(Axis(0), token), slice(head_weights.row(token)), &rows)
            },
            |(_, visible), out, scores| {
                let scores = scores.concat();
                zip(&mut **out, select_top_k(&scores, top_k)).for_each(|(out, n)| *out = visible.nth(n) as i32)
            },
        );
    }

    /// Returns one token's score for each of `keys`, as an integer that sorts as the score does.
    fn score_split<E: Element>(&self, queries: ArrayView2<f32>, head_weights: &[f32], keys: &[&[E]]) -> Vec<i32> {
        let context = Context::Gathered { rows: keys, v_head_dim: 0 };
        let mut scores = vec![0; keys.len()];
        SCRATCH.with_borrow_mut(|scratch| {
            let tile = KvTile::new(&context, &mut scratch.keys, &mut scratch.values);
            dispatch!(self.isa, |simd| score_keys(simd, queries, head_weights, tile, &mut scratch.queries, &mut scores))
        });
        scores
    }
}

#[inline(always)]
fn score_keys<S: Simd, E: Element>(
    simd: S,
    queries: ArrayView2<f32>,
    head_weights: &[f32],
    mut tile: KvTile<E>,
    query_scratch: &mut Scratch,
    scores: &mut [i32],
) {
    let num_bands = head_weights.len().div_ceil(BAND_HEADS);
    let head_dim = queries.ncols();
    // Each head takes one lane. A band has the queries' columns, and then one more column for the heads' weights.
    let bands = query_scratch.slice::<[Vector; BAND_VECTORS]>(num_bands * (head_dim + 1));
    bands.fill([[0.0; LANES]; BAND_VECTORS]);
    for (head, (query, &head_weight)) in zip(queries.rows(), head_weights).enumerate() {
        let band = &mut bands[head / BAND_HEADS * (head_dim + 1)..];
        let lane = head % BAND_HEADS;
        zip(&mut *band, slice(query)).for_each(|(column, &value)| column.as_flattened_mut()[lane] = value);
        band[head_dim].as_flattened_mut()[lane] = head_weight;
    }

    let mut dots = [[[0.0; LANES]; BAND_VECTORS]; TILE_KEYS];
    for positions in aligned_ranges(0..scores.len(), TILE_KEYS) {
        let (keys, _) = tile.load(simd, &positions, &mut TilePrefetchers::default());
        let keys = keys.as_flattened();
        let mut sums = [simd.splat(0.0); TILE_KEYS];
        for band in bands.chunks_exact(head_dim + 1) {
            let (query_columns, head_weights) = (&band[..head_dim], &band[head_dim]);
            match S::MR {
                ..4 => compute_scores::<S, BAND_VECTORS, 2>(simd, query_columns, keys, &mut dots),
                4..6 => compute_scores::<S, BAND_VECTORS, 4>(simd, query_columns, keys, &mut dots),
                _ => compute_scores::<S, BAND_VECTORS, 8>(simd, query_columns, keys, &mut dots),
            }
            for dot in dots.as_flattened_mut().as_flattened_mut() {
                *dot = if *dot > 0.0 { *dot } else { 0.0 };
            }
            for (sum, dots) in zip(&mut sums, &dots) {
                for (dots, head_weights) in zip(dots, head_weights) {
                    *sum = simd.mul_add(simd.load(dots), simd.load(head_weights), *sum);
                }
            }
        }
        for (score, sum) in zip(&mut scores[positions], sums) {
            // Adding zero turns -0 into 0.
            *score = sortable_bits((simd.sum(sum) + 0.0).to_bits() as i32);
        }
    }
}

/// Returns the indices of the `k` highest scores, in ascending order and in linear time. The earlier index wins a tie.
fn select_top_k(scores: &[i32], k: usize) -> impl Iterator<Item = usize> {
    let mut partitioned = scores.to_vec();
    let (_, &mut threshold, above) = partitioned.select_nth_unstable(scores.len() - k);
    let mut ties_left = 1 + above.iter().filter(|&&score| score == threshold).count();
    (0..scores.len()).filter(move |&index| {
        let wins_tie = scores[index] == threshold && ties_left > 0;
        if wins_tie {
            ties_left -= 1;
        }
        wins_tie || scores[index] > threshold
    })
}
