//! The GEMM micro-kernels: some blocks of a panel times up to MR rows, accumulated in a tile of registers.

use std::iter::zip;

use super::block::{CodeBlock, DenseBlock, DensePart, K_BLOCK, load_per_output};
use super::codes::{CodeReader, UnpackedReader, unroll};
use super::int8::Int8Block;
use super::scales::WidenedScales;
use crate::element::Element;
use crate::isa::Simd;
use crate::runtime::prefetch::Prefetcher;
use crate::runtime::stripes::{STRIPES, Striped, Stripes};

/// A GEMM micro-kernel, together with the blocks of weights that it multiplies by.
pub trait MicroKernel {
    /// One K block of a row of activations.
    type ActivationBlock;

    /// Adds the product of `x` and the weights to `tile`, which is `ROWS` × NR. Each row of `x` has as many blocks as
    /// the weights do. `prefetcher` is advanced once for each block.
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: [&[Self::ActivationBlock]; ROWS],
        tile: &mut [[S::Floats; 2]; ROWS],
        prefetcher: &mut Prefetcher<STRIPES>,
    );
}

/// The `f32` micro-kernel, for weights that are stored as `E`.
pub struct DenseKernel<'a, E> {
    /// Part p of block b is `parts[p][b × block_stride]`.
    parts: Stripes<'a, DensePart<E>>,
    block_stride: usize,
}

impl<'a, E: Element> DenseKernel<'a, E> {
    /// Reads a dense matrix in place, from the block that starts at `first_part`.
    #[inline(always)]
    pub fn from_striped(parts: &'a Striped<DensePart<E>>, first_part: usize) -> Self {
        Self { parts: parts.stripes_from(first_part), block_stride: 1 }
    }

    /// Reads blocks that were dequantised into contiguous memory.
    #[inline(always)]
    pub fn from_blocks(blocks: &'a [DenseBlock<E>]) -> Self {
        Self { parts: std::array::from_fn(|part| &blocks.as_flattened()[part..]), block_stride: STRIPES }
    }
}

impl<E: Element> MicroKernel for DenseKernel<'_, E> {
    type ActivationBlock = [f32; K_BLOCK];

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: [&[Self::ActivationBlock]; ROWS],
        tile: &mut [[S::Floats; 2]; ROWS],
        prefetcher: &mut Prefetcher<STRIPES>,
    ) {
        for block in 0..x[0].len() {
            prefetcher.advance(simd);
            for (part, stripe) in self.parts.iter().enumerate() {
                for (k, weights) in zip(part * K_BLOCK / STRIPES.., &stripe[block * self.block_stride]) {
                    let weights = load_per_output(simd, weights);
                    for row in 0..ROWS {
                        let activation = simd.splat(x[row][block][k]);
                        for half in 0..2 {
                            tile[row][half] = simd.mul_add(weights[half], activation, tile[row][half]);
                        }
                    }
                }
            }
        }
    }
}

/// The int8 micro-kernel, for codes that were unpacked for an [`UnpackedReader`]. Their blocks have `SUB_BLOCKS` scales
/// each: one or two.
pub struct Int8Kernel<'a, const BITS: usize, const IS_SIGNED: bool, const SUB_BLOCKS: usize> {
    pub codes: &'a [CodeBlock],
    pub scales: WidenedScales<'a>,
}

impl<const BITS: usize, const IS_SIGNED: bool, const SUB_BLOCKS: usize> MicroKernel
    for Int8Kernel<'_, BITS, IS_SIGNED, SUB_BLOCKS>
{
    type ActivationBlock = Int8Block;

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: [&[Self::ActivationBlock]; ROWS],
        tile: &mut [[S::Floats; 2]; ROWS],
        prefetcher: &mut Prefetcher<STRIPES>,
    ) {
        for (block, codes) in self.codes.iter().enumerate() {
            prefetcher.advance(simd);
            let reader = UnpackedReader::<BITS, IS_SIGNED>(codes);
            accumulate_block::<_, _, SUB_BLOCKS, ROWS>(simd, &reader, &self.scales, x, block, tile);
        }
    }
}

/// Adds to `tile` the product of one block of `codes` with block number `block` of `x` and of `scales`.
///
/// For each sub-block, tile += ((Σ w × x - zero × Σ x) × weight scale + offset × Σ x) × activation scale. The integer
/// sums are exact, so GEMM and GEMV give the same bits although their readers differ.
#[inline(always)]
pub fn accumulate_block<S: Simd, R: CodeReader, const SUB_BLOCKS: usize, const ROWS: usize>(
    simd: S,
    codes: &R,
    scales: &WidenedScales,
    rows: [&[Int8Block]; ROWS],
    block: usize,
    tile: &mut [[S::Floats; 2]; ROWS],
) {
    let mut x = [&rows[0][block]; ROWS];
    for (x, row) in zip(&mut x, rows) {
        *x = &row[block];
    }
    // A bounds check between the sub-blocks would make the compiler put off their scaling, and spill the products.
    let scales = scales.of_block::<SUB_BLOCKS>(block, R::IS_SIGNED);
    // The compiler would not unroll a loop over the sub-blocks, and would then locate each vector at run time.
    unroll!(|sub_block| in [0 1] {
        if sub_block < SUB_BLOCKS {
            let dots = dot_sub_block::<_, _, SUB_BLOCKS, ROWS>(simd, codes, x, sub_block);
            scale_and_add::<_, R, SUB_BLOCKS, ROWS>(simd, dots, &scales, x, sub_block, tile);
        }
    });
}

/// Returns Σ w × x over one sub-block of a block, for each row and output.
#[inline(always)]
fn dot_sub_block<S: Simd, R: CodeReader, const SUB_BLOCKS: usize, const ROWS: usize>(
    simd: S,
    reader: &R,
    x: [&Int8Block; ROWS],
    sub_block: usize,
) -> [[S::Ints; 2]; ROWS] {
    let quads_per_sub_block = K_BLOCK / 4 / SUB_BLOCKS;
    // Each quad adds less than 2^BITS × 128 to a 16-bit sum, so this many fit in one.
    let quads_per_partial_sum = if S::SUMS_IN_16_BITS { quads_per_sub_block.min(1 << (8 - R::BITS)) } else { 1 };
    // Both halves of the panel share each activation that is loaded. But there are too few registers for both to have
    // partial sums beside their totals, so then they take turns.
    let quads_per_turn = if quads_per_partial_sum < quads_per_sub_block { quads_per_partial_sum } else { 1 };

    let mut dots = [[simd.splat_int(0); 2]; ROWS];
    let mut partial_sums = dots;
    for (dots, x) in zip(&mut dots, x) {
        *dots = [simd.splat_int(x.correction::<SUB_BLOCKS>(sub_block, R::OFFSET.into())); 2];
    }
    unroll!(|step| in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
        let turn = step / quads_per_turn;
        let (quad, half) = (turn / 2 * quads_per_turn + step % quads_per_turn, turn % 2);
        if quad / quads_per_sub_block == sub_block {
            let codes = reader.read(simd, 2 * quad + half);
            for row in 0..ROWS {
                let (dot, partial_sum) = (&mut dots[row][half], &mut partial_sums[row][half]);
                if !S::SUMS_IN_16_BITS {
                    *dot = simd.dot_i8(*dot, &codes, x[row].codes[quad]);
                    continue;
                }
                *partial_sum = simd.dot_i8(*partial_sum, &codes, x[row].codes[quad]);
                if (quad + 1).is_multiple_of(quads_per_partial_sum) {
                    *dot = simd.add_partial_sums(*dot, *partial_sum);
                    *partial_sum = simd.splat_int(0);
                }
            }
        }
    });
    dots
}

/// Applies the zero points or offsets, and both scales, to one sub-block's `dots`, and adds the result to `tile`.
#[inline(always)]
fn scale_and_add<S: Simd, R: CodeReader, const SUB_BLOCKS: usize, const ROWS: usize>(
    simd: S,
    dots: [[S::Ints; 2]; ROWS],
    scales: &WidenedScales,
    x: [&Int8Block; ROWS],
    sub_block: usize,
    tile: &mut [[S::Floats; 2]; ROWS],
) {
    let mut products = [[simd.splat(0.0); 2]; ROWS];
    for (product, &dot) in zip(products.as_flattened_mut(), dots.as_flattened()) {
        *product = simd.to_floats(dot);
    }
    if R::IS_SIGNED
        && let Some(zeros) = scales.zeros
    {
        let zeros = load_per_output(simd, &zeros[sub_block]);
        for (products, x) in zip(&mut products, x) {
            let minus_sum_x = simd.to_floats(simd.splat_int(x.correction::<SUB_BLOCKS>(sub_block, 1)));
            for half in 0..2 {
                products[half] = simd.mul_add(zeros[half], minus_sum_x, products[half]);
            }
        }
    }
    let weight_scales = load_per_output(simd, &scales.scales[sub_block]);
    for row in 0..ROWS {
        for half in 0..2 {
            let sum = &mut tile[row][half];
            if !R::IS_SIGNED {
                let offset = simd.load(&scales.offsets[sub_block][half]);
                *sum = simd.mul_add(offset, simd.splat(x[row].sum::<SUB_BLOCKS>(sub_block)), *sum);
            }
            let scale = simd.mul(weight_scales[half], simd.splat(x[row].scale));
            *sum = simd.mul_add(products[row][half], scale, *sum);
        }
    }
}
