//! The owner of the cache's blocks, and the prefix cache over them.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use sha2::{Digest, Sha256};

pub type BlockId = u32;

/// Names the contents of a full block: its tokens, every token before them, and the request's salt.
///
/// The hash is cryptographic, so nobody can craft a prompt that is given another's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PrefixHash([u8; 32]);

impl PrefixHash {
    /// The parent of a first block. The salt is hashed, so that no salt can stand for the hash of a prefix.
    pub fn root(salt: &[u8]) -> Self {
        Self(Sha256::digest(salt).into())
    }

    pub fn followed_by(self, tokens: &[u32]) -> Self {
        let mut hasher = Sha256::new();
        hasher.update(self.0);
        for token in tokens {
            hasher.update(token.to_le_bytes());
        }
        Self(hasher.finalize().into())
    }
}

/// What a cached block that nobody holds is worth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    /// Less than the memory that an untouched block would take.
    #[default]
    Little,
    Keeping,
}

#[derive(Default)]
struct Block {
    holders: u32,
    /// Set while the prefix cache lists this block.
    hash: Option<PrefixHash>,
    /// The block's key in `BlockPool::evictable`, while it is there.
    eviction_order: (Worth, u64),
}

/// How many blocks are in each state.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub held: usize,
    /// Unheld, and listed by the prefix cache.
    pub cached: usize,
    pub free: usize,
}

/// Every block is in exactly one state: untouched, free, evictable or held.
pub struct BlockPool {
    capacity: usize,
    /// The blocks handed out so far. Higher ids are untouched, and cost nothing here or in a shard.
    blocks: Vec<Block>,
    /// Unheld blocks with nothing worth keeping.
    free: Vec<BlockId>,
    /// Unheld blocks that the prefix cache lists, by worth and then least recently used first.
    evictable: BTreeMap<(Worth, u64), BlockId>,
    by_hash: HashMap<PrefixHash, BlockId>,
    releases: u64,
}

impl BlockPool {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            blocks: Vec::new(),
            free: Vec::new(),
            evictable: BTreeMap::new(),
            by_hash: HashMap::new(),
            releases: 0,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many times `allocate` can be called.
    pub fn available(&self) -> usize {
        self.free.len() + (self.capacity - self.blocks.len()) + self.evictable.len()
    }

    pub fn usage(&self) -> Usage {
        let cached = self.evictable.len();
        Usage { held: self.capacity - self.available(), cached, free: self.available() - cached }
    }

    /// Takes a block to write to. Panics if none is `available`.
    pub fn allocate(&mut self) -> BlockId {
        let least_worth = self.evictable.first_key_value().map(|(&(worth, _), _)| worth);
        let id = if let Some(id) = self.free.pop() {
            id
        } else if self.blocks.len() < self.capacity && least_worth != Some(Worth::Little) {
            self.blocks.push(Block::default());
            (self.blocks.len() - 1) as BlockId
        } else {
            let (_, id) = self.evictable.pop_first().expect("a block is available");
            self.unpublish(id);
            id
        };
        self.blocks[id as usize].holders = 1;
        id
    }

    /// The blocks that hold the longest cached run at the start of `hashes`.
    pub fn find_prefix(&self, hashes: &[PrefixHash]) -> Vec<BlockId> {
        hashes.iter().map_while(|hash| self.by_hash.get(hash).copied()).collect()
    }

    /// About how many blocks `find_prefix` would give that have `least_holders`, at a cost that hardly grows with them.
    /// It bisects, since a prefix is held from its start and evicted from its end.
    pub fn estimate_prefix(&self, hashes: &[PrefixHash], least_holders: u32) -> usize {
        hashes.partition_point(|hash| self.by_hash.get(hash).is_some_and(|&id| self.holders(id) >= least_holders))
    }

    pub fn holders(&self, id: BlockId) -> u32 {
        self.blocks[id as usize].holders
    }

    /// Takes a hold, for reading only, on a block that `find_prefix` gave.
    pub fn share(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.holders == 0 {
            self.evictable.remove(&block.eviction_order);
        }
        block.holders += 1;
    }

    /// Lists a held block in the prefix cache. Another with the same contents gives way if it is unheld and worth no
    /// more: it would be evicted first, and the contents would be lost with a copy at hand.
    pub fn publish(&mut self, id: BlockId, hash: PrefixHash, worth: Worth) {
        let twin = self.by_hash.get(&hash).map(|&twin| &self.blocks[twin as usize]);
        if twin.is_some_and(|twin| twin.holders == 0 && twin.eviction_order.0 <= worth) {
            self.forget(&hash);
        }
        if let Entry::Vacant(entry) = self.by_hash.entry(hash) {
            entry.insert(id);
            self.blocks[id as usize].hash = Some(hash);
        }
    }

    /// Takes a held block out of the prefix cache.
    pub fn unpublish(&mut self, id: BlockId) {
        if let Some(hash) = self.blocks[id as usize].hash.take() {
            self.by_hash.remove(&hash);
        }
    }

    /// Takes the block with these contents out of the prefix cache, held or not.
    pub fn forget(&mut self, hash: &PrefixHash) {
        if let Some(&id) = self.by_hash.get(hash) {
            self.share(id);
            self.unpublish(id);
            self.release(&[id], Worth::Little);
        }
    }

    /// Gives up the holds of one block table.
    pub fn release(&mut self, table: &[BlockId], worth: Worth) {
        // Last block first, so that eviction shortens a prefix and never cuts off its start.
        for &id in table.iter().rev() {
            let block = &mut self.blocks[id as usize];
            block.holders -= 1;
            if block.holders > 0 {
                continue;
            }
            if block.hash.is_some() {
                self.releases += 1;
                block.eviction_order = (worth, self.releases);
                self.evictable.insert(block.eviction_order, id);
            } else {
                self.free.push(id);
            }
        }
    }

    /// Checks that `holds` are all the holds there are, and that no block is lost or in two states.
    #[cfg(test)]
    pub fn audit(&self, holds: impl Iterator<Item = BlockId>) {
        let mut holders = vec![0; self.blocks.len()];
        holds.for_each(|id| holders[id as usize] += 1);
        for (id, block) in (0..).zip(&self.blocks) {
            assert_eq!(block.holders, holders[id as usize], "holders of block {id}");
            let times_free = self.free.iter().filter(|&&free| free == id).count();
            let times_evictable = self.evictable.values().filter(|&&idle| idle == id).count();
            let expected = match (block.holders, block.hash) {
                (0, None) => (1, 0),
                (0, Some(_)) => (0, 1),
                _ => (0, 0),
            };
            assert_eq!((times_free, times_evictable), expected, "state of block {id}");
        }
        let published = self.blocks.iter().filter(|block| block.hash.is_some());
        assert_eq!(published.count(), self.by_hash.len());
        for (hash, &id) in &self.by_hash {
            assert_eq!(self.blocks[id as usize].hash, Some(*hash));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Caches a chain of one-token blocks, and leaves it unheld.
    fn cache(pool: &mut BlockPool, tokens: &[u32]) -> Vec<PrefixHash> {
        let (mut table, mut hashes) = (Vec::new(), Vec::new());
        for &token in tokens {
            let parent = hashes.last().copied().unwrap_or(PrefixHash::root(&[]));
            let (block, hash) = (pool.allocate(), parent.followed_by(&[token]));
            pool.publish(block, hash, Worth::Keeping);
            table.push(block);
            hashes.push(hash);
        }
        pool.release(&table, Worth::Keeping);
        hashes
    }

    #[test]
    fn a_freed_block_is_reused_before_an_untouched_one() {
        let mut pool = BlockPool::new(u32::MAX as usize);
        let (first, second) = (pool.allocate(), pool.allocate());
        pool.release(&[first], Worth::Keeping);
        assert_eq!([pool.allocate(), pool.allocate()], [first, second + 1]);
    }

    #[test]
    fn eviction_takes_the_tail_of_the_least_recently_used_prefix() {
        let mut pool = BlockPool::new(4);
        let reused = cache(&mut pool, &[1, 2]);
        let stale = cache(&mut pool, &[3, 4]);
        let table = pool.find_prefix(&reused);
        table.iter().for_each(|&id| pool.share(id));
        pool.release(&table, Worth::Keeping);

        pool.allocate();
        assert_eq!(pool.find_prefix(&reused).len(), 2);
        assert_eq!(pool.find_prefix(&stale).len(), 1);
        assert_eq!([0, 1].map(|holders| pool.estimate_prefix(&stale, holders)), [1, 0]);
    }

    #[test]
    fn equal_tokens_after_different_prefixes_are_different_contents() {
        let mut pool = BlockPool::new(4);
        assert_ne!(cache(&mut pool, &[1, 9])[1], cache(&mut pool, &[2, 9])[1]);
    }
}
