//! Choosing a token. In numpy it is a dozen calls, each from caches that the weights have just flushed.

use std::iter::zip;

use shake::Shake128;
use shake::digest::ExtendableOutput;

use crate::Engine;
use crate::isa::{LANES, dispatch};
use crate::math::{exp, largest, ordered};

/// A draw picks a group of this many tokens, then one in the group.
const GROUP: usize = 256;

/// The random bits of one clock.
type Noise = [u8; 4];

impl Engine {
    /// The index of the first NaN, or else of the first of the largest scores.
    pub fn best(&self, scores: &[f32]) -> usize {
        dispatch!(self.isa, |_| {
            let (mut best, mut first) = (i32::MIN, 0);
            for (index, group) in scores.chunks(GROUP).enumerate() {
                let mut own = i32::MIN;
                for &score in group {
                    own = own.max(rank(score));
                }
                if own > best {
                    (best, first) = (own, index * GROUP);
                }
            }
            first + scores[first..].iter().position(|&score| rank(score) == best).expect("there are no scores")
        })
    }

    /// Picks an index from softmax(`scores` / `temperature`). Each pick is a race between exponential
    /// clocks, made from the hash of `key`: one for each place in a group, then one for each group.
    pub fn draw(&self, scores: &[f32], temperature: f32, key: &[u8]) -> usize {
        let mut noise = vec![Noise::default(); GROUP + scores.len().div_ceil(GROUP)];
        Shake128::digest_xof(key, noise.as_flattened_mut());
        dispatch!(self.isa, |_| {
            let (best, mut totals) = (largest(scores), Vec::with_capacity(noise.len()));
            for group in scores.chunks(GROUP) {
                let mut sums = [0.0; LANES];
                for weights in weigh(group, best, temperature).as_chunks::<LANES>().0 {
                    zip(&mut sums, weights).for_each(|(sum, weight)| *sum += weight);
                }
                totals.push(sums.iter().sum());
            }
            let first = GROUP * winner(&totals, &noise[GROUP..]);
            first + winner(&weigh(&scores[first..], best, temperature), &noise)
        })
    }
}

/// Adding zero makes the two zeros equal.
#[inline(always)]
fn rank(score: f32) -> i32 {
    if score.is_nan() { i32::MAX } else { ordered((score + 0.0).to_bits() as i32) }
}

/// The weights of the first group of `scores`, padded with zeros.
#[inline(always)]
fn weigh(scores: &[f32], best: f32, temperature: f32) -> [f32; GROUP] {
    let mut weights = [0.0; GROUP];
    for (weight, score) in zip(&mut weights, scores) {
        *weight = exp((score - best) / temperature);
    }
    weights
}

fn winner(weights: &[f32], noise: &[Noise]) -> usize {
    let mut best = (0, 0.0);
    for (index, (&weight, &noise)) in zip(weights, noise).enumerate() {
        let uniform = (f64::from(u32::from_le_bytes(noise)) + 0.5) / 2_f64.powi(32);
        // -ln u is at least 1 - u, which rules out most with no logarithm.
        if f64::from(weight) > best.1 * (1.0 - uniform) {
            let speed = f64::from(weight) / -uniform.ln();
            best = if speed > best.1 { (index, speed) } else { best };
        }
    }
    best.0
}
