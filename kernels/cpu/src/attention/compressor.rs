//! DeepSeek-V4's KV compressor: it pools each group of `compress_ratio` tokens into one entry of a compressed cache.

use std::iter::zip;

use ndarray::{Array3, ArrayView2, ArrayViewMut4, Axis};

use super::paged_cache::{PagedCache, PagedCacheView};
use crate::element::{Element, widen};
use crate::engine::Engine;
use crate::isa::{LANES, Simd, dispatch};
use crate::math::exp;
use crate::ops::norm::inverse_rms;
use crate::ops::rope::{Rotation, rotate_head};
use crate::runtime::views::{slice, slice_mut};

/// The compressor's parameters. They mirror `CompressorWeights` in `text_generation_kernels.backend`.
pub struct CompressorWeights<'a> {
    /// The bias of the gates, `[compress_ratio, channels]`. There are `head_dim` channels, or twice as many.
    pub bias: ArrayView2<'a, f32>,
    /// The weight of the RMSNorm, `[head_dim]`.
    pub weight: &'a [f32],
    pub eps: f32,
}

impl Engine {
    /// Stores a new entry for each token that completes a group: RoPE(RMSNorm(Σ softmax(gates + bias) × values)).
    ///
    /// A position's row of `projections` is its values and then its gates, and each channel has its own softmax over
    /// the positions. With 2 × `head_dim` channels the groups overlap: an entry pools the first half of the previous
    /// group's channels, and the second half of its own. RoPE rotates only an entry's last values.
    pub fn compress<P: Element, E: Element>(
        &self,
        projections: PagedCacheView<P>,
        weights: &CompressorWeights,
        rotation: Rotation,
        entries: PagedCache<ArrayViewMut4<E>>,
    ) {
        let PagedCache { cache, block_tables, compress_ratio, .. } = entries;
        let (num_tokens, num_angles) = rotation.cos.dim();
        let head_dim = weights.weight.len();
        let num_channels = weights.bias.ncols();
        assert!(head_dim > 0 && [head_dim, 2 * head_dim].contains(&num_channels), "an entry pools one group or two");
        assert_eq!(weights.bias.nrows(), compress_ratio, "each token of a group needs a bias");
        assert!(rotation.sin.dim() == rotation.cos.dim() && 2 * num_angles <= head_dim, "the angles do not fit");
        assert_eq!(projections.compress_ratio, 1, "each position needs its projections");
        projections.check(num_tokens, 2 * num_channels);
        let entries =
            PagedCache { cache: cache.view(), block_tables, compress_ratio, window: None, topk_indices: None };
        entries.check(num_tokens, head_dim);
        let seq_lens = block_tables.seq_lens;
        assert!(projections.block_tables.seq_lens == seq_lens, "the two caches must be seen by the same tokens");

        let ends_a_group =
            |&token: &usize| seq_lens[token] > 0 && (seq_lens[token] as usize).is_multiple_of(compress_ratio);
        let tokens: Vec<_> = (0..num_tokens).filter(ends_a_group).collect();
        let slot_of_new_entry = |&token: &usize| {
            let (block, offset) = entries.locate(token, entries.num_rows(token) - 1);
            (block * cache.len_of(Axis(2)) + offset) as i64
        };
        let slot_mapping: Vec<_> = tokens.iter().map(slot_of_new_entry).collect();
        let new_entries = self.compute_entries(&projections, weights, rotation, &tokens);
        self.write_cache(new_entries.view(), &slot_mapping, cache);
    }

    /// Returns the entries of the groups that `tokens` complete, as `[tokens, 1, head_dim]`.
    fn compute_entries<P: Element>(
        &self,
        projections: &PagedCacheView<P>,
        weights: &CompressorWeights,
        rotation: Rotation,
        tokens: &[usize],
    ) -> Array3<f32> {
        let head_dim = weights.weight.len();
        let mut entries = Array3::zeros((tokens.len(), 1, head_dim));
        self.pool.for_each(zip(tokens, entries.rows_mut()), |(&token, entry)| {
            let entry = slice_mut(entry);
            dispatch!(self.isa, |simd| {
                softmax_pool(simd, projections, token, weights.bias, entry);
                let inverse = inverse_rms(simd, entry, weights.eps);
                zip(&mut *entry, weights.weight).for_each(|(value, weight)| *value *= inverse * weight);
                let (cos, sin) = (slice(rotation.cos.row(token)), slice(rotation.sin.row(token)));
                rotate_head(&mut entry[head_dim - 2 * cos.len()..], cos, sin, rotation.style);
            })
        });
        entries
    }
}

/// Pools the group or two that end at `token` into `entry`, which must be zeroed, with an online softmax per channel.
#[inline(always)]
fn softmax_pool<S: Simd, P: Element>(
    simd: S,
    projections: &PagedCacheView<P>,
    token: usize,
    bias: ArrayView2<f32>,
    entry: &mut [f32],
) {
    let (compress_ratio, num_channels) = bias.dim();
    let head_dim = entry.len();
    let num_groups = num_channels / head_dim;
    let end = projections.num_rows(token);
    let mut values_and_gates = [(); 2].map(|()| vec![[0.0; LANES]; head_dim.div_ceil(LANES)]);
    let mut max_gates = vec![f32::MIN; head_dim];
    let mut exp_sums = vec![0.0; head_dim];
    for position in end.saturating_sub(num_groups * compress_ratio)..end {
        let is_previous_group = position < end - compress_ratio;
        let first_channel = if is_previous_group { 0 } else { num_channels - head_dim };
        for (stored, widened) in zip(projections.row(token, position).chunks(num_channels), &mut values_and_gates) {
            widen(simd, &stored[first_channel..first_channel + head_dim], widened);
        }
        let [values, gates] = values_and_gates.each_ref().map(|widened| &widened.as_flattened()[..head_dim]);
        let bias = &slice(bias.row(position % compress_ratio))[first_channel..first_channel + head_dim];
        for channel in 0..head_dim {
            let gate = gates[channel] + bias[channel];
            let old_max = max_gates[channel];
            max_gates[channel] = if gate > old_max { gate } else { old_max };
            let rescale = exp(old_max - max_gates[channel]);
            let prob = exp(gate - max_gates[channel]);
            exp_sums[channel] = exp_sums[channel] * rescale + prob;
            entry[channel] = entry[channel] * rescale + prob * values[channel];
        }
    }
    zip(entry, exp_sums).for_each(|(value, exp_sum)| *value /= exp_sum);
}
