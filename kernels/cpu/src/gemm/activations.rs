//! Activations, arranged in a matrix's blocks and rounded to int8 where it is multiplied so.

use std::iter::zip;
use std::ops::Range;

use ndarray::ArrayView2;

use super::int8::{Int8Block, round_row};
use super::{DEPTH, Matrix, Weights};
use crate::isa::{Simd, dispatch};
use crate::runtime::views::{rows_per_task, slice};
use crate::{Engine, Precision};

/// Row after row of blocks.
pub enum Input {
    Float(Vec<[f32; DEPTH]>),
    Int8(Vec<Int8Block>),
}

/// Some rows of `x`, to be multiplied by `matrix`.
pub struct InputRequest<'a> {
    pub matrix: &'a Matrix,
    pub x: ArrayView2<'a, f32>,
    /// All of them if absent.
    pub rows: Option<&'a [usize]>,
}

impl InputRequest<'_> {
    fn len(&self) -> usize {
        self.rows.map_or(self.x.nrows(), <[_]>::len)
    }

    #[inline(always)]
    fn row(&self, index: usize) -> &[f32] {
        slice(self.x.row(self.rows.map_or(index, |rows| rows[index])))
    }
}

enum Destination<'a> {
    Float(&'a mut [[f32; DEPTH]]),
    Int8(&'a mut [Int8Block]),
}

impl Engine {
    fn multiplies_in_int8(&self, matrix: &Matrix) -> bool {
        self.precision == Precision::Rounded
            && matches!(&matrix.weights, Weights::Quantized(strips) if strips.encoding.fp8().is_none())
    }

    /// Whether an [`Input`] prepared for one of the matrices suits the other.
    pub(crate) fn share_input(&self, a: &Matrix, b: &Matrix) -> bool {
        self.multiplies_in_int8(a) == self.multiplies_in_int8(b)
            && (a.columns.inputs, &a.columns.order) == (b.columns.inputs, &b.columns.order)
    }

    pub(crate) fn prepare(&self, requests: &[InputRequest]) -> Vec<Input> {
        let allocate = |request: &InputRequest| {
            assert_eq!(request.x.ncols(), request.matrix.inputs(), "the input's width is not the matrix's");
            let blocks = request.len() * request.matrix.columns.blocks();
            match self.multiplies_in_int8(request.matrix) {
                true => Input::Int8(bytemuck::zeroed_vec(blocks)),
                false => Input::Float(bytemuck::zeroed_vec(blocks)),
            }
        };
        let mut inputs: Vec<_> = requests.iter().map(allocate).collect();
        let mut tasks = Vec::new();
        for (request, input) in zip(requests, &mut inputs) {
            let rows = rows_per_task(request.x.ncols());
            let blocks = rows * request.matrix.columns.blocks();
            let mut add = |index: usize, destination| {
                tasks.push((request, index * rows..request.len().min((index + 1) * rows), destination));
            };
            match input {
                Input::Float(all) => {
                    all.chunks_mut(blocks).enumerate().for_each(|(i, to)| add(i, Destination::Float(to)))
                }
                Input::Int8(all) => {
                    all.chunks_mut(blocks).enumerate().for_each(|(i, to)| add(i, Destination::Int8(to)))
                }
            }
        }
        self.pool.for_each(tasks, |(request, rows, destination)| {
            dispatch!(self.isa, |simd| fill(simd, request, rows, destination))
        });
        inputs
    }
}

#[inline(always)]
fn fill<S: Simd>(simd: S, request: &InputRequest, rows: Range<usize>, mut destination: Destination) {
    let (columns, mut buffer) = (&request.matrix.columns, Vec::new());
    for (index, row) in rows.enumerate() {
        let (blocks, first) = (columns.arrange(request.row(row), &mut buffer), index * columns.blocks());
        match &mut destination {
            Destination::Float(all) => all[first..][..blocks.len()].copy_from_slice(blocks),
            Destination::Int8(all) => round_row(simd, blocks, &mut all[first..]),
        }
    }
}
