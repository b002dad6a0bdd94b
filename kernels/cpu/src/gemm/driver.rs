//! One thread's share of a product: takes each strip a segment at a time, puts the segment in the
//! form that a tile wants, and walks that tile down the rows.

use std::cell::RefCell;
use std::iter::zip;
use std::ops::Range;

use super::gemv::{self, Stream};
use super::microkernel::{DenseTile, Int8Tile, Tile};
use super::{Across, DenseBlock, Input, Matrix, WIDTH, Weights, load_across, store_across};
use crate::Engine;
use crate::isa::{Simd, dispatch};
use crate::runtime::prefetch::{Lookahead, Streaming};
use crate::runtime::scratch::Scratch;
use crate::runtime::stripes::{Extent, STRIPES};

/// The most rows in a [`StripProduct`]: few enough to stay in cache from one strip to the next.
pub const CHUNK_ROWS: usize = 192;

/// The blocks of a strip that are widened at once, and stay in the first-level cache for all rows.
const SEGMENT: usize = 16;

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
                let upcoming = products.peek().map(|(next, _)| next.extent(0..0));
                let sums = scratch.slice(product.rows.len());
                self.multiply_strip(&product, upcoming, sums);
                finish(tag, bytemuck::must_cast_slice(sums));
            }
        })
    }

    /// `upcoming` is where the weights that this thread reads next begin.
    fn multiply_strip(&self, product: &StripProduct, upcoming: Option<Extent>, sums: &mut [Across<f32>]) {
        sums.fill(product.matrix.bias.get(product.strip).copied().unwrap_or_default());
        let blocks = product.matrix.columns.blocks();
        let streaming = if sums.len() <= gemv::MOST_ROWS { self.streaming() } else { Streaming::EAGER };
        dispatch!(self.isa, |simd| match (&product.matrix.weights, product.input) {
            (Weights::Quantized(strips), Input::Int8(x)) if gemv::takes(simd, sums.len()) => {
                Stream { product, strips, x, streaming }.run(simd, sums)
            }
            _ => WIDENED.with_borrow_mut(|scratch| simd.vectorize(
                #[inline(always)]
                || {
                    let end = product.extent(blocks..blocks);
                    let ahead = Ahead { streaming, end: end.start, upcoming: upcoming.unwrap_or(end) };
                    for first in (0..blocks).step_by(SEGMENT) {
                        let segment = first..blocks.min(first + SEGMENT);
                        let lookahead = ahead.of(product.extent(segment.clone()));
                        Walk { simd, product, segment, lookahead, sums }.run(scratch);
                    }
                }
            )),
        })
    }
}

/// The weights to prefetch while a strip is read.
#[derive(Clone, Copy)]
struct Ahead {
    streaming: Streaming,
    end: *const u8,
    /// Where the reading goes on after `end`.
    upcoming: Extent,
}

impl Ahead {
    #[inline(always)]
    fn of(self, reading: Extent) -> Lookahead<STRIPES> {
        let Streaming { into, distance } = self.streaming;
        if distance == 0 {
            return Lookahead::default();
        }
        let start = reading.start.wrapping_add(distance);
        let (start, stride) = match start.addr().checked_sub(self.end.addr()) {
            Some(past) => (self.upcoming.start.wrapping_add(past), self.upcoming.stride),
            None => (start, reading.stride),
        };
        Lookahead::striped(into, Extent { start, stride, ..reading })
    }
}

impl StripProduct<'_> {
    #[inline(always)]
    fn extent(&self, blocks: Range<usize>) -> Extent {
        let Self { matrix, strip, .. } = *self;
        let parts = matrix.first_part(strip, blocks.start)..matrix.first_part(strip, blocks.end);
        match &matrix.weights {
            Weights::F32(all) => all.extent(parts),
            Weights::Bf16(all) => all.extent(parts),
            Weights::F16(all) => all.extent(parts),
            Weights::Quantized(strips) => strips.extent(strip, blocks),
        }
    }
}

struct Walk<'a, S> {
    simd: S,
    product: &'a StripProduct<'a>,
    segment: Range<usize>,
    lookahead: Lookahead<STRIPES>,
    sums: &'a mut [Across<f32>],
}

impl<S: Simd> Walk<'_, S> {
    #[inline(always)]
    fn run(mut self, [weights, scales, zeros]: &mut [Scratch; 3]) {
        let &StripProduct { matrix, strip, input, .. } = self.product;
        let (simd, columns, segment) = (self.simd, &matrix.columns, self.segment.clone());
        let first = matrix.first_part(strip, segment.start);
        match (&matrix.weights, input) {
            (Weights::F32(all), Input::Float(x)) => self.down(&DenseTile { parts: all.from(first), step: 1 }, x),
            (Weights::Bf16(all), Input::Float(x)) => self.down(&DenseTile { parts: all.from(first), step: 1 }, x),
            (Weights::F16(all), Input::Float(x)) => self.down(&DenseTile { parts: all.from(first), step: 1 }, x),
            (Weights::Quantized(strips), Input::Float(x)) => {
                let weights = weights.slice::<DenseBlock<f32>>(segment.len());
                for (block, weights) in zip(segment, &mut *weights) {
                    strips.dequantize(simd, columns, strip, block, weights);
                }
                let parts = std::array::from_fn(|part| &weights.as_flattened()[part..]);
                self.down(&DenseTile { parts, step: STRIPES }, x)
            }
            (Weights::Quantized(strips), Input::Int8(x)) => {
                let (spans, count) = (columns.spans_per_block, segment.len());
                let (scales, zeros) = (scales.slice(count * spans), zeros.slice(count * spans));
                let grid = strips.scales.of_strip(columns, strip).widen(simd, segment.start * spans, scales, zeros);
                self.lookahead.spread((self.sums.len().div_ceil(S::TILE_ROWS) + 1) * count);
                let codes = weights.slice(count);
                strips.to_int8(simd, strip, segment.start, codes, &mut self.lookahead);
                match spans {
                    1 => self.down(&Int8Tile::<1> { codes, grid }, x),
                    _ => self.down(&Int8Tile::<2> { codes, grid }, x),
                }
            }
            _ => panic!("the input was prepared for another matrix"),
        }
    }

    #[inline(always)]
    fn down<T: Tile>(mut self, tile: &T, x: &[T::Input]) {
        let most = S::TILE_ROWS;
        self.lookahead.spread(self.sums.len().div_ceil(most) * self.segment.len());
        for first in (0..self.sums.len()).step_by(most) {
            match (self.sums.len() - first).min(most) {
                1 => self.tile::<T, 1>(tile, x, first),
                2 => self.tile::<T, 2>(tile, x, first),
                3 if const { S::TILE_ROWS >= 3 } => self.tile::<T, 3>(tile, x, first),
                4 if const { S::TILE_ROWS >= 4 } => self.tile::<T, 4>(tile, x, first),
                5 if const { S::TILE_ROWS >= 5 } => self.tile::<T, 5>(tile, x, first),
                6 if const { S::TILE_ROWS >= 6 } => self.tile::<T, 6>(tile, x, first),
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
            registers[row] = load_across(simd, &sums[row]);
        }
        tile.accumulate(simd, rows, &mut registers, &mut self.lookahead);
        for (sums, registers) in zip(sums, registers) {
            *sums = store_across(simd, registers);
        }
    }
}
