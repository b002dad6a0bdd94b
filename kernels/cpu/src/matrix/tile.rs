//! The innermost loops: a strip times `ROWS` rows, with the sums held in registers.

use std::ops::Range;

use super::input::Int8Block;
use super::{Across, CodeBlock, DEPTH, DenseBlock};
use crate::Element;
use crate::isa::{CACHE_LINE, Simd};

/// Memory to prefetch a few lines at a time, so that it arrives while a tile computes.
pub struct Lookahead {
    next: *const u8,
    lines_per_block: usize,
}

impl Lookahead {
    /// Covers `bytes` over the course of `blocks` blocks.
    pub fn new(bytes: Range<*const u8>, blocks: usize) -> Self {
        let len = bytes.end.addr() - bytes.start.addr();
        Self { next: bytes.start, lines_per_block: len.div_ceil(CACHE_LINE * blocks) }
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S) {
        for _ in 0..self.lines_per_block {
            simd.prefetch(self.next);
            self.next = self.next.wrapping_add(CACHE_LINE);
        }
    }
}

pub trait Tile {
    /// One block of a row of activations.
    type Input;

    /// Adds to `sums` the strip's product with the `ROWS` rows of `x`.
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: &[Self::Input],
        sums: &mut [[S::Floats; 2]; ROWS],
        lookahead: &mut Lookahead,
    );
}

pub struct DenseStrip<'a, E>(pub &'a [DenseBlock<E>]);

impl<E: Element> Tile for DenseStrip<'_, E> {
    type Input = [f32; DEPTH];

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: &[Self::Input],
        sums: &mut [[S::Floats; 2]; ROWS],
        lookahead: &mut Lookahead,
    ) {
        let x = split_rows::<_, ROWS>(x, self.0.len());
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

/// With `FP8`, codes are rounded to int8 as they are loaded.
pub struct CodeStrip<'a, const FP8: bool> {
    pub codes: &'a [CodeBlock],
    pub scales: &'a [Across<f32>],
}

impl<const FP8: bool> Tile for CodeStrip<'_, FP8> {
    type Input = Int8Block;

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: &[Self::Input],
        sums: &mut [[S::Floats; 2]; ROWS],
        lookahead: &mut Lookahead,
    ) {
        let x = split_rows::<_, ROWS>(x, self.codes.len());
        for (index, block) in self.codes.iter().enumerate() {
            lookahead.advance(simd);
            let mut dots = [[simd.splat_int(0); 2]; ROWS];
            for row in 0..ROWS {
                dots[row] = [simd.splat_int(x[row][index].correction); 2];
            }
            for (quad, halves) in block.iter().enumerate() {
                for (half, codes) in halves.iter().enumerate() {
                    let codes = if FP8 { simd.load_codes(&simd.fp8_to_int8(codes)) } else { simd.load_codes(codes) };
                    for row in 0..ROWS {
                        dots[row][half] = simd.dot(dots[row][half], codes, x[row][index].codes[quad]);
                    }
                }
            }
            for (half, scales) in self.scales[index].iter().enumerate() {
                let scales = simd.load(scales);
                for row in 0..ROWS {
                    let scales = simd.mul(scales, simd.splat(x[row][index].scale));
                    sums[row][half] = simd.mul_add(simd.to_floats(dots[row][half]), scales, sums[row][half]);
                }
            }
        }
    }
}

/// Rows of a known length, which spares the loops their bounds checks.
#[inline(always)]
fn split_rows<T, const ROWS: usize>(x: &[T], len: usize) -> [&[T]; ROWS] {
    let mut rows = [&x[..len]; ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = &x[index * len..][..len];
    }
    rows
}
