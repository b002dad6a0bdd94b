//! External hits: prefix hits for which some blocks must first be loaded through a KV connector.
//!
//! A load only brings blocks into the prefix cache. The sequence then takes an ordinary hit, however far the load got.

use std::ops::Range;

use super::BlockId;
use super::block_pool::BlockPool;
use super::block_table::BlockTable;
use super::eviction::EvictionPriority;
use super::manager::{KvCacheManager, PLACEHOLDER_BLOCK};
use super::prefix_cache::BlockHash;

/// One of the two block pools.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pool {
    Full,
    SlidingWindow,
}

impl Pool {
    pub const BOTH: [Self; 2] = [Self::Full, Self::SlidingWindow];
}

/// A block, with its index in a block table.
#[derive(Clone, Copy)]
pub struct TableEntry {
    pub pool: Pool,
    pub index: usize,
    pub block_id: BlockId,
}

/// The lengths, in blocks, of a prefix whose blocks are each cached or can be loaded.
#[derive(Clone, Copy, Default)]
pub struct ExternalHit {
    pub num_blocks: usize,
    /// The number of full-attention blocks that matched. The hit is shorter if sliding-window blocks are missing.
    pub num_matched: usize,
}

impl KvCacheManager {
    pub fn pool(&self, pool: Pool) -> &BlockPool {
        match pool {
            Pool::Full => &self.full,
            Pool::SlidingWindow => &self.sliding_window,
        }
    }

    fn pool_mut(&mut self, pool: Pool) -> &mut BlockPool {
        match pool {
            Pool::Full => &mut self.full,
            Pool::SlidingWindow => &mut self.sliding_window,
        }
    }

    /// The indices of the blocks that a hit of `num_blocks` needs from a pool.
    pub fn needed_indices(&self, pool: Pool, num_blocks: usize) -> Range<usize> {
        match pool {
            Pool::Full => 0..num_blocks,
            Pool::SlidingWindow => num_blocks.saturating_sub(self.window_blocks)..num_blocks,
        }
    }

    /// Works as `find_prefix` does, but also counts the blocks that are not cached and can be loaded.
    pub fn find_external(&self, hashes: &[BlockHash], can_load: impl Fn(Pool, &BlockHash) -> bool) -> ExternalHit {
        let has = |pool, hash: &BlockHash| self.pool(pool).cached_block(hash).is_some() || can_load(pool, hash);
        let num_matched = hashes.iter().take_while(|hash| has(Pool::Full, hash)).count();
        let mut num_blocks = num_matched;
        while let Some(missing) = self
            .needed_indices(Pool::SlidingWindow, num_blocks)
            .find(|&index| !has(Pool::SlidingWindow, &hashes[index]))
        {
            num_blocks = missing;
        }
        ExternalHit { num_blocks, num_matched }
    }

    /// True if `reserve` would find enough blocks in this pool.
    pub fn can_reserve(&self, pool: Pool, hashes: &[BlockHash]) -> bool {
        let blocks = self.pool(pool);
        let is_held = |hash: &BlockHash| blocks.cached_block(hash).is_some_and(|id| blocks.ref_count(id) > 0);
        let needed = &hashes[self.needed_indices(pool, hashes.len())];
        needed.iter().filter(|hash| !is_held(hash)).count() <= blocks.num_available()
    }

    /// Makes a table that holds the blocks for a hit on all of `hashes`. Also returns the entries that must be loaded.
    pub fn reserve(&mut self, hashes: &[BlockHash]) -> (BlockTable, Vec<TableEntry>) {
        let mut to_load = Vec::new();
        let [full, window] = Pool::BOTH.map(|pool| {
            let indices = self.needed_indices(pool, hashes.len());
            let blocks = self.pool_mut(pool);
            // The cached blocks are taken first, so that allocating the others cannot evict them.
            let cached: Vec<_> = hashes[indices.clone()].iter().map(|hash| blocks.cached_block(hash)).collect();
            for &id in cached.iter().flatten() {
                blocks.add_ref(id);
            }
            let mut allocate = |index| {
                let block_id = blocks.allocate();
                to_load.push(TableEntry { pool, index, block_id });
                block_id
            };
            indices.zip(cached).map(|(index, id)| id.unwrap_or_else(|| allocate(index))).collect::<Vec<_>>()
        });
        let num_out_of_window = if self.has_sliding_window() { full.len() - window.len() } else { 0 };
        let sliding_window = [vec![PLACEHOLDER_BLOCK; num_out_of_window], window].concat();
        (BlockTable { full, sliding_window, num_out_of_window, ..BlockTable::default() }, to_load)
    }

    /// Adds the entries that a load has filled to the prefix cache.
    pub fn cache_loaded(&mut self, entries: &[TableEntry], hashes: &[BlockHash]) {
        for entry in entries {
            self.pool_mut(entry.pool).cache_block(entry.block_id, hashes[entry.index], EvictionPriority::Normal);
        }
    }
}
