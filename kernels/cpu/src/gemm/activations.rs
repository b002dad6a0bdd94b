//! Activation packing: the left operand of a GEMM is arranged in the matrix's K layout, and quantised if need be.

use std::iter::zip;
use std::ops::Range;

use ndarray::ArrayView2;

use super::block::K_BLOCK;
use super::int8::{Int8Block, quantize_row};
use super::matrix::{PackedMatrix, Panels};
use crate::engine::{Engine, Precision};
use crate::isa::{Simd, dispatch};
use crate::runtime::views::{rows_per_task, slice};

/// Activations that are packed for one matrix: all the K blocks of the first row, then those of the second, and so on.
pub enum PackedActivations {
    Float(Vec<[f32; K_BLOCK]>),
    Int8(Vec<Int8Block>),
}

/// A request to pack some rows of `x` for a GEMM with `matrix`.
pub struct PackRequest<'a> {
    pub matrix: &'a PackedMatrix,
    pub x: ArrayView2<'a, f32>,
    /// The rows to gather, or `None` for all of them.
    pub rows: Option<&'a [usize]>,
}

impl PackRequest<'_> {
    fn num_rows(&self) -> usize {
        self.rows.map_or(self.x.nrows(), <[_]>::len)
    }

    #[inline(always)]
    fn row(&self, index: usize) -> &[f32] {
        slice(self.x.row(self.rows.map_or(index, |rows| rows[index])))
    }
}

/// The part of a [`PackedActivations`] that one task fills.
enum Destination<'a> {
    Float(&'a mut [[f32; K_BLOCK]]),
    Int8(&'a mut [Int8Block]),
}

impl Engine {
    fn multiplies_in_int8(&self, matrix: &PackedMatrix) -> bool {
        self.precision == Precision::Rounded
            && matches!(&matrix.panels, Panels::Quantized(panels) if panels.fp8().is_none())
    }

    /// Returns true if activations that are packed for one of the matrices also suit the other.
    pub(crate) fn can_share_activations(&self, a: &PackedMatrix, b: &PackedMatrix) -> bool {
        self.multiplies_in_int8(a) == self.multiplies_in_int8(b)
            && a.num_inputs() == b.num_inputs()
            && a.k_layout.permutation == b.k_layout.permutation
    }

    /// Packs the activations of all the requests, in one parallel loop.
    pub(crate) fn pack_activations(&self, requests: &[PackRequest]) -> Vec<PackedActivations> {
        let allocate = |request: &PackRequest| {
            assert_eq!(request.x.ncols(), request.matrix.num_inputs(), "the input's width is not the matrix's");
            let num_blocks = request.num_rows() * request.matrix.k_layout.num_blocks();
            if self.multiplies_in_int8(request.matrix) {
                PackedActivations::Int8(bytemuck::zeroed_vec(num_blocks))
            } else {
                PackedActivations::Float(bytemuck::zeroed_vec(num_blocks))
            }
        };
        let mut packed: Vec<_> = requests.iter().map(allocate).collect();
        let mut tasks = Vec::new();
        for (request, activations) in zip(requests, &mut packed) {
            let task_rows = rows_per_task(request.x.ncols());
            let task_blocks = task_rows * request.matrix.k_layout.num_blocks();
            let add_task = |(index, destination)| {
                let rows = index * task_rows..request.num_rows().min((index + 1) * task_rows);
                tasks.push((request, rows, destination));
            };
            match activations {
                PackedActivations::Float(blocks) => {
                    blocks.chunks_mut(task_blocks).map(Destination::Float).enumerate().for_each(add_task)
                }
                PackedActivations::Int8(blocks) => {
                    blocks.chunks_mut(task_blocks).map(Destination::Int8).enumerate().for_each(add_task)
                }
            }
        }
        self.pool.for_each(tasks, |(request, rows, destination)| {
            dispatch!(self.isa, |simd| pack_rows(simd, request, rows, destination))
        });
        packed
    }
}

#[inline(always)]
fn pack_rows<S: Simd>(simd: S, request: &PackRequest, rows: Range<usize>, mut destination: Destination) {
    let k_layout = &request.matrix.k_layout;
    let mut buffer = Vec::new();
    for (index, row) in rows.enumerate() {
        let blocks = k_layout.arrange(request.row(row), &mut buffer);
        let first_block = index * k_layout.num_blocks();
        match &mut destination {
            Destination::Float(out) => out[first_block..][..blocks.len()].copy_from_slice(blocks),
            Destination::Int8(out) => quantize_row(simd, blocks, &mut out[first_block..]),
        }
    }
}
