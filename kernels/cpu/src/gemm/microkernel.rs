//! The innermost loops: some blocks of a strip times `ROWS` rows, with the sums held in registers.

use std::iter::zip;

use super::codes::{Reader, written_out};
use super::int8::Int8Block;
use super::scales::{Grid, Widened};
use super::{CodeBlock, DEPTH, DensePart, load_across};
use crate::Element;
use crate::isa::{BYTE_OFFSET, Simd};
use crate::runtime::prefetch::Lookahead;
use crate::runtime::stripes::{Run, STRIPES};

pub trait Tile {
    /// One block of a row of activations.
    type Input;

    /// Adds to `sums` the product with `x`, whose rows have as many blocks as the tile.
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: [&[Self::Input]; ROWS],
        sums: &mut [[S::Floats; 2]; ROWS],
        lookahead: &mut Lookahead<STRIPES>,
    );
}

pub struct DenseTile<'a, E> {
    pub parts: Run<'a, DensePart<E>>,
    /// From a block's part to the next block's.
    pub step: usize,
}

impl<E: Element> Tile for DenseTile<'_, E> {
    type Input = [f32; DEPTH];

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: [&[Self::Input]; ROWS],
        sums: &mut [[S::Floats; 2]; ROWS],
        lookahead: &mut Lookahead<STRIPES>,
    ) {
        for index in 0..x[0].len() {
            lookahead.advance(simd);
            for (part, stripe) in self.parts.iter().enumerate() {
                for (k, weights) in zip(part * DEPTH / STRIPES.., &stripe[index * self.step]) {
                    let weights = load_across(simd, weights);
                    for row in 0..ROWS {
                        let value = simd.splat(x[row][index][k]);
                        for half in 0..2 {
                            sums[row][half] = simd.mul_add(weights[half], value, sums[row][half]);
                        }
                    }
                }
            }
        }
    }
}

/// A block has `SPANS` scales: one or two.
pub struct Int8Tile<'a, const SPANS: usize> {
    pub codes: &'a [CodeBlock],
    pub grid: Widened<'a>,
}

impl<const SPANS: usize> Tile for Int8Tile<'_, SPANS> {
    type Input = Int8Block;

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: [&[Self::Input]; ROWS],
        sums: &mut [[S::Floats; 2]; ROWS],
        lookahead: &mut Lookahead<STRIPES>,
    ) {
        for (index, block) in self.codes.iter().enumerate() {
            lookahead.advance(simd);
            add_block::<_, _, SPANS, ROWS>(simd, block, &self.grid, x, index, sums);
        }
    }
}

/// Adds to `sums` the product of `reader`'s block with block `index` of `x` and of `grid`. Its integer sums
/// are exact, so the result is the same whichever reader gives the codes.
#[inline(always)]
pub fn add_block<S: Simd, R: Reader, const SPANS: usize, const ROWS: usize>(
    simd: S,
    reader: &R,
    grid: &impl Grid,
    x: [&[Int8Block]; ROWS],
    index: usize,
    sums: &mut [[S::Floats; 2]; ROWS],
) {
    // The compiler would not unroll a loop over the spans, and would then find each vector's place as it ran.
    let dots = dot_span::<_, _, SPANS, ROWS>(simd, reader, x, (index, 0));
    add_span::<_, SPANS, ROWS>(simd, dots, grid, x, (index, 0), sums);
    if SPANS == 2 {
        let dots = dot_span::<_, _, SPANS, ROWS>(simd, reader, x, (index, 1));
        add_span::<_, SPANS, ROWS>(simd, dots, grid, x, (index, 1), sums);
    }
}

#[inline(always)]
fn dot_span<S: Simd, R: Reader, const SPANS: usize, const ROWS: usize>(
    simd: S,
    reader: &R,
    x: [&[Int8Block]; ROWS],
    (index, span): (usize, usize),
) -> [[S::Ints; 2]; ROWS] {
    let pairs = DEPTH / 8 / SPANS;
    let mut dots = [[simd.splat_int(0); 2]; ROWS];
    for (dots, x) in zip(&mut dots, x) {
        *dots = [simd.splat_int(x[index].correction::<SPANS>(span, R::OFFSET.into())); 2];
    }
    written_out!(|step| in [0 1 2 3 4 5 6 7] {
        let (pair, half) = (step / 2, step % 2);
        if pair / pairs == span {
            let [first, second] = [2 * pair, 2 * pair + 1];
            let codes = [reader.read(simd, 2 * first + half), reader.read(simd, 2 * second + half)];
            for (dots, x) in zip(&mut dots, x) {
                let x = [x[index].codes[first], x[index].codes[second]];
                dots[half] = simd.dot(dots[half], &codes, x, R::OFFSET != BYTE_OFFSET);
            }
        }
    });
    dots
}

#[inline(always)]
fn add_span<S: Simd, const SPANS: usize, const ROWS: usize>(
    simd: S,
    dots: [[S::Ints; 2]; ROWS],
    grid: &impl Grid,
    x: [&[Int8Block]; ROWS],
    (index, span): (usize, usize),
    sums: &mut [[S::Floats; 2]; ROWS],
) {
    let mut products = [[simd.splat(0.0); 2]; ROWS];
    for (product, &dot) in zip(products.as_flattened_mut(), dots.as_flattened()) {
        *product = simd.to_floats(dot);
    }
    if let Some(zeros) = grid.zeros(simd, index * SPANS + span) {
        for (products, x) in zip(&mut products, x) {
            let minus_sum = simd.to_floats(simd.splat_int(x[index].correction::<SPANS>(span, 1)));
            for half in 0..2 {
                products[half] = simd.mul_add(zeros[half], minus_sum, products[half]);
            }
        }
    }
    let scales = grid.scales(simd, index * SPANS + span);
    for row in 0..ROWS {
        for half in 0..2 {
            let scales = simd.mul(scales[half], simd.splat(x[row][index].scale));
            sums[row][half] = simd.mul_add(products[row][half], scales, sums[row][half]);
        }
    }
}
