//! The innermost loops: some blocks of a strip times `ROWS` rows, with the sums held in registers.

use std::iter::zip;

use super::codes::{Reader, VECTORS_PER_BIT};
use super::input::Int8Block;
use super::{Across, DEPTH, DenseBlock};
use crate::Element;
use crate::isa::{Quads, Simd};
use crate::lookahead::Lookahead;

pub trait Tile {
    /// One block of a row of activations.
    type Input;
    const MOST_ROWS: usize = usize::MAX;

    /// Adds to `sums` the product with `x`, whose rows have as many blocks as the tile.
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: [&[Self::Input]; ROWS],
        sums: &mut [[S::Floats; 2]; ROWS],
        lookahead: &mut Lookahead,
    );
}

pub struct DenseTile<'a, E>(pub &'a [DenseBlock<E>]);

impl<E: Element> Tile for DenseTile<'_, E> {
    type Input = [f32; DEPTH];

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: [&[Self::Input]; ROWS],
        sums: &mut [[S::Floats; 2]; ROWS],
        lookahead: &mut Lookahead,
    ) {
        for (index, block) in self.0.iter().enumerate() {
            lookahead.advance(simd);
            for (k, [left, right]) in block.iter().enumerate() {
                let weights = [E::load(simd, left), E::load(simd, right)];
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

/// A block has `SPANS` scales.
pub struct Int8Tile<'a, R, const SPANS: usize> {
    pub reader: R,
    pub codes: &'a [Quads],
    pub scales: &'a [Across<f32>],
    /// As many as the scales, or none.
    pub zeros: &'a [Across<f32>],
}

impl<R: Reader, const SPANS: usize> Tile for Int8Tile<'_, R, SPANS> {
    type Input = Int8Block;
    const MOST_ROWS: usize = R::MOST_ROWS;

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: [&[Self::Input]; ROWS],
        sums: &mut [[S::Floats; 2]; ROWS],
        lookahead: &mut Lookahead,
    ) {
        let (scales, quads) = (self.scales.as_chunks::<SPANS>().0, DEPTH / 4 / SPANS);
        amplify(simd, sums, R::GAIN);
        for (index, (block, scales)) in zip(self.codes.chunks_exact(R::BITS * VECTORS_PER_BIT), scales).enumerate() {
            lookahead.advance(simd);
            for (span, scales) in scales.iter().enumerate() {
                let mut dots = [[simd.splat_int(0); 2]; ROWS];
                for row in 0..if S::OFFSETS_CODES { ROWS } else { 0 } {
                    dots[row] = [simd.splat_int(x[row][index].corrections[SPANS - 1 + span]); 2];
                }
                for quad in span * quads..(span + 1) * quads {
                    for half in 0..2 {
                        let codes = simd.load_codes(&self.reader.read(simd, block, 2 * quad + half));
                        for (dots, x) in zip(&mut dots, x) {
                            dots[half] = simd.dot(dots[half], codes, x[index].codes[quad]);
                        }
                    }
                }
                for (half, scales) in scales.iter().enumerate() {
                    for row in 0..ROWS {
                        let scales = simd.mul(simd.load(scales), simd.splat(x[row][index].scale));
                        sums[row][half] = simd.mul_add(simd.to_floats(dots[row][half]), scales, sums[row][half]);
                    }
                }
            }
        }
        amplify(simd, sums, 1.0 / R::GAIN);
        // A zero point takes itself times the span's sum of activations from the product.
        for (span, (zeros, scales)) in zip(self.zeros, self.scales).enumerate() {
            for (sums, x) in zip(&mut *sums, x) {
                let x = &x[span / SPANS];
                let minus_sum = simd.splat(x.corrections[SPANS - 1 + span % SPANS] as f32 / 128.0 * x.scale);
                for half in 0..2 {
                    let offsets = simd.mul(simd.load(&zeros[half]), simd.load(&scales[half]));
                    sums[half] = simd.mul_add(offsets, minus_sum, sums[half]);
                }
            }
        }
    }
}

#[inline(always)]
fn amplify<S: Simd, const ROWS: usize>(simd: S, sums: &mut [[S::Floats; 2]; ROWS], gain: f32) {
    if gain != 1.0 {
        for sum in sums.as_flattened_mut() {
            *sum = simd.mul(*sum, simd.splat(gain));
        }
    }
}
