//! Drawing a token. In numpy it is a dozen calls, each from caches that the weights have just flushed.

use std::iter::zip;

use crate::Engine;
use crate::isa::{LANES, dispatch};
use crate::math::{exp, largest};

/// A draw picks a group of this many tokens, then one in the group.
const GROUP: usize = 256;

impl Engine {
    /// Picks an index from softmax(`scores` / `temperature`). Each pick is a race between exponential
    /// clocks, made from `noise`: one for each place in a group, then one for each group.
    pub fn draw(&self, scores: &[f32], temperature: f32, noise: &[u32]) -> usize {
        assert_eq!(noise.len(), GROUP + scores.len().div_ceil(GROUP), "each place and each group needs its noise");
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
            first + winner(&weigh(&scores[first..], best, temperature), noise)
        })
    }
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

fn winner(weights: &[f32], noise: &[u32]) -> usize {
    let mut best = (0, 0.0);
    for (index, (&weight, &noise)) in zip(weights, noise).enumerate() {
        let uniform = (f64::from(noise) + 0.5) / 2_f64.powi(32);
        // -ln u is at least 1 - u, which rules out most with no logarithm.
        if f64::from(weight) > best.1 * (1.0 - uniform) {
            let speed = f64::from(weight) / -uniform.ln();
            best = if speed > best.1 { (index, speed) } else { best };
        }
    }
    best.0
}
