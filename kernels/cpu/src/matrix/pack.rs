//! Packing a row-major matrix into strips. No weight changes its value.

use std::iter::zip;

use half::{bf16, f16};
use ndarray::{ArrayView2, Axis};

use super::{Across, CodeBlock, Columns, DEPTH, DenseBlock, Encoding, Matrix, WIDTH, Weights};
use crate::arena::Buffer;
use crate::isa::{LANES, dispatch};
use crate::views::slice;
use crate::{Element, Engine, fp8};

/// The FP8 codes that share an int8 grid. Shorter runs round less, and cost more scales.
const FP8_RUN: usize = 128;

/// Shaped `[outputs, inputs]`.
pub enum Source<'a> {
    F32(ArrayView2<'a, f32>),
    Bf16(ArrayView2<'a, bf16>),
    F16(ArrayView2<'a, f16>),
    Quantized(Quantized<'a>),
}

/// Weight `[n, k]` is the value of `codes[n, k]` times `scales[n, groups[k]]`.
pub struct Quantized<'a> {
    pub encoding: Encoding,
    pub codes: ArrayView2<'a, u8>,
    pub scales: ArrayView2<'a, f32>,
    pub groups: &'a [u32],
}

impl Engine {
    pub fn pack(&self, source: &Source, bias: Option<&[f32]>) -> Matrix {
        let (outputs, inputs) = match source {
            Source::F32(weight) => weight.dim(),
            Source::Bf16(weight) => weight.dim(),
            Source::F16(weight) => weight.dim(),
            Source::Quantized(weight) => weight.codes.dim(),
        };
        assert!(outputs > 0 && inputs > 0, "the matrix is empty");
        let columns = match source {
            Source::Quantized(Quantized { encoding: Encoding::Fp8, groups, .. }) => Columns::new(groups, FP8_RUN),
            Source::Quantized(Quantized { groups, .. }) => Columns::new(groups, inputs),
            _ => Columns::new(&vec![0; inputs], inputs),
        };
        assert_eq!(columns.inputs, inputs, "each input needs a group");
        let weights = match source {
            Source::F32(weight) => Weights::F32(self.pack_dense(weight, &columns)),
            Source::Bf16(weight) => Weights::Bf16(self.pack_dense(weight, &columns)),
            Source::F16(weight) => Weights::F16(self.pack_dense(weight, &columns)),
            Source::Quantized(weight) => self.pack_quantized(weight, &columns),
        };
        let bias = bias.map_or_else(Vec::new, |bias| {
            let mut padded = vec![Across::default(); outputs.div_ceil(WIDTH)];
            padded.as_flattened_mut().as_flattened_mut()[..outputs].copy_from_slice(bias);
            padded
        });
        Matrix { outputs, columns, weights, bias }
    }

    fn pack_dense<E: Element>(&self, weight: &ArrayView2<E>, columns: &Columns) -> Buffer<DenseBlock<E>> {
        let mut blocks = Buffer::<DenseBlock<E>>::zeroed(weight.nrows().div_ceil(WIDTH) * columns.blocks());
        let strips = zip(weight.axis_chunks_iter(Axis(0), WIDTH), blocks.chunks_mut(columns.blocks()));
        self.pool.for_each(strips, |(rows, blocks)| {
            for (index, block) in blocks.iter_mut().enumerate() {
                for (output, row) in rows.outer_iter().enumerate() {
                    for (across, value) in zip(&mut *block, columns.gather(slice(row), index)) {
                        across.as_flattened_mut()[output] = value;
                    }
                }
            }
        });
        blocks
    }

    fn pack_quantized(&self, weight: &Quantized, columns: &Columns) -> Weights {
        assert_eq!(weight.scales.nrows(), weight.codes.nrows(), "each output needs its scales");
        let strips = weight.codes.nrows().div_ceil(WIDTH);
        let mut codes = Buffer::<CodeBlock>::zeroed(strips * columns.blocks());
        let mut scales = Buffer::<Across<f32>>::zeroed(strips * columns.runs.len());
        let tasks = zip(codes.chunks_mut(columns.blocks()), scales.chunks_mut(columns.runs.len()));
        self.pool.for_each(tasks.enumerate(), |(strip, (codes, scales))| {
            dispatch!(self.isa, |_| pack_strip(weight, columns, strip, codes, scales))
        });
        Weights::Quantized { encoding: weight.encoding, codes, scales }
    }
}

#[inline(always)]
fn pack_strip(
    weight: &Quantized,
    columns: &Columns,
    strip: usize,
    codes: &mut [CodeBlock],
    scales: &mut [Across<f32>],
) {
    let mut row = vec![[0; DEPTH]; columns.blocks()];
    for (place, output) in zip(0..WIDTH, strip * WIDTH..weight.codes.nrows()) {
        let (half, lane) = (place / LANES, place % LANES);
        let source = slice(weight.codes.row(output));
        for (index, block) in row.iter_mut().enumerate() {
            *block = columns.gather(source, index);
        }
        let mut rest = &mut row[..];
        for (run, scale) in zip(&columns.runs, &mut *scales) {
            let blocks = rest.split_off_mut(..run.blocks).expect("the runs cover the blocks");
            let factor = match weight.encoding {
                Encoding::Fp8 => fp8::normalize(blocks.as_flattened_mut()) * fp8::INT8_STEP,
                Encoding::Int8 => 1.0,
            };
            scale[half][lane] = weight.scales[[output, run.group]] * factor;
        }
        for (quads, quad) in zip(codes.as_flattened_mut(), row.as_flattened().as_chunks::<4>().0) {
            quads[half].as_chunks_mut().0[lane] = *quad;
        }
    }
}
