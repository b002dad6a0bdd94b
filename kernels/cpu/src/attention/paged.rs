//! Causal paged attention. It computes MHA and GQA, and also MLA: the absorbed form is attention with one KV head,
//! whose values are the first columns of its keys.

use ndarray::{ArrayView3, ArrayView4, ArrayViewMut3, Axis, s};

use super::context::{Context, PagedContext};
use super::queries::{MAX_TASK_ROWS, Queries};
use super::split_kv::{SPLIT_KEYS, SplitJob, aligned_ranges};
use crate::element::Element;
use crate::engine::Engine;

/// A chunk: consecutive tokens of one sequence. The chunks of a step lie end to end in its activations.
pub struct Chunk {
    /// The position of the first token.
    pub start: usize,
    pub length: usize,
    /// Position p is cached in block `block_table[p / block_size]`.
    pub block_table: Vec<usize>,
}

impl Engine {
    /// Computes the causal attention of `queries`, `[tokens, num_heads, head_dim]`, into `out`.
    ///
    /// `keys` is `[blocks, num_kv_heads, block_size, head_dim]`. `values` and `out` have `v_head_dim` as their last
    /// axis, and `values` may be a view of the first columns of `keys`. With a sliding `window`, a query sees only that
    /// many positions, its own included. Nothing past a chunk's end is read, so the rest of its block may be garbage.
    pub fn attention<E: Element>(
        &self,
        queries: ArrayView3<f32>,
        (keys, values): (ArrayView4<E>, ArrayView4<E>),
        chunks: &[Chunk],
        scale: f32,
        window: Option<usize>,
        mut out: ArrayViewMut3<f32>,
    ) {
        let (num_tokens, num_heads, head_dim) = queries.dim();
        let (num_blocks, num_kv_heads, block_size, v_head_dim) = values.dim();
        assert_eq!(keys.dim(), (num_blocks, num_kv_heads, block_size, head_dim));
        assert_eq!(out.dim(), (num_tokens, num_heads, v_head_dim));
        let total_length: usize = chunks.iter().map(|chunk| chunk.length).sum();
        assert_eq!(total_length, num_tokens, "the chunks must cover the queries");
        assert!(num_heads.is_multiple_of(num_kv_heads), "key heads must have equal shares of the query heads");
        let group_size = num_heads / num_kv_heads;
        let task_tokens = (MAX_TASK_ROWS / group_size).max(1);
        let task_heads = group_size.min(MAX_TASK_ROWS);
        let window = window.unwrap_or(usize::MAX);

        let mut jobs = Vec::new();
        let mut chunk_offset = 0;
        for chunk in chunks {
            let (chunk_out, rest) = out.split_at(Axis(0), chunk.length);
            for (kv_head, out) in chunk_out.into_axis_chunks_iter_mut(Axis(1), group_size).enumerate() {
                for (i, out) in out.into_axis_chunks_iter_mut(Axis(1), task_heads).enumerate() {
                    let first_head = kv_head * group_size + i * task_heads;
                    let heads = first_head..first_head + out.len_of(Axis(1));
                    // The last tokens see the most keys, so they go first.
                    for (j, out) in out.into_axis_chunks_iter_mut(Axis(0), task_tokens).enumerate().rev() {
                        let first_token = chunk_offset + j * task_tokens;
                        let data = queries.slice(s![first_token..first_token + out.len_of(Axis(0)), heads.clone(), ..]);
                        let queries = Queries { data, position: chunk.start + j * task_tokens, scale, window };
                        let positions = queries.visible(0).start..queries.position + queries.num_tokens();
                        // Only a decoding token's context is split.
                        let split_size = if chunk.length == 1 { SPLIT_KEYS } else { positions.end };
                        let splits = aligned_ranges(positions, split_size).collect();
                        let context = Context::Paged(PagedContext::new(keys, values, kv_head, &chunk.block_table));
                        jobs.push(SplitJob { input: (queries, context), splits, out });
                    }
                }
            }
            out = rest;
            chunk_offset += chunk.length;
        }

        self.run_split_jobs(
            jobs,
            |(queries, context), split| self.attend_split(queries, context, split),
            |_, out, partials| self.merge_splits(&partials, None, out),
        );
    }
}
