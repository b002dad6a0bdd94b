//! Hyper-connections: the residual is S parallel streams, which each sublayer reads from and writes to.
//!
//! With per-token gates `pre` and `post`, and an S × S mixing matrix M:
//!
//! ```text
//! hc_pre:   x        = Σ_j pre_j × stream_j
//! hc_post:  stream_k = post_k × sublayer(x) + Σ_j M_jk × stream_j
//! ```

use std::iter::zip;

use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, ArrayViewMut3, Axis};

use super::norm::inverse_rms;
use crate::engine::Engine;
use crate::isa::dispatch;
use crate::math::{sigmoid, softmax};
use crate::runtime::views::{rows_per_task, slice, slice_mut};

/// The residual streams are mixed this many columns at a time, so that the columns stay in the L1 cache.
const TILE_COLUMNS: usize = 512;
const NOT_CONTIGUOUS: &str = "a token's streams must be contiguous";

/// The parameters that turn logits into gates. They mirror `HyperConnectionGates` in `text_generation_kernels.backend`.
///
/// With g = logits / RMS(a token's streams) × `scale` + `base`, the first S values give pre = sigmoid(g) + `eps`. If
/// there are more, the next S give post = 2 sigmoid(g), and the last S × S give M = Sinkhorn(softmax(g) + `eps`).
pub struct HyperConnectionGates<'a> {
    pub scale: &'a [f32],
    pub base: &'a [f32],
    /// The epsilon of the RMS.
    pub norm_eps: f32,
    pub eps: f32,
    /// The number of Sinkhorn iterations.
    pub iterations: usize,
}

impl Engine {
    /// Writes the weighted sum of `streams`, `[tokens, S, hidden_size]`, to `out`.
    ///
    /// If there are more than S logits, each row of `mixing` gets post and then M by rows, for [`Engine::hc_post`].
    pub fn hc_pre(
        &self,
        streams: ArrayView3<f32>,
        logits: ArrayView2<f32>,
        gates: &HyperConnectionGates,
        mut out: ArrayViewMut2<f32>,
        mut mixing: ArrayViewMut2<f32>,
    ) {
        let (num_tokens, num_streams, hidden_size) = streams.dim();
        let num_logits = logits.ncols();
        let logits_fit = num_logits == num_streams || num_logits == num_streams * (num_streams + 2);
        assert!(num_streams * hidden_size > 0 && logits_fit, "the logits do not fit the streams");
        assert_eq!([gates.scale.len(), gates.base.len()], [num_logits; 2], "each logit needs a scale and a base");
        assert_eq!((logits.nrows(), out.dim()), (num_tokens, (num_tokens, hidden_size)));
        assert_eq!(mixing.dim(), (num_tokens, num_logits - num_streams));
        let task_tokens = rows_per_task(num_streams * hidden_size);
        let tasks =
            zip(out.axis_chunks_iter_mut(Axis(0), task_tokens), mixing.axis_chunks_iter_mut(Axis(0), task_tokens));
        self.pool.for_each(tasks.enumerate(), |(task, (mut out, mut mixing))| {
            let mut g = vec![0.0; num_logits];
            dispatch!(self.isa, |simd| {
                for (token, (out, mixing)) in zip(task * task_tokens.., zip(out.rows_mut(), mixing.outer_iter_mut())) {
                    let streams = streams.index_axis(Axis(0), token).to_slice().expect(NOT_CONTIGUOUS);
                    let inverse = inverse_rms(simd, streams, gates.norm_eps);
                    for (index, logit) in slice(logits.row(token)).iter().enumerate() {
                        g[index] = logit * inverse * gates.scale[index] + gates.base[index];
                    }
                    let (pre, post_and_matrix) = g.split_at_mut(num_streams);
                    let out = slice_mut(out);
                    out.fill(0.0);
                    for (&mut pre, stream) in zip(pre, streams.chunks_exact(hidden_size)) {
                        add_scaled(out, sigmoid(pre) + gates.eps, stream);
                    }
                    if !post_and_matrix.is_empty() {
                        gates.to_mixing(post_and_matrix, num_streams);
                        slice_mut(mixing).copy_from_slice(post_and_matrix);
                    }
                }
            })
        });
    }

    /// Mixes `streams` in place, and adds a sublayer's output `y` to them. `mixing` comes from [`Engine::hc_pre`].
    pub fn hc_post(&self, mut streams: ArrayViewMut3<f32>, y: ArrayView2<f32>, mixing: ArrayView2<f32>) {
        let (num_tokens, num_streams, hidden_size) = streams.dim();
        assert_eq!(y.dim(), (num_tokens, hidden_size));
        assert_eq!(mixing.dim(), (num_tokens, num_streams * (num_streams + 1)));
        let task_tokens = rows_per_task(num_streams * hidden_size);
        self.pool.for_each(streams.axis_chunks_iter_mut(Axis(0), task_tokens).enumerate(), |(task, mut streams)| {
            let mut old_streams = vec![[0.0; TILE_COLUMNS]; num_streams];
            dispatch!(self.isa, |_| {
                for (token, streams) in zip(task * task_tokens.., streams.outer_iter_mut()) {
                    let streams = streams.into_slice().expect(NOT_CONTIGUOUS);
                    let (post, matrix) = slice(mixing.row(token)).split_at(num_streams);
                    for (start, y) in zip((0..).step_by(TILE_COLUMNS), slice(y.row(token)).chunks(TILE_COLUMNS)) {
                        for (old, stream) in zip(&mut old_streams, streams.chunks_exact(hidden_size)) {
                            old[..y.len()].copy_from_slice(&stream[start..start + y.len()]);
                        }
                        for (k, stream) in streams.chunks_exact_mut(hidden_size).enumerate() {
                            let stream = &mut stream[start..start + y.len()];
                            zip(&mut *stream, y).for_each(|(value, y)| *value = post[k] * y);
                            for (j, old) in old_streams.iter().enumerate() {
                                add_scaled(stream, matrix[j * num_streams + k], old);
                            }
                        }
                    }
                }
            })
        });
    }
}

impl HyperConnectionGates<'_> {
    /// Turns the last S + S × S values of g into post and M, in place.
    fn to_mixing(&self, g: &mut [f32], num_streams: usize) {
        let (post, matrix) = g.split_at_mut(num_streams);
        post.iter_mut().for_each(|gate| *gate = 2.0 * sigmoid(*gate));
        matrix.chunks_exact_mut(num_streams).for_each(softmax);
        matrix.iter_mut().for_each(|value| *value += self.eps);

        // Sinkhorn's algorithm normalises rows and columns in turn. The softmax was the first pass over the rows.
        let mut normalize = |line_stride: usize, item_stride: usize| {
            for line in 0..num_streams {
                let indices = (0..num_streams).map(|item| line * line_stride + item * item_stride);
                let total = indices.clone().map(|index| matrix[index]).sum::<f32>() + self.eps;
                indices.for_each(|index| matrix[index] /= total);
            }
        };
        let (row_stride, column_stride) = (num_streams, 1);
        normalize(column_stride, row_stride);
        for _ in 1..self.iterations {
            normalize(row_stride, column_stride);
            normalize(column_stride, row_stride);
        }
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    zip(sums, values).for_each(|(sum, value)| *sum += factor * value);
}
