//! A quantised matrix in strips: packing one, and widening a few of its blocks for a product.

use std::iter::zip;
use std::ops::Range;

use bytemuck::Zeroable;
use ndarray::{ArrayView2, Axis};

use super::codes::{Bytes, Packed, VECTORS_PER_BIT, magnitude_bits, to_int8, with_reader};
use super::{Across, CodeBlock, Columns, DEPTH, DenseBlock, Encoding, Scales, WIDTH};
use crate::isa::{BYTE_OFFSET, LANES, Quads, Simd, dispatch};
use crate::runtime::arena::Buffer;
use crate::runtime::prefetch::Lookahead;
use crate::runtime::stripes::{Extent, STRIPES, Striped};
use crate::runtime::views::slice;
use crate::{Engine, Precision};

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
    /// Otherwise, where products are rounded, FP8 codes are rounded to int8 once, as they are packed.
    pub is_embedding: bool,
}

pub struct QuantizedStrips {
    pub encoding: Encoding,
    vectors: Striped<Quads>,
    /// With any padding that starts the next strip in the first stripe.
    per_strip: usize,
    /// Where each block starts among a strip's vectors, and then where the strip ends.
    starts: Box<[u32]>,
    /// The neighbouring blocks of a strip that have equal bits, as their bits and their number.
    pub stretches: Box<[(usize, usize)]>,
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

        let rounds = encoding.fp8().is_some() && engine.precision == Precision::Rounded && !weight.is_embedding;
        let held = if rounds { Encoding::Integer } else { encoding };
        let strips = codes.nrows().div_ceil(WIDTH);
        let per_strip = (starts[columns.blocks()] as usize).next_multiple_of(STRIPES);
        let mut vectors = Striped::zeroed(strips * per_strip);
        let mut scales = Scales::new(weight, columns);
        scales.exponents = encoding.fp8().map(|_| Buffer::zeroed(strips * columns.blocks()));
        let mut exponents = scales.exponents.as_mut().map(|all| all.chunks_mut(columns.blocks()));
        let tasks = zip(codes.axis_chunks_iter(Axis(0), WIDTH), vectors.chunks_mut(per_strip))
            .map(|(rows, vectors)| (rows, vectors, exponents.as_mut().and_then(Iterator::next)));
        engine.pool.for_each(tasks, |(rows, mut vectors, mut exponents)| {
            let mut buffers = Default::default();
            let rows = columns.arrange_strip(&rows, &mut buffers);
            dispatch!(engine.isa, |_| {
                for (index, bounds) in starts.windows(2).enumerate() {
                    let exponents = exponents.as_mut().map(|all| &mut all[index]);
                    let mut block = interleave(encoding, &rows, index, exponents);
                    if let Some(format) = encoding.fp8().filter(|_| rounds) {
                        for code in block.as_flattened_mut().as_flattened_mut() {
                            *code = format.round(*code);
                        }
                    }
                    let (places, mut packed) = (bounds[0] as usize..bounds[1] as usize, CodeBlock::zeroed());
                    held.pack(&block, &mut packed.as_flattened_mut()[..places.len()]);
                    zip(places, packed.as_flattened()).for_each(|(place, vector)| *vectors.item(place) = *vector);
                }
            })
        });
        let widths: Vec<_> = starts.windows(2).map(width).collect();
        let stretches = widths.chunk_by(usize::eq).map(|equal| (equal[0], equal.len())).collect();
        Self { encoding: held, vectors, per_strip, starts: starts.into(), stretches, scales }
    }

    pub fn bytes(&self) -> usize {
        self.vectors.bytes() + size_of_val(&*self.starts) + size_of_val(&*self.stretches) + self.scales.bytes()
    }

    #[inline(always)]
    pub fn extent(&self, strip: usize, blocks: Range<usize>) -> Extent {
        let first = strip * self.per_strip;
        self.vectors.extent(first + self.starts[blocks.start] as usize..first + self.starts[blocks.end] as usize)
    }

    /// The vectors from those of a block on.
    #[inline(always)]
    pub fn vectors(&self, strip: usize, block: usize) -> Packed<'_> {
        self.vectors.items(strip * self.per_strip + self.starts[block] as usize)
    }

    /// Widens blocks of a strip to bytes, from `first` on. Not for FP8.
    // Not inlined: it has a long body for every width, and several callers.
    #[inline(never)]
    pub fn to_int8<S: Simd>(
        &self,
        simd: S,
        strip: usize,
        first: usize,
        out: &mut [CodeBlock],
        lookahead: &mut Lookahead<STRIPES>,
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                let mut rest = self.vectors(strip, first);
                for (index, out) in zip(first.., out) {
                    lookahead.advance(simd);
                    with_reader!(self.encoding, width(&self.starts[index..]), |reader, vectors| {
                        to_int8(simd, &reader(rest.take_first(vectors)), out)
                    });
                }
            },
        )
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
        let spans = columns.spans_per_block;
        let (mut scales, mut zeros) = ([Across::default(); 2], [Across::default(); 2]);
        self.scales.of_strip(columns, strip).widen(simd, block * spans, &mut scales[..spans], &mut zeros[..spans]);
        let mut codes = [CodeBlock::zeroed()];
        if self.encoding.fp8().is_some() {
            to_int8(simd, &Bytes(self.vectors(strip, block)), &mut codes[0]);
        } else {
            self.to_int8(simd, strip, block, &mut codes, &mut Lookahead::default());
        }
        for (k, across) in out.as_flattened_mut().iter_mut().enumerate() {
            for (half, out) in across.iter_mut().enumerate() {
                // Whole words, so that the lanes are read with one load and one shift.
                let quads: [u32; LANES] = bytemuck::must_cast(codes[0][k / 4][half]);
                let (scales, zeros) = (&scales[k * spans / DEPTH][half], &zeros[k * spans / DEPTH][half]);
                let code = |lane: usize| (u32::from_le(quads[lane]) >> (8 * (k % 4))) as u8;
                for lane in 0..LANES {
                    let integer = f32::from(code(lane).wrapping_sub(BYTE_OFFSET) as i8);
                    let value = self.encoding.fp8().map_or(integer, |format| format.steps(code(lane)));
                    out[lane] = (value - zeros[lane]) * scales[lane];
                }
            }
        }
    }
}

/// The bits of the block between the first two of `bounds`.
#[inline(always)]
fn width(bounds: &[u32]) -> usize {
    (bounds[1] - bounds[0]) as usize / VECTORS_PER_BIT
}

/// Block `index` of a strip's `rows`. FP8 codes are normalised, which gives their `exponents`.
#[inline(always)]
fn interleave(
    encoding: Encoding,
    rows: &[&[[u8; DEPTH]]],
    index: usize,
    mut exponents: Option<&mut Across<u8>>,
) -> CodeBlock {
    let mut block = CodeBlock::zeroed();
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
