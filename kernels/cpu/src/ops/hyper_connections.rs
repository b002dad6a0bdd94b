//! Hyper-connections: a residual of several streams, which each sublayer reads and writes.

use std::iter::zip;

use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, ArrayViewMut3, Axis};

use crate::Engine;
use crate::isa::dispatch;
use crate::math::{sigmoid, softmax};
use crate::ops::norm::inverse_rms;
use crate::runtime::views::{rows_per_task, slice, slice_mut};

/// The columns of all streams that are mixed at once, within the first-level cache.
const COLUMNS: usize = 512;
const SCATTERED: &str = "a token's streams must be contiguous";

/// The fields of `StreamGates` in `text_generation_kernels.backend`, which describes them.
pub struct StreamGates<'a> {
    pub scale: &'a [f32],
    pub base: &'a [f32],
    pub norm_eps: f32,
    pub eps: f32,
    pub iterations: usize,
}

impl Engine {
    /// `streams` is `[tokens, S, hidden]`. `out` gets their weighted sum, and `mixing` what the logits
    /// after the first S make for [`Engine::write_streams`].
    pub fn read_streams(
        &self,
        streams: ArrayView3<f32>,
        logits: ArrayView2<f32>,
        gates: &StreamGates,
        mut out: ArrayViewMut2<f32>,
        mut mixing: ArrayViewMut2<f32>,
    ) {
        let ((tokens, count, hidden), width) = (streams.dim(), logits.ncols());
        assert!(
            count * hidden > 0 && [count, count * (count + 2)].contains(&width),
            "the logits do not fit the streams"
        );
        assert_eq!([gates.scale.len(), gates.base.len()], [width; 2], "each logit needs a scale and a base");
        assert_eq!((logits.nrows(), out.dim(), mixing.dim()), (tokens, (tokens, hidden), (tokens, width - count)));
        let step = rows_per_task(count * hidden);
        let tasks = zip(out.axis_chunks_iter_mut(Axis(0), step), mixing.axis_chunks_iter_mut(Axis(0), step));
        self.pool.for_each(tasks.enumerate(), |(chunk, (mut out, mut mixing))| {
            let mut g = vec![0.0; width];
            dispatch!(self.isa, |simd| {
                for (token, (out, mixing)) in zip(chunk * step.., zip(out.rows_mut(), mixing.outer_iter_mut())) {
                    let streams = streams.index_axis(Axis(0), token).to_slice().expect(SCATTERED);
                    let inverse = inverse_rms(simd, streams, gates.norm_eps);
                    for (index, logit) in slice(logits.row(token)).iter().enumerate() {
                        g[index] = logit * inverse * gates.scale[index] + gates.base[index];
                    }
                    let (out, (pre, rest)) = (slice_mut(out), g.split_at_mut(count));
                    out.fill(0.0);
                    for (&mut pre, stream) in zip(pre, streams.chunks_exact(hidden)) {
                        add_scaled(out, sigmoid(pre) + gates.eps, stream);
                    }
                    if !rest.is_empty() {
                        gates.weigh(rest, count);
                        slice_mut(mixing).copy_from_slice(rest);
                    }
                }
            })
        });
    }

    /// With a row of `mixing` as post and then M, stream k becomes post_k × `y` + Σ_j M_jk × stream j.
    pub fn write_streams(&self, mut streams: ArrayViewMut3<f32>, y: ArrayView2<f32>, mixing: ArrayView2<f32>) {
        let (tokens, count, hidden) = streams.dim();
        assert_eq!((y.dim(), mixing.dim()), ((tokens, hidden), (tokens, count * (count + 1))));
        let step = rows_per_task(count * hidden);
        self.pool.for_each(streams.axis_chunks_iter_mut(Axis(0), step).enumerate(), |(chunk, mut streams)| {
            let mut before = vec![[0.0; COLUMNS]; count];
            dispatch!(self.isa, |_| {
                for (token, streams) in zip(chunk * step.., streams.outer_iter_mut()) {
                    let streams = streams.into_slice().expect(SCATTERED);
                    let (post, matrix) = slice(mixing.row(token)).split_at(count);
                    for (first, y) in zip((0..).step_by(COLUMNS), slice(y.row(token)).chunks(COLUMNS)) {
                        for (before, stream) in zip(&mut before, streams.chunks_exact(hidden)) {
                            before[..y.len()].copy_from_slice(&stream[first..first + y.len()]);
                        }
                        for (k, stream) in streams.chunks_exact_mut(hidden).enumerate() {
                            let stream = &mut stream[first..first + y.len()];
                            zip(&mut *stream, y).for_each(|(value, y)| *value = post[k] * y);
                            for (j, before) in before.iter().enumerate() {
                                add_scaled(stream, matrix[j * count + k], before);
                            }
                        }
                    }
                }
            })
        });
    }
}

impl StreamGates<'_> {
    /// Turns the gates of post and M into their weights.
    fn weigh(&self, gates: &mut [f32], count: usize) {
        let (post, matrix) = gates.split_at_mut(count);
        post.iter_mut().for_each(|gate| *gate = 2.0 * sigmoid(*gate));
        matrix.chunks_exact_mut(count).for_each(softmax);
        matrix.iter_mut().for_each(|value| *value += self.eps);
        // Columns, then rows and columns in turn.
        for &(between, within) in [(1, count), (count, 1)].iter().cycle().take(2 * self.iterations.max(1) - 1) {
            for line in 0..count {
                let indices = (0..count).map(|index| line * between + index * within);
                let total = indices.clone().map(|index| matrix[index]).sum::<f32>() + self.eps;
                indices.for_each(|index| matrix[index] /= total);
            }
        }
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], weight: f32, values: &[f32]) {
    zip(sums, values).for_each(|(sum, value)| *sum += weight * value);
}
