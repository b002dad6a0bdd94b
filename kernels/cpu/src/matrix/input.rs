//! Activations, arranged in a matrix's blocks and rounded to int8 where it is multiplied so.

use std::iter::zip;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use ndarray::ArrayView2;

use super::{DEPTH, Matrix, Weights};
use crate::isa::dispatch;
use crate::math::{ROUNDING_OFFSET, reciprocal_or_zero};
use crate::views::{rows_per_task, slice};
use crate::{Engine, Precision};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int8Block {
    pub codes: [[i8; 4]; DEPTH / 4],
    pub scale: f32,
    /// -128 times the sum of all the codes, of their first half, and of their second.
    corrections: [i32; 3],
}

impl Int8Block {
    /// What undoes a rise of `offset` in every weight's code, in one of the block's `SPANS` spans.
    #[inline(always)]
    pub fn correction<const SPANS: usize>(&self, span: usize, offset: i32) -> i32 {
        let correction = self.corrections[SPANS - 1 + span];
        if offset == 128 { correction } else { (correction >> 7) * offset }
    }
}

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
        self.pool
            .for_each(tasks, |(request, rows, destination)| dispatch!(self.isa, |_| fill(request, rows, destination)));
        inputs
    }
}

#[inline(always)]
fn fill(request: &InputRequest, rows: Range<usize>, mut destination: Destination) {
    let (columns, mut buffer) = (&request.matrix.columns, Vec::new());
    for (index, row) in rows.enumerate() {
        let (blocks, first) = (columns.arrange(request.row(row), &mut buffer), index * columns.blocks());
        match &mut destination {
            Destination::Float(all) => all[first..][..blocks.len()].copy_from_slice(blocks),
            Destination::Int8(all) => {
                for (rounded, values) in zip(&mut all[first..], blocks) {
                    *rounded = round(values);
                }
            }
        }
    }
}

/// The scale keeps the sum of each two neighbours within a byte too, as [`crate::isa::Simd::dot`] needs.
/// That costs a fraction of a bit, and saves AVX2 a third of its multiplier's work.
#[inline(always)]
fn round(values: &[f32; DEPTH]) -> Int8Block {
    // Compared as integers NaN is the largest, so it reaches the scale and is not hidden.
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    for [even, odd] in values.as_chunks().0 {
        largest = largest.max((even + odd).abs().to_bits());
    }
    let scale = f32::from_bits(largest) / 127.0;
    let inverse = reciprocal_or_zero(scale);
    let (mut codes, mut sums) = ([[0; DEPTH / 2]; 2], [0; 2]);
    for ((codes, sum), values) in zip(&mut codes, &mut sums).zip(values.as_chunks::<{ DEPTH / 2 }>().0) {
        for (code, value) in zip(codes, values) {
            *code = (value * inverse + ROUNDING_OFFSET).to_bits() as i8;
            *sum -= 128 * i32::from(*code);
        }
    }
    Int8Block { codes: bytemuck::must_cast(codes), scale, corrections: [sums[0] + sums[1], sums[0], sums[1]] }
}
