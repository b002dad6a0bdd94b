//! One thread's share of a product: picks the tile for each strip, and walks it down the rows.

use std::cell::RefCell;
use std::iter::zip;
use std::ops::Range;

use super::tile::{CodeStrip, DenseStrip, Lookahead, Tile};
use super::{Across, CodeBlock, DenseBlock, Encoding, Input, Matrix, WIDTH, Weights};
use crate::Engine;
use crate::isa::{LANES, Simd, dispatch};
use crate::scratch::Scratch;

/// The most rows in a [`StripProduct`]: few enough to stay in cache from one strip to the next.
pub const CHUNK_ROWS: usize = 192;

/// A strip that is read only once is prefetched this far ahead of the reading.
const STREAMING_DISTANCE: usize = 4096;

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
    /// A strip's scales and its weights, in the forms that its tile wants.
    static CONVERTED: RefCell<[Scratch; 2]> = RefCell::default();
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
                let upcoming = products.peek().map_or(&[][..], |(next, _)| next.matrix.strip_bytes(next.strip));
                let sums = scratch.slice(product.rows.len());
                self.multiply_strip(&product, upcoming, sums);
                finish(tag, bytemuck::must_cast_slice(sums));
            }
        })
    }

    fn multiply_strip(&self, product: &StripProduct, upcoming: &[u8], sums: &mut [Across<f32>]) {
        sums.fill(product.matrix.bias.get(product.strip).copied().unwrap_or_default());
        CONVERTED
            .with_borrow_mut(|scratch| dispatch!(self.isa, |simd| Walk { simd, product, upcoming, sums }.run(scratch)))
    }
}

impl Matrix {
    fn strip_bytes(&self, strip: usize) -> &[u8] {
        let all = match &self.weights {
            Weights::F32(blocks) => bytemuck::must_cast_slice(blocks),
            Weights::Bf16(blocks) => bytemuck::must_cast_slice(blocks),
            Weights::F16(blocks) => bytemuck::must_cast_slice(blocks),
            Weights::Quantized { codes, .. } => bytemuck::must_cast_slice(codes),
        };
        self.of_strip(all, strip)
    }
}

struct Walk<'a, S> {
    simd: S,
    product: &'a StripProduct<'a>,
    /// The weights that this thread reads next.
    upcoming: &'a [u8],
    sums: &'a mut [Across<f32>],
}

impl<S: Simd> Walk<'_, S> {
    #[inline(always)]
    fn run(self, [scale_scratch, scratch]: &mut [Scratch; 2]) {
        let &StripProduct { matrix, strip, input, .. } = self.product;
        let Weights::Quantized { encoding, codes, scales } = &matrix.weights else {
            return match (&matrix.weights, input) {
                (Weights::F32(all), Input::Float(x)) => self.down(&DenseStrip(matrix.of_strip(all, strip)), x),
                (Weights::Bf16(all), Input::Float(x)) => self.down(&DenseStrip(matrix.of_strip(all, strip)), x),
                (Weights::F16(all), Input::Float(x)) => self.down(&DenseStrip(matrix.of_strip(all, strip)), x),
                _ => panic!("the input was prepared for another matrix"),
            };
        };
        let codes = matrix.of_strip(codes, strip);
        let widened = scale_scratch.slice(codes.len());
        scales.widen(self.simd, &matrix.columns, strip, widened);
        let scales = &*widened;

        match (input, encoding) {
            (Input::Float(x), _) => {
                let weights = scratch.slice(codes.len());
                for ((codes, scales), weights) in zip(codes, scales).zip(&mut *weights) {
                    dequantize(*encoding, codes, scales, weights);
                }
                self.down(&DenseStrip(weights), x)
            }
            (Input::Int8(x), Encoding::Int8) => self.down(&CodeStrip::<false> { codes, scales }, x),
            (Input::Int8(x), Encoding::Fp8) if self.sums.len() <= 2 * S::TILE_ROWS => {
                self.down(&CodeStrip::<true> { codes, scales }, x)
            }
            (Input::Int8(x), Encoding::Fp8) => {
                let rounded = scratch.slice::<CodeBlock>(codes.len());
                for (from, to) in
                    zip(codes.as_flattened().as_flattened(), rounded.as_flattened_mut().as_flattened_mut())
                {
                    *to = self.simd.fp8_to_int8(from);
                }
                self.down(&CodeStrip::<false> { codes: rounded, scales }, x)
            }
        }
    }

    #[inline(always)]
    fn down<T: Tile>(self, tile: &T, x: &[T::Input]) {
        let Self { simd, product, upcoming, sums } = self;
        let blocks = product.matrix.columns.blocks();
        let x = &x[product.rows.start * blocks..product.rows.end * blocks];
        let tiles = sums.len().div_ceil(S::TILE_ROWS);
        let mut lookahead = if tiles == 1 {
            let Range { start, end } = product.matrix.strip_bytes(product.strip).as_ptr_range();
            Lookahead::new(start.wrapping_add(STREAMING_DISTANCE)..end.wrapping_add(STREAMING_DISTANCE), blocks)
        } else {
            Lookahead::new(upcoming.as_ptr_range(), tiles * blocks)
        };
        for (x, sums) in zip(x.chunks(S::TILE_ROWS * blocks), sums.chunks_mut(S::TILE_ROWS)) {
            match sums.len().min(S::TILE_ROWS) {
                1 => run_tile::<S, T, 1>(simd, tile, x, sums, &mut lookahead),
                2 => run_tile::<S, T, 2>(simd, tile, x, sums, &mut lookahead),
                3 => run_tile::<S, T, 3>(simd, tile, x, sums, &mut lookahead),
                4 => run_tile::<S, T, 4>(simd, tile, x, sums, &mut lookahead),
                5 => run_tile::<S, T, 5>(simd, tile, x, sums, &mut lookahead),
                6 => run_tile::<S, T, 6>(simd, tile, x, sums, &mut lookahead),
                _ => unreachable!("no instruction set has a taller tile"),
            }
        }
    }
}

#[inline(always)]
fn run_tile<S: Simd, T: Tile, const ROWS: usize>(
    simd: S,
    tile: &T,
    x: &[T::Input],
    sums: &mut [Across<f32>],
    lookahead: &mut Lookahead,
) {
    let mut registers = [[simd.splat(0.0); 2]; ROWS];
    for (registers, [left, right]) in zip(&mut registers, &sums[..ROWS]) {
        *registers = [simd.load(left), simd.load(right)];
    }
    tile.accumulate(simd, x, &mut registers, lookahead);
    for (sums, [left, right]) in zip(sums, registers) {
        *sums = [simd.to_array(left), simd.to_array(right)];
    }
}

#[inline(always)]
fn dequantize(encoding: Encoding, codes: &CodeBlock, scales: &Across<f32>, weights: &mut DenseBlock<f32>) {
    for (k, across) in weights.iter_mut().enumerate() {
        for half in 0..2 {
            // Whole words, so that the lanes are read with one load and one shift.
            let quads: [u32; LANES] = bytemuck::must_cast(codes[k / 4][half]);
            for lane in 0..LANES {
                let code = (u32::from_le(quads[lane]) >> (8 * (k % 4))) as u8;
                across[half][lane] = encoding.value(code) * scales[half][lane];
            }
        }
    }
}
