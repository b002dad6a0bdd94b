//! The fastest that this machine streams memory and multiplies, for benchmarks to compare with.

use std::hint::black_box;
use std::ops::Range;
use std::time::Instant;

use crate::Engine;
use crate::isa::{LANES, Quads, Simd, dispatch};
use crate::runtime::prefetch::{Lookahead, Streaming};
use crate::runtime::stripes::{Extent, STRIPES, Striped};

const ROUNDS: usize = 1 << 21;
const PARTS: usize = 1 << 22;

/// As much as a block of bytes has in a stripe.
type Part = [[f32; LANES]; 4];

/// Each per second, on all of the engine's threads.
pub struct Peaks {
    pub bytes: f64,
    pub float_multiply_adds: f64,
    pub int8_multiply_adds: f64,
}

impl Engine {
    /// Takes about a second, and a gigabyte.
    pub fn measure_peaks(&self) -> Peaks {
        // All different, since a hypervisor may merge equal pages into one that stays in cache.
        let mut memory = Striped::<Part>::zeroed(PARTS);
        for (index, mut block) in memory.chunks_mut(STRIPES).enumerate() {
            (0..STRIPES).for_each(|part| *block.item(part) = [[(index * STRIPES + part) as f32; LANES]; 4]);
        }
        let share = PARTS / STRIPES / self.pool.threads();
        let streams = Streaming::CHOICES.map(|streaming| {
            self.rate(|thread| {
                dispatch!(self.isa, |simd| stream(simd, streaming, &memory, thread * share..(thread + 1) * share))
            })
        });
        Peaks {
            bytes: streams.into_iter().fold(0.0, f64::max),
            float_multiply_adds: self.rate(|_| dispatch!(self.isa, |simd| multiply_floats(simd))),
            int8_multiply_adds: self.rate(|_| dispatch!(self.isa, |simd| multiply_codes(simd))),
        }
    }

    /// The best of five runs of `work` on every thread. It returns how much it did.
    fn rate(&self, work: impl Fn(usize) -> usize + Sync) -> f64 {
        let rates = [(); 5].map(|()| {
            let (mut amounts, start) = (vec![0; self.pool.threads()], Instant::now());
            self.pool.for_each(amounts.iter_mut().enumerate(), |(thread, amount)| *amount = work(thread));
            amounts.iter().sum::<usize>() as f64 / start.elapsed().as_secs_f64()
        });
        rates.into_iter().fold(0.0, f64::max)
    }
}

#[inline(always)]
fn stream<S: Simd>(simd: S, streaming: Streaming, memory: &Striped<Part>, blocks: Range<usize>) -> usize {
    let mut sums = [simd.splat(0.0); STRIPES];
    for first in blocks.clone().map(|block| block * STRIPES) {
        if streaming.distance > 0 {
            let extent = memory.extent(first..first + STRIPES);
            let ahead = Extent { start: extent.start.wrapping_add(streaming.distance), ..extent };
            Lookahead::<STRIPES>::striped(streaming.into, ahead).advance(simd);
        }
        for (sum, stripe) in sums.iter_mut().zip(memory.from(first)) {
            for vector in &stripe[0] {
                *sum = simd.mul_add(simd.load(vector), simd.splat(0.5), *sum);
            }
        }
    }
    black_box(sums.to_vec());
    blocks.len() * STRIPES * size_of::<Part>()
}

#[inline(always)]
fn multiply_floats<S: Simd>(simd: S) -> usize {
    let (mut sums, factor) = (black_box([simd.splat(1.0); 12]), black_box(simd.splat(0.5)));
    for _ in 0..ROUNDS {
        for sum in &mut sums[..2 * S::TILE_ROWS] {
            *sum = simd.mul_add(*sum, factor, factor);
        }
    }
    black_box(sums.to_vec());
    ROUNDS * 2 * S::TILE_ROWS * LANES
}

#[inline(always)]
fn multiply_codes<S: Simd>(simd: S) -> usize {
    let mut sums = [[simd.splat_int(0); 2]; 6];
    let (codes, x): ([[Quads; 2]; 2], _) = black_box(([[[1; 64]; 2]; 2], [[[[1; 4]; 2]; 6]; 16]));
    for round in 0..ROUNDS {
        for (sums, x) in sums[..S::TILE_ROWS].iter_mut().zip(x[round % 16]) {
            for (sum, codes) in sums.iter_mut().zip(&codes) {
                *sum = simd.dot(*sum, codes, x, false);
            }
        }
    }
    black_box(sums.to_vec());
    ROUNDS * 2 * S::TILE_ROWS * LANES * 8
}
