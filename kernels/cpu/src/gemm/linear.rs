//! The linear ops: a batch of GEMMs, divided among the threads by panels and by rows.

use std::iter::zip;

use ndarray::{Array3, ArrayView2, ArrayViewMut2, Axis, s};

use super::activations::PackRequest;
use super::block::NR;
use super::matrix::PackedMatrix;
use super::panel_product::{MC, PanelProduct};
use crate::engine::Engine;
use crate::runtime::views::slice_mut;

/// The operands of one GEMM: `out` = `x` × `matrix`ᵀ + the matrix's bias.
pub struct Gemm<'a> {
    pub x: ArrayView2<'a, f32>,
    pub matrix: &'a PackedMatrix,
    pub out: ArrayViewMut2<'a, f32>,
}

impl Engine {
    /// Computes all the GEMMs in one parallel loop. Neighbours with the same `x` pack it only once.
    pub fn linear(&self, mut gemms: Vec<Gemm>) {
        let mut requests = Vec::<PackRequest>::new();
        let mut request_of_gemm = Vec::new();
        for &Gemm { x, matrix, ref out } in &gemms {
            assert_eq!(out.dim(), (x.nrows(), matrix.num_outputs()));
            let can_reuse =
                |last: &PackRequest| is_same_view(last.x, x) && self.can_share_activations(last.matrix, matrix);
            if !requests.last().is_some_and(can_reuse) {
                requests.push(PackRequest { matrix, x, rows: None });
            }
            request_of_gemm.push(requests.len() - 1);
        }
        let packed = self.pack_activations(&requests);

        // A task is up to MC rows times a few consecutive panels, and is described by its first panel's product.
        let num_products = gemms.iter().map(|gemm| gemm.matrix.num_panels() * gemm.x.nrows().div_ceil(MC)).sum();
        let task_panels = self.panels_per_task(num_products);
        let mut tasks = Vec::new();
        for (Gemm { matrix, out, .. }, request) in zip(&mut gemms, request_of_gemm) {
            let activations = &packed[request];
            for (i, out) in out.axis_chunks_iter_mut(Axis(0), MC).enumerate() {
                let rows = i * MC..i * MC + out.nrows();
                for (j, out) in out.into_axis_chunks_iter_mut(Axis(1), task_panels * NR).enumerate() {
                    tasks.push((PanelProduct { matrix, panel: j * task_panels, activations, rows: rows.clone() }, out));
                }
            }
        }
        self.pool.for_each(tasks, |(first, mut out)| {
            let products = (first.panel..).map(|panel| PanelProduct { panel, ..first.clone() });
            self.multiply_panels(zip(products, out.axis_chunks_iter_mut(Axis(1), NR)), |mut out, sums| {
                for (row, sums) in zip(out.rows_mut(), sums) {
                    let row = slice_mut(row);
                    row.copy_from_slice(&sums[..row.len()]);
                }
            });
        });
    }

    /// Computes a split-K GEMM with a matrix that was cut into `slices` along its inputs. The threads can share the
    /// slices, however few outputs the matrix has.
    pub fn linear_split_k(&self, x: ArrayView2<f32>, slices: &[&PackedMatrix], mut out: ArrayViewMut2<f32>) {
        assert_eq!(out.nrows(), x.nrows());
        assert_eq!(slices.iter().map(|slice| slice.num_inputs()).sum::<usize>(), x.ncols(), "the slices must cover x");
        let mut partial_sums = Array3::zeros((slices.len(), out.nrows(), out.ncols()));
        let mut gemms = Vec::with_capacity(slices.len());
        let mut start = 0;
        for (&matrix, out) in zip(slices, partial_sums.outer_iter_mut()) {
            let end = start + matrix.num_inputs();
            gemms.push(Gemm { x: x.slice_move(s![.., start..end]), matrix, out });
            start = end;
        }
        self.linear(gemms);
        out.fill(0.0);
        partial_sums.outer_iter().for_each(|sums| out += &sums);
    }
}

fn is_same_view(a: ArrayView2<f32>, b: ArrayView2<f32>) -> bool {
    a.as_ptr() == b.as_ptr() && a.dim() == b.dim() && a.strides() == b.strides()
}
