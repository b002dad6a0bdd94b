//! Rotary position embedding (RoPE).

use std::iter::zip;

use ndarray::{ArrayView2, ArrayViewMut2, ArrayViewMut3, Axis};

use crate::engine::Engine;
use crate::isa::dispatch;
use crate::runtime::views::{rows_per_task, slice, slice_mut};

/// The RoPE style: which pair of a head's 2n values is rotated by angle i.
#[derive(Clone, Copy, Debug)]
pub enum RopeStyle {
    /// Values 2i and 2i + 1, as in GPT-J.
    Interleaved,
    /// Values i and i + n, as in GPT-NeoX.
    Halves,
}

/// The RoPE rotation of each token in a step. `cos` and `sin` are `[tokens, n]`.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    pub cos: ArrayView2<'a, f32>,
    pub sin: ArrayView2<'a, f32>,
    pub style: RopeStyle,
}

impl Engine {
    /// Computes `amplitude` × the cosine and the sine of (position - `back`) × frequency.
    pub fn rope_cos_sin(
        &self,
        positions: &[i64],
        back: i64,
        frequencies: &[f32],
        amplitude: f32,
        mut cos: ArrayViewMut2<f32>,
        mut sin: ArrayViewMut2<f32>,
    ) {
        assert_eq!([cos.dim(), sin.dim()], [(positions.len(), frequencies.len()); 2]);
        for (&position, (cos, sin)) in zip(positions, zip(cos.rows_mut(), sin.rows_mut())) {
            for (frequency, (cos, sin)) in zip(frequencies, zip(cos, sin)) {
                let angle = (position - back) as f32 * frequency;
                *cos = amplitude * angle.cos();
                *sin = amplitude * angle.sin();
            }
        }
    }

    /// Rotates `x`, `[tokens, heads, 2n]`, in place.
    pub fn apply_rope(&self, mut x: ArrayViewMut3<f32>, Rotation { cos, sin, style }: Rotation) {
        let (num_tokens, num_heads, head_dim) = x.dim();
        assert_eq!((cos.nrows(), 2 * cos.ncols(), sin.dim()), (num_tokens, head_dim, cos.dim()));
        let task_tokens = rows_per_task(num_heads * head_dim);
        self.pool.for_each(x.axis_chunks_iter_mut(Axis(0), task_tokens).enumerate(), |(task, mut x)| {
            dispatch!(self.isa, |_| {
                for (token, mut heads) in zip(task * task_tokens.., x.outer_iter_mut()) {
                    for head in heads.rows_mut() {
                        rotate_head(slice_mut(head), slice(cos.row(token)), slice(sin.row(token)), style);
                    }
                }
            })
        });
    }
}

#[inline(always)]
pub fn rotate_head(head: &mut [f32], cos: &[f32], sin: &[f32], style: RopeStyle) {
    let rotated = |a: f32, b: f32, (cos, sin): (&f32, &f32)| (a * cos - b * sin, b * cos + a * sin);
    match style {
        RopeStyle::Interleaved => {
            for ([a, b], angle) in zip(head.as_chunks_mut().0, zip(cos, sin)) {
                (*a, *b) = rotated(*a, *b, angle);
            }
        }
        RopeStyle::Halves => {
            let (first, second) = head.split_at_mut(cos.len());
            for ((a, b), angle) in zip(zip(first, second), zip(cos, sin)) {
                (*a, *b) = rotated(*a, *b, angle);
            }
        }
    }
}
