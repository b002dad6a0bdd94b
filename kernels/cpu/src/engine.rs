//! The engine: the state that all kernels share. Each op adds its own `impl Engine` block, in its own module.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::isa::Isa;
use crate::runtime::pool::ThreadPool;
use crate::runtime::prefetch::PrefetchStrategy;

/// The arithmetic that kernels may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Precision {
    /// Everything is computed in `f32`, from exactly dequantised weights.
    Exact,
    /// Quantised weights are multiplied as int8, by activations that are rounded to int8 in groups of 32. MLA decoding
    /// may use int16.
    Rounded,
}

/// The execution context of the ops: an instruction set, a thread pool and a precision. The ops are its methods.
pub struct Engine {
    pub(crate) isa: Isa,
    pub(crate) pool: ThreadPool,
    pub(crate) precision: Precision,
    /// An index into [`PrefetchStrategy::CHOICES`].
    prefetch_strategy: AtomicUsize,
}

impl Engine {
    pub const NUM_PREFETCH_STRATEGIES: usize = PrefetchStrategy::CHOICES.len();

    pub fn new(isa: Isa, num_threads: usize, precision: Precision) -> Self {
        Self { isa, pool: ThreadPool::new(num_threads), precision, prefetch_strategy: AtomicUsize::new(0) }
    }

    /// Chooses how weights are prefetched in GEMVs. The choice changes the speed, and never a result.
    pub fn set_prefetch_strategy(&self, index: usize) {
        assert!(index < Self::NUM_PREFETCH_STRATEGIES, "there is no such prefetch strategy");
        self.prefetch_strategy.store(index, Relaxed);
    }

    pub(crate) fn prefetch_strategy(&self) -> PrefetchStrategy {
        PrefetchStrategy::CHOICES[self.prefetch_strategy.load(Relaxed)]
    }
}
