//! The KV cache manager: it grows and frees block tables, and finds prefix hits, across both block pools.

use super::BlockId;
use super::block_pool::BlockPool;
use super::block_table::BlockTable;
use super::eviction::EvictionPriority;
use super::prefix_cache::BlockHash;
use crate::scheduler::config::Config;

/// The entry for a sliding-window block that lies before a prefix hit's window. It is never read.
pub(super) const PLACEHOLDER_BLOCK: BlockId = 0;

// Prompts often differ only in a question at their end. These are two likely lengths of it, in windows.
const SHORT_QUESTION_WINDOWS: usize = 1;
const LONG_QUESTION_WINDOWS: usize = 16;

/// A prefix cache hit: the cached blocks from which a sequence can start.
pub struct PrefixHit {
    pub full: Vec<BlockId>,
    /// The sliding-window blocks for the last `window_blocks` entries of `full`.
    sliding_window: Vec<BlockId>,
    /// The number of full-attention blocks that matched. The hit is shorter if sliding-window blocks were evicted.
    pub num_matched: usize,
}

/// The KV cache manager. It owns a pool of full-attention blocks and a pool of sliding-window blocks.
pub struct KvCacheManager {
    pub full: BlockPool,
    pub sliding_window: BlockPool,
    pub(super) window_blocks: usize,
}

impl KvCacheManager {
    pub fn new(config: &Config) -> Self {
        Self {
            full: BlockPool::new(config.num_blocks),
            sliding_window: BlockPool::new(config.num_sliding_window_blocks),
            window_blocks: config.window_blocks,
        }
    }

    pub(super) fn has_sliding_window(&self) -> bool {
        self.window_blocks > 0
    }

    /// The number of sequences that can each hold a whole window and one more block.
    ///
    /// With no more running than this, each can grow once the steps in flight are committed.
    pub fn max_sequences(&self) -> usize {
        if self.has_sliding_window() { self.sliding_window.capacity() / (self.window_blocks + 1) } else { usize::MAX }
    }

    /// The number of sliding-window blocks that can be allocated, or `None` if the model needs none.
    pub fn num_available_sliding_window_blocks(&self) -> Option<usize> {
        self.has_sliding_window().then(|| self.sliding_window.num_available())
    }

    /// The number of times that `append_block` can be called.
    pub fn num_available_blocks(&self) -> usize {
        self.full.num_available().min(self.num_available_sliding_window_blocks().unwrap_or(usize::MAX))
    }

    /// Finds the longest prefix of `hashes` that has all its full-attention blocks and its last window cached.
    pub fn find_prefix(&self, hashes: &[BlockHash]) -> PrefixHit {
        let mut full = self.full.find_prefix(hashes);
        let num_matched = full.len();
        loop {
            let window_start = full.len().saturating_sub(self.window_blocks);
            let sliding_window = self.sliding_window.find_prefix(&hashes[window_start..full.len()]);
            let cached_end = window_start + sliding_window.len();
            if cached_end == full.len() {
                return PrefixHit { full, sliding_window, num_matched };
            }
            // A block of the window is missing, so try a hit that ends just before it.
            full.truncate(cached_end);
        }
    }

    /// Starts a block table with a reference to each block of a hit.
    ///
    /// `num_prompt_blocks` is the length of the hit that a repeat of the sequence's prompt could get.
    pub fn new_block_table(&mut self, hit: PrefixHit, num_prompt_blocks: usize) -> BlockTable {
        for &block in &hit.full {
            self.full.add_ref(block);
        }
        for &block in &hit.sliding_window {
            self.sliding_window.add_ref(block);
        }
        let num_out_of_window = if self.has_sliding_window() { hit.full.len() - hit.sliding_window.len() } else { 0 };
        let mut sliding_window = vec![PLACEHOLDER_BLOCK; num_out_of_window];
        sliding_window.extend(hit.sliding_window);
        let likely_hit_lengths = [
            hit.full.len(),
            hit.num_matched,
            num_prompt_blocks.saturating_sub(LONG_QUESTION_WINDOWS * self.window_blocks),
            num_prompt_blocks.saturating_sub(SHORT_QUESTION_WINDOWS * self.window_blocks),
            num_prompt_blocks,
        ];
        BlockTable { full: hit.full, sliding_window, num_out_of_window, likely_hit_lengths }
    }

    /// Allocates one more block of each kind, which may evict cached ones. Panics if none is available.
    pub fn append_block(&mut self, table: &mut BlockTable) {
        table.full.push(self.full.allocate());
        if self.has_sliding_window() {
            table.sliding_window.push(self.sliding_window.allocate());
        }
    }

    /// Releases all but the first `num_blocks` blocks of a table.
    pub fn truncate(&mut self, table: &mut BlockTable, num_blocks: usize) {
        self.full.release(&table.full[num_blocks..], EvictionPriority::Normal);
        table.full.truncate(num_blocks);
        if self.has_sliding_window() {
            let first_released = num_blocks.max(table.num_out_of_window);
            self.sliding_window.release(&table.sliding_window[first_released..], EvictionPriority::Normal);
            table.sliding_window.truncate(num_blocks);
        }
    }

    /// Records that every position of block `index` is computed.
    ///
    /// The block enters the prefix cache if it has a `hash`, and the window slides forward by one block.
    pub fn complete_block(&mut self, table: &mut BlockTable, index: usize, hash: Option<BlockHash>) {
        if let Some(hash) = hash {
            self.full.cache_block(table.full[index], hash, EvictionPriority::Normal);
        }
        if !self.has_sliding_window() {
            return;
        }
        if let Some(hash) = hash {
            let priority = self.sliding_window_priority(table, index);
            self.sliding_window.cache_block(table.sliding_window[index], hash, priority);
        }
        if let Some(passed) = index.checked_sub(self.window_blocks) {
            let priority = self.sliding_window_priority(table, passed);
            self.sliding_window.release(&[table.sliding_window[passed]], priority);
            table.num_out_of_window = passed + 1;
        }
    }

    /// A sliding-window block gets normal priority only if it is in the last window of a likely prefix hit.
    ///
    /// Keeping all of them would cost the memory that a sliding window saves.
    fn sliding_window_priority(&self, table: &BlockTable, index: usize) -> EvictionPriority {
        if self.is_in_likely_window(table, index) { EvictionPriority::Normal } else { EvictionPriority::Low }
    }

    /// True if sliding-window block `index` is in the last window of a likely prefix hit.
    pub fn is_in_likely_window(&self, table: &BlockTable, index: usize) -> bool {
        let lengths_that_need_it = index + 1..=index + self.window_blocks;
        table.likely_hit_lengths.iter().any(|length| lengths_that_need_it.contains(length))
    }

    /// Removes every block that a sequence wrote or read from the prefix cache.
    pub fn uncache_table(&mut self, table: &BlockTable, hashes: &[BlockHash]) {
        for &block in &table.full {
            self.full.uncache_block(block);
        }
        // These are found by hash, because the table no longer holds the blocks that the window has passed.
        for hash in hashes.iter().take(table.sliding_window.len()) {
            self.sliding_window.uncache_hash(hash);
        }
    }

    /// Removes the blocks with these hashes from the prefix cache.
    pub fn uncache_hashes(&mut self, hashes: &[BlockHash]) {
        for hash in hashes {
            self.full.uncache_hash(hash);
            self.sliding_window.uncache_hash(hash);
        }
    }

    /// Checks both pools, given every block table that exists.
    #[cfg(test)]
    pub fn audit<'a>(&self, tables: impl Iterator<Item = &'a BlockTable> + Clone) {
        self.full.audit(tables.clone().flat_map(|table| &table.full).copied());
        self.sliding_window.audit(tables.flat_map(|table| &table.sliding_window[table.num_out_of_window..]).copied());
    }
}
