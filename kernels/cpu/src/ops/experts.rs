//! The fused MoE: a grouped GEMM over SwiGLU experts. A dense MLP is the case with only a shared expert.
//!
//! The tokens are sorted by expert into batches. One parallel loop then computes the gate and up projections of many
//! batches, with SwiGLU as its epilogue, and another adds their weighted down projections to the output.

use std::iter::zip;

use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis};

use crate::engine::Engine;
use crate::gemm::activations::{PackRequest, PackedActivations};
use crate::gemm::block::NR;
use crate::gemm::matrix::PackedMatrix;
use crate::gemm::panel_product::{MC, PanelProduct};
use crate::isa::dispatch;
use crate::math::sigmoid;
use crate::runtime::views::slice_mut;

/// Batches are run in waves of about this many intermediate activations. More would fall out of the CPU's cache.
const ACTIVATIONS_PER_WAVE: usize = 1 << 20;

/// One SwiGLU MLP: down(silu(gate x) ⊙ up x).
#[derive(Clone, Copy)]
pub struct Expert<'a> {
    pub gate: &'a PackedMatrix,
    pub up: &'a PackedMatrix,
    pub down: &'a PackedMatrix,
    /// The limit that caps gate x, and clamps up x on both sides.
    pub swiglu_limit: f32,
}

/// Each token's top-k experts and their routing weights, both `[tokens, top_k]`.
#[derive(Clone, Copy)]
pub struct TopK<'a> {
    /// A negative id stands for an expert on another rank, and is skipped.
    pub ids: ArrayView2<'a, i64>,
    pub weights: ArrayView2<'a, f32>,
}

/// The assignment of one token to one routed expert.
struct Assignment {
    expert_id: usize,
    token: usize,
    routing_weight: f32,
}

impl TopK<'_> {
    /// Returns the assignments to the experts that are given, sorted by expert and then by token.
    fn sorted_assignments(self, is_given: impl Fn(usize) -> bool) -> Vec<Assignment> {
        let mut assignments = Vec::with_capacity(self.ids.len());
        for (((token, _), &id), &routing_weight) in zip(self.ids.indexed_iter(), self.weights) {
            if id >= 0 && is_given(id as usize) {
                assignments.push(Assignment { expert_id: id as usize, token, routing_weight });
            }
        }
        assignments.sort_by_key(|assignment| assignment.expert_id);
        assignments
    }
}

/// An expert with up to [`MC`] of the tokens that are assigned to it.
struct ExpertBatch<'a> {
    expert: Expert<'a>,
    tokens: &'a [usize],
    routing_weights: &'a [f32],
}

impl<'a> ExpertBatch<'a> {
    fn product(&self, matrix: &'a PackedMatrix, panel: usize, activations: &'a PackedActivations) -> PanelProduct<'a> {
        PanelProduct { matrix, panel, activations, rows: 0..self.tokens.len() }
    }
}

impl Engine {
    /// Computes `out[t] = Σ_j topk.weights[t, j] × routed(topk.ids[t, j])(x[t]) + shared(x[t])`.
    pub fn experts<'a>(
        &self,
        x: ArrayView2<f32>,
        topk: Option<TopK>,
        routed: impl Fn(usize) -> Expert<'a>,
        shared: Option<Expert<'a>>,
        mut out: ArrayViewMut2<f32>,
    ) {
        out.fill(0.0);
        self.add_experts(x, topk, |id| Some(routed(id)), shared, out);
    }

    /// Adds to `out` the terms of [`Engine::experts`] whose experts are given.
    ///
    /// It adds them in the order of their ids, and the shared expert last. So calls that take the experts in that order,
    /// a few at a time, give the same bits as one call does.
    pub fn add_experts<'a>(
        &self,
        x: ArrayView2<f32>,
        topk: Option<TopK>,
        routed: impl Fn(usize) -> Option<Expert<'a>>,
        shared: Option<Expert<'a>>,
        mut out: ArrayViewMut2<f32>,
    ) {
        assert_eq!(out.nrows(), x.nrows());
        if let Some(TopK { ids, weights }) = topk {
            assert_eq!((ids.dim(), ids.nrows()), (weights.dim(), x.nrows()));
        }
        let assignments = topk.map(|topk| topk.sorted_assignments(|id| routed(id).is_some())).unwrap_or_default();
        let mut tokens: Vec<_> = assignments.iter().map(|assignment| assignment.token).collect();
        let mut routing_weights: Vec<_> = assignments.iter().map(|assignment| assignment.routing_weight).collect();
        let by_expert = assignments.chunk_by(|a, b| a.expert_id == b.expert_id);
        let mut token_counts: Vec<_> =
            by_expert.map(|same| (routed(same[0].expert_id).expect("it is given"), same.len())).collect();
        if let Some(expert) = shared {
            token_counts.push((expert, x.nrows()));
            tokens.extend(0..x.nrows());
            routing_weights.resize(tokens.len(), 1.0);
        }

        let mut wave = Vec::new();
        let mut num_activations = 0;
        let mut start = 0;
        for (expert, num_tokens) in token_counts {
            let intermediate_size = expert.gate.num_outputs();
            assert_eq!((expert.up.num_outputs(), expert.down.num_outputs()), (intermediate_size, out.ncols()));
            assert!(expert.swiglu_limit > 0.0, "the limit must be positive");
            let end = start + num_tokens;
            for (tokens, routing_weights) in zip(tokens[start..end].chunks(MC), routing_weights[start..end].chunks(MC))
            {
                wave.push(ExpertBatch { expert, tokens, routing_weights });
                num_activations += tokens.len() * intermediate_size;
                if num_activations >= ACTIVATIONS_PER_WAVE {
                    self.run_wave(x, &wave, out.view_mut());
                    wave.clear();
                    num_activations = 0;
                }
            }
            start = end;
        }
        self.run_wave(x, &wave, out);
    }

    /// Runs some batches through their experts, and adds the results to `out`.
    fn run_wave(&self, x: ArrayView2<f32>, batches: &[ExpertBatch], out: ArrayViewMut2<f32>) {
        let allocate = |batch: &ExpertBatch| Array2::zeros((batch.tokens.len(), batch.expert.gate.num_outputs()));
        let mut intermediates: Vec<_> = batches.iter().map(allocate).collect();
        self.gate_up_swiglu(x, batches, intermediates.iter_mut().map(|array| array.view_mut()));
        let requests: Vec<_> = zip(batches, &intermediates)
            .map(|(batch, intermediate)| PackRequest { matrix: batch.expert.down, x: intermediate.view(), rows: None })
            .collect();
        self.add_down_projections(batches, &self.pack_activations(&requests), out);
    }

    /// Writes silu(gate x) ⊙ up x for each batch to its array of `intermediates`.
    fn gate_up_swiglu<'i>(
        &self,
        x: ArrayView2<f32>,
        batches: &[ExpertBatch],
        intermediates: impl Iterator<Item = ArrayViewMut2<'i, f32>>,
    ) {
        let mut requests = Vec::new();
        let mut requests_of_batch = Vec::new();
        for &ExpertBatch { expert, tokens, .. } in batches {
            let gate_request = requests.len();
            requests.push(PackRequest { matrix: expert.gate, x, rows: Some(tokens) });
            if !self.can_share_activations(expert.gate, expert.up) {
                requests.push(PackRequest { matrix: expert.up, x, rows: Some(tokens) });
            }
            let up_request = requests.len() - 1;
            requests_of_batch.push((gate_request, up_request));
        }
        let packed = self.pack_activations(&requests);

        let task_panels = self.panels_per_task(batches.iter().map(|batch| batch.expert.gate.num_panels()).sum());
        let tasks = zip(batches, requests_of_batch).zip(intermediates).flat_map(|((batch, requests), intermediate)| {
            let columns = intermediate.into_axis_chunks_iter_mut(Axis(1), task_panels * NR).enumerate();
            columns.map(move |(task, out)| (batch, requests, task * task_panels, out))
        });
        self.pool.for_each(tasks, |(batch, (gate_request, up_request), first_panel, mut out)| {
            // The task reads all its panels of gate and then all those of up, because each set is contiguous in memory.
            let num_panels = out.ncols().div_ceil(NR);
            let projections = [(batch.expert.gate, gate_request, false), (batch.expert.up, up_request, true)];
            let products = projections.into_iter().flat_map(|(matrix, request, is_up)| {
                let activations = &packed[request];
                (0..num_panels)
                    .map(move |panel| (batch.product(matrix, first_panel + panel, activations), (panel, is_up)))
            });
            let limit = batch.expert.swiglu_limit;
            self.multiply_panels(products, |(panel, is_up), sums| {
                dispatch!(self.isa, |_| {
                    for (row, sums) in zip(out.rows_mut(), sums) {
                        // Unlike `min` and `max`, these comparisons keep a NaN.
                        let capped = sums.iter().map(|&sum| if sum > limit { limit } else { sum });
                        let values = zip(&mut slice_mut(row)[panel * NR..], capped);
                        if is_up {
                            for (value, up) in values {
                                *value *= if up < -limit { -limit } else { up };
                            }
                        } else {
                            for (value, gate) in values {
                                *value = gate * sigmoid(gate);
                            }
                        }
                    }
                })
            });
        });
    }

    /// Adds each batch's down projection, times its routing weights, to its tokens' rows of `out`.
    ///
    /// A task owns some columns of `out`, and adds every batch to them in order. So no two threads add to one value,
    /// and its sum is in the same order whatever other tokens are in the step.
    fn add_down_projections(&self, batches: &[ExpertBatch], packed: &[PackedActivations], mut out: ArrayViewMut2<f32>) {
        let task_panels = self.panels_per_task(out.ncols().div_ceil(NR));
        self.pool.for_each(out.axis_chunks_iter_mut(Axis(1), task_panels * NR).enumerate(), |(task, mut out)| {
            let first_panel = task * task_panels;
            let num_panels = out.ncols().div_ceil(NR);
            let products = zip(batches, packed).flat_map(|(batch, activations)| {
                let down = batch.expert.down;
                (0..num_panels)
                    .map(move |panel| (batch.product(down, first_panel + panel, activations), (batch, panel)))
            });
            self.multiply_panels(products, |(batch, panel), sums| {
                dispatch!(self.isa, |_| {
                    for ((&token, routing_weight), sums) in zip(batch.tokens, batch.routing_weights).zip(sums) {
                        for (value, sum) in zip(&mut slice_mut(out.row_mut(token))[panel * NR..], sums) {
                            *value += routing_weight * sum;
                        }
                    }
                })
            });
        });
    }
}
