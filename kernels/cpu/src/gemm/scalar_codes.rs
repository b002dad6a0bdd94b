//! The panels of a matrix that has a code for each weight: packing them, and unpacking a few blocks for a GEMM.

use std::iter::zip;
use std::ops::Range;

use bytemuck::Zeroable;

use super::bit_field::{LoadedPanel, PackedValues, PanelReader};
use super::block::{CodeBlock, K_BLOCK, NR, PerOutput};
use super::codes::{
    Encoding, MAX_UNSIGNED_BITS, PackedCodes, VECTORS_PER_BIT, magnitude_bits, unpack_block, unroll, with_reader,
};
use super::k_layout::KLayout;
use crate::engine::Engine;
use crate::isa::{CacheLevel, Quads, Simd, dispatch};
use crate::runtime::prefetch::Prefetcher;
use crate::runtime::scratch::with_packing_scratch;
use crate::runtime::stripes::{Extent, STRIPES, Striped};

/// How far ahead in each stripe packing fetches the memory that it will overwrite.
const STORE_PREFETCH_BYTES: usize = 1 << 10;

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
        codes: &PackedValues,
        k_layout: &KLayout,
        fp8_exponents: Option<&mut [PerOutput<u8>]>,
        rounds_fp8: bool,
    ) -> Self {
        let stored_encoding = if rounds_fp8 && encoding.fp8().is_some() { Encoding::Integer } else { encoding };
        let num_blocks = k_layout.num_blocks();
        let num_panels = codes.nrows().div_ceil(NR);
        let quads =
            (0..num_blocks * K_BLOCK).step_by(4).map(|k| std::array::from_fn(|item| k_layout.input_at(k + item)));
        let reader = codes.quad_reader(quads);
        let block_offsets = block_offsets(engine, encoding, codes, &reader, num_blocks);
        let vectors_per_panel = (block_offsets[num_blocks] as usize).next_multiple_of(STRIPES);
        let mut vectors = Striped::<Quads>::uninitialized(num_panels * vectors_per_panel);

        let mut exponents_by_panel = fp8_exponents.map(|exponents| exponents.chunks_mut(num_blocks));
        let tasks = zip(0..num_panels, vectors.chunks_mut(vectors_per_panel))
            .map(|(panel, vectors)| (panel, vectors, exponents_by_panel.as_mut().and_then(Iterator::next)));
        engine.pool.for_each(tasks, |(panel, mut vectors, mut exponents)| {
            with_packing_scratch(|scratch| {
                dispatch!(engine.isa, |simd| {
                    let panel = reader.load(simd, panel, scratch);
                    for (index, bounds) in block_offsets.windows(2).enumerate() {
                        let mut block = read_block(simd, &panel, index);
                        if let (Some(format), Some(exponents)) = (encoding.fp8(), &mut exponents) {
                            exponents[index] = format.normalize(&mut block);
                            if rounds_fp8 {
                                format.round_to_int8(&mut block);
                            }
                        }
                        stored_encoding.pack(
                            simd,
                            &block,
                            first_bit_width(bounds),
                            #[inline(always)]
                            |index, vector| {
                                let stored = vectors.get_mut(bounds[0] as usize + index);
                                simd.prefetch(stored.as_ptr().wrapping_add(STORE_PREFETCH_BYTES), CacheLevel::L2);
                                *stored = vector;
                            },
                        );
                    }
                })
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
fn block_offsets(
    engine: &Engine,
    encoding: Encoding,
    codes: &PackedValues,
    reader: &PanelReader,
    num_blocks: usize,
) -> Vec<u32> {
    let mut magnitudes = vec![0; num_blocks];
    if matches!(encoding, Encoding::Integer | Encoding::Unsigned) {
        let num_magnitude_bits = codes.bits() - usize::from(encoding == Encoding::Integer);
        let widest = encoding.bit_width(((1_u32 << num_magnitude_bits) - 1) as u8);
        // Codes that a checkpoint has packed need all their bits, which the first panel almost always shows.
        let is_settled = |all: &u8| {
            encoding.bit_width(*all) == widest && (encoding == Encoding::Integer || codes.bits() <= MAX_UNSIGNED_BITS)
        };
        with_packing_scratch(|scratch| {
            dispatch!(engine.isa, |simd| {
                for panel in 0..codes.nrows().div_ceil(NR) {
                    let panel = reader.load(simd, panel, scratch);
                    for (index, all) in magnitudes.iter_mut().enumerate() {
                        let block = read_block(simd, &panel, index);
                        let codes = block.as_flattened().as_flattened().iter();
                        *all |= match encoding {
                            Encoding::Integer => codes.fold(0, |all, &code| all | magnitude_bits(code)),
                            _ => codes.fold(0, |all, &code| all | code),
                        };
                    }
                    if magnitudes.iter().all(is_settled) {
                        break;
                    }
                }
            })
        });
        let are_small = magnitudes.iter().all(|all| all >> MAX_UNSIGNED_BITS == 0);
        assert!(encoding == Encoding::Integer || are_small, "an unsigned code is too large");
    }
    let mut offsets = vec![0];
    for (block, &all) in magnitudes.iter().enumerate() {
        offsets.push(offsets[block] + (encoding.bit_width(all) * VECTORS_PER_BIT) as u32);
    }
    offsets
}

/// Returns the bit width of the block that lies between the first two `offsets`.
#[inline(always)]
fn first_bit_width(offsets: &[u32]) -> usize {
    (offsets[1] - offsets[0]) as usize / VECTORS_PER_BIT
}

#[inline(always)]
fn read_block<S: Simd>(simd: S, panel: &LoadedPanel, index: usize) -> CodeBlock {
    let mut block = CodeBlock::zeroed();
    unroll!(|quad| in [0 1 2 3 4 5 6 7] {
        block[quad] = panel.quads(simd, index * K_BLOCK / 4 + quad);
    });
    block
}
