//! Packing a row-major matrix into strips. No weight changes its value.

use std::iter::zip;

use half::{bf16, f16};
use ndarray::{ArrayView2, Axis};

use super::{Across, CodeBlock, Columns, DenseBlock, Encoding, Matrix, Scales, WIDTH, Weights};
use crate::arena::Buffer;
use crate::isa::{LANES, dispatch};
use crate::views::slice;
use crate::{Element, Engine, fp8};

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
            Source::Quantized(weight) => Columns::new(weight.groups),
            _ => Columns::new(&vec![0; inputs]),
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
        let blocks = weight.codes.nrows().div_ceil(WIDTH) * columns.blocks();
        let mut codes = Buffer::<CodeBlock>::zeroed(blocks);
        let mut scales = Scales::new(weight.scales, columns);
        scales.exponents = (weight.encoding == Encoding::Fp8).then(|| Buffer::zeroed(blocks));
        let mut exponents = scales.exponents.iter_mut().flat_map(|all| all.chunks_mut(columns.blocks()));
        let strips = zip(weight.codes.axis_chunks_iter(Axis(0), WIDTH), codes.chunks_mut(columns.blocks()));
        self.pool.for_each(strips.map(|strip| (strip, exponents.next())), |((rows, codes), exponents)| {
            dispatch!(self.isa, |_| pack_strip(rows, columns, codes, exponents))
        });
        drop(exponents);
        Weights::Quantized { encoding: weight.encoding, codes, scales }
    }
}

/// With `exponents`, the codes are FP8 and are normalised.
#[inline(always)]
fn pack_strip(
    rows: ArrayView2<u8>,
    columns: &Columns,
    codes: &mut [CodeBlock],
    mut exponents: Option<&mut [Across<u8>]>,
) {
    for (output, row) in rows.outer_iter().enumerate() {
        let (half, lane) = (output / LANES, output % LANES);
        for (index, block) in codes.iter_mut().enumerate() {
            let mut own = columns.gather(slice(row), index);
            if let Some(exponents) = &mut exponents {
                exponents[index][half][lane] = ((fp8::normalize(&mut own) * fp8::INT8_STEP).to_bits() >> 23) as u8;
            }
            for (quads, quad) in zip(block, own.as_chunks::<4>().0) {
                quads[half].as_chunks_mut().0[lane] = *quad;
            }
        }
    }
}
