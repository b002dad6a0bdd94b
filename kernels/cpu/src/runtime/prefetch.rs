//! Prefetching a few lines at a time. A burst overflows the queue for them, and stalls the
//! arithmetic that it should hide behind.

use std::sync::atomic::Ordering::Relaxed;

use crate::Engine;
use crate::isa::{CACHE_LINE, Cache, Simd};
use crate::runtime::stripes::Extent;

/// A way to prefetch weights.
#[derive(Clone, Copy)]
pub struct Streaming {
    pub into: Cache,
    /// How far ahead of the reading in each stripe, in bytes. Zero leaves it to the hardware.
    pub distance: usize,
}

impl Streaming {
    /// Best where arithmetic is the limit, and pauses the reading.
    pub const EAGER: Self = Self { into: Cache::L1, distance: 3 << 10 };

    /// Where memory is the limit, CPUs differ by up to a sixth in what suits them.
    pub const CHOICES: [Self; 5] = [
        Self { into: Cache::L1, distance: 0 },
        Self { into: Cache::L1, distance: 512 },
        Self { into: Cache::L1, distance: 1 << 10 },
        Self { into: Cache::L2, distance: 1 << 10 },
        Self::EAGER,
    ];
}

impl Engine {
    /// The ways to stream weights for a few rows. They change no result, only its speed.
    pub const STREAMINGS: usize = Streaming::CHOICES.len();

    pub fn choose_streaming(&self, index: usize) {
        assert!(index < Self::STREAMINGS, "there is no such way to stream");
        self.streaming.store(index, Relaxed);
    }

    pub(crate) fn streaming(&self) -> Streaming {
        Streaming::CHOICES[self.streaming.load(Relaxed)]
    }
}

/// Memory that will be read soon, in `RUNS` places. Until it is spread, it takes one step.
pub struct Lookahead<const RUNS: usize = 1> {
    into: Cache,
    next: *const u8,
    stride: usize,
    lines_left: usize,
    lines_per_step: usize,
}

impl Lookahead {
    #[inline(always)]
    pub fn new(into: Cache, start: *const u8, bytes: usize) -> Self {
        Self::striped(into, Extent { start, bytes, stride: 0 })
    }
}

impl<const RUNS: usize> Default for Lookahead<RUNS> {
    #[inline(always)]
    fn default() -> Self {
        Self::striped(Cache::L2, Extent { start: std::ptr::null(), bytes: 0, stride: 0 })
    }
}

impl<const RUNS: usize> Lookahead<RUNS> {
    /// Nothing is dereferenced, so any address will do.
    #[inline(always)]
    pub fn striped(into: Cache, Extent { start, bytes, stride }: Extent) -> Self {
        let lines = bytes.div_ceil(CACHE_LINE);
        Self { into, next: start, stride, lines_left: lines, lines_per_step: lines }
    }

    #[inline(always)]
    pub fn spread(&mut self, steps: usize) {
        self.lines_per_step = self.lines_left.div_ceil(steps.max(1));
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S) {
        let lines = self.lines_per_step.min(self.lines_left);
        self.lines_left -= lines;
        for _ in 0..lines {
            for run in 0..RUNS {
                simd.prefetch(self.next.wrapping_add(run * self.stride), self.into);
            }
            self.next = self.next.wrapping_add(CACHE_LINE);
        }
    }
}
