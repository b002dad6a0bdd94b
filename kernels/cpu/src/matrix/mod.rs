//! Weight matrices, packed for the kernels.
//!
//! A matrix is cut into strips of [`WIDTH`] outputs, and a strip into blocks of [`DEPTH`] inputs,
//! padded with zeros. A strip is one run of memory, and within it outputs lie across vector lanes,
//! so a product streams each weight once and needs no horizontal sums.

mod codes;
mod columns;
mod input;
mod multiply;
mod pack;
mod quantized;
mod scales;
mod tile;

use half::{bf16, f16};
use ndarray::{ArrayViewMut2, Axis};

pub use self::codes::Encoding;
use self::columns::Columns;
pub(crate) use self::input::{Input, InputRequest};
pub(crate) use self::multiply::{CHUNK_ROWS, StripProduct};
pub use self::pack::Source;
pub use self::quantized::Quantized;
use self::quantized::QuantizedStrips;
use self::scales::Scales;
use crate::Engine;
use crate::arena::Buffer;
use crate::isa::{LANES, Quads, Simd, dispatch};
use crate::views::{rows_per_task, slice_mut};

pub(crate) const WIDTH: usize = 2 * LANES;
const DEPTH: usize = 32;

/// A value for each output of a strip.
type Across<T> = [[T; LANES]; 2];
type DenseBlock<E> = [Across<E>; DEPTH];
/// Four consecutive inputs of an output lie together, as 8-bit dot products want them.
type CodeBlock = [[Quads; 2]; DEPTH / 4];

pub struct Matrix {
    outputs: usize,
    columns: Columns,
    weights: Weights,
    /// For each strip, or empty.
    bias: Vec<Across<f32>>,
}

enum Weights {
    F32(Buffer<DenseBlock<f32>>),
    Bf16(Buffer<DenseBlock<bf16>>),
    F16(Buffer<DenseBlock<f16>>),
    Quantized(QuantizedStrips),
}

impl Matrix {
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    pub fn inputs(&self) -> usize {
        self.columns.inputs
    }

    /// All the memory that it holds.
    pub fn bytes(&self) -> usize {
        let weights = match &self.weights {
            Weights::F32(blocks) => blocks.bytes(),
            Weights::Bf16(blocks) => blocks.bytes(),
            Weights::F16(blocks) => blocks.bytes(),
            Weights::Quantized(strips) => strips.bytes(),
        };
        weights + self.columns.bytes() + size_of_val(&*self.bias)
    }

    pub(crate) fn strips(&self) -> usize {
        self.outputs.div_ceil(WIDTH)
    }

    #[inline(always)]
    fn of_strip<'a, E>(&self, all: &'a [DenseBlock<E>], strip: usize) -> &'a [DenseBlock<E>] {
        &all[strip * self.columns.blocks()..][..self.columns.blocks()]
    }

    #[inline(always)]
    fn read_row<S: Simd>(&self, simd: S, output: usize, row: &mut [f32]) {
        let (strip, half, lane) = (output / WIDTH, output % WIDTH / LANES, output % LANES);
        macro_rules! read_dense {
            ($blocks:expr) => {
                for (value, across) in row.iter_mut().zip(self.of_strip($blocks, strip).as_flattened()) {
                    *value = across[half][lane].into();
                }
            };
        }
        match &self.weights {
            Weights::F32(blocks) => read_dense!(blocks),
            Weights::Bf16(blocks) => read_dense!(blocks),
            Weights::F16(blocks) => read_dense!(blocks),
            Weights::Quantized(strips) => {
                let mut block = DenseBlock::default();
                for index in 0..self.columns.blocks() {
                    strips.dequantize(simd, &self.columns, strip, index, &mut block);
                    for (slot, across) in (index * DEPTH..).zip(&block) {
                        if let Some(input) = self.columns.input_at(slot) {
                            row[input] = across[half][lane];
                        }
                    }
                }
            }
        }
    }
}

impl Engine {
    /// Copies rows `ids` of `matrix`, so that an embedding and the head tied to it share memory.
    pub fn embed(&self, ids: &[i64], matrix: &Matrix, mut out: ArrayViewMut2<f32>) {
        assert_eq!(out.dim(), (ids.len(), matrix.inputs()));
        assert!(ids.iter().all(|&id| (0..matrix.outputs as i64).contains(&id)), "an id is past the matrix");
        let step = rows_per_task(matrix.inputs());
        self.pool.for_each(ids.chunks(step).zip(out.axis_chunks_iter_mut(Axis(0), step)), |(ids, mut out)| {
            dispatch!(self.isa, |simd| {
                for (&id, row) in ids.iter().zip(out.rows_mut()) {
                    matrix.read_row(simd, id as usize, slice_mut(row));
                }
            })
        });
    }
}
