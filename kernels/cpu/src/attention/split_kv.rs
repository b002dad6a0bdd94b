//! Split-KV, as in Flash-Decoding: a long context is cut into splits, so that threads can share even a single query.

use std::iter::zip;
use std::ops::Range;
use std::sync::Mutex;

use ndarray::{Array2, ArrayViewMut3};

use crate::engine::Engine;
use crate::isa::dispatch;
use crate::math::exp;
use crate::runtime::views::{slice, slice_mut};

/// The most keys in one split of a decoding token's context.
pub const SPLIT_KEYS: usize = 512;

/// A job over many keys, whose splits may run on different threads.
pub struct SplitJob<I, O> {
    pub input: I,
    /// The keys of each split. There must be at least one split.
    pub splits: Vec<Range<usize>>,
    pub out: O,
}

/// The unnormalised attention over one split, for each query row.
pub struct PartialAttention {
    /// m = max(score).
    pub max_scores: Vec<f32>,
    /// Σ exp(score - m).
    pub exp_sums: Vec<f32>,
    /// Σ exp(score - m) × value, of shape `[rows, v_head_dim]`.
    pub accumulators: Array2<f32>,
}

/// Cuts `positions` at the multiples of `size`, so that a sliding window's tiles line up with the KV cache's blocks.
pub fn aligned_ranges(positions: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let Range { start, end } = positions;
    (start - start % size..end).step_by(size).map(move |boundary| boundary.max(start)..end.min(boundary + size))
}

impl Engine {
    /// Runs `run_split` on every split of every job, and `reduce` on each job's results, in the order of its splits.
    ///
    /// The thread that completes a job's last split reduces it at once, so that few results are held at a time.
    pub(super) fn run_split_jobs<I: Sync, O: Send, R: Send>(
        &self,
        jobs: Vec<SplitJob<I, O>>,
        run_split: impl Fn(&I, Range<usize>) -> R + Sync,
        reduce: impl Fn(&I, &mut O, Vec<R>) + Sync,
    ) {
        let with_results = |SplitJob { input, splits, out }: SplitJob<I, O>| {
            let results: Vec<Option<R>> = splits.iter().map(|_| None).collect();
            SplitJob { input, splits, out: Mutex::new((out, results)) }
        };
        let jobs: Vec<_> = jobs.into_iter().map(with_results).collect();
        let tasks = jobs.iter().flat_map(|job| (0..job.splits.len()).map(move |index| (job, index)));
        self.pool.for_each(tasks, |(job, index)| {
            let result = run_split(&job.input, job.splits[index].clone());
            let (out, results) = &mut *job.out.lock().unwrap();
            results[index] = Some(result);
            if results.iter().all(Option::is_some) {
                reduce(&job.input, out, results.drain(..).flatten().collect());
            }
        });
    }

    /// Rescales the splits to a common maximum, and writes their normalised sum to `out`.
    ///
    /// `sinks` has an attention sink for each row: a score that joins the softmax and brings no value.
    pub(super) fn merge_splits(
        &self,
        splits: &[PartialAttention],
        sinks: Option<&[f32]>,
        out: &mut ArrayViewMut3<f32>,
    ) {
        dispatch!(self.isa, |_| {
            for (row, out) in out.rows_mut().into_iter().enumerate() {
                let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[row]);
                let max_score = splits.iter().fold(sink, |max, split| max.max(split.max_scores[row]));
                let rescale = |split: &PartialAttention| exp(split.max_scores[row] - max_score);
                let sink_exp = exp(sink - max_score);
                let exp_sum = splits.iter().fold(sink_exp, |sum, split| sum + split.exp_sums[row] * rescale(split));
                let out = slice_mut(out);
                out.fill(0.0);
                for split in splits {
                    let factor = rescale(split) / exp_sum;
                    for (out, value) in zip(&mut *out, slice(split.accumulators.row(row))) {
                        *out += factor * value;
                    }
                }
            }
        })
    }
}
