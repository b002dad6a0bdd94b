//! Attention over some of a sequence's rows, which differ from token to token.

use std::ops::Range;

use ndarray::{ArrayView3, ArrayViewMut3, Axis, s};

use super::kv_cache::{Context, TILE_KEYS};
use super::{PIECE_KEYS, Queries, TASK_ROWS};
use crate::attention::paged_cache::{RowsView, Seen};
use crate::attention::split_kv::{Job, cut};
use crate::isa::LANES;
use crate::{Element, Engine};

impl Engine {
    /// Attention in one softmax over the rows that each token sees of `sources`. `queries` and `out`
    /// are `[tokens, heads, width]`, and a row's value is as many of its first numbers as `out` takes.
    /// `sinks` has a score for each head, which brings no value. A token that sees nothing gets zeros.
    pub fn sparse_attention<E: Element>(
        &self,
        queries: ArrayView3<f32>,
        sources: &[RowsView<E>],
        scale: f32,
        sinks: Option<&[f32]>,
        mut out: ArrayViewMut3<f32>,
    ) {
        let ((tokens, heads, width), value_width) = (queries.dim(), out.dim().2);
        assert_eq!(out.dim(), (tokens, heads, value_width));
        assert!((1..=width).contains(&value_width), "a value must be a part of its row");
        assert!(sinks.is_none_or(|sinks| sinks.len() == heads), "each head needs a sink");
        sources.iter().for_each(|source| source.check(tokens, width));

        let seen: Vec<Vec<_>> =
            (0..tokens).map(|token| sources.iter().map(|rows| rows.seen(token)).collect()).collect();
        let counts: Vec<usize> = seen.iter().map(|seen| seen.iter().map(Seen::len).sum()).collect();
        let task_heads = self.heads_per_task(heads, counts.iter().map(|count| count.div_ceil(PIECE_KEYS)).sum());
        let mut jobs = Vec::new();
        for (token, mut out) in out.axis_chunks_iter_mut(Axis(0), 1).enumerate() {
            let count = counts[token];
            if count == 0 {
                out.fill(0.0);
                continue;
            }
            // The cuts decide the order of the sums, so they depend on nothing but the count.
            let size = count.div_ceil(count.div_ceil(PIECE_KEYS)).next_multiple_of(TILE_KEYS);
            for (index, out) in out.into_axis_chunks_iter_mut(Axis(1), task_heads).enumerate() {
                let own = index * task_heads..index * task_heads + out.dim().1;
                let values = queries.slice(s![token..=token, own.clone(), ..]);
                let queries = Queries { values, position: count - 1, scale, window: count };
                let input = (token, queries, sinks.map(|sinks| &sinks[own]));
                jobs.push(Job { input, pieces: cut(0..count, size).collect(), out });
            }
        }

        self.run_pieces(
            jobs,
            |(token, queries, _), piece| {
                let rows = gather(sources, *token, &seen[*token], piece);
                self.attend(queries, &Context::Listed { rows: &rows, value_width }, 0..rows.len())
            },
            |(.., sinks), out, partials| self.merge(&partials, *sinks, out),
        );
    }

    /// Splits the heads if there are too few pieces for the threads. A head's result is the same in
    /// any task that has whole vectors of them.
    fn heads_per_task(&self, heads: usize, pieces: usize) -> usize {
        if heads == 0 || !heads.is_multiple_of(LANES) {
            return TASK_ROWS;
        }
        heads.div_ceil(self.pool.threads().div_ceil(pieces.max(1))).next_multiple_of(LANES).min(TASK_ROWS)
    }
}

/// A `piece` of all that `token` sees, with the sources end to end.
fn gather<'a, E>(sources: &[RowsView<'a, E>], token: usize, seen: &[Seen], piece: Range<usize>) -> Vec<&'a [E]> {
    let (mut rows, mut before) = (Vec::with_capacity(piece.len()), 0);
    for (source, seen) in sources.iter().zip(seen) {
        let indices = piece.start.saturating_sub(before)..piece.end.saturating_sub(before).min(seen.len());
        rows.extend(indices.map(|index| source.row(token, seen.number(index))));
        before += seen.len();
    }
    rows
}
