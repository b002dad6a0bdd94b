//! The scheduler's calls to the KV connector: which blocks it stores, and when a sequence waits for a load.
//!
//! A store holds no block, so the connector's speed never limits the KV cache. With no connector, nothing here has any
//! effect.

use std::mem;

use super::Scheduler;
use super::connector::FinishedLoad;
use super::group::SequenceGroup;
use super::kv_cache::{BlockHash, ExternalHit, Pool, TableEntry};
use crate::protocol::{ConnectorReport, KeyedBlock};

impl Scheduler {
    /// Applies a report of one rank's connector. A sequence whose load it finishes can run from the next step on.
    pub fn update_connector(&mut self, report: ConnectorReport) {
        let Some(connector) = &mut self.connector else { return };
        for load in connector.update(report) {
            self.finish_load(load);
        }
    }

    pub(super) fn find_external(&self, hashes: &[BlockHash]) -> ExternalHit {
        let Some(connector) = &self.connector else { return ExternalHit::default() };
        self.kv_cache.find_external(hashes, |pool, hash| connector.contains(&hash.key(pool)))
    }

    /// Estimates, in logarithmic time, how many leading blocks are cached or can be loaded.
    pub(super) fn estimate_hit_length(&self, hashes: &[BlockHash]) -> usize {
        let num_cached = self.kv_cache.full.estimate_prefix_length(hashes, 0);
        let Some(connector) = &self.connector else { return num_cached };
        num_cached + hashes[num_cached..].partition_point(|hash| connector.contains(&hash.key(Pool::Full)))
    }

    /// The hashes of the hit that a load would give, or `None` if the prefix cache has as long a hit.
    fn hashes_to_load<'a>(&self, hashes: &'a [BlockHash]) -> Option<&'a [BlockHash]> {
        let num_blocks = self.find_external(hashes).num_blocks;
        (num_blocks > 0 && num_blocks > self.kv_cache.find_prefix(hashes).full.len()).then(|| &hashes[..num_blocks])
    }

    /// True if a group's next sequence could load its prefix, but had better be admitted a little later.
    pub(super) fn should_wait_to_load(&self, group: &SequenceGroup) -> bool {
        let Some(hashes) = group.peek_next().and_then(|next| self.hashes_to_load(next.reusable_hashes())) else {
            return false;
        };
        // Sequences that share a prefix read it once, as they would compute it once.
        let is_being_loaded = self.running.iter().any(|running| {
            let first = running.loading.first();
            first.is_some_and(|first| hashes.get(first.index) == running.sequence.block_hashes.get(first.index))
        });
        // Sliding-window blocks come back as steps are committed. A group that may not be overtaken does without them.
        is_being_loaded || (group.overtakes_left > 0 && !self.kv_cache.can_reserve(Pool::SlidingWindow, hashes))
    }

    /// Starts a load for a sequence that has just been admitted. Returns false if it has nothing to load, or no room.
    pub(super) fn start_load(&mut self, index: usize) -> bool {
        let all_hashes = self.running[index].sequence.block_hashes.clone();
        let num_reusable = self.running[index].sequence.reusable_hashes().len();
        let Some(hashes) = self.hashes_to_load(&all_hashes[..num_reusable]) else { return false };
        let Some(connector) = &mut self.connector else { return false };
        if !Pool::BOTH.iter().all(|&pool| self.kv_cache.can_reserve(pool, hashes)) {
            return false;
        }
        let running = &mut self.running[index];
        running.num_hit_blocks = self.kv_cache.find_prefix(hashes).full.len();
        (running.block_table, running.loading) = self.kv_cache.reserve(hashes);
        let blocks = running.loading.iter().map(|&entry| keyed_block(entry, hashes)).collect();
        connector.start_load(running.sequence.id, blocks);
        true
    }

    fn finish_load(&mut self, load: FinishedLoad) {
        let index = self.running_index(load.sequence_id).expect("a removed sequence's load is cancelled");
        let running = &mut self.running[index];
        let entries = mem::take(&mut running.loading);
        self.kv_cache.cache_loaded(&entries[..load.num_loaded], &running.sequence.block_hashes);
        // Nothing is allocated between this and the hit, so none of the released blocks is evicted.
        self.kv_cache.truncate(&mut running.block_table, 0);
        let num_cached_before = running.num_hit_blocks;
        self.take_prefix_hit(index);
        let num_gained = self.running[index].num_hit_blocks.saturating_sub(num_cached_before);
        self.num_loaded_tokens += (num_gained * self.config.block_size) as u64;
    }

    /// Stores a sequence's prefix hit. That marks the connector's copies as used, and restores any that it has lost.
    pub(super) fn store_prefix_hit(&mut self, index: usize) {
        for pool in Pool::BOTH {
            self.store(index, pool, self.kv_cache.needed_indices(pool, self.running[index].num_hit_blocks));
        }
    }

    /// Stores the blocks that a sequence has filled, from block `first` on.
    ///
    /// Sliding-window blocks can be far larger than the others, so only those that a hit is likely to need are stored.
    pub(super) fn store_filled_blocks(&mut self, index: usize, first: usize) {
        let running = &self.running[index];
        let filled = first..running.num_filled_blocks();
        let is_likely = |&block: &usize| self.kv_cache.is_in_likely_window(&running.block_table, block);
        let likely: Vec<_> = filled.clone().filter(is_likely).collect();
        self.store(index, Pool::Full, filled);
        self.store(index, Pool::SlidingWindow, likely);
    }

    /// Cancels the load of a sequence that stops running, or stores the rest of its last window for the next turn.
    pub(super) fn end_transfers(&mut self, index: usize) {
        let Some(connector) = &mut self.connector else { return };
        let running = &self.running[index];
        if running.is_loading() {
            connector.cancel_load(running.sequence.id);
        }
        let window = self.kv_cache.needed_indices(Pool::SlidingWindow, running.num_filled_blocks());
        let rest = window.filter(|&block| !self.kv_cache.is_in_likely_window(&running.block_table, block));
        self.store(index, Pool::SlidingWindow, Vec::from_iter(rest));
    }

    /// Discards every block that a failed sequence wrote or read. One of them might fail the same prompt for ever.
    pub(super) fn discard_blocks(&mut self, index: usize) {
        let Some(connector) = &mut self.connector else { return };
        let running = &self.running[index];
        for hash in running.sequence.block_hashes.iter().take(running.block_table.len()) {
            for pool in Pool::BOTH {
                connector.discard(&hash.key(pool));
            }
        }
    }

    /// Stores those of a sequence's blocks that are in the prefix cache. No step in flight writes to such a block.
    fn store(&mut self, index: usize, pool: Pool, block_indices: impl IntoIterator<Item = usize>) {
        let Some(connector) = &mut self.connector else { return };
        let running = &self.running[index];
        let hashes = &running.sequence.block_hashes;
        for index in block_indices {
            if let Some(block_id) = self.kv_cache.pool(pool).cached_block(&hashes[index]) {
                let block = keyed_block(TableEntry { pool, index, block_id }, hashes);
                connector.store(running.sequence.id, block, index >= running.num_hit_blocks);
            }
        }
    }
}

fn keyed_block(entry: TableEntry, hashes: &[BlockHash]) -> KeyedBlock {
    KeyedBlock {
        key: hashes[entry.index].key(entry.pool).to_vec(),
        is_sliding_window: entry.pool == Pool::SlidingWindow,
        block_id: entry.block_id,
        table_index: entry.index as u32,
    }
}
