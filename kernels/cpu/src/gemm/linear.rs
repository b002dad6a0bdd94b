//! Matrix products.

use std::iter::zip;

use ndarray::{Array3, ArrayView2, ArrayViewMut2, Axis, s};

use crate::gemm::{CHUNK_ROWS, InputRequest, StripProduct, WIDTH};
use crate::runtime::views::slice_mut;
use crate::{Engine, Matrix};

/// `out` = `x` × `matrix`ᵀ, plus the matrix's bias.
pub struct Product<'a> {
    pub x: ArrayView2<'a, f32>,
    pub matrix: &'a Matrix,
    pub out: ArrayViewMut2<'a, f32>,
}

impl Engine {
    /// The product with a matrix that was cut into `slices` of its inputs, which threads can share
    /// however few outputs it has.
    pub fn linear_in_slices(&self, x: ArrayView2<f32>, slices: &[&Matrix], mut out: ArrayViewMut2<f32>) {
        assert_eq!(out.nrows(), x.nrows());
        assert_eq!(slices.iter().map(|slice| slice.inputs()).sum::<usize>(), x.ncols(), "the slices must cover x");
        let (mut sums, mut end) = (Array3::zeros((slices.len(), out.nrows(), out.ncols())), 0);
        let products = zip(slices, sums.outer_iter_mut()).map(|(&matrix, out)| {
            end += matrix.inputs();
            Product { x: x.slice_move(s![.., end - matrix.inputs()..end]), matrix, out }
        });
        self.linear(products.collect());
        out.fill(0.0);
        sums.outer_iter().for_each(|sums| out += &sums);
    }

    /// Computes the products together. Neighbours with the same `x` prepare it once.
    pub fn linear(&self, mut products: Vec<Product>) {
        let (mut requests, mut input_of) = (Vec::<InputRequest>::new(), Vec::new());
        for &Product { x, matrix, ref out } in &products {
            assert_eq!(out.dim(), (x.nrows(), matrix.outputs()));
            let same = |last: &InputRequest| {
                (last.x.as_ptr(), last.x.dim(), last.x.strides()) == (x.as_ptr(), x.dim(), x.strides())
                    && self.share_input(last.matrix, matrix)
            };
            if !requests.last().is_some_and(same) {
                requests.push(InputRequest { matrix, x, rows: None });
            }
            input_of.push(requests.len() - 1);
        }
        let inputs = self.prepare(&requests);

        let total = products.iter().map(|product| product.matrix.strips() * product.x.nrows().div_ceil(CHUNK_ROWS));
        let strips = self.strips_per_task(total.sum());
        let mut tasks = Vec::new();
        for (Product { matrix, out, .. }, input) in zip(&mut products, input_of) {
            for (chunk, out) in out.axis_chunks_iter_mut(Axis(0), CHUNK_ROWS).enumerate() {
                let rows = chunk * CHUNK_ROWS..chunk * CHUNK_ROWS + out.nrows();
                for (part, out) in out.into_axis_chunks_iter_mut(Axis(1), strips * WIDTH).enumerate() {
                    let first =
                        StripProduct { matrix, strip: part * strips, input: &inputs[input], rows: rows.clone() };
                    tasks.push((first, out));
                }
            }
        }
        self.pool.for_each(tasks, |(first, mut out)| {
            let products = (first.strip..).map(|strip| StripProduct { strip, ..first.clone() });
            self.multiply(zip(products, out.axis_chunks_iter_mut(Axis(1), WIDTH)), |mut out, sums| {
                for (row, sums) in zip(out.rows_mut(), sums) {
                    let row = slice_mut(row);
                    row.copy_from_slice(&sums[..row.len()]);
                }
            });
        });
    }
}
