//! RMSNorm, with an optional fused residual add, and LayerNorm.

use std::iter::zip;

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use crate::engine::Engine;
use crate::isa::{Simd, dispatch};
use crate::runtime::views::{rows_per_task, slice, slice_mut};

impl Engine {
    /// Computes `out` = x / RMS(x) × `weight`. With a `residual`, it adds `x` to that in place and normalises the sum.
    pub fn rms_norm(
        &self,
        x: ArrayView2<f32>,
        residual: Option<ArrayViewMut2<f32>>,
        weight: &[f32],
        eps: f32,
        mut out: ArrayViewMut2<f32>,
    ) {
        assert_eq!((out.dim(), weight.len()), (x.dim(), x.ncols()));
        assert!(residual.as_ref().is_none_or(|residual| residual.dim() == x.dim()), "the residual's shape is not x's");
        let task_rows = rows_per_task(x.ncols());
        let mut residuals = residual.map(|residual| residual.into_axis_chunks_iter_mut(Axis(0), task_rows));
        let tasks = zip(x.axis_chunks_iter(Axis(0), task_rows), out.axis_chunks_iter_mut(Axis(0), task_rows))
            .map(|(x, out)| (x, residuals.as_mut().and_then(Iterator::next), out));
        self.pool.for_each(tasks, |(x, mut residual, mut out)| {
            dispatch!(self.isa, |simd| {
                for (row, (x, out)) in zip(x.rows(), out.rows_mut()).enumerate() {
                    let mut x = slice(x);
                    if let Some(residual) = &mut residual {
                        let sum = slice_mut(residual.row_mut(row));
                        zip(&mut *sum, x).for_each(|(sum, x)| *sum += x);
                        x = sum;
                    }
                    let inverse = inverse_rms(simd, x, eps);
                    for (out, (x, weight)) in zip(slice_mut(out), zip(x, weight)) {
                        *out = x * inverse * weight;
                    }
                }
            })
        });
    }

    /// Computes `out` = (x - mean) / RMS(x - mean) × `weight` + `bias`.
    pub fn layer_norm(&self, x: ArrayView2<f32>, weight: &[f32], bias: &[f32], eps: f32, mut out: ArrayViewMut2<f32>) {
        assert_eq!((out.dim(), [weight.len(), bias.len()]), (x.dim(), [x.ncols(); 2]));
        dispatch!(self.isa, |simd| {
            for (x, out) in zip(x.rows(), out.rows_mut()) {
                let mean = x.sum() / x.len() as f32;
                let out = slice_mut(out);
                zip(&mut *out, slice(x)).for_each(|(out, x)| *out = x - mean);
                let inverse = inverse_rms(simd, out, eps);
                zip(out, zip(weight, bias)).for_each(|(out, (weight, bias))| *out = *out * inverse * weight + bias);
            }
        })
    }
}

/// Returns 1 / √(mean(x²) + `eps`).
#[inline(always)]
pub fn inverse_rms<S: Simd>(simd: S, x: &[f32], eps: f32) -> f32 {
    let (vectors, rest) = x.as_chunks();
    let mut sums = simd.splat(0.0);
    for vector in vectors {
        sums = simd.mul_add(simd.load(vector), simd.load(vector), sums);
    }
    let sum_of_squares = simd.sum(sums) + rest.iter().map(|x| x * x).sum::<f32>();
    1.0 / (sum_of_squares / x.len() as f32 + eps).sqrt()
}
