//! Software prefetching, a few cache lines at a time.
//!
//! A burst of prefetches overflows the CPU's queue for them, and stalls the arithmetic that it should hide behind.

use super::stripes::Extent;
use crate::isa::{CACHE_LINE, CacheLevel, Simd};

/// A prefetch strategy for weights: how far ahead to fetch, and into which level of the CPU's cache.
#[derive(Clone, Copy)]
pub struct PrefetchStrategy {
    pub level: CacheLevel,
    /// The distance ahead of the loads in each stripe, in bytes. Zero leaves prefetching to the hardware.
    pub distance: usize,
}

impl PrefetchStrategy {
    /// The strategy for compute-bound GEMMs, whose arithmetic leaves gaps between the loads.
    pub const EAGER: Self = Self { level: CacheLevel::L1, distance: 3 << 10 };

    /// The candidates for memory-bound GEMVs. CPUs differ in which is fastest, so start-up times them all.
    pub const CHOICES: [Self; 7] = [
        Self { level: CacheLevel::L1, distance: 0 },
        Self { level: CacheLevel::L1, distance: 512 },
        Self { level: CacheLevel::L1, distance: 1 << 10 },
        Self { level: CacheLevel::L1, distance: 1536 },
        Self { level: CacheLevel::NonTemporal, distance: 1536 },
        Self { level: CacheLevel::L2, distance: 1 << 10 },
        Self::EAGER,
    ];
}

/// A prefetcher for `RANGES` equally spaced ranges of memory, which a kernel advances from its inner loop.
///
/// The first [`Prefetcher::advance`] fetches everything, unless [`Prefetcher::spread_over`] was called. Nothing is
/// dereferenced, so any address will do.
pub struct Prefetcher<const RANGES: usize = 1> {
    level: CacheLevel,
    /// The next line of the first range.
    next: *const u8,
    /// The bytes from one range to the next.
    stride: usize,
    lines_left: usize,
    lines_per_advance: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn new(level: CacheLevel, start: *const u8, bytes: usize) -> Self {
        Self::striped(level, Extent { start, bytes, stride: 0 })
    }
}

impl<const RANGES: usize> Default for Prefetcher<RANGES> {
    /// Returns a prefetcher that fetches nothing.
    #[inline(always)]
    fn default() -> Self {
        Self::striped(CacheLevel::L2, Extent::EMPTY)
    }
}

impl<const RANGES: usize> Prefetcher<RANGES> {
    #[inline(always)]
    pub fn striped(level: CacheLevel, Extent { start, bytes, stride }: Extent) -> Self {
        let lines = bytes.div_ceil(CACHE_LINE);
        Self { level, next: start, stride, lines_left: lines, lines_per_advance: lines }
    }

    /// Divides the remaining lines evenly among the next `num_advances` calls of [`Prefetcher::advance`].
    #[inline(always)]
    pub fn spread_over(&mut self, num_advances: usize) {
        self.lines_per_advance = self.lines_left.div_ceil(num_advances.max(1));
    }

    /// Prefetches the next few lines of each range.
    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S) {
        let lines = self.lines_per_advance.min(self.lines_left);
        self.lines_left -= lines;
        for _ in 0..lines {
            for range in 0..RANGES {
                simd.prefetch(self.next.wrapping_add(range * self.stride), self.level);
            }
            self.next = self.next.wrapping_add(CACHE_LINE);
        }
    }
}
