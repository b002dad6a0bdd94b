//! The block pool: it allocates KV cache blocks, counts their references, and evicts cached ones.

use super::BlockId;
use super::eviction::{EvictionKey, EvictionPriority, EvictionQueue};
use super::prefix_cache::{BlockHash, PrefixCache};

#[derive(Default)]
struct Block {
    /// The number of block tables that hold the block.
    ref_count: u32,
    /// The block's hash, while it is in the prefix cache.
    hash: Option<BlockHash>,
    /// The block's key in the eviction queue. It is stale while the block is not there.
    eviction_key: EvictionKey,
}

/// The number of a pool's blocks in each state.
#[derive(Clone, Copy, Debug)]
pub struct BlockUsage {
    /// Blocks that a block table holds.
    pub held: usize,
    /// Blocks that only the prefix cache keeps.
    pub cached: usize,
    /// Blocks that are free or untouched.
    pub free: usize,
}

/// A pool of KV cache blocks, with its prefix cache.
///
/// Every block is in exactly one state:
/// - untouched: it was never allocated, and takes no memory here or in a shard;
/// - held: its `ref_count` is positive;
/// - evictable: it is unreferenced, and in the prefix cache;
/// - free: it is unreferenced, and its contents are of no use.
pub struct BlockPool {
    capacity: usize,
    /// The blocks that have ever been allocated, by id. Higher ids are untouched.
    blocks: Vec<Block>,
    free: Vec<BlockId>,
    evictable: EvictionQueue,
    prefix_cache: PrefixCache,
}

impl BlockPool {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            blocks: Vec::new(),
            free: Vec::new(),
            evictable: EvictionQueue::default(),
            prefix_cache: PrefixCache::default(),
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The number of blocks that can be allocated, counting those that must be evicted first.
    pub fn num_available(&self) -> usize {
        self.free.len() + self.num_untouched() + self.evictable.len()
    }

    fn num_untouched(&self) -> usize {
        self.capacity - self.blocks.len()
    }

    pub fn usage(&self) -> BlockUsage {
        BlockUsage {
            held: self.capacity - self.num_available(),
            cached: self.evictable.len(),
            free: self.free.len() + self.num_untouched(),
        }
    }

    pub fn ref_count(&self, id: BlockId) -> u32 {
        self.blocks[id as usize].ref_count
    }

    /// Takes a block to write to, and panics if none is available.
    ///
    /// It prefers a free block, then a cached block of low priority, then an untouched one, then any cached block.
    pub fn allocate(&mut self) -> BlockId {
        let id = if let Some(id) = self.free.pop() {
            id
        } else if self.num_untouched() == 0 || self.evictable.next_priority() == Some(EvictionPriority::Low) {
            self.evict()
        } else {
            self.blocks.push(Block::default());
            (self.blocks.len() - 1) as BlockId
        };
        self.blocks[id as usize].ref_count = 1;
        id
    }

    /// Evicts the first block of the eviction queue from the prefix cache, and returns it for reuse.
    fn evict(&mut self) -> BlockId {
        let id = self.evictable.pop().expect("a block is available");
        self.uncache_block(id);
        id
    }

    /// Adds a reference to a block from `find_prefix`. The caller may only read the block.
    pub fn add_ref(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.ref_count == 0 {
            self.evictable.remove(block.eviction_key);
        }
        block.ref_count += 1;
    }

    /// Drops one reference to each block. A cached block that loses its last one becomes evictable at `priority`.
    pub fn release(&mut self, ids: &[BlockId], priority: EvictionPriority) {
        // The last block is queued first, so that eviction shortens a prefix and never cuts off its start.
        for &id in ids.iter().rev() {
            let block = &mut self.blocks[id as usize];
            block.ref_count -= 1;
            if block.ref_count > 0 {
                continue;
            }
            if block.hash.is_some() {
                block.eviction_key = self.evictable.push(id, priority);
            } else {
                self.free.push(id);
            }
        }
    }

    pub fn cached_block(&self, hash: &BlockHash) -> Option<BlockId> {
        self.prefix_cache.get(hash)
    }

    /// The blocks of the longest cached prefix of `hashes`.
    pub fn find_prefix(&self, hashes: &[BlockHash]) -> Vec<BlockId> {
        hashes.iter().map_while(|hash| self.prefix_cache.get(hash)).collect()
    }

    /// Estimates, in logarithmic time, how many blocks of `find_prefix` have at least `min_ref_count` references.
    ///
    /// Bisection works because a prefix is held from its start and evicted from its end.
    pub fn estimate_prefix_length(&self, hashes: &[BlockHash], min_ref_count: u32) -> usize {
        hashes.partition_point(|hash| self.prefix_cache.get(hash).is_some_and(|id| self.ref_count(id) >= min_ref_count))
    }

    /// Adds a held block to the prefix cache.
    ///
    /// If the hash already has a block, that duplicate stays, unless it is evictable at no higher `priority`. Such a
    /// duplicate would be evicted first, and the prefix would be lost although this block has a copy of it.
    pub fn cache_block(&mut self, id: BlockId, hash: BlockHash, priority: EvictionPriority) {
        if let Some(duplicate_id) = self.prefix_cache.get(&hash) {
            let duplicate = &self.blocks[duplicate_id as usize];
            if duplicate.ref_count == 0 && duplicate.eviction_key.priority <= priority {
                self.uncache_hash(&hash);
            }
        }
        if self.prefix_cache.try_insert(hash, id) {
            self.blocks[id as usize].hash = Some(hash);
        }
    }

    /// Removes a block from the prefix cache. The block must not be in the eviction queue.
    pub fn uncache_block(&mut self, id: BlockId) {
        if let Some(hash) = self.blocks[id as usize].hash.take() {
            self.prefix_cache.remove(&hash);
        }
    }

    /// Removes the block with this hash from the prefix cache. If the block was evictable, it becomes free.
    pub fn uncache_hash(&mut self, hash: &BlockHash) {
        let Some(id) = self.prefix_cache.get(hash) else { return };
        let block = &self.blocks[id as usize];
        if block.ref_count == 0 {
            self.evictable.remove(block.eviction_key);
            self.free.push(id);
        }
        self.uncache_block(id);
    }

    /// Checks that `references` are all the references there are, and that no block is lost or in two states.
    #[cfg(test)]
    pub fn audit(&self, references: impl Iterator<Item = BlockId>) {
        let mut ref_counts = vec![0; self.blocks.len()];
        for id in references {
            ref_counts[id as usize] += 1;
        }
        for (id, block) in (0..).zip(&self.blocks) {
            assert_eq!(block.ref_count, ref_counts[id as usize], "ref_count of block {id}");
            let times_free = self.free.iter().filter(|&&other| other == id).count();
            let times_evictable = self.evictable.iter().filter(|&other| other == id).count();
            let expected = match (block.ref_count, block.hash) {
                (0, None) => (1, 0),
                (0, Some(_)) => (0, 1),
                _ => (0, 0),
            };
            assert_eq!((times_free, times_evictable), expected, "state of block {id}");
        }
        let num_cached = self.blocks.iter().filter(|block| block.hash.is_some()).count();
        assert_eq!(num_cached, self.prefix_cache.iter().count());
        for (hash, id) in self.prefix_cache.iter() {
            assert_eq!(self.blocks[id as usize].hash, Some(hash));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Caches a chain of one-token blocks, leaves them evictable, and returns their hashes.
    fn cache_prefix(pool: &mut BlockPool, tokens: &[u32]) -> Vec<BlockHash> {
        let mut blocks = Vec::new();
        let mut hashes = Vec::new();
        let mut hash = BlockHash::root(&[]);
        for &token in tokens {
            hash = hash.child(&[token]);
            let block = pool.allocate();
            pool.cache_block(block, hash, EvictionPriority::Normal);
            blocks.push(block);
            hashes.push(hash);
        }
        pool.release(&blocks, EvictionPriority::Normal);
        hashes
    }

    #[test]
    fn a_freed_block_is_reused_before_an_untouched_one() {
        let mut pool = BlockPool::new(u32::MAX as usize);
        let first = pool.allocate();
        let second = pool.allocate();
        pool.release(&[first], EvictionPriority::Normal);
        assert_eq!([pool.allocate(), pool.allocate()], [first, second + 1]);
    }

    #[test]
    fn eviction_takes_the_tail_of_the_least_recently_used_prefix() {
        let mut pool = BlockPool::new(4);
        let reused = cache_prefix(&mut pool, &[1, 2]);
        let stale = cache_prefix(&mut pool, &[3, 4]);
        let blocks = pool.find_prefix(&reused);
        for &id in &blocks {
            pool.add_ref(id);
        }
        pool.release(&blocks, EvictionPriority::Normal);

        pool.allocate();
        assert_eq!(pool.find_prefix(&reused).len(), 2);
        assert_eq!(pool.find_prefix(&stale).len(), 1);
        assert_eq!(pool.estimate_prefix_length(&stale, 0), 1);
        assert_eq!(pool.estimate_prefix_length(&stale, 1), 0);
    }

    #[test]
    fn equal_tokens_after_different_prefixes_have_different_hashes() {
        let mut pool = BlockPool::new(4);
        assert_ne!(cache_prefix(&mut pool, &[1, 9])[1], cache_prefix(&mut pool, &[2, 9])[1]);
    }
}
