//! The fastest that this machine streams memory and multiplies, for benchmarks to compare with.

use std::hint::black_box;
use std::time::Instant;

use crate::Engine;
use crate::arena::Buffer;
use crate::isa::{LANES, Quads, Simd, dispatch};

const ROUNDS: usize = 1 << 21;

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
        let memory = Buffer::collect((0..1 << 24).map(|index| [index as f32; LANES]));
        let share = memory.len() / self.pool.threads();
        Peaks {
            bytes: self.rate(|thread| dispatch!(self.isa, |simd| stream(simd, &memory[thread * share..][..share]))),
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
fn stream<S: Simd>(simd: S, vectors: &[[f32; LANES]]) -> usize {
    let mut sum = simd.splat(0.0);
    for vector in vectors {
        simd.prefetch(vector.as_ptr().cast::<u8>().wrapping_add(8192));
        sum = simd.mul_add(simd.load(vector), simd.splat(0.5), sum);
    }
    black_box(sum);
    size_of_val(vectors)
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
    let (codes, x): ([Quads; 2], [[[i8; 4]; 6]; 16]) = black_box(([[1; 64]; 2], [[[1; 4]; 6]; 16]));
    for round in 0..ROUNDS {
        for (sums, x) in sums[..S::TILE_ROWS].iter_mut().zip(x[round % 16]) {
            for (sum, codes) in sums.iter_mut().zip(&codes) {
                *sum = simd.dot(*sum, simd.load_codes(codes), x);
            }
        }
    }
    black_box(sums.to_vec());
    ROUNDS * 2 * S::TILE_ROWS * LANES * 4
}
