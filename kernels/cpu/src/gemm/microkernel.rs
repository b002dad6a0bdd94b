//! The GEMM micro-kernels: some blocks of a panel times up to MR rows, accumulated in a tile of registers.

use std::iter::zip;

use super::block::{CodeBlock, DenseBlock, DensePart, K_BLOCK, load_per_output};
use super::codes::{CodeReader, unroll};
use super::int8::Int8Block;
use super::scales::{ScaleReader, WidenedScales};
use crate::element::Element;
use crate::isa::{BYTE_OFFSET, Simd};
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

/// The int8 micro-kernel, for unpacked codes whose blocks have `SUB_BLOCKS` scales each: one or two.
pub struct Int8Kernel<'a, const SUB_BLOCKS: usize> {
    pub codes: &'a [CodeBlock],
    pub scales: WidenedScales<'a>,
}

impl<const SUB_BLOCKS: usize> MicroKernel for Int8Kernel<'_, SUB_BLOCKS> {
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
            accumulate_block::<_, _, SUB_BLOCKS, ROWS>(simd, codes, &self.scales, x, block, tile);
        }
    }
}

/// Adds to `tile` the product of one block of `codes` with block number `block` of `x` and of `scales`.
///
/// For each sub-block, tile += (Σ w × x - zero × Σ x) × weight scale × activation scale. The integer sums are exact, so
/// GEMM and GEMV give the same bits although their readers differ.
#[inline(always)]
pub fn accumulate_block<S: Simd, R: CodeReader, const SUB_BLOCKS: usize, const ROWS: usize>(
    simd: S,
    codes: &R,
    scales: &impl ScaleReader,
    x: [&[Int8Block]; ROWS],
    block: usize,
    tile: &mut [[S::Floats; 2]; ROWS],
) {
    // The compiler would not unroll a loop over the sub-blocks, and would then locate each vector at run time.
    let dots = dot_sub_block::<_, _, SUB_BLOCKS, ROWS>(simd, codes, x, block, 0);
    scale_and_add::<_, SUB_BLOCKS, ROWS>(simd, dots, scales, x, block, 0, tile);
    if SUB_BLOCKS == 2 {
        let dots = dot_sub_block::<_, _, SUB_BLOCKS, ROWS>(simd, codes, x, block, 1);
        scale_and_add::<_, SUB_BLOCKS, ROWS>(simd, dots, scales, x, block, 1, tile);
    }
}

/// Returns Σ w × x over one sub-block of a block, for each row and output.
#[inline(always)]
fn dot_sub_block<S: Simd, R: CodeReader, const SUB_BLOCKS: usize, const ROWS: usize>(
    simd: S,
    reader: &R,
    x: [&[Int8Block]; ROWS],
    block: usize,
    sub_block: usize,
) -> [[S::Ints; 2]; ROWS] {
    // One `dot_i8` takes a pair of quads, which is eight inputs, for one half of the panel.
    let pairs_per_sub_block = K_BLOCK / 8 / SUB_BLOCKS;
    let mut dots = [[simd.splat_int(0); 2]; ROWS];
    for (dots, x) in zip(&mut dots, x) {
        *dots = [simd.splat_int(x[block].correction::<SUB_BLOCKS>(sub_block, R::OFFSET.into())); 2];
    }
    unroll!(|index| in [0 1 2 3 4 5 6 7] {
        let (pair, half) = (index / 2, index % 2);
        if pair / pairs_per_sub_block == sub_block {
            let [first_quad, second_quad] = [2 * pair, 2 * pair + 1];
            let codes = [reader.read(simd, 2 * first_quad + half), reader.read(simd, 2 * second_quad + half)];
            for (dots, x) in zip(&mut dots, x) {
                let x = [x[block].codes[first_quad], x[block].codes[second_quad]];
                dots[half] = simd.dot_i8(dots[half], &codes, x, R::OFFSET != BYTE_OFFSET);
            }
        }
    });
    dots
}

/// Applies the zero points and both scales to one sub-block's `dots`, and adds the result to `tile`.
#[inline(always)]
fn scale_and_add<S: Simd, const SUB_BLOCKS: usize, const ROWS: usize>(
    simd: S,
    dots: [[S::Ints; 2]; ROWS],
    scales: &impl ScaleReader,
    x: [&[Int8Block]; ROWS],
    block: usize,
    sub_block: usize,
    tile: &mut [[S::Floats; 2]; ROWS],
) {
    let mut products = [[simd.splat(0.0); 2]; ROWS];
    for (product, &dot) in zip(products.as_flattened_mut(), dots.as_flattened()) {
        *product = simd.to_floats(dot);
    }
    if let Some(zeros) = scales.zeros(simd, block * SUB_BLOCKS + sub_block) {
        for (products, x) in zip(&mut products, x) {
            let minus_sum_x = simd.to_floats(simd.splat_int(x[block].correction::<SUB_BLOCKS>(sub_block, 1)));
            for half in 0..2 {
                products[half] = simd.mul_add(zeros[half], minus_sum_x, products[half]);
            }
        }
    }
    let weight_scales = scales.scales(simd, block * SUB_BLOCKS + sub_block);
    for row in 0..ROWS {
        for half in 0..2 {
            let scale = simd.mul(weight_scales[half], simd.splat(x[row][block].scale));
            tile[row][half] = simd.mul_add(products[row][half], scale, tile[row][half]);
        }
    }
}
