//! The roofline of this machine: its peak memory bandwidth and arithmetic rates, for benchmarks to compare with.

use std::hint::black_box;
use std::ops::Range;
use std::time::Instant;

use crate::engine::Engine;
use crate::isa::{LANES, Quads, Simd, dispatch};
use crate::runtime::prefetch::{PrefetchStrategy, Prefetcher};
use crate::runtime::stripes::{Extent, STRIPES, Striped};

/// The iterations of each arithmetic loop.
const NUM_ROUNDS: usize = 1 << 21;
/// The size of the memory that is read: a gigabyte, which no CPU cache holds.
const NUM_PARTS: usize = 1 << 22;

/// This type is as large as one stripe's part of a block of int8 weights.
type BlockPart = [[f32; LANES]; 4];

/// The machine's peak rates, per second, on all of the engine's threads.
pub struct Peaks {
    pub bytes: f64,
    pub float_multiply_adds: f64,
    pub int8_multiply_adds: f64,
}

impl Engine {
    /// Measures the peaks, which takes about a second and a gigabyte.
    pub fn measure_peaks(&self) -> Peaks {
        // Every page is different, since a hypervisor may merge equal pages into one that stays in the CPU's cache.
        let mut memory = Striped::<BlockPart>::uninitialized(NUM_PARTS);
        for (index, mut block) in memory.chunks_mut(STRIPES).enumerate() {
            (0..STRIPES).for_each(|part| *block.get_mut(part) = [[(index * STRIPES + part) as f32; LANES]; 4]);
        }
        let blocks_per_thread = NUM_PARTS / STRIPES / self.pool.num_threads();
        let bandwidths = PrefetchStrategy::CHOICES.map(|strategy| {
            self.best_rate(|thread| {
                let blocks = thread * blocks_per_thread..(thread + 1) * blocks_per_thread;
                dispatch!(self.isa, |simd| read_memory(simd, strategy, &memory, blocks))
            })
        });
        Peaks {
            bytes: bandwidths.into_iter().fold(0.0, f64::max),
            float_multiply_adds: self.best_rate(|_| dispatch!(self.isa, |simd| multiply_floats(simd))),
            int8_multiply_adds: self.best_rate(|_| dispatch!(self.isa, |simd| multiply_int8(simd))),
        }
    }

    /// Returns the best rate of five trials of `work` on every thread. `work` returns the amount that it did.
    fn best_rate(&self, work: impl Fn(usize) -> usize + Sync) -> f64 {
        let trial = |_| {
            let mut amounts = vec![0; self.pool.num_threads()];
            let start = Instant::now();
            self.pool.for_each(amounts.iter_mut().enumerate(), |(thread, amount)| *amount = work(thread));
            amounts.iter().sum::<usize>() as f64 / start.elapsed().as_secs_f64()
        };
        (0..5).map(trial).fold(0.0, f64::max)
    }
}

/// Reads `blocks` of `memory` as a GEMV would, and returns the number of bytes.
#[inline(always)]
fn read_memory<S: Simd>(
    simd: S,
    strategy: PrefetchStrategy,
    memory: &Striped<BlockPart>,
    blocks: Range<usize>,
) -> usize {
    let mut sums = [simd.splat(0.0); STRIPES];
    for first in blocks.clone().map(|block| block * STRIPES) {
        if strategy.distance > 0 {
            let extent = memory.extent(first..first + STRIPES);
            let ahead = Extent { start: extent.start.wrapping_add(strategy.distance), ..extent };
            Prefetcher::<STRIPES>::striped(strategy.level, ahead).advance(simd);
        }
        for (sum, stripe) in sums.iter_mut().zip(memory.stripes_from(first)) {
            for vector in &stripe[0] {
                *sum = simd.mul_add(simd.load(vector), simd.splat(0.5), *sum);
            }
        }
    }
    black_box(sums.to_vec());
    blocks.len() * STRIPES * size_of::<BlockPart>()
}

/// Runs `f32` multiply-adds on a micro-kernel's tile of registers, and returns their number.
#[inline(always)]
fn multiply_floats<S: Simd>(simd: S) -> usize {
    let mut sums = black_box([simd.splat(1.0); 12]);
    let factor = black_box(simd.splat(0.5));
    for _ in 0..NUM_ROUNDS {
        for sum in &mut sums[..2 * S::MR] {
            *sum = simd.mul_add(*sum, factor, factor);
        }
    }
    black_box(sums.to_vec());
    NUM_ROUNDS * 2 * S::MR * LANES
}

/// Runs int8 multiply-adds on a micro-kernel's tile of registers, and returns their number. On AVX2 their sums stay in
/// 16 bits, as only those of narrow codes can.
#[inline(always)]
fn multiply_int8<S: Simd>(simd: S) -> usize {
    let mut sums = [[simd.splat_int(0); 2]; 6];
    let (codes, x): ([Quads; 2], _) = black_box(([[1; 64]; 2], [[[1; 4]; 6]; 16]));
    for round in 0..NUM_ROUNDS {
        for (sums, x) in sums[..S::MR].iter_mut().zip(x[round % 16]) {
            for (sum, codes) in sums.iter_mut().zip(&codes) {
                *sum = simd.dot_i8(*sum, codes, x);
            }
        }
    }
    black_box(sums.to_vec());
    NUM_ROUNDS * 2 * S::MR * LANES * 4
}
