//! Greedy and random sampling of one row of scores.
//!
//! These are native because in numpy each is a dozen calls, whose code the weights have just pushed out of the CPU's
//! caches.

use std::iter::zip;

use shake::Shake128;
use shake::digest::ExtendableOutput;

use crate::engine::Engine;
use crate::isa::{LANES, dispatch};
use crate::math::{exp, max, sortable_bits};

/// Sampling picks a group of this many tokens, and then a token in it. This is `SAMPLE_GROUP_SIZE` in Python.
const GROUP_SIZE: usize = 256;

/// The random bits that make one exponential variate.
type Noise = [u8; 4];

impl Engine {
    /// Returns the index of the first NaN, or else of the first of the largest scores.
    pub fn argmax(&self, scores: &[f32]) -> usize {
        dispatch!(self.isa, |_| {
            // Finding a maximum vectorises and finding its index does not, so only the best group is searched.
            let mut best_key = i32::MIN;
            let mut best_start = 0;
            for (index, group) in scores.chunks(GROUP_SIZE).enumerate() {
                let mut group_key = i32::MIN;
                for &score in group {
                    group_key = group_key.max(sort_key(score));
                }
                if group_key > best_key {
                    best_key = group_key;
                    best_start = index * GROUP_SIZE;
                }
            }
            let offset = scores[best_start..].iter().position(|&score| sort_key(score) == best_key);
            best_start + offset.expect("there are no scores")
        })
    }

    /// Samples an index from softmax(`scores` / `temperature`), by picking a group and then a token in it.
    ///
    /// The noise is the SHAKE128 hash of `key`: one variate for each position in a group, then one for each group.
    pub fn sample(&self, scores: &[f32], temperature: f32, key: &[u8]) -> usize {
        let mut noise = vec![Noise::default(); GROUP_SIZE + scores.len().div_ceil(GROUP_SIZE)];
        Shake128::digest_xof(key, noise.as_flattened_mut());
        let (token_noise, group_noise) = noise.split_at(GROUP_SIZE);
        dispatch!(self.isa, |_| {
            let max_score = max(scores);
            let mut group_probs = Vec::with_capacity(group_noise.len());
            for group in scores.chunks(GROUP_SIZE) {
                let mut sums = [0.0; LANES];
                for probs in unnormalized_probs(group, max_score, temperature).as_chunks::<LANES>().0 {
                    zip(&mut sums, probs).for_each(|(sum, prob)| *sum += prob);
                }
                group_probs.push(sums.iter().sum());
            }
            let group_start = GROUP_SIZE * exponential_race(&group_probs, group_noise);
            let token_probs = unnormalized_probs(&scores[group_start..], max_score, temperature);
            group_start + exponential_race(&token_probs, token_noise)
        })
    }
}

/// Returns an integer that sorts as `score` does, with NaN as the largest.
#[inline(always)]
fn sort_key(score: f32) -> i32 {
    // Adding zero turns -0 into 0.
    if score.is_nan() { i32::MAX } else { sortable_bits((score + 0.0).to_bits() as i32) }
}

/// Returns exp((score - `max_score`) / `temperature`) for the first group of `scores`, padded with zeros.
#[inline(always)]
fn unnormalized_probs(scores: &[f32], max_score: f32, temperature: f32) -> [f32; GROUP_SIZE] {
    let mut probs = [0.0; GROUP_SIZE];
    for (prob, score) in zip(&mut probs, scores) {
        *prob = exp((score - max_score) / temperature);
    }
    probs
}

/// Samples an index in proportion to `probs`, as argmax(prob / -ln u) with each u uniform: the Gumbel-max trick.
fn exponential_race(probs: &[f32], noise: &[Noise]) -> usize {
    let mut best_index = 0;
    let mut best_ratio = 0.0;
    for (index, (&prob, &noise)) in zip(probs, noise).enumerate() {
        let uniform = (f64::from(u32::from_le_bytes(noise)) + 0.5) / 2_f64.powi(32);
        // Since -ln u ≥ 1 - u, most indices are ruled out without a logarithm.
        if f64::from(prob) > best_ratio * (1.0 - uniform) {
            let ratio = f64::from(prob) / -uniform.ln();
            if ratio > best_ratio {
                best_index = index;
                best_ratio = ratio;
            }
        }
    }
    best_index
}
