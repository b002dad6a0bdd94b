//! Sparse attention, as in DeepSeek-V3.2 and V4: each token attends over its own selection of cached rows.

use std::ops::Range;

use ndarray::{ArrayView3, ArrayViewMut3, Axis, s};

use super::context::{Context, TILE_KEYS};
use super::paged_cache::{PagedCacheView, VisibleRows};
use super::queries::{MAX_TASK_ROWS, Queries};
use super::split_kv::{SPLIT_KEYS, SplitJob, aligned_ranges};
use crate::element::Element;
use crate::engine::Engine;
use crate::isa::LANES;

impl Engine {
    /// Computes attention, in one softmax, over all the rows that each token sees in `sources`.
    ///
    /// `queries` is `[tokens, heads, head_dim]` and `out` is `[tokens, heads, v_head_dim]`. As in absorbed MLA, a row
    /// is the key of every head, and its first `v_head_dim` columns are the value. `sinks` has an attention sink for
    /// each head. A token that sees no rows gets zeros.
    pub fn sparse_attention<E: Element>(
        &self,
        queries: ArrayView3<f32>,
        sources: &[PagedCacheView<E>],
        scale: f32,
        sinks: Option<&[f32]>,
        mut out: ArrayViewMut3<f32>,
    ) {
        let (num_tokens, num_heads, head_dim) = queries.dim();
        let v_head_dim = out.len_of(Axis(2));
        assert_eq!(out.dim(), (num_tokens, num_heads, v_head_dim));
        assert!((1..=head_dim).contains(&v_head_dim), "a value must be a part of its row");
        assert!(sinks.is_none_or(|sinks| sinks.len() == num_heads), "each head needs a sink");
        sources.iter().for_each(|source| source.check(num_tokens, head_dim));

        let visible_in_each_source = |token| sources.iter().map(|source| source.visible_rows(token)).collect();
        let visible: Vec<Vec<_>> = (0..num_tokens).map(visible_in_each_source).collect();
        let key_counts: Vec<usize> = visible.iter().map(|rows| rows.iter().map(VisibleRows::len).sum()).collect();
        let total_splits = key_counts.iter().map(|num_keys| num_keys.div_ceil(SPLIT_KEYS)).sum();
        let task_heads = self.heads_per_task(num_heads, total_splits);
        let mut jobs = Vec::new();
        for (token, mut out) in out.axis_chunks_iter_mut(Axis(0), 1).enumerate() {
            let num_keys = key_counts[token];
            if num_keys == 0 {
                out.fill(0.0);
                continue;
            }
            // The splits decide the order of the sums, so for batch invariance they depend only on the number of keys.
            let num_splits = num_keys.div_ceil(SPLIT_KEYS);
            let split_size = num_keys.div_ceil(num_splits).next_multiple_of(TILE_KEYS);
            for (index, out) in out.into_axis_chunks_iter_mut(Axis(1), task_heads).enumerate() {
                let heads = index * task_heads..index * task_heads + out.len_of(Axis(1));
                let data = queries.slice(s![token..=token, heads.clone(), ..]);
                // The token is placed at the last gathered row, so that the causal mask hides none of them.
                let queries = Queries { data, position: num_keys - 1, scale, window: num_keys };
                let input = (token, queries, sinks.map(|sinks| &sinks[heads]));
                jobs.push(SplitJob { input, splits: aligned_ranges(0..num_keys, split_size).collect(), out });
            }
        }

        self.run_split_jobs(
            jobs,
            |(token, queries, _), split| {
                let rows = gather(sources, *token, &visible[*token], split);
                self.attend_split(queries, &Context::Gathered { rows: &rows, v_head_dim }, 0..rows.len())
            },
            |(.., sinks), out, partials| self.merge_splits(&partials, *sinks, out),
        );
    }

    /// Returns how many heads to put in a task, so that every thread has work even when there are few splits.
    ///
    /// Heads are divided only into whole vectors, because a head's result is the same in any such task.
    fn heads_per_task(&self, num_heads: usize, num_splits: usize) -> usize {
        if num_heads == 0 || !num_heads.is_multiple_of(LANES) {
            return MAX_TASK_ROWS;
        }
        let threads_per_split = self.pool.num_threads().div_ceil(num_splits.max(1));
        num_heads.div_ceil(threads_per_split).next_multiple_of(LANES).min(MAX_TASK_ROWS)
    }
}

/// Returns one `split` of the rows that `token` sees, counting through the sources end to end.
fn gather<'a, E>(
    sources: &[PagedCacheView<'a, E>],
    token: usize,
    visible: &[VisibleRows],
    split: Range<usize>,
) -> Vec<&'a [E]> {
    let mut rows = Vec::with_capacity(split.len());
    let mut source_offset = 0;
    for (source, visible) in sources.iter().zip(visible) {
        let start = split.start.saturating_sub(source_offset);
        let end = split.end.saturating_sub(source_offset).min(visible.len());
        rows.extend((start..end).map(|n| source.row(token, visible.nth(n))));
        source_offset += visible.len();
    }
    rows
}
