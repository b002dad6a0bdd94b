//! Gated MLPs: a mixture of experts, of which a dense MLP is the case with one.

use std::iter::zip;

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use crate::gemm::{CHUNK_ROWS, Input, InputRequest, StripProduct, WIDTH};
use crate::isa::dispatch;
use crate::math::sigmoid;
use crate::runtime::views::slice_mut;
use crate::{Engine, Matrix};

/// down(silu(gate x) ⊙ up x).
#[derive(Clone, Copy)]
pub struct Expert<'a> {
    pub gate: &'a Matrix,
    pub up: &'a Matrix,
    pub down: &'a Matrix,
    /// Caps gate x, and clamps up x on both sides.
    pub limit: f32,
}

/// An expert with up to [`CHUNK_ROWS`] of the rows that it must process.
struct Chunk<'a> {
    expert: Expert<'a>,
    rows: &'a [usize],
    weights: &'a [f32],
}

impl<'a> Chunk<'a> {
    fn product(&self, matrix: &'a Matrix, strip: usize, input: &'a Input) -> StripProduct<'a> {
        StripProduct { matrix, strip, input, rows: 0..self.rows.len() }
    }
}

/// The hidden activations held at once. More would only fall out of the cache.
const WAVE_VALUES: usize = 1 << 20;

impl Engine {
    /// With `choice` = (ids, weights), row t of `out` is the sum over j of `weights[t, j]` ×
    /// `routed(ids[t, j])` of row t of `x`, plus `shared` of it. A negative id, of an expert that
    /// another rank holds, is skipped.
    pub fn experts<'a>(
        &self,
        x: ArrayView2<f32>,
        choice: Option<(ArrayView2<i64>, ArrayView2<f32>)>,
        routed: impl Fn(usize) -> Expert<'a>,
        shared: Option<Expert<'a>>,
        mut out: ArrayViewMut2<f32>,
    ) {
        assert_eq!(out.nrows(), x.nrows());
        let mut pairs = Vec::new();
        if let Some((ids, weights)) = choice {
            assert_eq!((ids.dim(), ids.nrows()), (weights.dim(), x.nrows()));
            pairs.extend(zip(ids.indexed_iter(), weights).map(|(((row, _), &id), &weight)| (id, row, weight)));
        }
        pairs.retain(|&(id, ..)| id >= 0);
        pairs.sort_by_key(|&(id, ..)| id);
        let mut groups: Vec<_> =
            pairs.chunk_by(|a, b| a.0 == b.0).map(|run| (routed(run[0].0 as usize), run.len())).collect();
        let (mut rows, mut weights): (Vec<_>, Vec<_>) = pairs.iter().map(|&(_, row, weight)| (row, weight)).unzip();
        if let Some(expert) = shared {
            groups.push((expert, x.nrows()));
            rows.extend(0..x.nrows());
            weights.resize(rows.len(), 1.0);
        }

        out.fill(0.0);
        let (mut wave, mut values, mut start) = (Vec::new(), 0, 0);
        for (expert, len) in groups {
            assert_eq!((expert.up.outputs(), expert.down.outputs()), (expert.gate.outputs(), out.ncols()));
            assert!(expert.limit > 0.0, "the limit must be positive");
            let group = start..start + len;
            for (rows, weights) in zip(rows[group.clone()].chunks(CHUNK_ROWS), weights[group].chunks(CHUNK_ROWS)) {
                wave.push(Chunk { expert, rows, weights });
                values += rows.len() * expert.gate.outputs();
                if values >= WAVE_VALUES {
                    self.run_wave(x, &wave, out.view_mut());
                    (wave, values) = (Vec::new(), 0);
                }
            }
            start += len;
        }
        self.run_wave(x, &wave, out);
    }

    fn run_wave(&self, x: ArrayView2<f32>, chunks: &[Chunk], out: ArrayViewMut2<f32>) {
        let shape = |chunk: &Chunk| (chunk.rows.len(), chunk.expert.gate.outputs());
        let mut hidden: Vec<_> = chunks.iter().map(|chunk| ndarray::Array2::zeros(shape(chunk))).collect();
        self.gate_and_up(x, chunks, hidden.iter_mut().map(|hidden| hidden.view_mut()));
        let requests: Vec<_> = zip(chunks, hidden.iter().map(|hidden| hidden.view()))
            .map(|(chunk, x)| InputRequest { matrix: chunk.expert.down, x, rows: None })
            .collect();
        self.add_down(chunks, &self.prepare(&requests), out);
    }

    fn gate_and_up<'h>(
        &self,
        x: ArrayView2<f32>,
        chunks: &[Chunk],
        hidden: impl Iterator<Item = ArrayViewMut2<'h, f32>>,
    ) {
        let (mut requests, mut inputs_of) = (Vec::new(), Vec::new());
        for &Chunk { expert, rows, .. } in chunks {
            let gate_input = requests.len();
            requests.push(InputRequest { matrix: expert.gate, x, rows: Some(rows) });
            if !self.share_input(expert.gate, expert.up) {
                requests.push(InputRequest { matrix: expert.up, x, rows: Some(rows) });
            }
            inputs_of.push((gate_input, requests.len() - 1));
        }
        let inputs = self.prepare(&requests);

        let strips = self.strips_per_task(chunks.iter().map(|chunk| chunk.expert.gate.strips()).sum());
        let tasks = zip(chunks, inputs_of).zip(hidden).flat_map(|((chunk, inputs), hidden)| {
            let parts = hidden.into_axis_chunks_iter_mut(Axis(1), strips * WIDTH).enumerate();
            parts.map(move |(part, hidden)| (chunk, inputs, part * strips, hidden))
        });
        self.pool.for_each(tasks, |(chunk, (gate_input, up_input), first, mut hidden)| {
            // All of gate's strips, then all of up's: each is one run of memory.
            let count = hidden.ncols().div_ceil(WIDTH);
            let passes = [(chunk.expert.gate, gate_input, false), (chunk.expert.up, up_input, true)];
            let products = passes.into_iter().flat_map(|(matrix, input, is_up)| {
                let input = &inputs[input];
                (0..count).map(move |index| (chunk.product(matrix, first + index, input), (index, is_up)))
            });
            let limit = chunk.expert.limit;
            self.multiply(products, |(index, is_up), sums| {
                dispatch!(self.isa, |_| {
                    for (row, sums) in zip(hidden.rows_mut(), sums) {
                        // Unlike `min` and `max`, these keep a NaN.
                        let capped = sums.iter().map(|&sum| if sum > limit { limit } else { sum });
                        let values = zip(&mut slice_mut(row)[index * WIDTH..], capped);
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

    /// A task owns some columns of `out` and adds every chunk to them in order. So no two threads
    /// add to one value, and its sum is in the same order whatever else is in the batch.
    fn add_down(&self, chunks: &[Chunk], inputs: &[Input], mut out: ArrayViewMut2<f32>) {
        let strips = self.strips_per_task(out.ncols().div_ceil(WIDTH));
        self.pool.for_each(out.axis_chunks_iter_mut(Axis(1), strips * WIDTH).enumerate(), |(part, mut out)| {
            let count = out.ncols().div_ceil(WIDTH);
            let products = zip(chunks, inputs).flat_map(|(chunk, input)| {
                (0..count)
                    .map(move |index| (chunk.product(chunk.expert.down, part * strips + index, input), (chunk, index)))
            });
            self.multiply(products, |(chunk, index), sums| {
                dispatch!(self.isa, |_| {
                    for ((&row, weight), sums) in zip(chunk.rows, chunk.weights).zip(sums) {
                        for (value, sum) in zip(&mut slice_mut(out.row_mut(row))[index * WIDTH..], sums) {
                            *value += weight * sum;
                        }
                    }
                })
            });
        });
    }
}
