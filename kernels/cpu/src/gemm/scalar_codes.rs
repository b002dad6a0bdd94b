//! The panels of a matrix that has a code for each weight: packing them, and unpacking a few blocks for a GEMM.

use std::iter::zip;
use std::ops::Range;

use bytemuck::Zeroable;
use ndarray::{ArrayView2, Axis};

use super::block::{CodeBlock, K_BLOCK, NR, PerOutput};
use super::codes::{
    Encoding, MAX_UNSIGNED_BITS, PackedCodes, VECTORS_PER_BIT, magnitude_bits, unpack_block, with_reader,
};
use super::k_layout::KLayout;
use crate::engine::Engine;
use crate::isa::{LANES, Quads, Simd, dispatch};
use crate::runtime::prefetch::Prefetcher;
use crate::runtime::stripes::{Extent, STRIPES, Striped};
use crate::runtime::views::slice;

/// The bit-packed codes of a quantised matrix.
///
/// The bit width may change along K, as it does in exl2, but it is the same in every panel.
pub struct ScalarCodes {
    pub encoding: Encoding,
    vectors: Striped<Quads>,
    /// This includes any padding that makes the next panel start in the first stripe.
    vectors_per_panel: usize,
    /// The offset of each block in a panel's vectors, and lastly the offset of the panel's end.
    block_offsets: Box<[u32]>,
    /// The blocks' bit widths, run-length encoded.
    pub bit_width_runs: Box<[BitWidthRun]>,
}

/// A run of consecutive blocks that have the same bit width.
#[derive(Clone, Copy)]
pub struct BitWidthRun {
    pub bits: usize,
    pub num_blocks: usize,
}

impl ScalarCodes {
    /// Packs `codes`. If they are FP8, it normalises each block and fills `fp8_exponents`, and with `rounds_fp8` it
    /// then rounds them to int8.
    pub fn pack(
        engine: &Engine,
        encoding: Encoding,
        codes: ArrayView2<u8>,
        k_layout: &KLayout,
        fp8_exponents: Option<&mut [PerOutput<u8>]>,
        rounds_fp8: bool,
    ) -> Self {
        let stored_encoding = if rounds_fp8 && encoding.fp8().is_some() { Encoding::Integer } else { encoding };
        let num_blocks = k_layout.num_blocks();
        let block_offsets = block_offsets(encoding, codes, k_layout);
        let vectors_per_panel = (block_offsets[num_blocks] as usize).next_multiple_of(STRIPES);
        let mut vectors = Striped::zeroed(codes.nrows().div_ceil(NR) * vectors_per_panel);

        let mut exponents_by_panel = fp8_exponents.map(|exponents| exponents.chunks_mut(num_blocks));
        let tasks = zip(codes.axis_chunks_iter(Axis(0), NR), vectors.chunks_mut(vectors_per_panel))
            .map(|(rows, panel)| (rows, panel, exponents_by_panel.as_mut().and_then(Iterator::next)));
        engine.pool.for_each(tasks, |(rows, mut panel, mut exponents)| {
            let mut buffers = Default::default();
            let rows = k_layout.arrange_panel(&rows, &mut buffers);
            dispatch!(engine.isa, |_| {
                for (index, bounds) in block_offsets.windows(2).enumerate() {
                    let exponents = exponents.as_mut().map(|exponents| &mut exponents[index]);
                    let mut block = interleave(encoding, &rows, index, exponents);
                    if let Some(format) = encoding.fp8().filter(|_| rounds_fp8) {
                        for code in block.as_flattened_mut().as_flattened_mut() {
                            *code = format.to_int8(*code);
                        }
                    }
                    let offsets = bounds[0] as usize..bounds[1] as usize;
                    let mut packed = CodeBlock::zeroed();
                    stored_encoding.pack(&block, &mut packed.as_flattened_mut()[..offsets.len()]);
                    zip(offsets, packed.as_flattened()).for_each(|(offset, vector)| *panel.get_mut(offset) = *vector);
                }
            })
        });

        let bit_widths: Vec<_> = block_offsets.windows(2).map(first_bit_width).collect();
        let runs = bit_widths.chunk_by(usize::eq).map(|run| BitWidthRun { bits: run[0], num_blocks: run.len() });
        Self {
            encoding: stored_encoding,
            vectors,
            vectors_per_panel,
            block_offsets: block_offsets.into(),
            bit_width_runs: runs.collect(),
        }
    }

    pub fn num_bytes(&self) -> usize {
        self.vectors.num_bytes() + size_of_val(&*self.block_offsets) + size_of_val(&*self.bit_width_runs)
    }

    /// Returns the bits of the widest value that a code stands for.
    pub fn value_bits(&self) -> usize {
        self.bit_width_runs.iter().map(|run| self.encoding.value_bits(run.bits)).max().expect("there is a block")
    }

    /// Returns the addresses of some blocks' codes, for prefetching.
    #[inline(always)]
    pub fn extent(&self, panel: usize, blocks: Range<usize>) -> Extent {
        let panel_start = panel * self.vectors_per_panel;
        let start = panel_start + self.block_offsets[blocks.start] as usize;
        let end = panel_start + self.block_offsets[blocks.end] as usize;
        self.vectors.extent(start..end)
    }

    /// Returns the stored vectors from the start of a block on.
    #[inline(always)]
    pub fn codes_from(&self, panel: usize, block: usize) -> PackedCodes<'_> {
        self.vectors.slice_from(panel * self.vectors_per_panel + self.block_offsets[block] as usize)
    }

    /// Unpacks a panel's blocks to bytes, from `first_block` on, until `out` is full. Each byte is its code's value
    /// plus `offset`. The encoding must not be FP8.
    // This is not inlined, because it has a long body for every bit width, and several callers.
    #[inline(never)]
    pub fn unpack<S: Simd>(
        &self,
        simd: S,
        panel: usize,
        first_block: usize,
        offset: u8,
        out: &mut [CodeBlock],
        prefetcher: &mut Prefetcher<STRIPES>,
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                let mut rest = self.codes_from(panel, first_block);
                for (block, out) in zip(first_block.., out) {
                    prefetcher.advance(simd);
                    let bits = first_bit_width(&self.block_offsets[block..]);
                    with_reader!(&self.encoding, bits, |new_reader, num_vectors| {
                        unpack_block(simd, &new_reader(rest.take_first(num_vectors)), offset, out)
                    });
                }
            },
        )
    }
}

/// Chooses the smallest bit width for each block, and returns the offsets at which the blocks start and the last ends.
fn block_offsets(encoding: Encoding, codes: ArrayView2<u8>, k_layout: &KLayout) -> Vec<u32> {
    let mut magnitudes = vec![0; codes.ncols()];
    if matches!(encoding, Encoding::Integer | Encoding::Unsigned) {
        for row in codes.outer_iter() {
            if encoding == Encoding::Unsigned {
                let all_bits = slice(row).iter().fold(0, |all, code| all | code);
                assert!(all_bits >> MAX_UNSIGNED_BITS == 0, "an unsigned code is too large");
            }
            zip(&mut magnitudes, slice(row)).for_each(|(magnitude, &code)| *magnitude |= magnitude_bits(code));
        }
    }
    let mut offsets = vec![0];
    for (block, magnitudes) in k_layout.arrange(&magnitudes, &mut Vec::new()).iter().enumerate() {
        let bits = encoding.bit_width(magnitudes.iter().fold(0, |all, magnitude| all | magnitude));
        offsets.push(offsets[block] + (bits * VECTORS_PER_BIT) as u32);
    }
    offsets
}

/// Returns the bit width of the block that lies between the first two `offsets`.
#[inline(always)]
fn first_bit_width(offsets: &[u32]) -> usize {
    (offsets[1] - offsets[0]) as usize / VECTORS_PER_BIT
}

/// Interleaves block `index` of a panel's `rows` into quads. FP8 codes are normalised, and the exponent of each
/// output's step is stored in `fp8_exponents`.
#[inline(always)]
fn interleave(
    encoding: Encoding,
    rows: &[&[[u8; K_BLOCK]]],
    index: usize,
    mut fp8_exponents: Option<&mut PerOutput<u8>>,
) -> CodeBlock {
    let mut block = CodeBlock::zeroed();
    for (output, row) in rows.iter().enumerate() {
        let (half, lane) = (output / LANES, output % LANES);
        let mut codes = row[index];
        if let (Some(format), Some(exponents)) = (encoding.fp8(), &mut fp8_exponents) {
            let step = format.normalize(&mut codes);
            exponents[half][lane] = (step.to_bits() >> 23) as u8;
        }
        for (quads, quad) in zip(&mut block, codes.as_chunks::<4>().0) {
            quads[half].as_chunks_mut().0[lane] = *quad;
        }
    }
    block
}
