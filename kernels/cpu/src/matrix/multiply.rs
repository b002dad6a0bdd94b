//! One thread's share of a product: takes each strip a segment at a time, puts the segment in the
//! form that a tile wants, and walks that tile down the rows.

use std::cell::RefCell;
use std::iter::zip;
use std::ops::Range;

use super::codes::{Bytes, Fp4Codes, Fp8Codes, Nibbles, Reader};
use super::input::Int8Block;
use super::tile::{DenseTile, Int8Tile, Tile};
use super::{Across, Encoding, Input, Matrix, QuantizedStrips, WIDTH, Weights};
use crate::Engine;
use crate::isa::{Quads, Simd, dispatch};
use crate::lookahead::Lookahead;
use crate::scratch::Scratch;

/// The most rows in a [`StripProduct`]: few enough to stay in cache from one strip to the next.
pub const CHUNK_ROWS: usize = 192;

/// The blocks of a strip that are widened at once, and stay in the first-level cache for all rows.
const SEGMENT: usize = 8;

/// How far ahead of the reading weights are prefetched, in bytes.
const DISTANCE: usize = 12 << 10;

/// A thread gets about this many tasks, so that one that is interrupted holds up little.
const TASKS_PER_THREAD: usize = 8;

#[derive(Clone)]
pub struct StripProduct<'a> {
    pub matrix: &'a Matrix,
    pub strip: usize,
    pub input: &'a Input,
    pub rows: Range<usize>,
}

thread_local! {
    static SUMS: RefCell<Scratch> = RefCell::default();
    /// A segment's weights, scales and zero points.
    static WIDENED: RefCell<[Scratch; 3]> = RefCell::default();
}

impl Engine {
    /// How many strips to put in a task, out of `total` for all threads.
    pub(crate) fn strips_per_task(&self, total: usize) -> usize {
        total.div_ceil(self.pool.threads() * TASKS_PER_THREAD).max(1)
    }

    /// Computes each product on this thread, and hands its tag and its rows of sums to `finish`.
    pub(crate) fn multiply<'a, T>(
        &self,
        products: impl Iterator<Item = (StripProduct<'a>, T)>,
        mut finish: impl FnMut(T, &[[f32; WIDTH]]),
    ) {
        SUMS.with_borrow_mut(|scratch| {
            let mut products = products.peekable();
            while let Some((product, tag)) = products.next() {
                let upcoming = products.peek().map(|(next, _)| next.bytes(0..1).as_ptr());
                let sums = scratch.slice(product.rows.len());
                self.multiply_strip(&product, upcoming, sums);
                finish(tag, bytemuck::must_cast_slice(sums));
            }
        })
    }

    /// `upcoming` is where the weights that this thread reads next begin.
    fn multiply_strip(&self, product: &StripProduct, upcoming: Option<*const u8>, sums: &mut [Across<f32>]) {
        sums.fill(product.matrix.bias.get(product.strip).copied().unwrap_or_default());
        let blocks = product.matrix.columns.blocks();
        let end = product.bytes(0..blocks).as_ptr_range().end;
        WIDENED.with_borrow_mut(|scratch| {
            dispatch!(self.isa, |simd| {
                for first in (0..blocks).step_by(SEGMENT) {
                    let segment = first..blocks.min(first + SEGMENT);
                    let bytes = product.bytes(segment.clone());
                    let ahead = bytes.as_ptr().wrapping_add(DISTANCE);
                    let ahead = match (upcoming, ahead.addr().checked_sub(end.addr())) {
                        (Some(upcoming), Some(past_the_end)) => upcoming.wrapping_add(past_the_end),
                        _ => ahead,
                    };
                    let lookahead = Lookahead::new(ahead, bytes.len());
                    Walk { simd, product, segment, lookahead, sums }.run(scratch);
                }
            })
        })
    }
}

impl StripProduct<'_> {
    #[inline(always)]
    fn bytes(&self, blocks: Range<usize>) -> &[u8] {
        let Self { matrix, strip, .. } = *self;
        match &matrix.weights {
            Weights::F32(all) => bytemuck::must_cast_slice(&matrix.of_strip(all, strip)[blocks]),
            Weights::Bf16(all) => bytemuck::must_cast_slice(&matrix.of_strip(all, strip)[blocks]),
            Weights::F16(all) => bytemuck::must_cast_slice(&matrix.of_strip(all, strip)[blocks]),
            Weights::Quantized(strips) => strips.packed(strip, blocks).as_flattened(),
        }
    }
}

struct Walk<'a, S> {
    simd: S,
    product: &'a StripProduct<'a>,
    segment: Range<usize>,
    lookahead: Lookahead,
    sums: &'a mut [Across<f32>],
}

impl<S: Simd> Walk<'_, S> {
    #[inline(always)]
    fn run(self, [weights, scales, zeros]: &mut [Scratch; 3]) {
        let &StripProduct { matrix, strip, input, .. } = self.product;
        let (simd, columns, segment) = (self.simd, &matrix.columns, self.segment.clone());
        match (&matrix.weights, input) {
            (Weights::F32(all), Input::Float(x)) => self.down(&DenseTile(&matrix.of_strip(all, strip)[segment]), x),
            (Weights::Bf16(all), Input::Float(x)) => self.down(&DenseTile(&matrix.of_strip(all, strip)[segment]), x),
            (Weights::F16(all), Input::Float(x)) => self.down(&DenseTile(&matrix.of_strip(all, strip)[segment]), x),
            (Weights::Quantized(strips), Input::Float(x)) => {
                let weights = weights.slice(segment.len());
                for (block, weights) in zip(segment, &mut *weights) {
                    strips.dequantize(simd, columns, strip, block, weights);
                }
                self.down(&DenseTile(weights), x)
            }
            (Weights::Quantized(strips), Input::Int8(x)) => {
                let spans = segment.len() * columns.spans_per_block;
                let scales = scales.slice(spans);
                strips.scales.widen(simd, columns, strip, segment.clone(), scales);
                let zeros = strips.scales.widen_zeros(simd, columns, strip, segment, zeros.slice(spans));
                self.run_int8(strips, weights, [scales, zeros], x)
            }
            _ => panic!("the input was prepared for another matrix"),
        }
    }

    #[inline(always)]
    fn run_int8(
        mut self,
        strips: &QuantizedStrips,
        widened: &mut Scratch,
        grids: [&[Across<f32>]; 2],
        x: &[Int8Block],
    ) {
        let (strip, segment) = (self.product.strip, self.segment.clone());
        let packed = strips.packed(strip, segment.clone());
        let is_one_pass = self.sums.len() <= S::TILE_ROWS.min(Nibbles::MOST_ROWS);
        let codes = match (strips.encoding, strips.encoding.fp8(), strips.width(segment.clone())) {
            (_, Some(format), _) if is_one_pass => {
                return self.down_int8(Fp8Codes(format.magnitudes), packed, grids, x);
            }
            (Encoding::E2M1, ..) if is_one_pass => return self.down_int8(Fp4Codes, packed, grids, x),
            (Encoding::Integer, _, Some(4)) if is_one_pass => return self.down_int8(Nibbles, packed, grids, x),
            (Encoding::Integer, _, Some(8)) => packed,
            _ => {
                self.lookahead.spread((self.sums.len().div_ceil(S::TILE_ROWS) + 1) * segment.len());
                strips.to_int8(self.simd, strip, segment.clone(), widened.slice(segment.len()), &mut self.lookahead)
            }
        };
        self.down_int8(Bytes, codes, grids, x)
    }

    #[inline(always)]
    fn down_int8<R: Reader>(self, reader: R, codes: &[Quads], [scales, zeros]: [&[Across<f32>]; 2], x: &[Int8Block]) {
        match self.product.matrix.columns.spans_per_block {
            1 => self.down(&Int8Tile::<R, 1> { reader, codes, scales, zeros }, x),
            _ => self.down(&Int8Tile::<R, 2> { reader, codes, scales, zeros }, x),
        }
    }

    #[inline(always)]
    fn down<T: Tile>(mut self, tile: &T, x: &[T::Input]) {
        let most = S::TILE_ROWS.min(T::MOST_ROWS);
        self.lookahead.spread(self.sums.len().div_ceil(most) * self.segment.len());
        for first in (0..self.sums.len()).step_by(most) {
            match (self.sums.len() - first).min(most) {
                1 => self.tile::<T, 1>(tile, x, first),
                2 => self.tile::<T, 2>(tile, x, first),
                3 => self.tile::<T, 3>(tile, x, first),
                4 => self.tile::<T, 4>(tile, x, first),
                5 => self.tile::<T, 5>(tile, x, first),
                6 => self.tile::<T, 6>(tile, x, first),
                _ => unreachable!("no instruction set has a taller tile"),
            }
        }
    }

    #[inline(always)]
    fn tile<T: Tile, const ROWS: usize>(&mut self, tile: &T, x: &[T::Input], first: usize) {
        let (simd, blocks) = (self.simd, self.product.matrix.columns.blocks());
        let (mut rows, mut registers) = ([x; ROWS], [[simd.splat(0.0); 2]; ROWS]);
        let sums = &mut self.sums[first..first + ROWS];
        for row in 0..ROWS {
            let start = (self.product.rows.start + first + row) * blocks + self.segment.start;
            rows[row] = &x[start..][..self.segment.len()];
            registers[row] = [simd.load(&sums[row][0]), simd.load(&sums[row][1])];
        }
        tile.accumulate(simd, rows, &mut registers, &mut self.lookahead);
        for (sums, [left, right]) in zip(sums, registers) {
            *sums = [simd.to_array(left), simd.to_array(right)];
        }
    }
}
