//! Rotary position embedding.

use std::iter::zip;

use ndarray::{ArrayView2, ArrayViewMut2, ArrayViewMut3, Axis};

use crate::Engine;
use crate::isa::dispatch;
use crate::runtime::views::{rows_per_task, slice, slice_mut};

/// Which two of a head's 2n values angle i turns.
#[derive(Clone, Copy, Debug)]
pub enum Pairing {
    /// 2i and 2i + 1.
    Adjacent,
    /// i and i + n.
    Halves,
}

impl Engine {
    /// `amplitude` times the cosine and sine of each position, less `back`, times each frequency.
    pub fn angles(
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
                (*cos, *sin) = (amplitude * angle.cos(), amplitude * angle.sin());
            }
        }
    }

    /// `x` is `[tokens, heads, 2n]`; `cos` and `sin` are `[tokens, n]`.
    pub fn rotate(&self, mut x: ArrayViewMut3<f32>, cos: ArrayView2<f32>, sin: ArrayView2<f32>, pairing: Pairing) {
        let (tokens, heads, width) = x.dim();
        assert_eq!((cos.nrows(), 2 * cos.ncols(), sin.dim()), (tokens, width, cos.dim()));
        let step = rows_per_task(heads * width);
        self.pool.for_each(x.axis_chunks_iter_mut(Axis(0), step).enumerate(), |(chunk, mut x)| {
            dispatch!(self.isa, |_| {
                for (token, mut heads) in zip(chunk * step.., x.outer_iter_mut()) {
                    for head in heads.rows_mut() {
                        turn(slice_mut(head), slice(cos.row(token)), slice(sin.row(token)), pairing);
                    }
                }
            })
        });
    }
}

#[inline(always)]
pub fn turn(head: &mut [f32], cos: &[f32], sin: &[f32], pairing: Pairing) {
    let turned = |a: f32, b: f32, (cos, sin): (&f32, &f32)| (a * cos - b * sin, b * cos + a * sin);
    match pairing {
        Pairing::Adjacent => {
            for ([a, b], angle) in zip(head.as_chunks_mut().0, zip(cos, sin)) {
                (*a, *b) = turned(*a, *b, angle);
            }
        }
        Pairing::Halves => {
            let (first, second) = head.split_at_mut(cos.len());
            for ((a, b), angle) in zip(zip(first, second), zip(cos, sin)) {
                (*a, *b) = turned(*a, *b, angle);
            }
        }
    }
}
