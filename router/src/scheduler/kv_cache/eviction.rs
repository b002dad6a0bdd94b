//! The eviction order of cached blocks: low priority first, and least recently used (LRU) within a priority.
//!
//! `BlockPool::allocate` decides when to evict, and `BlockPool::evict` does it.

use std::collections::BTreeMap;

use super::BlockId;

/// The priority with which an unreferenced block stays in the prefix cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum EvictionPriority {
    /// The block is evicted even while the pool has untouched blocks, since using one of those would cost memory.
    #[default]
    Low,
    /// The block is evicted only when the pool has no other.
    Normal,
}

/// A block's place in the eviction queue. Keys compare by priority and then by age, and the smallest is evicted first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictionKey {
    pub priority: EvictionPriority,
    last_used: u64,
}

/// The queue of evictable blocks: those that are in the prefix cache and in no block table.
#[derive(Default)]
pub struct EvictionQueue {
    blocks: BTreeMap<EvictionKey, BlockId>,
    /// A logical clock, which ticks at each push.
    clock: u64,
}

impl EvictionQueue {
    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    /// Adds a block as the most recently used of its priority, and returns the key that removes it.
    pub fn push(&mut self, id: BlockId, priority: EvictionPriority) -> EvictionKey {
        self.clock += 1;
        let key = EvictionKey { priority, last_used: self.clock };
        self.blocks.insert(key, id);
        key
    }

    pub fn remove(&mut self, key: EvictionKey) {
        self.blocks.remove(&key);
    }

    /// The priority of the next block to evict.
    pub fn next_priority(&self) -> Option<EvictionPriority> {
        self.blocks.first_key_value().map(|(key, _)| key.priority)
    }

    /// Removes the next block to evict.
    pub fn pop(&mut self) -> Option<BlockId> {
        self.blocks.pop_first().map(|(_, id)| id)
    }

    #[cfg(test)]
    pub fn iter(&self) -> impl Iterator<Item = BlockId> {
        self.blocks.values().copied()
    }
}
