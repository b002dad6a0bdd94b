//! Ops that only move numbers. They are native so that a replayed step need not stop for torch.

use std::iter::zip;

use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, ArrayViewMut3, Axis};

use crate::Engine;
use crate::runtime::views::{rows_per_task, slice, slice_mut};

impl Engine {
    /// Lays `parts`, each `[tokens, heads, its own width]`, side by side in `out`.
    pub fn join(&self, parts: &[ArrayView3<f32>], mut out: ArrayViewMut3<f32>) {
        let (tokens, heads, width) = out.dim();
        assert!(parts.iter().all(|part| part.shape()[..2] == [tokens, heads]), "the parts must have the same rows");
        assert_eq!(parts.iter().map(|part| part.dim().2).sum::<usize>(), width, "the parts must fill the output");
        let step = rows_per_task(heads * width);
        self.pool.for_each(out.axis_chunks_iter_mut(Axis(0), step).enumerate(), |(chunk, mut out)| {
            for (token, mut out) in zip(chunk * step.., out.outer_iter_mut()) {
                let mut first = 0;
                for part in parts {
                    for (from, to) in zip(part.index_axis(Axis(0), token).rows(), out.rows_mut()) {
                        slice_mut(to)[first..first + from.len()].copy_from_slice(slice(from));
                    }
                    first += part.dim().2;
                }
            }
        });
    }

    /// Copies rows `ids` of `table`.
    pub fn look_up(&self, ids: &[i64], table: ArrayView2<i64>, mut out: ArrayViewMut2<i64>) {
        assert_eq!(out.dim(), (ids.len(), table.ncols()));
        for (&id, mut row) in zip(ids, out.rows_mut()) {
            assert!((0..table.nrows() as i64).contains(&id), "an id is past the table");
            row.assign(&table.row(id as usize));
        }
    }
}
