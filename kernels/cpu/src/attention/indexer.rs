//! The indexer of sparse attention: scoring all the rows that a token sees, and keeping the best.

use std::iter::zip;

use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, Axis};

use super::SCRATCH;
use super::kv_cache::{Context, KeyTile, TILE_KEYS, Vector};
use super::many_queries::score;
use crate::attention::paged_cache::RowsView;
use crate::attention::split_kv::{Job, cut};
use crate::isa::{LANES, Simd, dispatch};
use crate::math::ordered;
use crate::runtime::scratch::Scratch;
use crate::runtime::views::{slice, slice_mut};
use crate::{Element, Engine};

/// The vectors of heads that are scored together.
const BAND: usize = 2;
/// Fewer keys would not repay arranging the queries, and more would hold up the other threads.
const PIECE_KEYS: [usize; 2] = [256, 8192];
const PIECES_PER_THREAD: usize = 4;

impl Engine {
    /// Fills each row of `chosen` with the numbers of the token's best keys, in order, and then -1.
    /// A key's score is the sum over heads of `weights` × ReLU(`queries` · key), and of equal scores
    /// the earlier wins. `queries` is `[tokens, heads, width]`.
    pub fn select_rows<E: Element>(
        &self,
        queries: ArrayView3<f32>,
        weights: ArrayView2<f32>,
        keys: RowsView<E>,
        mut chosen: ArrayViewMut2<i32>,
    ) {
        let ((tokens, heads, width), count) = (queries.dim(), chosen.ncols());
        assert_eq!((weights.dim(), chosen.nrows()), ((tokens, heads), tokens));
        assert!(count > 0 && width > 0, "the count and the width must be positive");
        keys.check(tokens, width);

        let seen: Vec<_> = (0..tokens).map(|token| keys.seen(token)).collect();
        let total: usize = seen.iter().map(|seen| seen.len()).filter(|&len| len > count).sum();
        let size = total.div_ceil(self.pool.threads() * PIECES_PER_THREAD).clamp(PIECE_KEYS[0], PIECE_KEYS[1]);
        let mut jobs = Vec::new();
        for (token, (seen, out)) in zip(&seen, chosen.rows_mut()).enumerate() {
            let out = slice_mut(out);
            if seen.len() > count {
                let pieces = cut(0..seen.len(), size.next_multiple_of(TILE_KEYS)).collect();
                jobs.push(Job { input: (token, seen), pieces, out });
            } else {
                out.fill(-1);
                zip(out, 0..seen.len()).for_each(|(out, index)| *out = seen.number(index) as i32);
            }
        }

        self.run_pieces(
            jobs,
            |&(token, seen), piece| {
                let rows: Vec<_> = piece.map(|index| keys.row(token, seen.number(index))).collect();
                self.rank(queries.index_axis(Axis(0), token), slice(weights.row(token)), &rows)
            },
            |(_, seen), out, ranks| {
                zip(&mut **out, best(&ranks.concat(), count)).for_each(|(out, index)| *out = seen.number(index) as i32)
            },
        );
    }

    /// Integers in the order of the keys' scores.
    fn rank<E: Element>(&self, queries: ArrayView2<f32>, weights: &[f32], rows: &[&[E]]) -> Vec<i32> {
        let (context, mut ranks) = (Context::Listed { rows, value_width: 0 }, vec![0; rows.len()]);
        SCRATCH.with_borrow_mut(|[keys, values, scratch, _]| {
            let tile = KeyTile::new(&context, [keys, values]);
            dispatch!(self.isa, |simd| rank(simd, queries, weights, tile, scratch, &mut ranks))
        });
        ranks
    }
}

#[inline(always)]
fn rank<S: Simd, E: Element>(
    simd: S,
    queries: ArrayView2<f32>,
    weights: &[f32],
    mut tile: KeyTile<E>,
    scratch: &mut Scratch,
    ranks: &mut [i32],
) {
    let (bands, width) = (weights.len().div_ceil(BAND * LANES), queries.ncols());
    // For each band of heads, the queries' columns and then the weights.
    let transposed = scratch.slice::<[Vector; BAND]>(bands * (width + 1));
    transposed.fill([[0.0; LANES]; BAND]);
    for (head, (query, &weight)) in zip(queries.rows(), weights).enumerate() {
        let (band, lane) = (&mut transposed[head / (BAND * LANES) * (width + 1)..], head % (BAND * LANES));
        zip(&mut *band, slice(query)).for_each(|(column, &value)| column.as_flattened_mut()[lane] = value);
        band[width].as_flattened_mut()[lane] = weight;
    }

    let mut products = [[[0.0; LANES]; BAND]; TILE_KEYS];
    for positions in cut(0..ranks.len(), TILE_KEYS) {
        let keys = tile.load(simd, &positions, &mut Default::default()).0.as_flattened();
        let mut sums = [simd.splat(0.0); TILE_KEYS];
        for band in transposed.chunks_exact(width + 1) {
            let (columns, weights) = (&band[..width], &band[width]);
            match S::TILE_ROWS {
                ..4 => score::<S, BAND, 2>(simd, columns, keys, &mut products),
                4..6 => score::<S, BAND, 4>(simd, columns, keys, &mut products),
                _ => score::<S, BAND, 8>(simd, columns, keys, &mut products),
            }
            for product in products.as_flattened_mut().as_flattened_mut() {
                *product = if *product > 0.0 { *product } else { 0.0 };
            }
            for (sum, products) in zip(&mut sums, &products) {
                for (products, weights) in zip(products, weights) {
                    *sum = simd.mul_add(simd.load(products), simd.load(weights), *sum);
                }
            }
        }
        for (rank, sum) in zip(&mut ranks[positions], sums) {
            // Adding zero makes -0 rank as 0.
            *rank = ordered((simd.sum(sum) + 0.0).to_bits() as i32);
        }
    }
}

/// The indices of the `count` highest ranks, in order, found in linear time. The earlier wins a tie.
fn best(ranks: &[i32], count: usize) -> impl Iterator<Item = usize> {
    let mut shuffled = ranks.to_vec();
    let (_, &mut lowest, higher) = shuffled.select_nth_unstable(ranks.len() - count);
    let mut ties = 1 + higher.iter().filter(|&&rank| rank == lowest).count();
    (0..ranks.len()).filter(move |&index| {
        let takes_a_tie = ranks[index] == lowest && ties > 0;
        ties -= usize::from(takes_a_tie);
        takes_a_tie || ranks[index] > lowest
    })
}
