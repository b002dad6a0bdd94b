//! A quantised matrix in strips: packing one, and widening a few of its blocks for a product.

use std::iter::zip;
use std::ops::Range;

use ndarray::{ArrayView2, Axis};

use super::codes::{VECTORS_PER_BIT, magnitude_bits};
use super::{Across, CodeBlock, Columns, DEPTH, DenseBlock, Encoding, Scales, WIDTH};
use crate::Engine;
use crate::arena::Buffer;
use crate::isa::{LANES, Quads, Simd, dispatch};
use crate::lookahead::Lookahead;
use crate::views::slice;

/// With g = `groups[k]`, weight `[n, k]` is the value of `codes[n, k]`, less `zeros[n, g]`, times
/// `scales[n, g]` × `factors[g]`.
pub struct Quantized<'a> {
    pub encoding: Encoding,
    pub codes: ArrayView2<'a, u8>,
    pub groups: &'a [u32],
    pub scales: ArrayView2<'a, f32>,
    pub factors: Option<&'a [f32]>,
    /// Only for integer codes.
    pub zeros: Option<ArrayView2<'a, i8>>,
}

pub struct QuantizedStrips {
    pub encoding: Encoding,
    vectors: Buffer<Quads>,
    /// Where each block starts among a strip's vectors, and then where the strip ends.
    starts: Box<[u32]>,
    pub scales: Scales,
}

impl QuantizedStrips {
    pub fn pack(engine: &Engine, weight: &Quantized, columns: &Columns) -> Self {
        let Quantized { encoding, codes, .. } = *weight;
        assert_eq!(weight.scales.nrows(), codes.nrows(), "each output needs its scales");
        assert!(weight.zeros.is_none_or(|zeros| encoding == Encoding::Integer && zeros.dim() == weight.scales.dim()));
        let mut magnitudes = vec![0; codes.ncols()];
        for row in codes.outer_iter().filter(|_| encoding == Encoding::Integer) {
            zip(&mut magnitudes, slice(row)).for_each(|(all, &code)| *all |= magnitude_bits(code));
        }
        let mut starts = vec![0];
        for (block, magnitudes) in columns.arrange(&magnitudes, &mut Vec::new()).iter().enumerate() {
            let width = encoding.width(magnitudes.iter().fold(0, |all, one| all | one));
            starts.push(starts[block] + (width * VECTORS_PER_BIT) as u32);
        }

        let (strips, per_strip) = (codes.nrows().div_ceil(WIDTH), starts[columns.blocks()] as usize);
        let mut vectors = Buffer::zeroed(strips * per_strip);
        let mut scales = Scales::new(weight, columns);
        scales.exponents = encoding.fp8().map(|_| Buffer::zeroed(strips * columns.blocks()));
        let mut exponents = scales.exponents.as_mut().map(|all| all.chunks_mut(columns.blocks()));
        let tasks = zip(codes.axis_chunks_iter(Axis(0), WIDTH), vectors.chunks_mut(per_strip))
            .map(|(rows, vectors)| (rows, vectors, exponents.as_mut().and_then(Iterator::next)));
        engine.pool.for_each(tasks, |(rows, vectors, mut exponents)| {
            let mut buffers = Default::default();
            let rows = columns.arrange_strip(&rows, &mut buffers);
            dispatch!(engine.isa, |_| {
                for (index, bounds) in starts.windows(2).enumerate() {
                    let exponents = exponents.as_mut().map(|all| &mut all[index]);
                    let block = interleave(encoding, &rows, index, exponents);
                    encoding.pack(&block, &mut vectors[bounds[0] as usize..bounds[1] as usize]);
                }
            })
        });
        Self { encoding, vectors, starts: starts.into(), scales }
    }

    pub fn bytes(&self) -> usize {
        self.vectors.bytes() + size_of_val(&*self.starts) + self.scales.bytes()
    }

    #[inline(always)]
    pub fn packed(&self, strip: usize, blocks: Range<usize>) -> &[Quads] {
        let first = strip * self.starts[self.starts.len() - 1] as usize;
        &self.vectors[first + self.starts[blocks.start] as usize..first + self.starts[blocks.end] as usize]
    }

    /// The bits in a code, if all of `blocks` have the same.
    #[inline(always)]
    pub fn width(&self, blocks: Range<usize>) -> Option<usize> {
        let starts = &self.starts[blocks.start..=blocks.end];
        let first = starts[1] - starts[0];
        starts.windows(2).all(|bounds| bounds[1] - bounds[0] == first).then_some(first as usize / VECTORS_PER_BIT)
    }

    /// Widens some blocks of a strip to signed bytes.
    // Not inlined: it has a long body for every width, and several callers.
    #[inline(never)]
    pub fn to_int8<'a, S: Simd>(
        &self,
        simd: S,
        strip: usize,
        blocks: Range<usize>,
        out: &'a mut [CodeBlock],
        lookahead: &mut Lookahead,
    ) -> &'a [Quads] {
        let (starts, mut rest) = (&self.starts[blocks.start..=blocks.end], self.packed(strip, blocks));
        simd.vectorize(
            #[inline(always)]
            || {
                for (bounds, out) in zip(starts.windows(2), &mut *out) {
                    lookahead.advance(simd);
                    let block =
                        rest.split_off(..(bounds[1] - bounds[0]) as usize).expect("the starts cover the blocks");
                    self.encoding.to_int8(simd, block, out);
                }
            },
        );
        out.as_flattened().as_flattened()
    }

    /// The exact weights of one block.
    #[inline(always)]
    pub fn dequantize<S: Simd>(
        &self,
        simd: S,
        columns: &Columns,
        strip: usize,
        block: usize,
        out: &mut DenseBlock<f32>,
    ) {
        let (blocks, spans) = (block..block + 1, columns.spans_per_block);
        let (mut scales, mut zeros) = ([Across::default(); 2], [Across::default(); 2]);
        self.scales.widen(simd, columns, strip, blocks.clone(), &mut scales[..spans]);
        self.scales.widen_zeros(simd, columns, strip, blocks.clone(), &mut zeros[..spans]);
        let mut integers = [bytemuck::Zeroable::zeroed()];
        let codes = match self.encoding.fp8() {
            Some(_) => self.packed(strip, blocks),
            None => self.to_int8(simd, strip, blocks, &mut integers, &mut Lookahead::default()),
        };
        for (k, across) in out.iter_mut().enumerate() {
            for (half, out) in across.iter_mut().enumerate() {
                // Whole words, so that the lanes are read with one load and one shift.
                let quads: [u32; LANES] = bytemuck::must_cast(codes[k / 4 * 2 + half]);
                let (scales, zeros) = (&scales[k * spans / DEPTH][half], &zeros[k * spans / DEPTH][half]);
                let code = |lane: usize| (u32::from_le(quads[lane]) >> (8 * (k % 4))) as u8;
                for lane in 0..LANES {
                    let value =
                        self.encoding.fp8().map_or(f32::from(code(lane) as i8), |format| format.steps(code(lane)));
                    out[lane] = (value - zeros[lane]) * scales[lane];
                }
            }
        }
    }
}

/// Block `index` of a strip's `rows`. FP8 codes are normalised, which gives their `exponents`.
#[inline(always)]
fn interleave(
    encoding: Encoding,
    rows: &[&[[u8; DEPTH]]],
    index: usize,
    mut exponents: Option<&mut Across<u8>>,
) -> CodeBlock {
    let mut block: CodeBlock = bytemuck::Zeroable::zeroed();
    for (output, row) in rows.iter().enumerate() {
        let (half, lane) = (output / LANES, output % LANES);
        let mut own = row[index];
        if let (Some(format), Some(exponents)) = (encoding.fp8(), &mut exponents) {
            exponents[half][lane] = (format.normalize(&mut own).to_bits() >> 23) as u8;
        }
        for (quads, quad) in zip(&mut block, own.as_chunks::<4>().0) {
            quads[half].as_chunks_mut().0[lane] = *quad;
        }
    }
    block
}
