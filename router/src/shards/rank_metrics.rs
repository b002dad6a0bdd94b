//! The metrics of which each rank keeps its own totals: those of its expert cache, and of its prefix cache on disk.

use std::time::Duration;

use metrics::{counter, gauge};

use crate::monitoring;
use crate::protocol::{ConnectorStats, ExpertCacheStats};

/// The latest totals of each rank.
pub struct RankMetrics {
    expert_caches: Vec<ExpertCacheStats>,
    connectors: Vec<ConnectorStats>,
}

impl RankMetrics {
    pub fn new(world_size: usize) -> Self {
        Self { expert_caches: vec![Default::default(); world_size], connectors: vec![Default::default(); world_size] }
    }

    pub fn record_expert_cache(&mut self, rank: usize, stats: ExpertCacheStats) {
        self.expert_caches[rank] = stats;
        let sum = |field: fn(&ExpertCacheStats) -> u64| self.expert_caches.iter().map(field).sum::<u64>();
        counter!(monitoring::EXPERT_CACHE_HITS).absolute(sum(|rank| rank.hits));
        counter!(monitoring::EXPERT_CACHE_MISSES).absolute(sum(|rank| rank.misses));
        counter!(monitoring::EXPERT_CACHE_READ_BYTES).absolute(sum(|rank| rank.read_bytes));
        gauge!(monitoring::EXPERT_CACHE_BYTES).set(sum(|rank| rank.cached_bytes) as f64);
        // The ranks wait at the same time, so a sum could exceed the time that has passed.
        let longest_wait = self.expert_caches.iter().map(|rank| rank.wait_nanoseconds).max().unwrap_or_default();
        gauge!(monitoring::EXPERT_CACHE_WAIT).set(Duration::from_nanos(longest_wait));
    }

    pub fn record_connector(&mut self, rank: usize, stats: ConnectorStats) {
        self.connectors[rank] = stats;
        let sum = |field: fn(&ConnectorStats) -> u64| self.connectors.iter().map(field).sum::<u64>();
        let blocks = |event: &'static str| counter!(monitoring::DISK_CACHE_BLOCKS, "event" => event);
        gauge!(monitoring::DISK_CACHE_BYTES).set(sum(|rank| rank.stored_bytes) as f64);
        blocks("written").absolute(sum(|rank| rank.written));
        blocks("read").absolute(sum(|rank| rank.read));
        blocks("evicted").absolute(sum(|rank| rank.evicted));
        blocks("dropped").absolute(sum(|rank| rank.dropped));
        blocks("write_failed").absolute(sum(|rank| rank.write_failed));
        blocks("read_failed").absolute(sum(|rank| rank.read_failed));
    }
}
