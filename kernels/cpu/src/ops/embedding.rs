//! The embedding look-up.

use ndarray::{ArrayViewMut2, Axis};

use crate::engine::Engine;
use crate::gemm::matrix::PackedMatrix;
use crate::isa::dispatch;
use crate::runtime::views::{rows_per_task, slice_mut};

impl Engine {
    /// Copies rows `ids` of `matrix` to `out`. The matrix is packed for GEMM, so that a tied head can share it.
    pub fn embed(&self, ids: &[i64], matrix: &PackedMatrix, mut out: ArrayViewMut2<f32>) {
        assert_eq!(out.dim(), (ids.len(), matrix.num_inputs()));
        assert!(ids.iter().all(|&id| (0..matrix.num_outputs() as i64).contains(&id)), "an id is past the matrix");
        let task_rows = rows_per_task(matrix.num_inputs());
        let tasks = ids.chunks(task_rows).zip(out.axis_chunks_iter_mut(Axis(0), task_rows));
        self.pool.for_each(tasks, |(ids, mut out)| {
            dispatch!(self.isa, |simd| {
                for (&id, row) in ids.iter().zip(out.rows_mut()) {
                    matrix.read_row(simd, id as usize, slice_mut(row));
                }
            })
        });
    }
}
