//! The GEMV kernel: a quantised panel times so few rows that memory bandwidth is the limit, as in decoding.
//!
//! Its inner loop unpacks the codes in registers as it reads them. A core runs ahead by only so many instructions, so
//! every instruction in that loop costs bandwidth. The scales are widened before it, a few blocks at a time.

use std::sync::atomic::{Ordering, compiler_fence};

use super::block::{PerOutput, load_per_output, store_per_output};
use super::codes::{CodeReader, PackedCodes, with_reader};
use super::int8::Int8Block;
use super::microkernel::accumulate_block;
use super::panel_product::PanelProduct;
use super::scalar_codes::{BitWidthRun, ScalarCodes};
use super::scales::Scales;
use crate::isa::{CacheLevel, Quads, Simd};
use crate::runtime::prefetch::PrefetchStrategy;
use crate::runtime::scratch::Scratch;
use crate::runtime::stripes::STRIPES;

/// The most rows that this kernel takes. With more, it pays to unpack the weights once for all of them.
pub const MAX_ROWS: usize = 4;

/// The vectors of codes that are prefetched before the loop pauses, to widen scales or to change panels. That keeps
/// memory busy. The loop prefetches them again, because a CPU may drop the prefetches that its queue has no room for.
const VECTORS_BEFORE_PAUSE: usize = 32;

/// Returns how many blocks' scales are widened at once. No codes are loaded meanwhile, so the pause must be short,
/// unless the codes are so narrow that arithmetic is the limit.
const fn blocks_per_widening(bits: usize) -> usize {
    if bits < 4 { 16 } else { 8 }
}

/// Returns true if this kernel takes `num_rows` rows, which must also fit in one tile of registers.
pub fn supports<S: Simd>(_: S, num_rows: usize) -> bool {
    num_rows <= S::MR.min(MAX_ROWS)
}

/// A reader that keeps the compiler from reordering a block's loads. The compiler would read every other cache line
/// first, and the hardware prefetcher would then not see sequential addresses.
struct InOrderReader<'a, R>(&'a R);

impl<R: CodeReader> CodeReader for InOrderReader<'_, R> {
    const BITS: usize = R::BITS;
    const IS_SIGNED: bool = R::IS_SIGNED;

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, vector: usize) -> Quads {
        if vector.is_multiple_of(2) {
            compiler_fence(Ordering::SeqCst);
        }
        self.0.read(simd, vector)
    }
}

/// A GEMV: a panel product whose weights are `codes` and `scales`, and whose activations are the int8 blocks `x`.
pub struct Gemv<'a> {
    pub product: &'a PanelProduct<'a>,
    pub codes: &'a ScalarCodes,
    pub scales: &'a Scales,
    pub x: &'a [Int8Block],
    pub strategy: PrefetchStrategy,
}

impl Gemv<'_> {
    /// Adds the product to `sums`.
    pub fn run<S: Simd>(&self, simd: S, sums: &mut [PerOutput<f32>], scratch: &mut Scratch) {
        match self.product.matrix.k_layout.sub_blocks_per_block {
            1 => self.dispatch_rows::<S, 1>(simd, sums, scratch),
            _ => self.dispatch_rows::<S, 2>(simd, sums, scratch),
        }
    }

    fn dispatch_rows<S: Simd, const SUB_BLOCKS: usize>(
        &self,
        simd: S,
        sums: &mut [PerOutput<f32>],
        scratch: &mut Scratch,
    ) {
        match sums.len() {
            1 => self.accumulate::<S, SUB_BLOCKS, 1>(simd, sums, scratch),
            2 => self.accumulate::<S, SUB_BLOCKS, 2>(simd, sums, scratch),
            3 if const { S::MR >= 3 } => self.accumulate::<S, SUB_BLOCKS, 3>(simd, sums, scratch),
            4 if const { S::MR >= 4 } => self.accumulate::<S, SUB_BLOCKS, 4>(simd, sums, scratch),
            _ => unreachable!("the rows fit in one tile"),
        }
    }

    fn accumulate<S: Simd, const SUB_BLOCKS: usize, const ROWS: usize>(
        &self,
        simd: S,
        sums: &mut [PerOutput<f32>],
        scratch: &mut Scratch,
    ) {
        let Self { product, codes, scales, x, strategy } = *self;
        let PanelProduct { matrix, panel, ref rows, .. } = *product;
        let blocks_per_row = matrix.k_layout.num_blocks();
        let x: [_; ROWS] = std::array::from_fn(|row| &x[(rows.start + row) * blocks_per_row..][..blocks_per_row]);
        simd.vectorize(
            #[inline(always)]
            || {
                let mut rest = codes.codes_from(panel, 0);
                let mut run_start = 0;
                let mut tile = [[simd.splat(0.0); 2]; ROWS];
                for row in 0..ROWS {
                    tile[row] = load_per_output(simd, &sums[row]);
                }
                for &BitWidthRun { bits, num_blocks } in &codes.bit_width_runs {
                    let run_end = run_start + num_blocks;
                    for first in (run_start..run_end).step_by(blocks_per_widening(bits)) {
                        let len = blocks_per_widening(bits).min(run_end - first);
                        let scales = scales.widen(simd, &matrix.k_layout, panel, first..first + len, scratch);
                        // Slicing here lets the compiler drop the loop's bounds checks.
                        let x = x.map(|row| &row[first..][..len]);
                        with_reader!(&codes.encoding, bits, |new_reader, num_vectors| {
                            let mut accumulate = {
                                #[inline(always)]
                                |block| {
                                    let codes = rest.take_first(num_vectors);
                                    prefetch(simd, codes, num_vectors, strategy);
                                    let reader = InOrderReader(&new_reader(codes));
                                    accumulate_block::<_, _, SUB_BLOCKS, ROWS>(
                                        simd, &reader, &scales, x, block, &mut tile,
                                    );
                                }
                            };
                            // The hardware prefetches for a load that keeps to one stripe. Codes of an odd bit width
                            // return to the same stripes only after two blocks.
                            let takes_pairs = num_vectors % STRIPES != 0;
                            for block in (0..len).step_by(if takes_pairs { 2 } else { 1 }) {
                                accumulate(block);
                                if takes_pairs && block + 1 < len {
                                    accumulate(block + 1);
                                }
                            }
                        });
                        prefetch(simd, rest, VECTORS_BEFORE_PAUSE, strategy);
                    }
                    run_start = run_end;
                }
                for (sums, registers) in sums.iter_mut().zip(tile) {
                    *sums = store_per_output(simd, registers);
                }
            },
        )
    }
}

/// Prefetches ahead of each of the first vectors. Past the panel's end that reaches into the next panel in memory,
/// which this thread most likely reads next.
#[inline(always)]
fn prefetch<S: Simd>(simd: S, codes: PackedCodes, num_vectors: usize, strategy: PrefetchStrategy) {
    // Each level has an instruction of its own, so this loop tests the level once and not for each vector.
    for level in [CacheLevel::L1, CacheLevel::L2, CacheLevel::NonTemporal] {
        if strategy.level == level && strategy.distance > 0 {
            for index in 0..num_vectors {
                simd.prefetch(codes.address(index).wrapping_byte_add(strategy.distance).cast(), level);
            }
        }
    }
}
