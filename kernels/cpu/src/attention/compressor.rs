//! Pooling each run of tokens into one row of a cache.

use std::iter::zip;

use ndarray::{Array3, ArrayView2, ArrayViewMut4};

use crate::attention::paged_cache::{Rows, RowsView};
use crate::element::widen;
use crate::isa::{LANES, Simd, dispatch};
use crate::math::exp;
use crate::ops::norm::inverse_rms;
use crate::ops::rope::turn;
use crate::runtime::views::{slice, slice_mut};
use crate::{Element, Engine, Pairing};

/// The fields of `Pooling` and `Rotation` in `text_generation_kernels.backend`, which describes them.
pub struct Pooling<'a> {
    pub bias: ArrayView2<'a, f32>,
    pub gain: &'a [f32],
    pub eps: f32,
    pub cos: ArrayView2<'a, f32>,
    pub sin: ArrayView2<'a, f32>,
    pub pairing: Pairing,
}

impl Engine {
    /// For each token that ends a run of `entries.stride`, pools that run's `projections` into its row.
    pub fn compress<P: Element, E: Element>(
        &self,
        projections: RowsView<P>,
        pooling: &Pooling,
        entries: Rows<ArrayViewMut4<E>>,
    ) {
        let Rows { cache, places, stride: run, .. } = entries;
        let (tokens, width, channels) = (pooling.cos.nrows(), pooling.gain.len(), pooling.bias.ncols());
        assert!(width > 0 && [width, 2 * width].contains(&channels), "an entry pools one run or two");
        assert_eq!(pooling.bias.nrows(), run, "each token of a run needs a bias");
        assert!(pooling.sin.dim() == pooling.cos.dim() && 2 * pooling.cos.ncols() <= width, "the angles do not fit");
        assert_eq!(projections.stride, 1, "each position needs its projections");
        projections.check(tokens, 2 * channels);
        let entries = Rows { cache: cache.view(), places, stride: run, window: None, chosen: None };
        entries.check(tokens, width);
        assert!(projections.places.ends == places.ends, "the two caches must be seen by the same tokens");

        let ends_a_run = |&token: &usize| places.ends[token] > 0 && (places.ends[token] as usize).is_multiple_of(run);
        let tokens: Vec<_> = (0..tokens).filter(ends_a_run).collect();
        let slot = |&token: &usize| {
            let (block, offset) = entries.locate(token, entries.count(token) - 1);
            (block * cache.dim().2 + offset) as i64
        };
        let slots: Vec<_> = tokens.iter().map(slot).collect();
        self.write_cache(self.pool_runs(&projections, pooling, &tokens).view(), &slots, cache);
    }

    fn pool_runs<P: Element>(&self, projections: &RowsView<P>, pooling: &Pooling, tokens: &[usize]) -> Array3<f32> {
        let mut pooled = Array3::zeros((tokens.len(), 1, pooling.gain.len()));
        self.pool.for_each(zip(tokens, pooled.rows_mut()), |(&token, entry)| {
            let entry = slice_mut(entry);
            dispatch!(self.isa, |simd| {
                average(simd, projections, token, pooling.bias, entry);
                let inverse = inverse_rms(simd, entry, pooling.eps);
                zip(&mut *entry, pooling.gain).for_each(|(value, gain)| *value *= inverse * gain);
                let (cos, sin) = (slice(pooling.cos.row(token)), slice(pooling.sin.row(token)));
                turn(&mut entry[pooling.gain.len() - 2 * cos.len()..], cos, sin, pooling.pairing);
            })
        });
        pooled
    }
}

/// Adds to `entry` each channel's values, under a softmax of its gates over the runs that end at `token`.
#[inline(always)]
fn average<S: Simd, P: Element>(
    simd: S,
    projections: &RowsView<P>,
    token: usize,
    bias: ArrayView2<f32>,
    entry: &mut [f32],
) {
    let ((run, channels), width, end) = (bias.dim(), entry.len(), projections.count(token));
    let mut widened = [(); 2].map(|()| vec![[0.0; LANES]; width.div_ceil(LANES)]);
    let (mut largest, mut total) = (vec![f32::MIN; width], vec![0.0; width]);
    for position in end.saturating_sub(channels / width * run)..end {
        let first = if position < end - run { 0 } else { channels - width };
        for (half, widened) in zip(projections.row(token, position).chunks(channels), &mut widened) {
            widen(simd, &half[first..first + width], widened);
        }
        let [values, gates] = widened.each_ref().map(|widened| &widened.as_flattened()[..width]);
        let bias = &slice(bias.row(position % run))[first..first + width];
        for channel in 0..width {
            let (gate, before) = (gates[channel] + bias[channel], largest[channel]);
            largest[channel] = if gate > before { gate } else { before };
            let (decay, weight) = (exp(before - largest[channel]), exp(gate - largest[channel]));
            total[channel] = total[channel] * decay + weight;
            entry[channel] = entry[channel] * decay + weight * values[channel];
        }
    }
    zip(entry, total).for_each(|(value, total)| *value /= total);
}
