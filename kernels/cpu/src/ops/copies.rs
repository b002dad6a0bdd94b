//! Ops that only copy: concatenation and gathering. They are native so that a replayed step need not stop for torch.

use std::iter::zip;

use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, ArrayViewMut3, Axis};

use crate::engine::Engine;
use crate::runtime::views::{rows_per_task, slice, slice_mut};

impl Engine {
    /// Concatenates `parts`, each `[tokens, heads, any size]`, along their last axis.
    pub fn concat(&self, parts: &[ArrayView3<f32>], mut out: ArrayViewMut3<f32>) {
        let (num_tokens, num_heads, head_dim) = out.dim();
        let has_same_rows = |part: &ArrayView3<f32>| part.shape()[..2] == [num_tokens, num_heads];
        assert!(parts.iter().all(has_same_rows), "the parts must have the same rows");
        let total_dim: usize = parts.iter().map(|part| part.len_of(Axis(2))).sum();
        assert_eq!(total_dim, head_dim, "the parts must fill the output");
        let task_tokens = rows_per_task(num_heads * head_dim);
        self.pool.for_each(out.axis_chunks_iter_mut(Axis(0), task_tokens).enumerate(), |(task, mut out)| {
            for (token, mut out) in zip(task * task_tokens.., out.outer_iter_mut()) {
                let mut start = 0;
                for part in parts {
                    for (from, to) in zip(part.index_axis(Axis(0), token).rows(), out.rows_mut()) {
                        slice_mut(to)[start..start + from.len()].copy_from_slice(slice(from));
                    }
                    start += part.len_of(Axis(2));
                }
            }
        });
    }

    /// Copies rows `ids` of `table` to `out`.
    pub fn gather_rows(&self, ids: &[i64], table: ArrayView2<i64>, mut out: ArrayViewMut2<i64>) {
        assert_eq!(out.dim(), (ids.len(), table.ncols()));
        for (&id, mut row) in zip(ids, out.rows_mut()) {
            assert!((0..table.nrows() as i64).contains(&id), "an id is past the table");
            row.assign(&table.row(id as usize));
        }
    }
}
