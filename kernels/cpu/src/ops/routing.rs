//! MoE routing: DeepSeek's grouped top-k choice of each token's experts, and their weights.

use std::iter::zip;

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use crate::engine::Engine;
use crate::math::{exp, sigmoid, softmax};
use crate::runtime::views::{rows_per_task, slice, slice_mut};

/// The scoring function, which turns a router's logits into the experts' scores.
#[derive(Clone, Copy, Debug)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// The rule by which logits choose experts. It mirrors `Routing` in `text_generation_kernels.moe`.
pub struct Routing {
    pub scoring: Scoring,
    /// The correction bias. It is added to the scores to choose experts, and does not change their weights.
    pub bias: Option<Vec<f32>>,
    /// The number of equal groups that the experts form.
    pub groups: usize,
    /// The number of best groups that the top k may come from.
    pub kept_groups: usize,
    /// A group's score is the sum of this many of its best experts' scores.
    pub group_score_terms: usize,
    /// If true, a token's weights are normalised to sum to one, before `scale` multiplies them.
    pub normalize: bool,
    pub scale: f32,
}

impl Engine {
    /// Fills `ids` and `weights`, both `[tokens, top_k]`, from `logits`, `[tokens, experts]`.
    ///
    /// Hash routing supplies the experts as `given_ids`, and then only their weights are computed.
    pub fn route(
        &self,
        logits: ArrayView2<f32>,
        routing: &Routing,
        given_ids: Option<ArrayView2<i64>>,
        mut ids: ArrayViewMut2<i64>,
        mut weights: ArrayViewMut2<f32>,
    ) {
        let num_experts = logits.ncols();
        let top_k = ids.ncols();
        assert_eq!((ids.dim(), ids.nrows()), (weights.dim(), logits.nrows()));
        assert!(routing.bias.as_ref().is_none_or(|bias| bias.len() == num_experts), "each expert needs a bias");
        assert!(num_experts.is_multiple_of(routing.groups), "the groups must be equal");
        assert!(top_k <= num_experts / routing.groups * routing.kept_groups, "too few experts to choose from");
        if let Some(given_ids) = given_ids {
            assert_eq!(given_ids.dim(), ids.dim(), "each token needs its experts");
            assert!(given_ids.iter().all(|id| (0..num_experts as i64).contains(id)), "a given expert does not exist");
            ids.assign(&given_ids);
        }

        let task_rows = rows_per_task(num_experts * top_k);
        let outputs =
            zip(ids.axis_chunks_iter_mut(Axis(0), task_rows), weights.axis_chunks_iter_mut(Axis(0), task_rows));
        let tasks = zip(logits.axis_chunks_iter(Axis(0), task_rows), outputs);
        self.pool.for_each(tasks, |(logits, (mut ids, mut weights))| {
            for (logits, (ids, weights)) in zip(logits.rows(), zip(ids.rows_mut(), weights.rows_mut())) {
                let scores = routing.scores(slice(logits));
                let ids = slice_mut(ids);
                if given_ids.is_none() {
                    routing.select_experts(&scores, ids);
                }
                routing.compute_weights(&scores, ids, slice_mut(weights));
            }
        });
    }
}

impl Routing {
    fn scores(&self, logits: &[f32]) -> Vec<f32> {
        let mut scores = logits.to_vec();
        match self.scoring {
            Scoring::Softmax => softmax(&mut scores),
            Scoring::Sigmoid => scores.iter_mut().for_each(|x| *x = sigmoid(*x)),
            Scoring::SqrtSoftplus => scores.iter_mut().for_each(|x| *x = softplus(*x).sqrt()),
        }
        scores
    }

    fn select_experts(&self, scores: &[f32], ids: &mut [i64]) {
        let biased_scores = match &self.bias {
            Some(bias) => zip(scores, bias).map(|(score, bias)| score + bias).collect(),
            None => scores.to_vec(),
        };
        let group_size = scores.len() / self.groups;
        let experts_of = |group: usize| group * group_size..(group + 1) * group_size;
        let group_score = |group| {
            let best_experts = top_k(experts_of(group), &biased_scores, self.group_score_terms);
            best_experts.iter().map(|&expert| biased_scores[expert]).sum()
        };
        let group_scores: Vec<f32> = (0..self.groups).map(group_score).collect();
        let kept_groups = top_k(0..self.groups, &group_scores, self.kept_groups);
        let selected = top_k(kept_groups.into_iter().flat_map(experts_of), &biased_scores, ids.len());
        zip(ids, selected).for_each(|(id, expert)| *id = expert as i64);
    }

    fn compute_weights(&self, scores: &[f32], ids: &[i64], weights: &mut [f32]) {
        let selected_scores = ids.iter().map(|&id| scores[id as usize]);
        let total = if self.normalize { selected_scores.clone().sum::<f32>() + 1e-20 } else { 1.0 };
        zip(weights, selected_scores).for_each(|(weight, score)| *weight = score / total * self.scale);
    }
}

/// Returns ln(1 + e^x), in a form that cannot overflow.
#[inline(always)]
fn softplus(x: f32) -> f32 {
    x.max(0.0) + exp(-x.abs()).ln_1p()
}

/// Returns the `k` candidates with the highest scores, best first. The lower index wins a tie, and NaN scores still
/// give valid indices.
fn top_k(candidates: impl Iterator<Item = usize>, scores: &[f32], k: usize) -> Vec<usize> {
    let mut candidates: Vec<_> = candidates.collect();
    let best_first = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]).then(a.cmp(b));
    if k < candidates.len() {
        candidates.select_nth_unstable_by(k, best_first);
        candidates.truncate(k);
    }
    candidates.sort_unstable_by(best_first);
    candidates
}
