//! Weight matrices, packed for the kernels.
//!
//! A matrix is cut into strips of [`WIDTH`] outputs, and a strip into blocks of [`DEPTH`] inputs,
//! padded with zeros. Strips follow each other in [`Striped`] memory, and outputs lie across vector
//! lanes, so a product streams each weight once and needs no horizontal sums.

mod activations;
mod codes;
mod driver;
mod fp8;
mod gemv;
mod int8;
mod k_layout;
pub mod linear;
mod microkernel;
mod pack;
mod quantized;
mod scales;

use half::{bf16, f16};
use ndarray::{ArrayViewMut2, Axis};

pub(crate) use self::activations::{Input, InputRequest};
pub use self::codes::Encoding;
pub(crate) use self::driver::{CHUNK_ROWS, StripProduct};
use self::k_layout::Columns;
pub use self::pack::Source;
pub use self::quantized::Quantized;
use self::quantized::QuantizedStrips;
use self::scales::Scales;
use crate::isa::{LANES, Quads, Simd, dispatch};
use crate::runtime::stripes::{STRIPES, Striped};
use crate::runtime::views::{rows_per_task, slice_mut};
use crate::{Element, Engine};

pub(crate) const WIDTH: usize = 2 * LANES;
const DEPTH: usize = 32;

/// A value for each output of a strip.
type Across<T> = [[T; LANES]; 2];
/// The consecutive inputs of a dense block that lie in one stripe.
type DensePart<E> = [Across<E>; DEPTH / STRIPES];
type DenseBlock<E> = [DensePart<E>; STRIPES];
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
    F32(Striped<DensePart<f32>>),
    Bf16(Striped<DensePart<bf16>>),
    F16(Striped<DensePart<f16>>),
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
            Weights::F32(parts) => parts.bytes(),
            Weights::Bf16(parts) => parts.bytes(),
            Weights::F16(parts) => parts.bytes(),
            Weights::Quantized(strips) => strips.bytes(),
        };
        weights + self.columns.bytes() + size_of_val(&*self.bias)
    }

    pub(crate) fn strips(&self) -> usize {
        self.outputs.div_ceil(WIDTH)
    }

    /// The place of a block's first part among all of a dense matrix's.
    #[inline(always)]
    fn first_part(&self, strip: usize, block: usize) -> usize {
        (strip * self.columns.blocks() + block) * STRIPES
    }

    #[inline(always)]
    fn read_row<S: Simd>(&self, simd: S, output: usize, row: &mut [f32]) {
        let (strip, half, lane) = (output / WIDTH, output % WIDTH / LANES, output % LANES);
        macro_rules! read_dense {
            ($parts:expr) => {{
                let parts = $parts.from(self.first_part(strip, 0));
                for (index, values) in row.chunks_mut(DEPTH / STRIPES).enumerate() {
                    for (value, across) in values.iter_mut().zip(&parts[index % STRIPES][index / STRIPES]) {
                        *value = across[half][lane].into();
                    }
                }
            }};
        }
        match &self.weights {
            Weights::F32(parts) => read_dense!(parts),
            Weights::Bf16(parts) => read_dense!(parts),
            Weights::F16(parts) => read_dense!(parts),
            Weights::Quantized(strips) => {
                let mut block = DenseBlock::default();
                for index in 0..self.columns.blocks() {
                    strips.dequantize(simd, &self.columns, strip, index, &mut block);
                    for (slot, across) in (index * DEPTH..).zip(block.as_flattened()) {
                        if let Some(input) = self.columns.input_at(slot) {
                            row[input] = across[half][lane];
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn load_across<S: Simd, E: Element>(simd: S, [left, right]: &Across<E>) -> [S::Floats; 2] {
    [E::load(simd, left), E::load(simd, right)]
}

#[inline(always)]
fn store_across<S: Simd>(simd: S, [left, right]: [S::Floats; 2]) -> Across<f32> {
    [simd.to_array(left), simd.to_array(right)]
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
