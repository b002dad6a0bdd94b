//! Normalising rows.

use std::iter::zip;

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use crate::Engine;
use crate::isa::{Simd, dispatch};
use crate::runtime::views::{rows_per_task, slice, slice_mut};

impl Engine {
    /// With a `residual`, first adds `x` to it, and normalises the sum.
    pub fn rms_norm(
        &self,
        x: ArrayView2<f32>,
        residual: Option<ArrayViewMut2<f32>>,
        gain: &[f32],
        eps: f32,
        mut out: ArrayViewMut2<f32>,
    ) {
        assert_eq!((out.dim(), gain.len()), (x.dim(), x.ncols()));
        assert!(residual.as_ref().is_none_or(|residual| residual.dim() == x.dim()), "the residual's shape is not x's");
        let step = rows_per_task(x.ncols());
        let mut residuals = residual.map(|residual| residual.into_axis_chunks_iter_mut(Axis(0), step));
        let tasks = zip(x.axis_chunks_iter(Axis(0), step), out.axis_chunks_iter_mut(Axis(0), step))
            .map(|(x, out)| (x, residuals.as_mut().and_then(Iterator::next), out));
        self.pool.for_each(tasks, |(x, mut residual, mut out)| {
            dispatch!(self.isa, |simd| {
                for (index, (x, out)) in zip(x.rows(), out.rows_mut()).enumerate() {
                    let mut x = slice(x);
                    if let Some(residual) = &mut residual {
                        let sum = slice_mut(residual.row_mut(index));
                        zip(&mut *sum, x).for_each(|(sum, x)| *sum += x);
                        x = sum;
                    }
                    let inverse = inverse_rms(simd, x, eps);
                    for (out, (x, gain)) in zip(slice_mut(out), zip(x, gain)) {
                        *out = x * inverse * gain;
                    }
                }
            })
        });
    }

    /// Normalises each row less its mean, and adds `bias`.
    pub fn layer_norm(&self, x: ArrayView2<f32>, gain: &[f32], bias: &[f32], eps: f32, mut out: ArrayViewMut2<f32>) {
        assert_eq!((out.dim(), [gain.len(), bias.len()]), (x.dim(), [x.ncols(); 2]));
        dispatch!(self.isa, |simd| {
            for (x, out) in zip(x.rows(), out.rows_mut()) {
                let (mean, out) = (x.sum() / x.len() as f32, slice_mut(out));
                zip(&mut *out, slice(x)).for_each(|(out, x)| *out = x - mean);
                let inverse = inverse_rms(simd, out, eps);
                zip(out, zip(gain, bias)).for_each(|(out, (gain, bias))| *out = *out * inverse * gain + bias);
            }
        })
    }
}

#[inline(always)]
pub fn inverse_rms<S: Simd>(simd: S, x: &[f32], eps: f32) -> f32 {
    let (vectors, rest) = x.as_chunks();
    let mut sums = simd.splat(0.0);
    for vector in vectors {
        sums = simd.mul_add(simd.load(vector), simd.load(vector), sums);
    }
    let squares = simd.sum(sums) + rest.iter().map(|x| x * x).sum::<f32>();
    1.0 / (squares / x.len() as f32 + eps).sqrt()
}
