//! The metrics of the ranks' expert caches, which come with their replies to the steps.

use std::time::Duration;

use metrics::{counter, gauge};

use crate::monitoring;
use crate::protocol::ExpertCacheStats;

/// The latest totals of each rank.
pub struct ExpertCacheMetrics(Vec<ExpertCacheStats>);

impl ExpertCacheMetrics {
    pub fn new(world_size: usize) -> Self {
        Self(vec![ExpertCacheStats::default(); world_size])
    }

    pub fn record(&mut self, rank: usize, stats: ExpertCacheStats) {
        self.0[rank] = stats;
        let sum = |field: fn(&ExpertCacheStats) -> u64| self.0.iter().map(field).sum::<u64>();
        counter!(monitoring::EXPERT_CACHE_HITS).absolute(sum(|rank| rank.hits));
        counter!(monitoring::EXPERT_CACHE_MISSES).absolute(sum(|rank| rank.misses));
        counter!(monitoring::EXPERT_CACHE_READ_BYTES).absolute(sum(|rank| rank.read_bytes));
        gauge!(monitoring::EXPERT_CACHE_BYTES).set(sum(|rank| rank.cached_bytes) as f64);
        // The ranks wait at the same time, so a sum could exceed the time that has passed.
        let longest_wait = self.0.iter().map(|rank| rank.wait_nanoseconds).max().unwrap_or_default();
        gauge!(monitoring::EXPERT_CACHE_WAIT).set(Duration::from_nanos(longest_wait));
    }
}
