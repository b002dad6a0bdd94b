//! Prefetching a few lines at a time. A burst overflows the queue for them, and stalls the
//! arithmetic that it should hide behind.

use crate::isa::{CACHE_LINE, Simd};

/// Memory that will be read soon. It is never dereferenced here, so any address will do.
#[derive(Default)]
pub struct Lookahead {
    next: *const u8,
    lines_left: usize,
    lines_per_step: usize,
}

impl Lookahead {
    /// The first step covers it all, unless it is spread.
    #[inline(always)]
    pub fn new(start: *const u8, bytes: usize) -> Self {
        let lines = bytes.div_ceil(CACHE_LINE);
        Self { next: start, lines_left: lines, lines_per_step: lines }
    }

    #[inline(always)]
    pub fn spread(&mut self, steps: usize) {
        self.lines_per_step = self.lines_left.div_ceil(steps);
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S) {
        let lines = self.lines_per_step.min(self.lines_left);
        self.lines_left -= lines;
        for _ in 0..lines {
            simd.prefetch(self.next);
            self.next = self.next.wrapping_add(CACHE_LINE);
        }
    }
}
