//! Choosing each token's experts.

use std::iter::zip;

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use crate::Engine;
use crate::math::{exp, sigmoid, softmax};
use crate::runtime::views::{rows_per_task, slice, slice_mut};

#[derive(Clone, Copy, Debug)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// The fields of `Routing` in `text_generation_kernels.backend`, which describes them.
pub struct Routing {
    pub scoring: Scoring,
    pub bias: Option<Vec<f32>>,
    pub groups: usize,
    pub kept_groups: usize,
    pub group_score_terms: usize,
    pub normalize: bool,
    pub scale: f32,
}

impl Engine {
    /// Chooses as many experts for each row of `logits` as `ids` has columns, or weighs those `given`.
    pub fn route(
        &self,
        logits: ArrayView2<f32>,
        routing: &Routing,
        given: Option<ArrayView2<i64>>,
        mut ids: ArrayViewMut2<i64>,
        mut weights: ArrayViewMut2<f32>,
    ) {
        let experts = logits.ncols();
        assert_eq!((ids.dim(), ids.nrows()), (weights.dim(), logits.nrows()));
        assert!(routing.bias.as_ref().is_none_or(|bias| bias.len() == experts), "each expert needs a bias");
        assert!(experts.is_multiple_of(routing.groups), "the groups must be equal");
        assert!(ids.ncols() <= experts / routing.groups * routing.kept_groups, "too few experts to choose from");
        if let Some(given) = given {
            assert_eq!(given.dim(), ids.dim(), "each token needs its experts");
            assert!(given.iter().all(|id| (0..experts as i64).contains(id)), "a given expert does not exist");
            ids.assign(&given);
        }

        let step = rows_per_task(experts * ids.ncols());
        let outputs = zip(ids.axis_chunks_iter_mut(Axis(0), step), weights.axis_chunks_iter_mut(Axis(0), step));
        self.pool.for_each(zip(logits.axis_chunks_iter(Axis(0), step), outputs), |(logits, (mut ids, mut weights))| {
            for (logits, (ids, weights)) in zip(logits.rows(), zip(ids.rows_mut(), weights.rows_mut())) {
                let (scores, ids) = (routing.scores(slice(logits)), slice_mut(ids));
                if given.is_none() {
                    routing.choose(&scores, ids);
                }
                routing.weigh(&scores, ids, slice_mut(weights));
            }
        });
    }
}

impl Routing {
    fn choose(&self, scores: &[f32], ids: &mut [i64]) {
        let ranks = match &self.bias {
            Some(bias) => zip(scores, bias).map(|(score, bias)| score + bias).collect(),
            None => scores.to_vec(),
        };
        let size = ranks.len() / self.groups;
        let members = |group: usize| group * size..(group + 1) * size;
        let group_rank = |group| best(members(group), &ranks, self.group_score_terms).iter().map(|&e| ranks[e]).sum();
        let group_ranks: Vec<f32> = (0..self.groups).map(group_rank).collect();
        let allowed = best(0..self.groups, &group_ranks, self.kept_groups).into_iter().flat_map(members);
        let chosen = best(allowed, &ranks, ids.len());
        zip(ids, chosen).for_each(|(id, expert)| *id = expert as i64);
    }

    fn weigh(&self, scores: &[f32], ids: &[i64], weights: &mut [f32]) {
        let chosen = ids.iter().map(|&id| scores[id as usize]);
        let total = if self.normalize { chosen.clone().sum::<f32>() + 1e-20 } else { 1.0 };
        zip(weights, chosen).for_each(|(weight, score)| *weight = score / total * self.scale);
    }

    fn scores(&self, logits: &[f32]) -> Vec<f32> {
        let mut scores = logits.to_vec();
        match self.scoring {
            Scoring::Softmax => softmax(&mut scores),
            Scoring::Sigmoid => scores.iter_mut().for_each(|x| *x = sigmoid(*x)),
            Scoring::SqrtSoftplus => scores.iter_mut().for_each(|x| *x = (x.max(0.0) + exp(-x.abs()).ln_1p()).sqrt()),
        }
        scores
    }
}

/// The `count` highest-ranked candidates, best first. NaN ranks still give valid indices.
fn best(candidates: impl Iterator<Item = usize>, ranks: &[f32], count: usize) -> Vec<usize> {
    let mut candidates: Vec<_> = candidates.collect();
    let better = |a: &usize, b: &usize| ranks[*b].total_cmp(&ranks[*a]).then(a.cmp(b));
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, better);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(better);
    candidates
}
